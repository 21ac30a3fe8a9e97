"""A script's variables, as they live on a worker."""

from __future__ import annotations

import builtins
import contextvars
import dataclasses
import os
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from aiorpc.codec import classes

UNSET: Any = object()

_HALF_A_VERSION = 0.5  # For an assignment that falls between two of the sender's.

current_visit: contextvars.ContextVar[Visit] = contextvars.ContextVar("aiorpc.visit")


class Namespace(dict[str, Any]):
    """The globals of the script's functions."""

    __slots__ = ("__weakref__", "assigned", "origin")

    assigned: dict[str, Assignment]  # The latest for each name.
    origin: tuple[bytes, int]  # Its sender, and its number there.

    def provide_builtins(self, names: Iterable[str]) -> None:
        """Python would otherwise raise and catch a `KeyError` for each use, as this is no plain dict."""
        for name in vars(builtins).keys() & names:
            self.setdefault(name, getattr(builtins, name))


class _Contested(Namespace):
    """Stands in while a running call has to see a value that the sender has since replaced."""

    __slots__ = ()

    def __getitem__(self, name: str) -> Any:
        value, visit = self.get(name, UNSET), current_visit.get(None)
        # A write that was made here is seen by all, as it is by all threads at home.
        if visit is not None and (id(self), name) in visit.earlier and value is self.assigned[name].value:
            value = visit.earlier[id(self), name]
        if value is UNSET:
            raise KeyError(name)
        return value


@dataclasses.dataclass(slots=True, eq=False)
class Assignment:
    """One version of a global, or of an attribute of a class."""

    holder: Any  # A `Namespace`, or a `KeptClass`.
    name: str
    number: float
    value: Any
    has_refs: bool
    reading: object = (
        None  # The attempt to read a lesson that made it. One that failed may have made another.
    )
    may_outlive_calls: bool = (
        False  # Whether an object's methods may read it when no call carries their code.
    )

    def replaces(self, old: Assignment | None) -> bool:
        return (
            old is None
            or self.number > old.number
            or (self.number == old.number and self.reading is not old.reading)
        )


@dataclasses.dataclass(slots=True, eq=False)
class KeptClass:
    cls: type
    set_state: Callable[[type, Any], Any]  # cloudpickle's.


@dataclasses.dataclass(slots=True, eq=False)
class _Keeper:
    sender: bytes
    is_author: bool  # As opposed to a worker that passed the class on.
    guest: weakref.ref[Guest]
    assigned: dict[str, Assignment] = dataclasses.field(default_factory=dict)  # Each has only its value's id.


Origin = tuple[
    bytes, int, float
]  # A sender, its number for the namespace or else 0, and its version's number.


def origin_of(holder: Any, name: str, value: Any) -> Origin | None:
    """For a variable that a worker passes on, if it still has the value that it came with."""
    if isinstance(holder, Namespace):
        source, latest = holder.origin, holder.assigned.get(name)
        return (*source, latest.number) if latest is not None and latest.value is value else None
    keeper = classes.keepers.get(holder) if isinstance(holder, type) else None
    latest = None if keeper is None else keeper.assigned.get(name)
    return (
        (keeper.sender, 0, latest.number)
        if keeper and latest is not None and latest.value == id(value)
        else None
    )


def catch_up(new: Assignment, origin: Origin) -> None:
    """A peer may bring news of a script that has its own state here, which its classes' methods use."""
    sender, namespace, number = origin
    for guest in list(_guests):
        holder = guest.namespaces.get(namespace) if namespace else new.holder
        if guest.sender == sender and holder is not None:
            guest.assign(
                dataclasses.replace(new, holder=holder, number=number - _HALF_A_VERSION, reading=None)
            )


class Guest:
    """One client's script. It lasts as long as that client's connection."""

    def __init__(self, sender: bytes) -> None:
        self.sender = sender
        self.lock = threading.RLock()
        self.namespaces: weakref.WeakValueDictionary[int, Namespace] = weakref.WeakValueDictionary()
        self._id = os.urandom(8)
        self._visits: set[Visit] = set()
        self._contested: list[Namespace] = []
        _guests.add(self)

    def namespace(self, number: int, names: dict[str, Any]) -> Namespace:
        fresh = Namespace(names, __builtins__=vars(builtins))
        fresh.assigned, fresh.origin = {}, (self.sender, number)
        return self.namespaces.setdefault(number, fresh)

    def adopt(self, make: Callable[..., type], args: tuple[Any, ...], is_author: bool) -> type:
        """Makes a class. It is the copy that is here already, unless that is another client's."""
        key = classes.key_in(args)
        cls = classes.find_or_make(make, *args)
        if classes.is_original.setdefault(cls, False):
            return cls
        keeper = classes.keepers.get(cls)
        if keeper is not None and is_author and keeper.is_author and keeper.guest() is not self:
            cls = make(*classes.with_key(args, classes.separate_key(key, self._id)))
            classes.is_original[cls], keeper = False, classes.keepers.get(cls)
        if keeper is None or keeper.guest() is None or (is_author and not keeper.is_author):
            classes.keepers[cls] = _Keeper(self.sender, is_author, weakref.ref(self))
            classes.by_key[key] = cls
        return cls

    def has_defined(self, cls: type) -> bool:
        keeper = classes.keepers.get(cls)
        return keeper is not None and keeper.is_author and keeper.guest() is self

    def assign(self, new: Assignment) -> None:
        """Does nothing if a later version is in place."""
        with self.lock:
            if type(new.holder) is KeptClass:
                self._assign_attribute(new, new.holder.cls)
                return
            namespace, name = new.holder, new.name
            if not new.replaces(old := namespace.assigned.get(name)):
                return
            for visit in self._visits if old is not None else ():
                if old.number in visit.numbers:
                    self._keep_for(visit, namespace, name, namespace.get(name, UNSET))
            namespace.assigned[name] = new
            if new.value is UNSET:
                namespace.pop(name, None)
            else:
                namespace[name] = new.value

    def _assign_attribute(self, new: Assignment, cls: type) -> None:
        keeper = classes.keepers.get(cls)
        if keeper is not None and keeper.guest() is self and new.replaces(keeper.assigned.get(new.name)):
            keeper.assigned[new.name] = dataclasses.replace(new, holder=None, value=id(new.value))
            if new.value is not UNSET:
                new.holder.set_state(cls, ({new.name: new.value}, {}))
            elif new.name in vars(cls):
                delattr(cls, new.name)

    def withdraw(self, old: Assignment) -> None:
        """The sender's variable has changed. What it held waits for its successor, unless it has refs."""
        if old.has_refs and not old.may_outlive_calls and isinstance(old.holder, Namespace):
            self.assign(Assignment(old.holder, old.name, old.number + _HALF_A_VERSION, UNSET, False))

    def begin(self, visit: Visit, assignments: Iterable[Assignment]) -> None:
        with self.lock:
            for each in assignments:
                if type(holder := each.holder) is KeptClass:
                    self._assign_attribute(each, holder.cls)
                elif (latest := holder.assigned.get(each.name)) is None or latest.number < each.number:
                    self.assign(each)
                elif latest.number > each.number:
                    self._keep_for(visit, holder, each.name, each.value)
            self._visits.add(visit)

    def _keep_for(self, visit: Visit, namespace: Namespace, name: str, value: Any) -> None:
        visit.earlier[id(namespace), name] = value
        if type(namespace) is Namespace:
            namespace.__class__ = _Contested
            self._contested.append(namespace)

    def end(self, visit: Visit) -> None:
        if visit not in self._visits:
            return
        with self.lock:
            self._visits.discard(visit)
            visit.earlier.clear()
            if self._contested and not any(each.earlier for each in self._visits):
                while self._contested:
                    self._contested.pop().__class__ = Namespace


class Visit:
    """One call's view of the script's variables."""

    __slots__ = ("earlier", "guest", "numbers", "reading")

    def __init__(self, guest: Guest, numbers: list[int]) -> None:
        self.guest = guest
        self.numbers = numbers
        self.reading: object = None  # See `Assignment.reading`.
        self.earlier: dict[tuple[int, str], Any] = {}  # By the namespace's id and the name.


_guests: weakref.WeakSet[Guest] = weakref.WeakSet()
