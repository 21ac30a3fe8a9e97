"""Gives a pipeline's `loss_fn` the changes that its copy on the last stage has made to its own state."""

from __future__ import annotations

import functools
import types
from typing import Any

import torch

from aiorpc import _torch
from aiorpc.nn import packets
from aiorpc.nn.splitting.snapshots import Snapshot, follow


class Copy:
    """On the last stage, for all microbatches of one step."""

    def __init__(self, loss_fn: Any) -> None:
        self.loss_fn = loss_fn
        self._snapshot = Snapshot([[loss_fn]], is_weight)

    def changes(self) -> packets.Packet | None:
        if not (changes := self._snapshot.changes()):
            return None
        data, leaves = _ByPath(self._snapshot).pack(changes)
        return data, [each.detach() if isinstance(each, torch.Tensor) else each for each in leaves]


class Original:
    """At the caller."""

    def __init__(self, loss_fn: Any) -> None:
        self._loss_fn, self._as_sent = loss_fn, _state_of(loss_fn)

    def take(self, changes: packets.Packet) -> None:
        if _state_of(self._loss_fn) != self._as_sent:
            raise RuntimeError(
                "loss_fn changes its own state, which has also changed here since this forward_backward() "
                "was called. Await each call before the next, or compute the loss in the last stage."
            )
        for change in packets.unpack(changes, functools.partial(follow, [[self._loss_fn]])):
            change.apply()


def is_weight(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad


class _ByPath(packets.Packer):
    """Names what the caller has too."""

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__()
        self._snapshot = snapshot

    def persistent_id(self, obj: Any) -> Any:
        return self._snapshot.path_of(obj)


class _WithoutCode(packets.Packer):
    def name_of(self, obj: Any) -> Any:
        """The bytes of code depend on reference counts."""
        return "code" if type(obj) is types.CodeType else None


def _state_of(loss_fn: Any) -> list[Any]:
    data, leaves = _WithoutCode().pack(loss_fn)
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and not leaf.is_inference()]
    # A generator's state is a new tensor of bytes each time.
    return [data, *(each.tolist() if _is_bytes(each) else _torch.version(each) for each in tensors)]


def _is_bytes(tensor: torch.Tensor) -> bool:
    return tensor.dtype is torch.uint8 and tensor.is_cpu and tensor.dim() == 1
