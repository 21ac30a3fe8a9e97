"""Splitting a batch into parts, and joining the parts' outputs."""

from __future__ import annotations

import copy
import dataclasses
import enum
import functools
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from aiorpc import _torch
from aiorpc.containers import children_of, everything_in, with_children
from aiorpc.lowlevel import Ref

_ATOMS = (type(None), int, float, complex, str, bytes, enum.Enum, torch.dtype, torch.device, torch.Size)
_ARRAYS = (torch.Tensor, np.ndarray)


class _Container(NamedTuple):
    children: dict[Any, Any]
    rebuild: Callable[[dict[Any, Any]], Any]
    rest: Any = None  # What else it holds, which every copy gets as it is.


def _open(value: Any, above: tuple[int, ...] = ()) -> _Container | None:
    """None unless `value` is a mapping, a list, a tuple, a dataclass or a registered pytree.

    `above` has the ids of the containers that it is in, so that one which holds itself is opened once.
    """
    if isinstance(value, (*_ARRAYS, *_ATOMS)) or id(value) in above:
        return None
    children = children_of(value, Mapping)
    if children is None:
        if (parts := _torch.take_apart(value)) is None:
            return None
        items, context, rebuild = parts
        return _Container(dict(enumerate(items)), lambda new: rebuild(list(new.values())), context)
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return _Container(children, type(value), getattr(value, "__dict__", None))
    rest = getattr(value, "__dict__", None)
    if rest and dataclasses.is_dataclass(value):
        rest = {name: each for name, each in rest.items() if name not in children}
    return _Container(children, lambda new: _with_children(value, new), rest)


def _with_children(value: Any, children: dict[Any, Any]) -> Any:
    if isinstance(value, Mapping) and not isinstance(value, dict) and not hasattr(value, "__copy__"):
        value = copy.copy(value)  # The copy would share the dict that has the items.
        vars(value).update(
            {name: each.copy() for name, each in vars(value).items() if isinstance(each, dict)}
        )
    return with_children(value, children)


def leaves_of(value: Any, above: tuple[int, ...] = ()) -> list[Any]:
    container = _open(value, above)
    if container is None:
        return [value]
    return [leaf for child in container.children.values() for leaf in leaves_of(child, (*above, id(value)))]


def tensors_of(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves_of(value) if isinstance(leaf, torch.Tensor)]


def map_tensors(fn: Callable[[torch.Tensor], Any], value: Any, above: tuple[int, ...] = ()) -> Any:
    """Visits the tensors in the order of `tensors_of`. A container in which nothing changes is not copied."""
    container = _open(value, above)
    if container is None:
        return fn(value) if isinstance(value, torch.Tensor) else value
    changed = {key: map_tensors(fn, child, (*above, id(value))) for key, child in container.children.items()}
    is_same = all(changed[key] is child for key, child in container.children.items())
    return value if is_same else container.rebuild(changed)


def map_once(fn: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """Like `map_tensors`, but a tensor that appears twice stays one."""
    return map_tensors(functools.cache(fn), value)


def with_tensors(value: Any, tensors: Sequence[torch.Tensor]) -> Any:
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), value)


def split(batch: Any, count: int, dim: int) -> list[Any]:
    """Into `count` parts that differ by at most a row, or into fewer if the rows run out."""
    sizes = {tensor.shape[dim] for tensor in tensors_of(batch) if tensor.dim() > dim}
    if not sizes:
        raise ValueError(f"splitting a batch needs a tensor, and there is no tensor with a dimension {dim}")
    if len(sizes) > 1:
        raise ValueError(f"the tensors of a batch differ in dimension {dim}: {sorted(sizes)}")
    (rows,) = sizes
    count = min(rows, count)
    if count <= 1:
        return [batch]
    _refuse_hidden_rows(batch, rows)
    each, extra = divmod(rows, count)

    def part(index: int) -> Any:
        start, length = index * each + min(index, extra), each + (index < extra)
        return map_once(lambda tensor: _rows_of(tensor, dim, start, length), batch)

    return [part(index) for index in range(count)]


def _rows_of(tensor: torch.Tensor, dim: int, start: int, length: int) -> torch.Tensor:
    if tensor.dim() <= dim:
        return tensor
    if tensor.is_sparse:
        return tensor.index_select(dim, torch.arange(start, start + length, device=tensor.device))
    if tensor.layout is torch.jagged:
        return _jagged(tensor.unbind()[start : start + length])
    return tensor.narrow(dim, start, length)


def _jagged(rows: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.nested.as_nested_tensor(list(rows), layout=torch.jagged)


def _refuse_hidden_rows(value: Any, rows: int, above: tuple[int, ...] = ()) -> None:
    """What is not split goes to every part. If it has something for each row, the results would be wrong."""
    if isinstance(value, (torch.Tensor, *_ATOMS)):
        return
    container = _open(value, above)
    if container is None:
        is_hiding = any(_may_have_rows(each, rows) for each in _data_in(value))
    elif _is_column(value, rows):
        raise TypeError(
            f"a {type(value).__name__} of {rows} values in a batch of {rows} rows may have one for each. "
            "Make it a tensor to have it split, or a dict to give every part all of it."
        )
    else:
        is_hiding = isinstance(value, PackedSequence) or any(
            _may_have_rows(each, rows) for each in _arrays_beside(container)
        )
        for child in container.children.values():
            _refuse_hidden_rows(child, rows, (*above, id(value)))
    if is_hiding:
        name = "ref that is passed by_value()" if isinstance(value, Ref) else type(value).__name__
        raise TypeError(
            f"cannot split a {name}, which may hold data for each of the batch's {rows} rows. Pass that as "
            "tensors, in a mapping, a dataclass or a registered pytree. What every part needs whole belongs "
            "in the model."
        )


def _is_column(value: Any, rows: int) -> bool:
    """A `DataLoader` collates what it cannot stack into a list, or text into a tuple."""
    is_text = type(value) is tuple and all(isinstance(each, str | bytes) for each in value)
    is_sequence = is_text or isinstance(value, list)
    return is_sequence and len(value) == rows and not any(each.dim() for each in tensors_of(value))


def _data_in(value: Any) -> Iterator[Any]:
    return everything_in(value, (*_ARRAYS, Ref, torch.nn.Module), in_globals=True)


def _arrays_beside(container: _Container) -> list[Any]:
    """Those that it holds other than by way of its children."""
    arrays = [each for each in _data_in(container.rest) if isinstance(each, _ARRAYS)]
    inside = {id(each) for each in _data_in(container.children)} if arrays else set()
    return [each for each in arrays if id(each) not in inside]


def _may_have_rows(item: Any, rows: int) -> bool:
    """Rows may be folded together with heads, or be marked by their boundaries."""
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
    first, containers = outputs[0], [_open(each) for each in outputs]
    if all(isinstance(each, torch.Tensor) for each in outputs):
        if first.layout is torch.jagged:
            return _jagged([row for each in outputs for row in each.unbind()])
        return torch.cat(list(outputs), dim) if first.dim() > dim else torch.stack(list(outputs))
    if as_lists and not any(containers):
        return None if all(each is None for each in outputs) else list(outputs)
    if all(isinstance(each, _ATOMS) for each in outputs):
        return first if all(each == first for each in outputs) else list(outputs)
    if all(isinstance(each, np.ndarray) for each in outputs):
        return np.concatenate(outputs, dim) if first.ndim > dim else np.stack(outputs)
    if any(type(each) is not type(first) for each in outputs):
        kinds = ", ".join(type(each).__name__ for each in outputs)
        raise (ValueError if as_lists else TypeError)(f"the parts' outputs differ in structure: {kinds}")
    model = containers[0]
    if model is None or (len(outputs) > 1 and (isinstance(first, PackedSequence) or _arrays_beside(model))):
        raise TypeError(
            f"cannot gather a {type(first).__name__}; return tensors and plain values, "
            "in lists, tuples, mappings, dataclasses or registered pytrees"
        )
    alike = [each.children for each in containers if each and each.children.keys() == model.children.keys()]
    if len(alike) < len(outputs):
        raise ValueError(
            f"the parts' outputs differ in structure: a {type(first).__name__} has different keys or lengths"
        )
    return model.rebuild(
        {key: join([each[key] for each in alike], dim, as_lists=as_lists) for key in model.children}
    )
