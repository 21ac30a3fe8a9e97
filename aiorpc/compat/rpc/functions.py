"""`torch.distributed.rpc.functions`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from aiorpc.compat.handlers import ASYNC_MARK

P = ParamSpec("P")
R = TypeVar("R")


def async_execution(fn: Callable[P, R]) -> Callable[P, R]:
    """Marks a function that returns a torch future. Its caller gets the future's value; no thread waits."""

    @functools.wraps(fn)
    def marked(*args: P.args, **kwargs: P.kwargs) -> R:
        return fn(*args, **kwargs)

    setattr(marked, ASYNC_MARK, fn)
    return marked
