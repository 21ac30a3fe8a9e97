"""For processes that do nothing but serve: finding the service, and leaving cleanly."""

from __future__ import annotations

import functools
import importlib
import os
import sys

from aiorpc.server import Server
from aiorpc.service import Service


class BadSpec(ValueError):
    pass


def load_service(spec: str) -> Service:
    """Imports `module:attr`, looking in the current folder too, or `path/to/file.py:attr`."""
    module_name, colon, attribute = spec.rpartition(":")
    if not (module_name and colon and attribute):
        raise BadSpec(f"a service is named as MODULE:ATTR, such as app:service, not {spec!r}")
    folders = [os.getcwd()]
    if module_name.endswith(".py") or os.sep in module_name:
        folder, module_name = os.path.split(os.path.abspath(module_name.removesuffix(".py")))
        folders.append(folder)
    for folder in folders:
        if sys.path[:1] != [folder]:
            sys.path.insert(0, folder)
    module = importlib.import_module(module_name)
    service = functools.reduce(getattr, attribute.split("."), module)
    if not isinstance(service, Service):
        raise TypeError(f"{spec} is a {type(service).__name__}, not an aiorpc.Service")
    return service


def exit_now_if_busy(server: Server) -> None:
    """A handler that is still inside torch when the interpreter is torn down would abort the process."""
    if server._endpoint.active:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)
