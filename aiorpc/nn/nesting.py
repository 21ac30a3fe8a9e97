"""Refuses a remote model as a part of a `torch.nn.Module`, whose methods would pass it by without a word."""

from __future__ import annotations

import functools
from typing import Any

import torch


class RemoteModel:
    """The base of `RemoteModule`, `Pipeline` and `DataParallel`."""

    def __new__(cls, *_: Any, **__: Any) -> Any:
        _watch_assignments()
        return super().__new__(cls)


@functools.cache
def _watch_assignments() -> None:
    """torch has hooks only for the assignment of modules and tensors."""
    assign = torch.nn.Module.__setattr__

    @functools.wraps(assign)
    def assign_unless_remote(self: torch.nn.Module, name: str, value: Any) -> None:
        if isinstance(value, RemoteModel):
            raise TypeError(
                f"a {type(value).__name__} cannot be the attribute {name!r} of a torch.nn.Module, whose "
                "parameters(), state_dict() and eval() would leave it out. Build the whole model and place "
                "this part with aiorpc.nn.split(), or keep it in a list and train and save it yourself."
            )
        assign(self, name, value)

    torch.nn.Module.__setattr__ = assign_unless_remote  # type: ignore[method-assign]
