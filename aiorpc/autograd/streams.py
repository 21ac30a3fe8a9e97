"""Gradients for the items of a stream.

An item is sent at once, as a snapshot. Its last ref leads to blanks that have the history of its tensors. The
consumer fetches those like any other value, and gives their history back to the tensors.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from aiorpc import _torch
from aiorpc.autograd.nodes import guard_shared_memory
from aiorpc.autograd.passes import recording
from aiorpc.codec import Decoder, Encoded
from aiorpc.errors import ProtocolError
from aiorpc.protocol.handoff import RefRow
from aiorpc.protocol.message import Message
from aiorpc.protocol.owned import new_id, owned
from aiorpc.runtime.messages import has_history


def offer_history(encoded: Encoded, message: Message) -> None:
    """At the producer. As in a call's result, a module is a plain copy."""
    encoded.check_gradients()
    of_modules = set(map(id, encoded.module_parameters))
    if tensors := [each for each in encoded.differentiable if id(each) not in of_modules]:
        blanks = owned.create(new_id())
        blanks.resolve(_with_history(list(map(_blank, tensors)), tensors))
        message.refs = [*message.refs, RefRow(blanks, by_value=True, token=True)]


def take_history(decoder: Decoder, rows: Sequence[RefRow], refs: list[Any]) -> None:
    """At the consumer, before the item is built."""
    tensors, needy = decoder.table.tensors, decoder.differentiable_rows(module_parameters=False)
    if not has_history(rows):
        return
    blanks = refs[-1]
    if type(blanks) is not tuple or len(blanks) != len(needy):
        raise ProtocolError("the history of an item does not fit its tensors")
    for row, tensor in zip(needy, _with_history([tensors[row] for row in needy], blanks), strict=True):
        tensors[row] = tensor


def _blank(like: torch.Tensor) -> torch.Tensor:
    if like.layout is not torch.strided:
        return like.detach()
    return torch.zeros((), dtype=like.dtype, device=like.device).expand(like.shape)


def _with_history(values: list[torch.Tensor], sources: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    _pins = _torch.pin_accumulators(sources)
    with recording():
        return _Graft.apply(values, *sources)


class _Graft(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: list[torch.Tensor], *_sources: torch.Tensor) -> Any:
        ctx.set_materialize_grads(False)
        return guard_shared_memory(values)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Any:
        return None, *grads
