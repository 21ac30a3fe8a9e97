"""The functions that a bundle's pickle calls on the worker."""

from __future__ import annotations

import contextlib
import importlib
import types
from collections.abc import Callable
from typing import Any

from aiorpc.codec import bytecode
from aiorpc.scripting.client_state import (
    Assignment,
    KeptClass,
    Namespace,
    VariableOrigin,
    catch_up,
    current_view,
)
from aiorpc.scripting.lineages import IncomingVersion, Lineage, VersionInfo
from aiorpc.utils.objects import ABSENT


def namespace(number: int, names: dict[str, Any]) -> Namespace:
    return current_view.get().client.namespace(number, names)


def cell() -> types.CellType:
    return types.CellType()


def fill_cell(target: types.CellType, content: tuple[Any]) -> None:
    (target.cell_contents,) = content


def function(code: types.CodeType, within: Namespace, closure: Any, modules: list[str]) -> Any:
    for name in modules:
        with contextlib.suppress(ImportError):  # The code may only seem to mention it.
            importlib.import_module(name)
    within.provide_builtins(bytecode.global_names(code))
    return types.FunctionType(code, within, None, None, closure)


def fill_function(target: Any, state: tuple[dict[str, Any], list[Assignment]]) -> None:
    for name, value in state[0].items():
        setattr(target, name, value)


def a_class(make: Callable[..., type], args: tuple[Any, ...], is_author: bool) -> type:
    return current_view.get().client.adopt(make, args, is_author)


def fill_class(target: type, assignments: list[Assignment]) -> None:
    """Does nothing: a class's attributes were assigned as they were read."""


def lineage(number: int, info: tuple[Any, ...], value: Any) -> Lineage:
    return current_view.get().reading.begin_lineage(number, VersionInfo(*info), value)


def update(index_of_lineage: int, info: tuple[Any, ...]) -> IncomingVersion:
    reading = current_view.get().reading
    return IncomingVersion(reading, reading.known[index_of_lineage], VersionInfo(*info))


def apply_update(target: IncomingVersion, state: tuple[Any]) -> None:
    target.apply(*state)


def assignment(
    holder: Any,
    name: str,
    details: tuple[int, bool, int, bool],
    origin: VariableOrigin | None,
    value: Any = ABSENT,
) -> Assignment:
    """Assigns a variable at once, since rebuilding the next object may run the script's code."""
    view, holder = current_view.get(), KeptClass(*holder) if type(holder) is tuple else holder
    made = Assignment(holder, name, value, *details, view.reading)
    view.client.assign(made)
    if origin is not None:
        catch_up(made, origin)
    return made
