"""Runs several items of a map in one call, with the results that a call for each would have."""

from __future__ import annotations

import pickle
import time
from collections.abc import Callable
from typing import Any

from aiorpc.codec import failures
from aiorpc.concurrency import modes
from aiorpc.runtime.scope import current_request
from aiorpc.v1 import exchange_pb2 as pb

SECONDS = 0.002
"""How long one call's items may take. That is enough to hide the cost of the call."""

_SCALARS = frozenset({int, float, complex, bool, type(None)})
_LONGEST_STRING = 1024
_MOST_PARTS = 16
_DEEPEST = 3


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


def are_atoms(values: list[Any]) -> bool:
    kinds = set(map(type, values))
    return kinds <= _SCALARS or (kinds <= {str, bytes} and max(map(len, values)) <= _LONGEST_STRING)


def pack(plain: list[Any]) -> bytes:
    """pickle is much quicker than the codec with many small values."""
    return pickle.dumps(plain, 5)


def run(function: Callable[[Any], Any], items: bytes) -> Any:
    """Stops early if it runs out of time, so that other workers can take the rest."""
    results: list[Any] = []
    deadline, have_changed = time.monotonic() + SECONDS, modes.watch()
    for item in pickle.loads(items):
        try:
            result = function(item)
        except BaseException as error:
            return pack(results), [], _failure(error), False
        try:
            results.append(result if type(result) in _SCALARS else copy_of(result))
        except NotPlain:
            if hasattr(type(result), "__await__"):
                return _finish(results, result)
            return pack(results), [result], b"", False
        if time.monotonic() > deadline or have_changed():
            return pack(results), [], b"", False
    return pack(results), [], b"", True


async def _finish(results: list[Any], last: Any) -> Any:
    try:
        while hasattr(type(last), "__await__"):
            last = await last
    except Exception as error:
        return pack(results), [], _failure(error), False
    return pack(results), [last], b"", False


def _failure(error: BaseException) -> bytes:
    request: Any = current_request.get()
    failure = request.describe(error)
    request.connection.loop.post(request.check_device, failure)
    is_shown = request.connection.endpoint.tracebacks
    return (failure if is_shown else failures.without_traceback(failure)).SerializeToString()


def unpack(outcome: Any) -> tuple[list[Any], BaseException | None, bool]:
    """Reads what `run` returned: the first results, the next item's error, and whether time was left."""
    plain, last, failure, has_time_left = outcome
    error = failures.to_error(pb.Failure.FromString(failure), allow_code=True) if failure else None
    return pickle.loads(plain) + last, error, has_time_left
