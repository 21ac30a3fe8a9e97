"""`python -m aiorpc.compat` puts this folder on PYTHONPATH, so every Python under it starts here.

It installs compat once torch or aiorpc has been imported. A process that needs neither pays nothing.
"""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
from typing import Any


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in ("torch", "aiorpc") or self not in sys.meta_path:
            return None
        place = sys.meta_path.index(self)
        del sys.meta_path[place]
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            sys.meta_path.insert(place, self)  # The caller may only be asking whether the module exists.
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self)
        return spec


class _Loader:
    def __init__(self, inner: Any, finder: _Finder) -> None:
        self._inner, self._finder = inner, finder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._inner
        sys.meta_path.remove(self._finder)
        self._inner.exec_module(module)
        importlib.import_module("aiorpc.compat").install()


def _run_the_one_that_this_hides() -> None:
    others = [
        each for each in sys.path if os.path.abspath(each) != os.path.dirname(os.path.abspath(__file__))
    ]
    spec = importlib.machinery.PathFinder.find_spec(__name__, others)
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


sys.meta_path.insert(0, _Finder())
_run_the_one_that_this_hides()
