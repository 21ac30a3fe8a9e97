"""Runs code that has travelled inside its call. Its variables end with it, so it may not change them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable
from typing import Any

from aiorpc.codec import Reference
from aiorpc.scripting.object_graph import CannotKeep, ObjectGraph, ObjectNode
from aiorpc.utils.objects import everything_in

_LOST = (
    "the function has changed one of the script's variables, which the worker cannot keep because {}. Keep "
    "that state in an object behind a ref, or return it"
)
RELAYED = "the call was relayed"
UNKEEPABLE = "one holds a by_value() ref, a stream or a tensor subclass that has to travel with each call"


def guarded(function: Callable[..., Any], reason: str) -> Callable[..., Any]:
    found = everything_in(function, Reference, in_globals=True)
    fetched = [each for each in found if isinstance(each, Reference) and each.__handle__.by_value]
    return functools.partial(_run, function, reason, fetched)


class FunctionGraph(ObjectGraph):
    """The objects that a function reaches, to compare with those that it reaches later."""

    def __init__(self, function: Any, skipped: list[Any]) -> None:
        self._skipped = set(map(id, skipped))
        super().__init__([function])

    def _describe(self, node: ObjectNode) -> None:
        if node.key not in self._skipped:
            with contextlib.suppress(CannotKeep, TypeError):  # The second, for what pickle does not take.
                super()._describe(node)

    def differs_from(self, earlier: FunctionGraph) -> bool:
        def summary(look: FunctionGraph) -> dict[Hashable, Any]:
            return {key: (node.marks, node.children) for key, node in look.nodes.items()}

        return summary(self) != summary(earlier)


def _run(function: Any, reason: str, fetched: list[Any], /, *args: Any, **kwargs: Any) -> Any:
    """The `fetched` values came from refs, and are no part of the script."""
    before = FunctionGraph(function, fetched)

    def checked(result: Any) -> Any:
        if FunctionGraph(function, fetched).differs_from(before):
            raise RuntimeError(_LOST.format(reason))
        return result

    async def finish(result: Any) -> Any:
        return checked(await result)

    result = function(*args, **kwargs)
    return finish(result) if hasattr(type(result), "__await__") else checked(result)
