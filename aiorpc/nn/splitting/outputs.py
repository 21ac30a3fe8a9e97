"""Names for the results of calls that travel together."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple


class _Unpacked(NamedTuple):
    position: int
    length: int


class Output:
    """A call's result, or a part of it. Only code that does nothing but pass it on is given one."""

    __slots__ = ("_keys", "_lengths", "step")

    def __init__(self, step: int, keys: tuple[Any, ...] = (), lengths: dict[str, int] | None = None) -> None:
        self.step, self._keys, self._lengths = step, keys, {} if lengths is None else lengths

    def __reduce__(self) -> Any:
        return Output, (self.step, self._keys)

    def __getitem__(self, key: Any) -> Output:
        return Output(self.step, (*self._keys, key), self._lengths)

    def __iter__(self) -> Iterator[Output]:
        length = self._lengths[repr(self._keys)]
        return (self[_Unpacked(position, length)] for position in range(length))

    def will_unpack_into(self, length: int) -> None:
        self._lengths[repr(self._keys)] = length

    def names_the_same_as(self, other: Output) -> bool:
        return (self.step, self._keys) == (other.step, other._keys)

    def within(self, result: Any) -> Any:
        for key in self._keys:
            if type(key) is not _Unpacked:
                result = result[key]
            elif len(items := tuple(result)) == key.length:
                result = items[key.position]
            else:
                raise ValueError(f"cannot unpack {len(items)} values into {key.length} variables")
        return result


def flat(values: Iterable[Any]) -> list[Any]:
    """The values with their tuples opened, which are the only containers that an `Output` can be in."""
    found = list(values)
    while tuple in map(type, found):
        found = [each for value in found for each in (value if type(value) is tuple else [value])]
    return found


def steps_in(values: Iterable[Any]) -> set[int]:
    return {each.step for each in flat(values) if type(each) is Output}


def filled(value: Any, results: dict[int, Any]) -> Any:
    if type(value) is tuple and steps_in(value):
        return tuple([filled(each, results) for each in value])
    return value.within(results[value.step]) if type(value) is Output else value
