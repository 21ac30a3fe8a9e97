"""Splitting a batch into parts, and joining the parts' outputs."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from aiorpc import trees
from aiorpc.lowlevel import Ref
from aiorpc.utils.objects import everything_in

_ATOMS = (type(None), int, float, complex, str, bytes, enum.Enum, torch.dtype, torch.device, torch.Size)
_ARRAYS = (torch.Tensor, np.ndarray)


def tensors_of(value: Any) -> list[torch.Tensor]:
    return trees.leaves(value, torch.Tensor)


def map_tensors(fn: Callable[[torch.Tensor], Any], value: Any) -> Any:
    return trees.replace(value, fn, torch.Tensor)


def with_tensors(value: Any, tensors: Sequence[torch.Tensor]) -> Any:
    """`value` with `tensors` in place of `tensors_of(value)`."""
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), value)


def split(batch: Any, count: int, dim: int) -> list[Any]:
    """Splits a batch into `count` parts that differ by at most a row, or into fewer if the rows run out."""
    if len(spans := spans_of(batch, count, dim)) == 1:
        return [batch]
    return [part_of(batch, span, dim) for span in spans]


def part_of(batch: Any, span: range, dim: int) -> Any:
    return map_tensors(lambda tensor: _rows_of(tensor, dim, span.start, len(span)), batch)


def spans_of(batch: Any, count: int, dim: int) -> list[range]:
    """The rows of each part that `split` gives."""
    sizes = {tensor.shape[dim] for tensor in tensors_of(batch) if tensor.dim() > dim}
    if not sizes:
        raise ValueError(f"splitting a batch needs a tensor, and there is no tensor with a dimension {dim}")
    if (
        len(sizes := sizes - {1} or sizes) > 1
    ):  # A single row is broadcast, as transformers' position ids are.
        raise ValueError(f"the tensors of a batch differ in dimension {dim}: {sorted(sizes)}")
    (rows,) = sizes
    count = min(rows, count)
    if count <= 1:
        return [range(rows)]
    _refuse_hidden_rows(batch, rows)
    each, extra = divmod(rows, count)
    starts = [index * each + min(index, extra) for index in range(count + 1)]
    return list(map(range, starts, starts[1:]))


def _rows_of(tensor: torch.Tensor, dim: int, start: int, length: int) -> torch.Tensor:
    if tensor.dim() <= dim or tensor.shape[dim] == 1:
        return tensor
    if tensor.is_sparse:
        return tensor.index_select(dim, torch.arange(start, start + length, device=tensor.device))
    if tensor.layout is torch.jagged:
        return _jagged(tensor.unbind()[start : start + length])
    return tensor.narrow(dim, start, length)


def _jagged(rows: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.nested.as_nested_tensor(list(rows), layout=torch.jagged)


def _refuse_hidden_rows(value: Any, rows: int, above: tuple[int, ...] = ()) -> None:
    """Raises for data that cannot be split but may have something for each row. Every part would get all."""
    if isinstance(value, (torch.Tensor, *_ATOMS)) or id(value) in above:
        return
    if (children := trees.children(value)) is None:
        is_hiding = any(_may_have_rows(each, rows) for each in _data_in(value))
    elif _is_column(value, rows):
        raise TypeError(
            f"a {type(value).__name__} of {rows} values in a batch of {rows} rows may have one for each. "
            "Make it a tensor to have it split, or a dict to give every part all of it."
        )
    else:
        is_hiding = isinstance(value, PackedSequence) or any(
            _may_have_rows(each, rows) for each in _arrays_beside(value, children)
        )
        for child in children.values():
            _refuse_hidden_rows(child, rows, (*above, id(value)))
    if is_hiding:
        name = "ref that is passed by_value()" if isinstance(value, Ref) else type(value).__name__
        raise TypeError(
            f"cannot split a {name}, which may hold data for each of the batch's {rows} rows. Pass that as "
            "tensors, in a mapping, a dataclass or a registered pytree. What every part needs whole belongs "
            "in the model."
        )


def _is_column(value: Any, rows: int) -> bool:
    """Whether a sequence has a plain value for each row, as a `DataLoader` makes of what it cannot stack."""
    is_text = type(value) is tuple and all(isinstance(each, str | bytes) for each in value)
    is_sequence = is_text or isinstance(value, list)
    return is_sequence and len(value) == rows and not any(each.dim() for each in tensors_of(value))


def _data_in(value: Any) -> list[Any]:
    return everything_in(value, (*_ARRAYS, Ref, torch.nn.Module), in_globals=True)


def _arrays_beside(container: Any, children: dict[Any, Any]) -> list[Any]:
    """The arrays that a container holds other than by way of its children."""
    arrays = [each for each in _data_in(trees.constants(container)) if isinstance(each, _ARRAYS)]
    inside = {id(each) for each in _data_in(children)} if arrays else set()
    return [each for each in arrays if id(each) not in inside]


def _may_have_rows(item: Any, rows: int) -> bool:
    """Whether an object may have data for each row, also folded with heads or marked by boundaries."""
    if isinstance(item, _ARRAYS):
        is_nested = isinstance(item, torch.Tensor) and item.is_nested
        return is_nested or any(size and (size % rows == 0 or size == rows + 1) for size in item.shape)
    if isinstance(item, Ref):
        return item.__handle__.by_value
    return isinstance(item, list) and len(item) == rows


def join(outputs: Sequence[Any], dim: int, *, as_lists: bool = False) -> Any:
    """Concatenates tensors and stacks scalar ones, in whatever containers they come.

    A plain value that differs between the parts becomes a list. With `as_lists`, anything else but None does.
    """
    first = outputs[0]
    if all(isinstance(each, torch.Tensor) for each in outputs):
        if first.layout is torch.jagged:
            return _jagged([row for each in outputs for row in each.unbind()])
        return torch.cat(list(outputs), dim) if first.dim() > dim else torch.stack(list(outputs))
    tables = [None if isinstance(each, _ATOMS) else trees.children(each) for each in outputs]
    if as_lists and all(each is None for each in tables):
        return None if all(each is None for each in outputs) else list(outputs)
    if all(isinstance(each, _ATOMS) for each in outputs):
        return first if all(each == first for each in outputs) else list(outputs)
    if all(isinstance(each, np.ndarray) for each in outputs):
        return np.concatenate(outputs, dim) if first.ndim > dim else np.stack(outputs)
    if any(type(each) is not type(first) for each in outputs):
        kinds = ", ".join(type(each).__name__ for each in outputs)
        raise (ValueError if as_lists else TypeError)(f"the parts' outputs differ in structure: {kinds}")
    own = tables[0]
    if own is None or (
        len(outputs) > 1 and (isinstance(first, PackedSequence) or _arrays_beside(first, own))
    ):
        raise TypeError(
            f"cannot gather a {type(first).__name__}; return tensors and plain values, "
            "in lists, tuples, mappings, dataclasses or registered pytrees"
        )
    alike = [each for each in tables if each is not None and each.keys() == own.keys()]
    if len(alike) < len(outputs):
        raise ValueError(
            f"the parts' outputs differ in structure: a {type(first).__name__} has different keys or lengths"
        )
    joined = {key: join([each[key] for each in alike], dim, as_lists=as_lists) for key in own}
    return trees.with_children(first, joined)
