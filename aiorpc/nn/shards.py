"""Splitting a batch among replicas, and joining their outputs."""

from __future__ import annotations

import enum
import io
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any

import cloudpickle
import torch

from aiorpc.containers import children_of, with_children
from aiorpc.rref import RRef

_ATOMS = (type(None), int, float, complex, str, bytes, enum.Enum, torch.dtype, torch.device, torch.Size)


def leaves_of(value: Any) -> list[Any]:
    """What is inside the lists, tuples, mappings and dataclasses of `value`."""
    children = _children(value)
    return [value] if children is None else [leaf for each in children.values() for leaf in leaves_of(each)]


def tensors_of(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves_of(value) if isinstance(leaf, torch.Tensor)]


def map_tensors(fn: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """Visits the tensors in the order of `tensors_of`."""
    children = _children(value)
    if children is None:
        return fn(value) if isinstance(value, torch.Tensor) else value
    return with_children(value, {key: map_tensors(fn, child) for key, child in children.items()})


def with_tensors(value: Any, tensors: Sequence[torch.Tensor]) -> Any:
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), value)


def scatter(batch: Any, count: int, dim: int) -> tuple[list[Any], int]:
    """Returns `count` shards, and how many of them are real.

    Many models fail on an empty input, so a replica for which no row is left gets a copy of the first shard.
    """
    sizes = {tensor.shape[dim] for tensor in tensors_of(batch) if tensor.dim() > dim}
    if not sizes:
        raise ValueError(f"the arguments hold no tensor with a dimension {dim} to split")
    if len(sizes) > 1:
        raise ValueError(f"the tensors of a batch must agree in dimension {dim}, but have {sorted(sizes)}")
    if torch.is_grad_enabled():
        _refuse_hidden_gradients(batch)
    (rows,) = sizes
    real = max(min(rows, count), 1)
    each, extra = divmod(rows, real)

    def shard(rank: int) -> Any:
        start, length = rank * each + min(rank, extra), each + (rank < extra)
        parts: dict[int, torch.Tensor] = {}

        def part_of(tensor: torch.Tensor) -> torch.Tensor:
            if id(tensor) not in parts:
                part = tensor.narrow(dim, start, length) if tensor.dim() > dim else tensor
                # A view would take on the history of later in-place operations on the batch.
                parts[id(tensor)] = part.clone() if part.requires_grad else part
            return parts[id(tensor)]

        return map_tensors(part_of, batch)

    return [shard(rank if rank < real else 0) for rank in range(count)], real


def gather(outputs: Sequence[Any], dim: int) -> Any:
    """Concatenates tensors and stacks scalar ones. A plain value that differs between shards is a list."""
    first, children = outputs[0], [_children(each) for each in outputs]
    if all(isinstance(each, torch.Tensor) for each in outputs):
        return torch.cat(list(outputs), dim) if first.dim() > dim else torch.stack(list(outputs))
    if all(isinstance(each, _ATOMS) for each in outputs):
        return first if all(each == first for each in outputs) else list(outputs)
    keys = children[0]
    if any(type(each) is not type(first) for each in outputs):
        raise TypeError(f"the replicas returned {', '.join(type(each).__name__ for each in outputs)}")
    if keys is None:
        raise TypeError(
            f"cannot gather a {type(first).__name__}; return tensors and plain values, "
            "in lists, tuples, dicts or dataclasses"
        )
    alike = [each for each in children if each is not None and each.keys() == keys.keys()]
    if len(alike) < len(outputs):
        raise ValueError(f"the replicas returned a {type(first).__name__} with different keys or lengths")
    return with_children(first, {key: gather([each[key] for each in alike], dim) for key in keys})


def _children(value: Any) -> dict[Any, Any] | None:
    return None if isinstance(value, (torch.Tensor, *_ATOMS)) else children_of(value, MutableMapping)


def _refuse_hidden_gradients(batch: Any) -> None:
    for leaf in leaves_of(batch):
        if not isinstance(leaf, (torch.Tensor, *_ATOMS)):
            _GradientSearch(io.BytesIO()).dump(leaf)


class _GradientSearch(cloudpickle.Pickler):
    def persistent_id(self, obj: Any) -> int | None:
        if isinstance(obj, RRef):
            raise TypeError("no gradient could flow to an RRef in a batch; pass the result of its to_here()")
        if isinstance(obj, torch.Tensor) and obj.requires_grad:
            raise TypeError("a tensor that requires gradients must be in a list, tuple, dict or dataclass")
        return 0 if isinstance(obj, torch.Tensor) else None
