"""Which modules a placement names."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch import nn

from aiorpc.client import Client, takes_code
from aiorpc.concurrency.opening import Opening
from aiorpc.errors import Unauthorized

_RANGE = re.compile(r"(?<![^.])\[(\d+)-(\d+)\](?![^.])")  # As a whole part of a path.


class Destination(NamedTuple):
    client: Client
    device: str | None


def match(model: nn.Module, placement: Mapping[str, Any]) -> dict[str, Destination]:
    """Each placed module's destination by its path, in the model's order. None lies inside another."""
    modules = dict(model.named_modules(remove_duplicate=False))
    destinations = {pattern: _destination(pattern, value) for pattern, value in placement.items()}
    for pattern in placement:
        if not any(_matches(path, pattern) for path in modules):
            raise ValueError(f"{pattern!r} matches no module. {_nearest(pattern, modules)}")
    chosen: dict[str, str] = {}
    holder: dict[str, str] = {}  # For each path at or inside a chosen one, that one.
    for path in modules:
        if path and (parent := path.rpartition(".")[0]) in holder:
            holder[path] = holder[parent]
        for pattern in (each for each in placement if _matches(path, each)):
            if (other := chosen.setdefault(holder.setdefault(path, path), pattern)) != pattern:
                raise ValueError(f"{path!r} is placed twice, by {other!r} and by {pattern!r}")
    first_paths: dict[int, str] = {}
    for path, pattern in chosen.items():
        first = first_paths.setdefault(id(modules[path]), path)
        if destinations[chosen[first]] != destinations[pattern]:
            raise ValueError(f"{first!r} and {path!r} are one module, which can have only one place")
    return {path: destinations[pattern] for path, pattern in chosen.items()}


def workers_of(placement: Any) -> list[Destination]:
    if not isinstance(placement, Mapping):
        return _listed(placement)
    if not placement:
        raise ValueError("the placement is empty")
    return [_destination(pattern, value) for pattern, value in placement.items()]


def check_takes_code(client: Client, needed_by: str) -> None:
    if not takes_code(client):
        raise Unauthorized(
            f"{needed_by} needs allow_code=True on the client of {client.name}, "
            "which lets that worker run any code here"
        )


def _listed(workers: Any) -> list[Destination]:
    if isinstance(workers, Client | str) or not isinstance(workers, Iterable):
        raise TypeError(
            f"a placement maps paths to clients, or lists clients, and is not a {type(workers).__name__}"
        )
    if not (destinations := [_destination(f"worker {at}", each) for at, each in enumerate(workers)]):
        raise ValueError("the placement is empty")
    return list(dict.fromkeys(destinations))


def _matches(path: str, pattern: str) -> bool:
    """Whether a pattern names a module's path. Only the empty pattern names the whole model."""
    if path == pattern or not path:
        return path == pattern
    if (found := _RANGE.search(pattern)) is None:
        return fnmatchcase(path, pattern)
    numbers = {
        part for part in path.split(".") if part.isdecimal() and int(found[1]) <= int(part) <= int(found[2])
    }
    return any(_matches(path, pattern[: found.start()] + each + pattern[found.end() :]) for each in numbers)


def _destination(pattern: Any, value: Any) -> Destination:
    if not isinstance(pattern, str):
        raise TypeError(f"a placement's keys are paths such as 'layers.0', not {pattern!r:.80}")
    client, device = value if isinstance(value, tuple | list) and len(value) == 2 else (value, None)
    if not isinstance(client, Client):
        hint = "; await it first" if isinstance(client, Opening) else ""
        raise TypeError(f"{pattern!r} needs a client or (client, device), not {type(client).__name__}{hint}")
    return Destination(client, None if device is None else str(torch.device(device)))


def _nearest(pattern: str, modules: dict[str, nn.Module]) -> str:
    while pattern not in modules:
        pattern = pattern.rpartition(".")[0]
    names = [name for name, _ in modules[pattern].named_children()]
    return f"{repr(pattern) if pattern else 'The model'} has {', '.join(names) or 'no children'}."
