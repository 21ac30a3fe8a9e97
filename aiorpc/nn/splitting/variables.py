"""Keeps the globals and class attributes that placed modules use as they are at the caller.

A script's variables travel with its classes. A worker imports all other code itself, so the variables of the
user's own modules are sent here, and patched functions are refused. What a forward changes comes back.
"""

from __future__ import annotations

import contextlib
import inspect
import pkgutil
import threading
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from aiorpc.nn import packets
from aiorpc.nn.packets import Packet
from aiorpc.nn.splitting.exchange import is_in_a_store
from aiorpc.nn.splitting.snapshots import Change, Snapshot
from aiorpc.nn.splitting.used_code import DEFAULTS, Key, UsedCode, is_users, origin_of
from aiorpc.utils.objects import ABSENT, everything_in

# Where functions come from, which variables there are, and the values that have changed. None is no news.
Update = tuple[list[Any] | None, list[Key] | None, Packet | None]

_SEPARATOR = " "
_MAX_DEPTH = 8

_ever_installed: set[Key] = set()
_added: dict[str, tuple[Any, str]] = {}  # The variables that the worker's own code lacks.


def _is_exempt(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and is_in_a_store(value)


def _value_of(holder: Any, name: str) -> Any:
    return getattr(holder, name) if name in DEFAULTS else vars(holder).get(name, ABSENT)


class Sender:
    """Sends a worker the variables that have changed at the caller, and takes the worker's changes."""

    def __init__(self, used_code: UsedCode, pack: Callable[[Any], Packet]) -> None:
        self.used_code = used_code
        self._pack = pack
        self.forget()

    @property
    def script_classes(self) -> list[type]:
        """The script's classes that go with each request. None do if they would bring a whole model along."""
        return [] if self.used_code.uses_a_split_model else self.used_code.script_classes

    def forget(self) -> None:
        """Forgets what was sent, after a request that may not have arrived, or may have changed it there."""
        self._sent: dict[Key, tuple[list[Any], Snapshot]] = {}
        self._holders: dict[Key, Any] = {}
        self._stay: set[Key] = set()
        self._checked: tuple[UsedCode | None, int] = None, 0

    def up_to_date(self) -> UsedCode:
        self.used_code = self.used_code.up_to_date()
        return self.used_code

    def update(self, code: Iterable[Any]) -> Update:
        self.used_code.add(code)
        used_code = self.up_to_date()
        origins = None
        if self._checked != (checked := (used_code, len(used_code.origins))):
            origins = [(*key, origin) for key, origin in used_code.origins.items()]
            self._checked = checked
        changed, pending = {}, list(used_code.variables.items())
        for (path, name), holder in pending:
            value = _value_of(holder, name)
            if not self._is_as_sent((path, name), value) and self._prepare((path, name), value):
                changed[path, name] = value
            if (path, name) in self._stay and path.count(".") < _MAX_DEPTH and _has_fields_to_send(value):
                inner = f"{path}{'.' if ':' in path else ':'}{name}"
                pending += [((inner, field), value) for field in vars(value)]
        before, self._holders = self._holders, dict(pending)
        for key in before.keys() - self._holders.keys():
            self._sent.pop(key, None)
        keys = None if origins is None and before.keys() == self._holders.keys() else list(self._holders)
        return origins, keys, self._pack(changed) if changed else None

    def have_changed(self) -> bool:
        sent = ((key, holder) for key, holder in self._holders.items() if key in self._sent)
        return not all(self._is_as_sent(key, _value_of(holder, key[1])) for key, holder in sent)

    def _is_as_sent(self, key: Key, value: Any) -> bool:
        box, snapshot = self._sent.get(key, (None, None))
        return snapshot is not None and box[0] is value and not snapshot.may_differ(box)  # type: ignore[index]

    def _prepare(self, key: Key, value: Any) -> bool:
        """Notes a value as sent. Returns False for one that cannot travel, such as a lock or a file."""
        box = [value]
        self._stay.discard(key)
        try:
            _, leaves = self._pack(box)
        except Exception:
            self._stay.add(key)
            self._sent[key] = box, Snapshot.of_roots([box])
            return False
        if any(isinstance(each, torch.Tensor) and each.requires_grad for each in leaves):
            self._sent.pop(key, None)  # It goes with each request, so that its gradient comes back.
        else:
            self._sent[key] = box, Snapshot([box], _is_exempt)
        return True

    def roots(self) -> list[Any]:
        """The objects that the paths of the worker's changes start from."""
        values = {
            _SEPARATOR.join(key): _value_of(holder, key[1])
            for key, holder in self._holders.items()
            if key not in self._stay
        }
        return [types.SimpleNamespace(**values), *self.script_classes]

    def take(self, roots: Sequence[Any], changes: Sequence[Change]) -> None:
        """Assigns the variables that the worker has assigned. The changes are already applied to `roots`."""
        for change in changes:
            for name, value in change.fields.items() if change.target is roots[0] else ():
                path, name = name.split(_SEPARATOR)
                setattr(self._holders[path, name], name, value)
        if changes:
            for key, holder in self._holders.items():
                if not self._is_as_sent(key, _value_of(holder, key[1])):
                    self._sent.pop(key, None)  # It could be changed back here before the next request.


def are_in_both(roots: Sequence[Any], arguments: Any, changes: Sequence[Change]) -> Iterator[Any]:
    """The changed objects that a module can reach as an argument and as a variable, and so has twice."""
    if changes and (vars(roots[0]) or roots[1:]):
        in_variables = Snapshot(roots, lambda each: True)
        if found := [each.target for each in changes if in_variables.has(id(each.target))]:
            in_arguments = set(map(id, everything_in(arguments, torch.Tensor)))
            yield from (each for each in found if id(each) in in_arguments)


def _has_fields_to_send(value: Any) -> bool:
    """Whether an object that cannot travel whole, such as settings with a lock, can go field by field."""
    return type(value) in (types.SimpleNamespace, threading.local) or (
        is_users(type(value).__module__) and hasattr(value, "__dict__")
    )


class Receiver:
    """Installs the caller's variables on a worker, and finds what a forward has changed in them."""

    def __init__(self) -> None:
        self.values = types.SimpleNamespace()
        self._places: dict[str, tuple[Any, str]] = {}

    def update(self, update: Update, read: Callable[[Packet], Any], attributes: Snapshot) -> None:
        origins, keys, packet = update
        for path, name, origin in origins or ():
            _check_origin(path, name, tuple(origin))
        for key in () if keys is None else self._places.keys() - set(map(_SEPARATOR.join, keys)):
            del self._places[key], vars(self.values)[key]
        for (path, name), value in read(packet).items() if packet else ():
            if (holder := _resolve(path)) is None:
                continue
            own = _value_of(holder, name)
            if (
                value is None
                and own is not None
                and own is not ABSENT
                and (path, name) not in _ever_installed
            ):
                continue  # A placeholder at the caller, for what has been made here.
            _ever_installed.add((path, name))
            self._places[key := _SEPARATOR.join((path, name))] = holder, name
            if own is ABSENT:
                _added[key] = holder, name
            # Other code here may know its own by identity, as with a sentinel.
            keeps_own = own is not ABSENT and not attributes.has(id(value)) and _are_alike(own, value)
            vars(self.values)[key] = own if keeps_own else value

    def install(self, script_classes: Sequence[type]) -> Snapshot:
        """Puts this model's values in place of any other model's, and returns a snapshot of them."""
        self.put_in_place()
        self._roots = [self.values, *script_classes] if self._places or script_classes else []
        return Snapshot(self._roots, _is_exempt)

    def put_in_place(self) -> None:
        for key in _added.keys() - self._places.keys():
            if _value_of(*_added[key]) is not ABSENT:
                delattr(*_added[key])
        for key, (holder, name) in self._places.items():
            if _value_of(holder, name) is not (value := vars(self.values)[key]):
                setattr(holder, name, value)

    def read_back(self) -> None:
        """Brings `values` up to date with what the code has assigned."""
        for key, (holder, name) in self._places.items():
            vars(self.values)[key] = getattr(holder, name, None)

    def changes(self, snapshot: Snapshot) -> list[Change]:
        if not self._roots:
            return []
        self.read_back()
        return list(filter(None, map(_what_can_travel, snapshot.changes(self._roots))))

    def undo_in_script(self, snapshot: Snapshot, changes: Sequence[Change]) -> None:
        """Undoes changes to a script's classes. The caller makes them its own, and then sends them back."""
        in_script = [each for each in changes if snapshot.path_of(each.target)[0]]  # type: ignore[index]
        for change, undoing in zip(in_script, snapshot.undoing(in_script), strict=True):
            names = {*change.fields, *change.removed}
            Change(
                undoing.target,
                None if change.content is None else undoing.content,
                {name: value for name, value in undoing.fields.items() if name in names},
                [name for name in undoing.removed if name in names],
            ).apply()


def _what_can_travel(change: Change) -> Change | None:
    """The part of a change that can be pickled. The rest stays here, such as a compiled kernel."""
    fields = {name: value for name, value in change.fields.items() if _packed(value) is not None}
    content = None if _packed(change.content) is None else change.content
    has_any = fields or content is not None or change.removed
    return change._replace(content=content, fields=fields) if has_any else None


def _packed(value: Any) -> Packet | None:
    try:
        return packets.pack(value)
    except Exception:
        return None


def _are_alike(own: Any, value: Any) -> bool:
    ours, theirs = _packed(own), _packed(value)
    if ours is None or theirs is None or ours[0] != theirs[0]:
        return False
    return all(
        one is other or type(one) is type(other) is object
        for one, other in zip(ours[1], theirs[1], strict=True)
    )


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
