"""Runs several items of a map in one call, with the results that a call for each would have."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from aiorpc.runtime.scope import current_request

SECONDS = 0.002
"""How long one call's items may take. That is enough to hide the cost of the call."""

_SCALARS = frozenset({int, float, complex, bool, type(None)})
_LONGEST_STRING = 1024
_MOST_PARTS = 16
_DEEPEST = 3

Outcome = tuple[
    list[Any], bytes, bool
]  # The first results, the next item's failure, and whether time is left.


class NotPlain(Exception):
    pass


def copy_of(value: Any, depth: int = _DEEPEST) -> Any:
    """A snapshot of small, plain data. Whoever made it may change it before the call's own is taken."""
    kind = type(value)
    if kind in _SCALARS or ((kind is str or kind is bytes) and len(value) <= _LONGEST_STRING):
        return value
    if kind not in (tuple, list, dict) or len(value) > _MOST_PARTS or not depth:
        raise NotPlain
    if kind is dict:
        return {copy_of(key, depth - 1): copy_of(part, depth - 1) for key, part in value.items()}
    return kind([copy_of(part, depth - 1) for part in value])


def run(function: Callable[[Any], Any], items: list[Any]) -> Any:
    """Stops early if it runs out of time, so that other workers can take the rest."""
    results: list[Any] = []
    deadline = time.monotonic() + SECONDS
    for item in items:
        try:
            result = function(item)
        except BaseException as error:
            return results, _failure(error), False
        try:
            results.append(copy_of(result))
        except NotPlain:
            return (
                _finish(results, result)
                if hasattr(type(result), "__await__")
                else ([*results, result], b"", False)
            )
        if time.monotonic() > deadline:
            return results, b"", False
    return results, b"", True


async def _finish(results: list[Any], last: Any) -> Outcome:
    try:
        while hasattr(type(last), "__await__"):
            last = await last
    except Exception as error:
        return results, _failure(error), False
    return [*results, last], b"", False


def _failure(error: BaseException) -> bytes:
    request: Any = current_request.get()
    return request.handler_failure(error).failure.SerializeToString()
