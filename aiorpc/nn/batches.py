"""Splitting a batch into parts, and joining the parts' outputs."""

from __future__ import annotations

import copy
import enum
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from aiorpc import _torch
from aiorpc.containers import children_of, everything_in, with_children
from aiorpc.runtime.message import Handle

_ATOMS = (type(None), int, float, complex, str, bytes, enum.Enum, torch.dtype, torch.device, torch.Size)
_ARRAYS = (torch.Tensor, np.ndarray)


class _Container(NamedTuple):
    children: dict[Any, Any]
    rebuild: Callable[[dict[Any, Any]], Any]
    rest: Any = None  # What else it holds, which every copy gets as it is.


def _open(value: Any) -> _Container | None:
    """None unless `value` is a mapping, a list, a tuple, a dataclass or a registered pytree."""
    if isinstance(value, (*_ARRAYS, *_ATOMS)):
        return None
    children = children_of(value, Mapping)
    if children is None:
        if (parts := _torch.take_apart(value)) is None:
            return None
        items, context, rebuild = parts
        return _Container(dict(enumerate(items)), lambda new: rebuild(list(new.values())), context)
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return _Container(children, type(value), getattr(value, "__dict__", None))
    rest = getattr(value, "__dict__", None) if isinstance(value, Mapping | list | tuple) else None
    return _Container(children, lambda new: _with_children(value, new), rest)


def _with_children(value: Any, children: dict[Any, Any]) -> Any:
    if isinstance(value, Mapping) and not isinstance(value, dict) and not hasattr(value, "__copy__"):
        value = copy.copy(value)  # The copy would share the dict that has the items.
        vars(value).update(
            {name: each.copy() for name, each in vars(value).items() if isinstance(each, dict)}
        )
    return with_children(value, children)


def leaves_of(value: Any) -> list[Any]:
    container = _open(value)
    if container is None:
        return [value]
    return [leaf for child in container.children.values() for leaf in leaves_of(child)]


def tensors_of(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves_of(value) if isinstance(leaf, torch.Tensor)]


def map_tensors(fn: Callable[[Any], Any], value: Any, kinds: Any = torch.Tensor) -> Any:
    """Visits the tensors in the order of `tensors_of`. A container in which nothing changes is not copied."""
    container = _open(value)
    if container is None:
        return fn(value) if isinstance(value, kinds) else value
    changed = {key: map_tensors(fn, child, kinds) for key, child in container.children.items()}
    is_same = all(changed[key] is child for key, child in container.children.items())
    return value if is_same else container.rebuild(changed)


def map_once(fn: Callable[[Any], Any], value: Any, kinds: Any = torch.Tensor) -> Any:
    """Like `map_tensors`, but a tensor that appears twice stays one."""
    done: dict[int, tuple[Any, Any]] = {}

    def once(tensor: Any) -> Any:
        if id(tensor) not in done:
            done[id(tensor)] = tensor, fn(tensor)
        return done[id(tensor)][1]

    return map_tensors(once, value, kinds)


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
    _refuse_hidden_rows(batch, rows, dim)
    each, extra = divmod(rows, count)

    def part(index: int) -> Any:
        start, length = index * each + min(index, extra), each + (index < extra)
        return map_once(lambda array: _rows_of(array, dim, start, length, rows), batch, _ARRAYS)

    return [part(index) for index in range(count)]


def _has_rows(array: Any, dim: int, rows: int) -> bool:
    return array.ndim > dim and array.shape[dim] == rows


def _rows_of(array: Any, dim: int, start: int, length: int, rows: int) -> Any:
    if not _has_rows(array, dim, rows):
        return array
    if isinstance(array, np.ndarray):
        return array.take(range(start, start + length), dim)
    if array.is_sparse:
        return array.index_select(dim, torch.arange(start, start + length, device=array.device))
    if array.layout is torch.jagged:
        return torch.nested.as_nested_tensor(
            list(array.unbind()[start : start + length]), layout=torch.jagged
        )
    return array.narrow(dim, start, length)


def _refuse_hidden_rows(value: Any, rows: int, dim: int) -> None:
    """What is not split goes to every part. If it has something for each row, the results would be wrong."""
    if isinstance(value, (torch.Tensor, *_ATOMS)):
        return
    container = _open(value)
    if isinstance(value, np.ndarray):
        is_hiding = not _has_rows(value, dim, rows) and _may_have_rows(value, rows)
    elif container is None:
        is_hiding = any(_may_have_rows(each, rows) for each in _data_in(value))
    elif isinstance(value, list) and len(value) == rows and not _is_split(value, dim, rows):
        raise TypeError(
            f"a list of {rows} values in a batch of {rows} rows may have one for each. Make it a tensor or a "
            "NumPy array to have it split, or a tuple to give every part all of it."
        )
    else:
        seen = {id(leaf) for leaf in leaves_of(value)} if container.rest is not None else set()
        rest = (
            each for each in _data_in(container.rest) if isinstance(each, _ARRAYS) and id(each) not in seen
        )
        is_hiding = isinstance(value, PackedSequence) or any(_may_have_rows(each, rows) for each in rest)
        for child in container.children.values():
            _refuse_hidden_rows(child, rows, dim)
    if is_hiding:
        name = "ref that is passed by_value()" if isinstance(value, Handle) else type(value).__name__
        raise TypeError(
            f"cannot split a {name}, which may hold data for each of the batch's {rows} rows. Pass that as "
            "tensors, in a mapping, a dataclass or a registered pytree. What every part needs whole belongs "
            "in the model."
        )


def _is_split(value: Any, dim: int, rows: int) -> bool:
    return any(isinstance(leaf, _ARRAYS) and _has_rows(leaf, dim, rows) for leaf in leaves_of(value))


def _data_in(value: Any) -> Any:
    return everything_in(value, (*_ARRAYS, Handle, torch.nn.Module))


def _may_have_rows(item: Any, rows: int) -> bool:
    """Rows may be folded together with heads, or be marked by their boundaries."""
    if isinstance(item, _ARRAYS):
        is_nested = isinstance(item, torch.Tensor) and item.is_nested
        return is_nested or any(size and (size % rows == 0 or size == rows + 1) for size in item.shape)
    if isinstance(item, Handle):
        return item._by_value
    return isinstance(item, list) and len(item) == rows


def join(outputs: Sequence[Any], dim: int, *, as_lists: bool = False) -> Any:
    """Concatenates tensors and stacks scalar ones, in whatever containers they come.

    A plain value that differs between the parts becomes a list. With `as_lists`, anything else but None does.
    """
    first, containers = outputs[0], [_open(each) for each in outputs]
    if all(isinstance(each, torch.Tensor) for each in outputs):
        if first.layout is torch.jagged:
            return torch.nested.as_nested_tensor(
                [row for each in outputs for row in each.unbind()], layout=torch.jagged
            )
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
    if model is None or (len(outputs) > 1 and _hides_tensors(first, model)):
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


def _hides_tensors(value: Any, container: _Container) -> bool:
    seen = (
        {id(leaf) for leaf in everything_in(container.children, torch.Tensor)}
        if container.rest is not None
        else set()
    )
    rest = (each for each in _data_in(container.rest) if isinstance(each, torch.Tensor))
    return isinstance(value, PackedSequence) or any(id(each) not in seen for each in rest)
