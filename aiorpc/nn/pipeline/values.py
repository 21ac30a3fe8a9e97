"""The tensors of one visit, by keys that are the same on every stage."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any, NoReturn

import torch

from aiorpc import _torch
from aiorpc._torch import modules as insides
from aiorpc.nn.splitting import aliases
from aiorpc.nn.splitting.contents import overwrite

Key = int | tuple[int]
"""From 0 up, an event's result. Below 0, a tensor that every stage has. In a tuple, a placed one."""

Carried = tuple[int, dict[int, Any], dict[int, torch.Tensor], dict[int, torch.Tensor]]
"""How many results there have been, those in use, the copies that were written to, and the lent weights."""

# Their writes, or those to their results, count in no version.
_UNVERSIONED = ("batch_norm", "instance_norm", "get data", "set data", "numpy")


class Absent(torch.Tensor):
    """Stands for a tensor of another stage."""

    __torch_function__ = insides.NO_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:  # type: ignore[override]
        raise RuntimeError(
            f"{func} needs a tensor of another stage. A placed module can use those only as its arguments, "
            "and compiled code between placed modules cannot at all."
        )


class Values:
    def __init__(self, placed: list[torch.Tensor], rows: dict[int, int], carried: Carried | None) -> None:
        self._placed, self._rows = placed, rows
        self._count, self._results, self._written, self.lent = carried or (0, {}, {}, {})
        for key, each in self._results.items():
            if type(each) is tuple:
                self._results[key] = aliases.rebuild(*each)
        self._keys: dict[int, Key] = {id(tensor): key for key, tensor in self._results.items()}
        self._keys |= {id(tensor): (row,) for row, tensor in self.lent.items()}
        self._copies: list[torch.Tensor] = []
        self._versions: dict[int, int | None] = {}  # Of the copies that this stage's events have used.
        self._lent_versions = [(each, _torch.version(each)) for each in self.lent.values()]
        self._unused: dict[int, int] = {}

    def begin(self) -> None:
        """Call it when nothing but the model's code will take or drop a reference to a carried tensor."""
        self._unused = {key: insides.references(self._results, key) for key in self._results}

    def key_of(self, tensor: torch.Tensor) -> Key:
        """For an argument of an event. One that no event has made is numbered as it is first used."""
        if (key := self.known(tensor)) is None:
            self._copies.append(tensor)
            key = self._keys[id(tensor)] = -len(self._copies)
        return key

    def known(self, tensor: torch.Tensor) -> Key | None:
        row = self._rows.get(id(tensor))
        return self._keys.get(id(tensor)) if row is None else (row,)

    def add(self, result: torch.Tensor) -> int:
        key = self._keys[id(result)] = self._count
        self._results[key], self._count = result, key + 1
        return key

    def at(self, key: Key) -> torch.Tensor:
        if isinstance(key, tuple):
            return self._placed[key[0]]
        if key < 0:
            return self._copies[-1 - key]
        if (tensor := self._results.get(key)) is None:  # Only events will use it, and the log has those.
            tensor = self._results[key] = insides.without_data(Absent, (), torch.float32, _torch.CPU, False)
            self._keys[id(tensor)] = key
        return tensor

    def catch_up(self) -> None:
        """Gives this stage's copies what the logged events have written to them."""
        for key, values in self._written.items():
            overwrite(self.at(key), values)

    def before(self, name: str, arguments: Iterable[torch.Tensor]) -> None:
        for tensor in arguments if self._copies else ():
            if type(key := self._keys.get(id(tensor))) is int and key < 0 and not tensor.is_inference():
                self._versions.setdefault(key, _torch.version(tensor))
                if name in _UNVERSIONED and not tensor.requires_grad:
                    self._versions[key] = None

    def rows_among(self, tensors: Iterable[torch.Tensor]) -> list[int]:
        return [self._rows[id(each)] for each in tensors if id(each) in self._rows]

    def lend(self, row: int) -> None:
        self.lent[row] = self._placed[row]

    def borrowed(self, tensor: torch.Tensor) -> torch.Tensor:
        return (
            self.lent[self._rows[id(tensor)]]
            if type(tensor) is Absent and id(tensor) in self._rows
            else tensor
        )

    def forget_unused(self) -> None:
        """Drops the results that no variable refers to. Only autograd may still have them."""
        results, unused = self._results, self._unused
        for key in [key for key in results if insides.references(results, key) <= unused.get(key, 0)]:
            del self._keys[id(results.pop(key))]

    def check_lent(self) -> None:
        if any(_torch.version(each) != version for each, version in self._lent_versions):
            raise RuntimeError("the forward writes to a weight that belongs to another stage")

    def to_carry(self) -> Carried:
        self.forget_unused()
        results: dict[int, Any] = {
            key: each for key, each in self._results.items() if type(each) is not Absent
        }
        # Autograd refuses a write to one of several results that share memory, so views are made anew.
        bases = Counter(map(_torch.view_base, results.values()))
        shared = aliases.Arguments(base for base, count in bases.items() if count > 1)
        for key, each in results.items():
            if _torch.view_base(each) is not each:
                results[key] = shared.as_view(each) or each
        written = [key for key, version in self._versions.items() if _torch.version(self.at(key)) != version]
        return self._count, results, {key: self.at(key) for key in (*self._written, *written)}, self.lent
