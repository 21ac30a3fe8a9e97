"""`torch.compile`: what it was asked for, and where it must not look."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

_frames: Any = getattr(getattr(torch._C, "_dynamo", None), "eval_frame", None)
_SKIPS_CALLEES = hasattr(_frames, "set_code_exec_strategy")  # From torch 2.7.
_TO_BACKEND = "_torchdynamo_orig_backend", "_torchdynamo_orig_callable"  # The second in an older torch.


def keep_out_of(*entrances: Any) -> None:
    """Makes these functions, and the methods of these classes, breaks in a compiled graph.

    Unlike `torch.compiler.disable`, it adds no wrapper to each call, and does not import the compiler.
    """
    for entrance in entrances:
        for name, member in list(vars(entrance).items()) if isinstance(entrance, type) else [("", entrance)]:
            if inspect.isfunction(function := getattr(member, "fget", member)):
                _skip(function)
                if name and member is function and not _SKIPS_CALLEES:
                    setattr(entrance, name, _skip(_without_compiler(function)))


def _skip(function: Any) -> Any:
    vars(function)["_torchdynamo_disable"] = True
    return skip_frames(function)


def skip_frames(function: Any) -> Any:
    """Keeps the compiler from starting a graph in the function, if this torch lets it."""
    with contextlib.suppress(AttributeError, TypeError):
        if _SKIPS_CALLEES:
            skip_all = _frames._FrameExecStrategy(_frames._FrameAction.SKIP, _frames._FrameAction.SKIP)
            _frames.set_code_exec_strategy(function.__code__, skip_all)
        else:
            _frames.skip_code(function.__code__)
    return function


def _without_compiler(function: Any) -> Any:
    if inspect.iscoroutinefunction(function) or not hasattr(_frames, "set_eval_frame"):
        return function

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        outer = _frames.set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            _frames.set_eval_frame(outer)
            del args, kwargs  # A future holds its error, whose traceback holds this frame.

    return run


def _is_from_compiler(function: Any) -> bool:
    """`functools.wraps` copies the compiler's marks to a function of anyone's."""
    if hasattr(function, "_torchdynamo_wrapper_id"):
        return function._torchdynamo_wrapper_id == id(function)
    return getattr(function, "__globals__", {}).get("__name__") == "torch._dynamo.eval_frame"


def recipe(function: Any) -> tuple[Callable[..., Any], Any] | None:
    """If the compiler wrapped this function: what wraps one alike, and the function inside."""
    if not hasattr(function, "_torchdynamo_orig_callable") or not _is_from_compiler(function):
        return None
    inner = function._torchdynamo_orig_callable
    if getattr(function, "_torchdynamo_disable", False):
        recursive = getattr(function, "_torchdynamo_disable_recursive", True)
        return functools.partial(torch.compiler.disable, recursive=recursive), inner
    context = inspect.getclosurevars(function).nonlocals["self"]
    backend = context.callback
    while link := next((name for name in _TO_BACKEND if hasattr(backend, name)), None):
        backend = getattr(backend, link)
    options = {
        "fullgraph": getattr(context, "fullgraph", False),
        "dynamic": getattr(context, "_dynamic", None),
    }
    if isinstance(backend, torch._TorchCompileInductorWrapper):
        options["options"] = backend.config
    elif isinstance(backend, torch._TorchCompileWrapper):
        is_named = backend.compiler_name in torch.compiler.list_backends(())
        options.update(backend.kwargs, backend=backend.compiler_name if is_named else backend.compiler_fn)
    else:
        options["backend"] = backend
    return functools.partial(torch.compile, **options), inner
