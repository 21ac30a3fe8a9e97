"""`torch.compile`: what it was asked for, and where it must not look."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch


def keep_out_of(*entrances: Any) -> None:
    """Makes these functions, and the methods of these classes, breaks in a compiled graph.

    Unlike `torch.compiler.disable`, it adds no wrapper to each call, and does not import the compiler.
    """
    frames = torch._C._dynamo.eval_frame
    skip_all = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for entrance in entrances:
        for member in vars(entrance).values() if isinstance(entrance, type) else [entrance]:
            if inspect.isfunction(function := getattr(member, "fget", member)):
                vars(function)["_torchdynamo_disable"] = True
                frames.set_code_exec_strategy(function.__code__, skip_all)


def recipe(function: Any) -> tuple[Callable[..., Any], Any] | None:
    """If the compiler wrapped this function: what wraps one alike, and the function inside."""
    if getattr(function, "_torchdynamo_wrapper_id", None) != id(function):
        return None
    inner = function._torchdynamo_orig_callable
    if getattr(function, "_torchdynamo_disable", False):
        recursive = getattr(function, "_torchdynamo_disable_recursive", True)
        return functools.partial(torch.compiler.disable, recursive=recursive), inner
    context = inspect.getclosurevars(function).nonlocals["self"]
    backend = context.callback
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    options = {"fullgraph": context.fullgraph, "dynamic": context._dynamic}
    if isinstance(backend, torch._TorchCompileInductorWrapper):
        options["options"] = backend.config
    elif isinstance(backend, torch._TorchCompileWrapper):
        is_named = backend.compiler_name in torch.compiler.list_backends(())
        options.update(backend.kwargs, backend=backend.compiler_name if is_named else backend.compiler_fn)
    else:
        options["backend"] = backend
    return functools.partial(torch.compile, **options), inner
