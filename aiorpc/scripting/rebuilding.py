"""The functions that a lesson's pickle calls on the worker. Their names are part of the protocol."""

from __future__ import annotations

import contextlib
import importlib
import types
from collections.abc import Callable
from typing import Any

from aiorpc.codec import bytecode
from aiorpc.scripting.guests import UNSET, Assignment, KeptClass, Namespace, Origin, catch_up, current_visit
from aiorpc.scripting.lineages import Edition, Lineage, Update


def namespace(number: int, names: dict[str, Any]) -> Namespace:
    return current_visit.get().guest.namespace(number, names)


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
    return current_visit.get().guest.adopt(make, args, is_author)


def fill_class(target: type, assignments: list[Assignment]) -> None:
    """They took effect as they were read."""


def lineage(number: int, edition: tuple[Any, ...], value: Any) -> Lineage:
    return current_visit.get().reading.begin_lineage(number, Edition(*edition), value)


def update(index_of_lineage: int, edition: tuple[Any, ...]) -> Update:
    reading = current_visit.get().reading
    return Update(reading, reading.known[index_of_lineage], Edition(*edition))


def apply_update(target: Update, state: tuple[Any]) -> None:
    target.apply(*state)


def assignment(
    holder: Any, name: str, details: tuple[int, bool, int, bool], origin: Origin | None, value: Any = UNSET
) -> Assignment:
    """It takes effect at once, since rebuilding the next object may run the script's code."""
    visit, holder = current_visit.get(), KeptClass(*holder) if type(holder) is tuple else holder
    made = Assignment(holder, name, value, *details, visit.reading)
    visit.guest.assign(made)
    if origin is not None:
        catch_up(made, origin)
    return made
