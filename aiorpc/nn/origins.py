"""Which parameters of remote modules are copies of one, and so have to be trained as one."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from aiorpc import trees
from aiorpc.concurrency.gathering import gather
from aiorpc.rref import RRef

_marks = WeakIdKeyDictionary()  # They outlive what they stand for, unlike its id.
_names = WeakIdKeyDictionary()  # On the worker, by module.


class Origin(NamedTuple):
    """What a remote module was made from."""

    recipe: Hashable  # Equal for replicas, which are not to be tied.
    parameters: list[object]  # A mark for each.
    # Theirs in the module. Empty until the worker has been asked, if only that knows.
    names: list[str | None]


def _mark(value: Any) -> object:
    return _marks.setdefault(value, object())


def origin_of(
    factory: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None
) -> tuple[Origin | None, list[torch.nn.Parameter]]:
    """Also returns the parameters for which the worker is to `note_names`."""
    if isinstance(factory, torch.nn.Module):
        named = dict(factory.named_parameters())
        return Origin(_mark(factory), list(map(_mark, named.values())), list(named)), []
    holders = trees.leaves(
        () if isinstance(factory, str) else (args, kwargs), torch.nn.Module | torch.nn.Parameter
    )
    given = list(dict.fromkeys(each for holder in holders for each in _parameters_of(holder)))
    recipe = getattr(factory, "__code__", id(factory)), *map(_mark, holders)
    return Origin(recipe, list(map(_mark, given)), []) if given else None, given


def _parameters_of(value: Any) -> list[Any]:
    return list(value.parameters()) if isinstance(value, torch.nn.Module) else [value]


def note(module: RRef[Any], origin: Origin | None) -> None:
    if origin is not None:
        vars(module)["_origin"] = origin


async def shared_parameters(modules: Sequence[RRef[Any]], local: Sequence[Any]) -> list[list[Any]]:
    """The sets of parameters that were one. Each is a local parameter, or a module with a name in it.

    `local` are modules and parameters of this process.
    """
    copies: dict[object, dict[Hashable, tuple[Hashable, Any]]] = {}
    origins = {id(origin): (ref, origin) for ref in modules if (origin := vars(ref).get("_origin"))}.values()
    unnamed = [(ref, origin) for ref, origin in origins if origin.parameters and not origin.names]
    asked = await gather([ref.with_options(grad=False).call(_names_in) for ref, _ in unnamed])
    for (_, origin), names in zip(unnamed, asked, strict=True):
        origin.names[:] = names
    for ref, origin in origins:
        for name, mark in zip(origin.names, origin.parameters, strict=True):
            if name is not None:
                copies.setdefault(mark, {})[id(origin)] = origin.recipe, (ref, name)
    for value in local if copies else ():
        for each in _parameters_of(value):
            if (mark := _marks.get(each)) in copies:
                copies[mark][None] = _mark(value), each
    return [
        [copy for _, copy in each.values()]
        for each in copies.values()
        if len({recipe for recipe, _ in each.values()}) > 1
    ]


# On the worker.


def note_names(module: torch.nn.Module, given: Sequence[torch.nn.Parameter]) -> None:
    names = {id(each): name for name, each in module.named_parameters()}
    _names[module] = [names.get(id(each)) for each in given]


def _names_in(module: torch.nn.Module) -> list[str | None]:
    return _names[module]
