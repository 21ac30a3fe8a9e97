"""A device's streams other than its default one, which is where aiorpc's threads queue their work."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from aiorpc.lazy import imported, torch, torch_private

T = TypeVar("T")

Streams = Sequence[Any]


def current() -> Streams:
    """Those that this thread has chosen, at most one for each device."""
    device = torch_private.current_device_if_started() if imported("torch") else None
    if device is None or not hasattr(module := torch.get_device_module(device), "default_stream"):
        return ()
    indices = range(torch.accelerator.device_count())
    return [module.current_stream(at) for at in indices if torch.accelerator.current_stream(at).stream_id]


def bind(streams: Streams, work: Callable[[], T]) -> Callable[[], T]:
    """`work`, as it would run on the thread that chose `streams`."""
    if not streams:
        return work

    def run() -> T:
        with contextlib.ExitStack() as stack:
            for stream in streams:
                # Or leaving the stream would select device 0, and so start it up.
                stack.enter_context(torch_private.on_device(stream.device.index))
                stack.enter_context(torch.get_device_module(stream.device).stream(stream))
            return work()

    return run


def hand_over(streams: Streams) -> None:
    """Other threads are about to use this one's tensors, so their work has to follow what is queued."""
    for stream in streams:
        _default_beside(stream).wait_stream(stream)


def take_back(streams: Streams) -> None:
    """The reverse, once those threads have queued their work."""
    for stream in streams:
        stream.wait_stream(_default_beside(stream))


def keep_for_this_stream(tensors: Sequence[Any]) -> None:
    """Their memory is not reused, by the stream that made them, until this one is through with it."""
    for tensor in tensors:
        if tensor is not None and tensor.is_cuda and tensor.layout is torch.strided:
            tensor.record_stream(torch.cuda.current_stream(tensor.device))


def _default_beside(stream: Any) -> Any:
    return torch.get_device_module(stream.device).default_stream(stream.device)
