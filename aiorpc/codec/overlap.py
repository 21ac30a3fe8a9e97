"""Finds the tensors of a message that share memory.

Those keep their distances, with zeros in between. A lazily conjugated or negated view, a tensor that is not
dense, and an array that is not in C order arrive as separate copies.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import TypeVar

import numpy as np

from aiorpc.codec.memory import Buffer
from aiorpc.codec.specs import span_of
from aiorpc.lazy import torch

T = TypeVar("T")

# A tensor's first byte, the byte after its last, and its row.
Extent = tuple[int, int, int]

_MAX_WORK = 10_000
_MAX_COMPARED = 512


def overlapping_groups(extents: list[Extent], tensors: list[torch.Tensor]) -> list[list[Extent]]:
    """Each set of two or more extents that have to arrive in one buffer."""
    extents.sort()
    last_end = 0
    for start, end, _ in extents:
        if start < last_end:
            return [group for cluster, reach in _runs(extents) for group in _split(cluster, reach, tensors)]
        last_end = end
    return []


def any_overlaps(
    starts: np.ndarray, ends: np.ndarray, other_starts: np.ndarray, other_ends: np.ndarray
) -> bool:
    """Whether one of the first ranges reaches into another, or into one of the second."""
    order = np.argsort(starts)
    starts, ends = starts[order], ends[order]
    touched = np.searchsorted(starts, other_ends) - np.searchsorted(ends, other_starts, "right")
    return bool((starts[1:] < ends[:-1]).any() or (touched > 0).any())


def _runs(ranges: list[tuple[int, int, T]]) -> Iterator[tuple[list[tuple[int, int, T]], int]]:
    """Each run of two or more sorted ranges that reach into one another, and where it ends."""
    first, reach = 0, 0
    for index, (start, end, _) in enumerate(ranges):
        if start >= reach:
            if index - first > 1:
                yield ranges[first:index], reach
            first = index
        if end > reach:
            reach = end
    if len(ranges) - first > 1:
        yield ranges[first:], reach


def _split(cluster: list[Extent], reach: int, tensors: list[torch.Tensor]) -> Iterator[list[Extent]]:
    """Two columns of a matrix interleave without touching, and must not drag the matrix along."""
    own_bytes = sum(min(tensors[row].nbytes, end - start) for start, end, row in cluster)
    if reach - cluster[0][0] <= own_bytes:
        yield cluster
    elif len(cluster) <= _MAX_COMPARED:
        yield from _compare_pairs(cluster, tensors)
    else:
        # Too many pairs. Tensors that keep to different columns of the rows cannot touch, though.
        row_bytes = max(
            max(tensors[row].stride(), default=1) * tensors[row].element_size() for *_, row in cluster
        )
        columns = sorted(
            (*_columns(each, tensors[each[2]], cluster[0][0], row_bytes or 1), each) for each in cluster
        )
        fit = all(end <= row_bytes for _, end, _ in columns)
        for run, _ in _runs(columns) if fit else [(columns, 0)]:
            yield sorted(extent for *_, extent in run)


def _columns(extent: Extent, tensor: torch.Tensor, origin: int, row_bytes: int) -> tuple[int, int]:
    """The bytes that the tensor keeps to, if memory is cut into rows from `origin` on."""
    size = tensor.element_size()
    first = (extent[0] - origin) % row_bytes
    steps = [stride * size % row_bytes for stride in tensor.stride()]
    return first, first + span_of(tensor.shape, steps) - 1 + size


def _compare_pairs(cluster: list[Extent], tensors: list[torch.Tensor]) -> Iterator[list[Extent]]:
    shadows = {extent: _shadow(extent, tensors[extent[2]]) for extent in cluster}
    group_of = {extent: [extent] for extent in cluster}
    for one, other in itertools.combinations(cluster, 2):
        if group_of[one] is not group_of[other] and _touch(shadows[one], shadows[other]):
            merged = group_of[one] + group_of[other]
            group_of.update(dict.fromkeys(merged, merged))
    for extent, group in group_of.items():
        if len(group) > 1 and extent == group[0]:
            yield sorted(group)


def _shadow(extent: Extent, tensor: torch.Tensor) -> np.ndarray:
    """An array with the tensor's addresses. It is never read, so they may be a GPU's."""
    start, end, _ = extent
    size = tensor.element_size()
    memory = np.asarray(Buffer(start, end - start, None))
    return np.ndarray(
        tuple(tensor.shape), f"V{size}", memory, strides=[step * size for step in tensor.stride()]
    )


def _touch(one: np.ndarray, other: np.ndarray) -> bool:
    try:
        return bool(np.shares_memory(one, other, max_work=_MAX_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
