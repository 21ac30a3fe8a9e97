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


class Use:
    """One handler's current device. A `with` block around an `await` or a `yield` is its own business."""

    def __init__(self, choice: Choice, subject: Any = None) -> None:
        """A module's methods get its device."""
        own, self._is_in_step = _index_of(subject), False
        self._choice = choice if own is None else None
        self._first = self._index = choice.index if own is None else own

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        if self._index is None and current_index() is not None:
            self._index = 0
        with torch_private.on_device(self._index):
            self._is_in_step = True
            try:
                yield
            finally:
                self._index, self._is_in_step = current_index(), False

    def make_lasting(self) -> None:
        """What it has chosen by its end is for later handlers too, as it would be in one process."""
        index = current_index() if self._is_in_step else self._index
        if self._choice is not None and (index or 0) != (self._first or 0):
            self._choice.index = index


def _index_of(subject: Any) -> int | None:
    if not isinstance(subject, torch.nn.Module) or current_index() is None:
        return None
    device = torch_private.device_of_module(subject)
    return torch_private.index_on_accelerator(
        device or next((each.device for each in subject.parameters()), None)
    )


def shows_breakage(failure: pb.Failure) -> bool:
    """Whether a request's failure means that this process has lost its device."""
    if not _ABOUT_CUDA.search(failure.message) or not imported("torch"):
        return False
    if not torch.cuda.is_initialized():  # Another accelerator, which cannot be asked.
        is_torchs = (failure.type_module, failure.type_name) == ("torch", "AcceleratorError")
        return is_torchs and not failure.HasField("cause") and bool(_LASTING.match(failure.message))
    try:
        for index in torch_private.started_gpus():
            torch.cuda.default_stream(index).query()
    except RuntimeError as error:  # It also fails while a graph is being captured.
        return bool(_LASTING.match(str(error)))
    return False
