"""Notices a forward's writes to tensors that are tied across workers, so that the other copies can follow."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from aiorpc import _torch
from aiorpc.nn.splitting.contents import are_equal

_DATA: Any = torch.Tensor.data
_aliases: dict[int, list[torch.Tensor | None]] = {}  # By a parameter's id. None stands for an assignment.


class _Watched(nn.Parameter):
    """Keeps what `.data` gives, since a write to that does not count in the parameter's own version."""

    @property
    def data(self) -> torch.Tensor:
        _aliases.get(id(self), []).append(alias := _DATA.__get__(self))
        return alias

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        _aliases.get(id(self), []).append(None)
        _DATA.__set__(self, values)


@contextlib.contextmanager
def noting_writes(tied: dict[int, torch.Tensor]) -> Iterator[list[int]]:
    """Gives a list, which afterwards has the keys of those that were written to."""
    written: list[int] = []
    parameters = {row: each for row, each in tied.items() if type(each) is nn.Parameter}
    versions = {row: _torch.version(each) for row, each in parameters.items()}
    # Batch norm's writes count in no version, and buffers are small enough to compare.
    buffers = {row: each.detach().clone() for row, each in tied.items() if row not in parameters}
    for each in parameters.values():
        each.__class__, _aliases[id(each)] = _Watched, []
    try:
        yield written
    finally:
        for row, each in parameters.items():
            each.__class__, given = nn.Parameter, _aliases.pop(id(each))
            if _torch.version(each) != versions[row] or any(
                one is None or _torch.version(one) for one in given
            ):
                written.append(row)
    written += [row for row, values in buffers.items() if not are_equal(tied[row], values)]
