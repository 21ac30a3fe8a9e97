"""The codec's settings, and the wrappers that it treats specially."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any

from aiorpc.codec.memory import Buffer
from aiorpc.errors import SerializationError
from aiorpc.lazy import is_tensor, torch
from aiorpc.limits import Limits
from aiorpc.utils import collector


@dataclasses.dataclass(frozen=True)
class Options:
    """How values are written for, or read from, one other process."""

    allow_code: bool = False
    """Whether the receiver unpickles."""
    limits: Limits = dataclasses.field(default_factory=Limits)
    device_map: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The sender's devices, mapped to the receiver's."""
    allocate: Callable[[int], Buffer] = Buffer.allocate
    large: int = 64 << 10
    """From this size, data gets a buffer of its own, which the receiver uses without a copy."""
    shares_main: bool = False
    """Whether the receiver runs the same script, so that what `__main__` defines travels by name."""
    keeps_strides: bool = False
    """Whether a view with small gaps keeps its strides, as in torch RPC. The gaps arrive as zeros."""
    reads_columns: bool = False
    """Whether the receiver knows `NODE_COLUMN`."""
    has_class: Callable[[type], bool] | None = None
    """Tells whether the receiver has the original of a class that it has sent."""


class Encoded:
    """A snapshot of a value. Its buffers are complete once the `downloads` have run."""

    payload = b""
    size = 0
    buffers: Sequence[Buffer] = ()
    rows: Sequence[Any] = ()  # The tensors, arrays and bytes of its table.
    downloads: Sequence[Any] = ()
    module_parameters: Sequence[torch.Tensor] = ()  # Those of `differentiable` that belong to modules.
    has_nested_gradient = has_columns = False
    definitions: Sequence[Any] = ()  # The functions and classes that it names, for the receiver to keep.
    memo: Any = None  # If it has definitions, its pickler's.
    kept_refs: Sequence[Any] = ()  # Those that the definitions reach.

    def __init__(self) -> None:
        self.refs: list[Any] = []
        self.differentiable: list[torch.Tensor] = []  # What requires gradients, in the order of the rows.

    def has_pickled_any(self, ids: Set[int]) -> bool:
        with collector.Pause():
            return self.memo is not None and not self.memo.copy().keys().isdisjoint(ids)

    def check_gradients(self) -> None:
        if self.has_nested_gradient:
            raise SerializationError(
                "gradients cannot flow through a strided nested tensor; use torch.jagged, or detach it"
            )


class Reference:
    """Travels in the envelope's ref table. What it means is for the layers above."""

    __slots__ = ()

    __handle__: Any  # It is replaced when the ref is released.


class Borrowed:
    """What `borrow` returns."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor


def borrow(tensor: torch.Tensor) -> Borrowed:
    """Marks a tensor to be sent without a snapshot. Leave it unchanged until the call has ended."""
    if not is_tensor(tensor):
        raise TypeError(f"borrow() takes a tensor, not {type(tensor).__name__}")
    return Borrowed(tensor)
