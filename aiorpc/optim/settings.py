"""Parameter groups that both ends write to: a scheduler here, and some optimizers where they run.

Each end sends only what it has changed, so a step need not wait for the reply to the one before.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from aiorpc.trees import fingerprint
from aiorpc.utils.objects import ATOMS

Settings = dict[str, Any]  # A parameter group without its parameters.
Place = tuple[int, str]  # A group and a name in it.
Written = dict[Place, Any]


def settings_of(group: Mapping[str, Any]) -> Settings:
    return {name: value for name, value in group.items() if name not in ("params", "param_names")}


def fingerprints(groups: Sequence[Mapping[str, Any]]) -> dict[Place, Any]:
    return {
        (index, name): value if type(value) in ATOMS and value == value else fingerprint(value)
        for index, group in enumerate(groups)
        for name, value in group.items()
        if name not in ("params", "param_names")
    }


def changed_since(before: Mapping[Place, Any], now: Mapping[Place, Any]) -> list[Place]:
    return [place for place, mark in now.items() if place not in before or before[place] != mark]


def agreed(reports: Iterable[Mapping[Any, Any]]) -> dict[Any, Any]:
    """What several shards say, as one optimizer would. Raises if no single one could have said it all."""
    merged: dict[Any, Any] = {}
    for report in reports:
        for key, value in report.items():
            if key in merged and fingerprint(merged[key]) != fingerprint(value):
                name = key[1] if isinstance(key, tuple) else key
                raise RuntimeError(
                    f"the optimizer's {name!r} differs between its parts, so it must come from all the "
                    "parameters together, and each part sees only its own. Give such an optimizer one "
                    "RemoteModule."
                )
            merged.setdefault(key, value)
    return merged


class WatchedGroup(dict[str, Any]):
    """A parameter group that says when a setting is read. A copy is a plain dict."""

    def __init__(self, group: Mapping[str, Any], on_read: Callable[[str], None]) -> None:
        super().__init__(group)
        self._on_read = on_read

    def __getitem__(self, name: str) -> Any:
        if name != "params":
            self._on_read(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None, /) -> Any:
        self._on_read(name)
        return super().get(name, default)

    def __reduce__(self) -> Any:
        return dict, (list(self.items()),)


class SettingsSync:
    """Tracks which of the local settings each shard has yet to hear of."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._known: dict[Place, Any] = {}
        self._changed_in: dict[Place, int] = {}
        self._written_in: dict[Place, int] = {}
        self._due: dict[Hashable, set[Place]] = {}
        self._read_in: dict[Place, int] = {}  # The last round that was under way at a read.
        self._rounds = 0

    def add(self, groups: Sequence[Mapping[str, Any]], shards: Iterable[Hashable]) -> None:
        """Takes in new shards, which have the settings of the new groups already."""
        with self._lock:
            self._known = fingerprints(groups) | self._known
            self._due.update((shard, set()) for shard in shards)

    def forget_shards(self) -> None:
        with self._lock:
            self._due.clear()
            self._known = {}

    def begin_round(self, groups: Sequence[Mapping[str, Any]], *, everything: bool = False) -> int:
        """Notes what has been changed here."""
        with self._lock:
            self._rounds += 1
            now = fingerprints(groups)
            if not everything and not now.keys() >= self._known.keys():
                _, name = min(self._known.keys() - now.keys())
                raise RuntimeError(f"{name!r} cannot be removed from a DistributedOptimizer's param_groups")
            for place in now if everything else () if now == self._known else changed_since(self._known, now):
                self._changed_in[place] = self._rounds
                for due in self._due.values():
                    due.add(place)
            self._known = now
            return self._rounds

    def note_early_read(self, place: Place) -> None:
        with self._lock:
            self._read_in[place] = self._rounds

    def take_due(self, shard: Hashable) -> set[Place]:
        with self._lock:
            due, self._due[shard] = self._due[shard], set()
            return due

    def put_back(self, shard: Hashable, places: Iterable[Place]) -> None:
        with self._lock:
            self._due[shard].update(places)

    def end_round(self, number: int, groups: Sequence[Settings], written: Mapping[Hashable, Written]) -> None:
        """Takes over what the shards wrote, unless it has been changed here since."""
        with self._lock:
            now = fingerprints(groups)
            merged = agreed(written.values())
            for place, value in merged.items():
                is_changed = self._changed_in.get(place, 0) > number or now.get(place) != self._known.get(
                    place
                )
                if not is_changed and self._written_in.get(place, 0) <= number:
                    groups[place[0]][place[1]] = value
                    self._known[place], self._written_in[place] = fingerprint(value), number
                    for shard, due in self._due.items():
                        if place not in written.get(shard, (place,)):
                            due.add(place)
            for place in merged:
                if self._read_in.get(place, 0) >= number:
                    raise RuntimeError(
                        f"{place[1]!r} was read from param_groups while a step was changing it, so its old "
                        "value was used. Await the step before a scheduler or anything else reads it."
                    )
