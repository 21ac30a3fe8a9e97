"""The callee's side of a call."""

from __future__ import annotations

import contextlib
import logging
import types
from collections.abc import Callable
from typing import Any

import torch

import aiorpc
from aiorpc.compat import _core, futures

logger = logging.getLogger("aiorpc.compat")

ASYNC_MARK = "_wrapped_async_rpc_function"  # The one that torch's decorator leaves, so both work.

_AnyTorchFuture: type = torch.futures.Future.__mro__[1]

# One name for all calls leaves the user's function as the only thing to pickle, which is the fast case.
service = aiorpc.Service()


@service.expose(grad=True)
def run(func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    _core.detach_handler()
    return _apply(func, args, kwargs)


@service.expose(grad=True)
def run_method(rref: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Unlike a native method call it takes no lock, so methods of one object run concurrently."""
    _core.detach_handler()
    return _apply(getattr(rref.local_value(), name), args, kwargs)


def _apply(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        if type(func) is types.BuiltinFunctionType and func.__module__ == "torch":
            return _apply_operator(func, args, kwargs)
        result = func(*args, **kwargs)
        if hasattr(func, ASYNC_MARK):
            if not isinstance(result, _AnyTorchFuture):
                raise RuntimeError(
                    f"an @async_execution function must return a torch Future, not {type(result).__name__}"
                )
            return futures.to_native(result)  # type: ignore[arg-type]
        if type(result) is futures.Future:
            raise RuntimeError(
                "a Future cannot be a result; give the function @rpc.functions.async_execution"
            )
        return result
    except Exception:
        # torch reports it here too, and programs that never wait for a call count on that.
        logger.warning("%s raised", getattr(func, "__qualname__", func), exc_info=True)
        raise


def _apply_operator(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """torch sends these to its operator table, where numbers give a number, and misuse a RuntimeError."""
    if args and not kwargs and all(type(each) in (int, float) for each in args):
        overload = "int" if all(type(each) is int for each in args) else "float"
        with contextlib.suppress(RuntimeError, AttributeError):
            return getattr(getattr(torch.ops.aten, func.__name__), overload)(*args)
    try:
        return func(*args, **kwargs)
    except TypeError as error:
        raise RuntimeError(str(error)) from None
