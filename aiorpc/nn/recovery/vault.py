"""A worker's store of snapshots: its own tensors and its neighbour's, in host memory, under random keys."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from aiorpc import autograd
from aiorpc.lowlevel import watching
from aiorpc.nn.recovery import tensors
from aiorpc.nn.splitting import stand_ins

Key = bytes
Look = Callable[[bool], Callable[[], bool]]  # See `Vault.watch`.

_writes = 0  # Those that no version counts.


class Kept(NamedTuple):
    """A tensor's copy, as the caller knows it."""

    key: Key
    size: int
    device: str
    strides: tuple[int, ...] | None  # A transport may not keep them.


class Row(NamedTuple):
    values: Kept
    grad: Kept | None
    requires_grad: bool


def kept_in(rows: Sequence[Row]) -> Iterator[Kept]:
    return (each for row in rows for each in (row.values, row.grad) if each is not None)


class Vault:
    def __init__(self) -> None:
        self._tensors: dict[Key, torch.Tensor] = {}
        # By a snapshot's number and a site, what restores the site's objects in this process.
        self.notes: dict[tuple[int, bytes], Any] = {}
        self._watched: dict[bytes, Look] = {}
        self._gap = b""
        self._checks: dict[bool, list[Callable[[], bool]]] = {}
        self._writes = _writes
        self._name = os.urandom(watching.NAME_BYTES)
        watching.watchers[self._name] = self

    def name(self) -> bytes:
        return self._name

    def keep(self, tensor: torch.Tensor, earlier: Kept | None = None) -> Kept:
        before = self._tensors.get(earlier.key) if earlier else None
        copy = tensors.copy_of(tensor, before)
        key = earlier.key if earlier and copy is before else os.urandom(12)
        self._tensors[key] = copy
        strides = copy.stride() if copy.layout is torch.strided else None
        return Kept(key, copy.numel() * copy.element_size(), str(tensor.device), strides)

    def get(self, kept: Kept) -> torch.Tensor:
        tensor = self._tensors[kept.key]
        if kept.strides is None or tensor.stride() == kept.strides:
            return tensor
        return torch.empty_strided(tensor.shape, kept.strides, dtype=tensor.dtype).copy_(tensor)

    def keep_rows(self, live: Sequence[torch.Tensor], earlier: Sequence[Row]) -> list[Row]:
        with autograd.updating():
            return [
                Row(
                    self.keep(each, earlier[at].values if at < len(earlier) else None),
                    self.keep(each.grad) if each.is_leaf and each.grad is not None else None,
                    each.requires_grad,
                )
                for at, each in enumerate(live)
            ]

    def values_of(self, row: Row) -> tuple[torch.Tensor, torch.Tensor | None, bool]:
        return self.get(row.values), row.grad and self.get(row.grad), row.requires_grad

    def put_back(self, live: Sequence[torch.Tensor], rows: Sequence[Row]) -> None:
        with tensors.writing(live):
            for tensor, row in zip(live, rows, strict=True):
                if tensors.is_state(tensor):
                    tensors.put_back(tensor, *self.values_of(row))

    def select(self, keys: Sequence[Key]) -> list[torch.Tensor]:
        return [self._tensors[each] for each in keys]

    def take(self, keys: Sequence[Key], values: Sequence[torch.Tensor]) -> None:
        """Copies them, so that they do not keep a transport's buffer."""
        self._tensors.update(zip(keys, map(torch.Tensor.clone, values), strict=True))

    def keep_only(self, keys: Collection[Key], number: int) -> None:
        self._tensors = {key: self._tensors[key] for key in keys}
        self.notes = {key: note for key, note in self.notes.items() if key[0] == number}

    def watch(self, site: bytes, look: Look) -> None:
        """`look` is told whether to read the weights, and returns what says whether the site has changed."""
        self._watched[site] = look

    def look(self, question: bytes) -> Callable[[], bool]:
        """The question names a gap between two steps, and its last byte says whether to read the weights."""
        gap, reads_weights = question[:-1], bool(question[-1])
        if gap != self._gap:
            self._gap, self._checks, self._writes = gap, {}, _writes
        checks, writes = self._checks, self._writes
        for level in {False, reads_weights} - checks.keys():
            checks[level] = [look(level) for look in list(self._watched.values())]

        def differs() -> bool:
            if reads_weights and any(check() for check in checks[True]):
                self._writes = -1  # For good, since a later call may not look as closely.
            return writes != _writes or self._writes < 0 or any(check() for check in checks[False])

        return differs


def looking_at(live: Callable[[], Sequence[torch.Tensor]], more: Callable[[], Hashable] = tuple) -> Look:
    def look(reads_weights: bool) -> Callable[[], bool]:
        def marks() -> tuple[list[Hashable], list[bool]]:
            now = live()
            values = [tensors.mark_of(each, reads_weights=reads_weights) for each in now]
            return [*values, more()], [each.requires_grad for each in now]

        values, flags = marks()

        def differs() -> bool:
            now = marks()
            if now[0] != values:
                values.clear()  # For good: a new gradient may come to have an old one's mark.
            return now != (values, flags)

        return differs

    return look


def _count_write(*_: object) -> None:
    global _writes
    _writes += 1


autograd.before_updates.append(_count_write)
stand_ins.after_writes.append(_count_write)
