import itertools
import linecache
import sys
import textwrap
import types

import pytest

_numbers = itertools.count(1)


class Notebook:
    """Its attributes are the globals of a `__main__` that no other test shares."""

    def __init__(self, module=None):
        self.__dict__ = vars(module or types.ModuleType("__main__"))

    def __call__(self, source, name=None):
        source, name = textwrap.dedent(source), name or f"<cell {next(_numbers)}>"
        linecache.cache[name] = (len(source), None, source.splitlines(True), name)
        exec(compile(source, name, "exec"), vars(self))
        return self


@pytest.fixture
def run(monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", module := types.ModuleType("__main__"))
    return Notebook(module)("import aiorpc, asyncio, dataclasses, enum, functools, threading, torch")(
        "import numpy as np"
    )


@pytest.fixture
def worker(workers):
    return workers[0]
