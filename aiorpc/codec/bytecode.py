"""What a function's code says that it needs."""

from __future__ import annotations

import dis
import functools
import sys
import types
from collections.abc import Iterable, Iterator

_USES_A_GLOBAL = ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL")


def with_nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            yield from with_nested(constant)


@functools.lru_cache(maxsize=4096)
def global_names(code: types.CodeType) -> tuple[str, ...]:
    names: dict[str, None] = {}
    for each in with_nested(code):
        steps = [(step.opname, step.argval) for step in dis.get_instructions(each)]
        own = {name for operation, name in steps if operation == "STORE_NAME"}  # In the body of a class.
        for operation, name in steps:
            if operation in _USES_A_GLOBAL or (operation == "LOAD_NAME" and name not in own):
                names[name] = None
    return tuple(names)


@functools.lru_cache(maxsize=4096)
def all_names(code: types.CodeType) -> set[str]:
    return {name for each in with_nested(code) for name in each.co_names}


def submodules(code: types.CodeType, values: Iterable[object]) -> list[str]:
    """The submodules of the modules among `values` that the code may mention, for the receiver to import."""
    pending = [value.__name__ for value in values if isinstance(value, types.ModuleType)]
    names = all_names(code) if pending else ()
    found = []
    while pending:
        package = pending.pop()
        inside = [f"{package}.{name}" for name in names if sys.modules.get(f"{package}.{name}")]
        found += inside
        pending += inside
    return found
