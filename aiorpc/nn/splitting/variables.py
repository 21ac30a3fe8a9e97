"""Keeps the globals and class attributes that placed modules use as they are at the caller.

A script's variables travel with its classes. A worker imports all other code itself, so the variables of the
user's own modules are sent here, and patched functions are refused. What a forward changes comes back.
"""

from __future__ import annotations

import contextlib
import inspect
import pkgutil
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from aiorpc.errors import SerializationError
from aiorpc.nn.packets import Packet
from aiorpc.nn.splitting.exchange import is_on_a_shelf
from aiorpc.nn.splitting.reach import Key, Reach, origin_of
from aiorpc.nn.splitting.snapshots import Change, Snapshot

Update = tuple[
    list[Any] | None, Packet | None
]  # Where functions come from, and the values that have changed.

_SEPARATOR = " "


def _is_exempt(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and is_on_a_shelf(value)


class Sender:
    """The caller's side."""

    def __init__(self, pack: Callable[[Any], Packet]) -> None:
        self.reach = Reach()
        self._pack = pack
        self.forget()

    def forget(self) -> None:
        """After a request that may not have arrived, or may have changed them there."""
        self._sent: dict[Key, tuple[list[Any], Snapshot]] = {}
        self._checked: tuple[Reach | None, int] = None, 0

    def update(self, code: Iterable[Any]) -> Update:
        self.reach.add(code)
        reach = self.reach = self.reach.up_to_date()
        origins = None
        if self._checked != (checked := (reach, len(reach.origins))):
            origins = [(*key, origin) for key, origin in reach.origins.items()]
            self._checked = checked
        changed = {}
        for key, holder in reach.variables.items():
            value = vars(holder)[key[1]]
            if not self._is_as_sent(key, value) and self._prepare(key, value):
                changed[key] = value
        return origins, self._pack(changed) if changed else None

    def _is_as_sent(self, key: Key, value: Any) -> bool:
        box, snapshot = self._sent.get(key, (None, None))
        return snapshot is not None and box[0] is value and not snapshot.may_differ(box)  # type: ignore[index]

    def _prepare(self, key: Key, value: Any) -> bool:
        """Of what cannot travel, such as a lock or a file, the worker keeps its own."""
        box = [value]
        try:
            _, leaves = self._pack(box)
        except (SerializationError, RuntimeError):
            self._sent[key] = box, Snapshot.of_roots([box])
            return False
        if any(isinstance(each, torch.Tensor) and each.requires_grad for each in leaves):
            self._sent.pop(key, None)  # It goes with each request, so that its gradient comes back.
        else:
            self._sent[key] = box, Snapshot([box], _is_exempt)
        return True

    def roots(self) -> list[Any]:
        """What the paths of the worker's changes start from."""
        values = {_SEPARATOR.join(key): vars(holder)[key[1]] for key, holder in self.reach.variables.items()}
        return [types.SimpleNamespace(**values), *self.reach.script_classes]

    def take(self, roots: Sequence[Any], changes: Sequence[Change]) -> None:
        """After the changes have been applied to the roots."""
        for change in changes:
            for name, value in change.fields.items() if change.target is roots[0] else ():
                path, name = name.split(_SEPARATOR)
                setattr(pkgutil.resolve_name(path), name, value)
        if changes:
            for key, holder in self.reach.variables.items():
                if not self._is_as_sent(key, vars(holder).get(key[1])):
                    self._sent.pop(key, None)  # It could be changed back here before the next request.


class Receiver:
    """The worker's side."""

    def __init__(self) -> None:
        self._values = types.SimpleNamespace()
        self._places: dict[str, tuple[Any, str]] = {}

    def update(self, update: Update, read: Callable[[Packet], Any]) -> None:
        origins, packet = update
        for path, name, origin in origins or ():
            _check_origin(path, name, tuple(origin))
        for (path, name), value in read(packet).items() if packet else ():
            if (holder := _resolve(path)) is not None:
                self._places[key := _SEPARATOR.join((path, name))] = holder, name
                vars(self._values)[key] = value

    def install(self, script_classes: Sequence[type]) -> Snapshot:
        """Another model on this worker may have installed others."""
        for key, (holder, name) in self._places.items():
            setattr(holder, name, vars(self._values)[key])
        self._roots = [self._values, *script_classes] if self._places or script_classes else []
        return Snapshot(self._roots, _is_exempt)

    def changes(self, snapshot: Snapshot) -> list[Change]:
        for key, (holder, name) in self._places.items():
            vars(self._values)[key] = vars(holder).get(name)
        return snapshot.changes(self._roots)

    def undo_in_script(self, snapshot: Snapshot, changes: Sequence[Change]) -> None:
        """The caller makes them its own, and then they arrive with the classes."""
        for undoing in snapshot.undoing(each for each in changes if snapshot.path_of(each.target)[0]):  # type: ignore[index]
            undoing.apply()


def _resolve(path: str) -> Any:
    with contextlib.suppress(ImportError, AttributeError, ValueError):  # Then no code here uses it.
        return pkgutil.resolve_name(path)


def _check_origin(path: str, name: str, theirs: tuple[Any, ...]) -> None:
    holder = _resolve(path)
    ours = origin_of(inspect.getattr_static(holder, name, None))
    if ours is None or ours == theirs or "aiorpc" in (ours[0], theirs[0]):
        return
    package = path.partition(":")[0].partition(".")[0]
    if theirs[0] != package or ours[0] == package:  # A patch on the worker alone was made on purpose.
        raise RuntimeError(
            f"{path.replace(':', '.')}.{name} is {theirs[1]} of {theirs[0]} at the caller, but {ours[1]} of "
            f"{ours[0]} on its worker, which imports that code itself. Make the same patch there with "
            "worker.call(patch), or put the change into a subclass."
        )
