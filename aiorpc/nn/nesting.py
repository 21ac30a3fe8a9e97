"""Refuses a remote model as a part of a `torch.nn.Module`, whose methods would pass it by without a word."""

from __future__ import annotations

from typing import Any, NoReturn

from aiorpc._torch import patches


class RemoteModel:
    """The base of `RemoteModule`, `Pipeline` and `DataParallel`."""

    def __new__(cls, *_: Any, **__: Any) -> Any:
        patches.check_assignments(RemoteModel, _refuse)
        return super().__new__(cls)


def _refuse(name: str, value: RemoteModel) -> NoReturn:
    raise TypeError(
        f"a {type(value).__name__} cannot be the attribute {name!r} of a torch.nn.Module, whose "
        "parameters(), state_dict() and eval() would leave it out. Build the whole model and place "
        "this part with aiorpc.nn.split(), or keep it in a list and train and save it yourself."
    )
