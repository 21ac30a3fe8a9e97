"""The accelerator as handlers meet it: which device is current for them, and whether it still works."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from aiorpc.lazy import imported, torch, torch_private
from aiorpc.v1 import exchange_pb2 as pb

# After these, every use of the device fails until the process ends.
_LASTING = re.compile(
    r"(CUDA|HIP) error: (device-side assert|an illegal (memory access|instruction)|misaligned address"
    r"|unspecified launch failure|uncorrectable|the launch timed out)"
)
_ABOUT_CUDA = re.compile("CUDA|CUBLAS|CUDNN|NCCL|HIP")


def current_index() -> int | None:
    """This thread's, or None while the accelerator has not been used."""
    device = torch_private.current_device_if_started() if imported("torch") else None
    return None if device is None else device.index


class Choice:
    """A worker's current device. torch has one for each thread, and handlers run on many."""

    def __init__(self, index: int | None) -> None:
        self.index = index

    @staticmethod
    def here() -> Choice | None:
        """None without an accelerator, so that handlers pay nothing."""
        return Choice(current_index()) if imported("torch") and torch_private.accelerator() else None

    @contextlib.contextmanager
    def around(self, subject: Any = None) -> Iterator[None]:
        """A module's methods get its device. What other code chooses lasts, as it would in one process."""
        own = _index_of(subject)
        with torch_private.on_device(self.index if own is None else own):
            before = current_index()
            yield
            if own is None and (after := current_index()) is not None and after != (before or 0):
                self.index = after


def _index_of(subject: Any) -> int | None:
    if not isinstance(subject, torch.nn.Module) or current_index() is None:
        return None
    device = torch_private.device_of_module(subject)
    return torch_private.index_on_accelerator(
        device or next((each.device for each in subject.parameters()), None)
    )


def shows_breakage(failure: pb.Failure) -> bool:
    """Whether a request's failure means that this process has lost its device."""
    is_ours = failure.type_module in ("builtins", "torch") and not failure.HasField("cause")
    is_from_torch = failure.type_name in ("RuntimeError", "AcceleratorError")
    if is_ours and is_from_torch and _LASTING.match(failure.message):
        return True
    if not _ABOUT_CUDA.search(failure.message) or not imported("torch") or not torch.cuda.is_initialized():
        return False
    try:
        for index in torch_private.started_gpus():
            torch.cuda.default_stream(index).query()
    except RuntimeError:
        return True
    return False
