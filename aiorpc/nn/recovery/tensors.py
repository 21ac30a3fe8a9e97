"""Copies a tensor to host memory and back, and notices whether it has been written to."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from typing import TypeGuard

import torch

from aiorpc import _torch, autograd
from aiorpc._torch import modules as insides
from aiorpc.nn.splitting.contents import overwrite
from aiorpc.scripting import digests

_SMALL = 1 << 16


def is_state(value: object) -> TypeGuard[torch.Tensor]:
    """Whether it is a tensor with values in this process, and not a result that a graph has made."""
    if not isinstance(value, torch.Tensor) or not insides.has_data(value):
        return False
    return value.is_leaf and not torch.nn.parameter.is_lazy(value) and not value.is_inference()


def copy_of(tensor: torch.Tensor, earlier: torch.Tensor | None = None) -> torch.Tensor:
    """In host memory. For one that is not trained, it is the `earlier` copy if that is still equal."""
    if earlier is not None and not tensor.requires_grad and _are_equal(tensor, earlier):
        return earlier
    return tensor.detach().to(_torch.CPU, copy=True)


@contextlib.contextmanager
def writing(tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    """Waits for the passes that are under way, and spares state dicts that are yet to be fetched."""
    with autograd.updating():
        autograd.preserve(tensors, 0)
        yield


def put_back(
    tensor: torch.Tensor, values: torch.Tensor, grad: torch.Tensor | None, requires_grad: bool
) -> None:
    _torch.drop_gradient(tensor)
    if not _are_equal(tensor, values):
        insides.forget_gradient_shape(tensor, values)
        overwrite(tensor, values if _are_alike(tensor, values) else values.clone())
    tensor.requires_grad_(requires_grad)
    if grad is not None:
        tensor.grad = grad.to(tensor.device, copy=True)


def mark_of(tensor: torch.Tensor, *, reads_weights: bool) -> Hashable:
    """Differs after a write. Batch norm's, and those through `.data`, show only in the values."""
    grad = tensor.grad if tensor.is_leaf else None
    reads = reads_weights if isinstance(tensor, torch.nn.Parameter) else tensor.numel() <= _SMALL
    return _place_of(tensor), grad is None or _place_of(grad), reads and checksum(tensor)


def checksum(tensor: torch.Tensor) -> Hashable:
    tensor = tensor.detach()
    if tensor.layout is not torch.strided or tensor.is_quantized or not tensor.numel():
        return None
    if not tensor.is_cpu:
        return repr(tensor.sum().item())
    return tuple(digests.of_data(tensor.resolve_conj().resolve_neg().contiguous()))


def _place_of(tensor: torch.Tensor) -> Hashable:
    return _torch.storage_of(tensor), tensor.is_inference() or _torch.version(tensor)


def _are_alike(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    return (tensor.shape, tensor.dtype) == (other.shape, other.dtype)


def _are_equal(tensor: torch.Tensor, copy: torch.Tensor) -> bool:
    is_dense = tensor.layout is copy.layout is torch.strided
    return is_dense and _are_alike(tensor, copy) and torch.equal(tensor.detach().cpu(), copy)
