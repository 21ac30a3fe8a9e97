"""A script's variables, as they live on a worker."""

from __future__ import annotations

import builtins
import contextvars
import dataclasses
import enum
import operator
import os
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from aiorpc.codec import classes
from aiorpc.errors import SerializationError
from aiorpc.scripting.lineages import Objects, RunningCall
from aiorpc.scripting.states import is_same
from aiorpc.utils.objects import ABSENT, everything_in, set_entry

_HALF_A_VERSION = 0.5  # For an assignment that falls between two of the sender's.
_PARTS_OF_A_WRAPPER = 1024
_CONFLICT = (
    "conflict: the worker has assigned {0}, and your change starts from the value that it had before. Change "
    "it on one side only, or assign {0} a new value, which replaces the worker's"
)

current_view: contextvars.ContextVar[CallView] = contextvars.ContextVar("aiorpc.view")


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
        value, view = self.get(name, ABSENT), current_view.get(None)
        # A write that was made here is seen by all, as it is by all threads at home.
        if view is not None and (id(self), name) in view.earlier and value is self.assigned[name].value:
            value = view.earlier[id(self), name]
        if value is ABSENT:
            raise KeyError(name)
        return value


@dataclasses.dataclass(slots=True, eq=False)
class _ContestedAttribute:
    """Does the same for an attribute of a class."""

    cls: type
    name: str
    value: Any

    def __get__(self, instance: object = None, owner: Any = None) -> Any:
        view = current_view.get(None)
        value = self.value if view is None else view.earlier.get((id(self.cls), self.name), self.value)
        return getattr(super(self.cls, owner or self.cls), self.name) if value is ABSENT else value

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ([self.__get__()], 0)

    def settle(self) -> None:
        if vars(self.cls).get(self.name) is self:
            type.__setattr__(self.cls, self.name, self.value)
            if self.value is ABSENT:
                type.__delattr__(self.cls, self.name)


def _attribute_of(cls: type, name: str) -> Any:
    value = vars(cls).get(name, ABSENT)
    return value.value if type(value) is _ContestedAttribute else value


@dataclasses.dataclass(slots=True, eq=False)
class Assignment:
    """One version of a global, or of an attribute of a class."""

    holder: Any  # A `Namespace`, or a `KeptClass`.
    name: str
    value: Any
    number: float
    has_refs: bool = False
    identity: int = 0  # It stays while the sender's variable has the same object.
    is_update: bool = False  # Whether the sender has computed it from the value before.
    # The attempt to read a bundle that made it. One that failed may have made another.
    reading: object = None
    # Whether an object's methods may read it when no call carries their code.
    may_outlive_calls: bool = False
    is_written: bool = False  # Whether the sender has been told that the worker has assigned the variable.

    @property
    def is_state(self) -> bool:
        """Whether the variable is data. A method, say, may take another form in the class's copy."""
        if type(self.holder) is not KeptClass:
            return True
        is_code = hasattr(type(self.value), "__get__") or isinstance(self.holder.cls, enum.EnumMeta)
        return not (is_code or self.name.startswith(("__", "_abc_")))

    def leaves_alone(self, old: Assignment, current: Any) -> bool:
        """Whether the worker's own value, `current`, stays in place of this version.

        Raises if the worker's change would be lost.
        """
        if not old.identity or not self.identity or self.number == old.number:
            return False
        if self.identity != old.identity and not self.is_update:
            return False
        inside = (
            everything_in(current, (), limit=_PARTS_OF_A_WRAPPER) if self.identity == old.identity else ()
        )
        if any(each is self.value for each in inside):  # Such as `model = torch.compile(model)`.
            return True
        raise SerializationError(_CONFLICT.format(self.name))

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
    client: weakref.ref[ClientState]
    assigned: dict[str, Assignment] = dataclasses.field(default_factory=dict)  # Each has only its value's id.


# A sender, its number for the namespace or else 0, and its version's number.
VariableOrigin = tuple[bytes, int, float]


def origin_of(holder: Any, name: str, value: Any) -> VariableOrigin | None:
    """Which client's version a variable is, for a worker that passes it on. None if it has changed here."""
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


def catch_up(new: Assignment, origin: VariableOrigin) -> None:
    """Applies a variable that a peer has passed on to its own client's state here, which methods use."""
    sender, namespace, number = origin
    for client in list(_clients):
        holder = client.namespaces.get(namespace) if namespace else new.holder
        if client.sender == sender and holder is not None:
            client.assign(
                dataclasses.replace(
                    new, holder=holder, number=number - _HALF_A_VERSION, identity=0, reading=None
                )
            )


class ClientState:
    """The variables and objects of one client's script. It lasts as long as that client's connection."""

    def __init__(self, sender: bytes) -> None:
        self.sender = sender
        self.lock = threading.RLock()
        self.namespaces: weakref.WeakValueDictionary[int, Namespace] = weakref.WeakValueDictionary()
        self.objects = Objects()
        self._id = os.urandom(8)
        self._views: set[CallView] = set()
        self._contested: list[Namespace | _ContestedAttribute] = []
        _clients.add(self)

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
        if keeper is not None and is_author and keeper.is_author and keeper.client() is not self:
            cls = make(*classes.with_key(args, classes.separate_key(key, self._id)))
            classes.is_original[cls], keeper = False, classes.keepers.get(cls)
        if keeper is None or keeper.client() is None or (is_author and not keeper.is_author):
            classes.keepers[cls] = _Keeper(self.sender, is_author, weakref.ref(self))
            classes.by_key[key] = cls
        return cls

    def has_defined(self, cls: type) -> bool:
        keeper = classes.keepers.get(cls)
        return keeper is not None and keeper.is_author and keeper.client() is self

    def assign(self, new: Assignment) -> None:
        """Does nothing if a later version is in place."""
        with self.lock:
            if type(new.holder) is KeptClass:
                self._assign_attribute(new, new.holder.cls)
                return
            namespace, name = new.holder, new.name
            if not new.replaces(old := namespace.assigned.get(name)):
                return
            if old is not None:
                current = namespace.get(name, ABSENT)
                if not is_same(current, old.value) and new.leaves_alone(old, current):
                    namespace.assigned[name] = new
                    return
                for view in self._views:
                    if old.number in view.numbers:
                        self._keep_for(view, namespace, name, current)
            namespace.assigned[name] = new
            set_entry(namespace, name, new.value)

    def _assign_attribute(self, new: Assignment, cls: type, view: CallView | None = None) -> None:
        """Assigns a class attribute. The call with `view` sees this version, even if a later one is there."""
        if (keeper := classes.keepers.get(cls)) is None or keeper.client() is not self:
            return
        if not new.replaces(old := keeper.assigned.get(name := new.name)):
            if view is not None and old.number > new.number and new.is_state:
                self._keep_attribute_for([view], cls, name, new.value)
            return
        current = _attribute_of(cls, name)
        stays = old and new.is_state and id(current) != old.value and new.leaves_alone(old, current)
        keeper.assigned[name] = dataclasses.replace(new, holder=None, value=id(new.value))
        if stays:
            return
        if old is not None and new.is_state:
            earlier = [each for each in self._views if old.number in each.numbers]
            self._keep_attribute_for(earlier, cls, name, current)
        if type(contested := vars(cls).get(name)) is _ContestedAttribute and new.is_state:
            contested.value = new.value
        elif new.value is not ABSENT:
            new.holder.set_state(cls, ({name: new.value}, {}))
        elif name in vars(cls):
            delattr(cls, name)

    def _keep_attribute_for(self, views: list[CallView], cls: type, name: str, value: Any) -> None:
        latest = _attribute_of(cls, name)
        if not views or hasattr(type(value), "__get__") or hasattr(type(latest), "__get__"):
            return
        for view in views:
            view.earlier[id(cls), name] = value
        if type(vars(cls).get(name)) is not _ContestedAttribute:
            self._contested.append(contested := _ContestedAttribute(cls, name, latest))
            type.__setattr__(cls, name, contested)

    def withdraw(self, old: Assignment) -> None:
        """Drops an outdated value that holds refs. Any other value stays until the next one arrives."""
        is_global = isinstance(old.holder, Namespace)
        if old.has_refs and not old.may_outlive_calls and is_global and old.holder.get(old.name) is old.value:
            self.assign(Assignment(old.holder, old.name, ABSENT, old.number + _HALF_A_VERSION))

    def newly_assigned(self, assignments: Iterable[Assignment]) -> list[int]:
        """The identities of those whose variables the worker has assigned since."""
        found = []
        for each in assignments:
            is_global = type(holder := each.holder) is not KeptClass
            current = (holder if is_global else holder.cls.__dict__).get(each.name, ABSENT)
            if current is each.value or each.is_written or not each.is_state:
                continue
            keeper = holder if is_global else classes.keepers.get(holder.cls)
            latest = None if keeper is None else keeper.assigned.get(each.name)
            current = current if is_global else _attribute_of(holder.cls, each.name)
            if latest and latest.number == each.number and not is_same(current, each.value):
                each.is_written = True
                found.append(each.identity)
        return found

    def begin(self, view: CallView, assignments: Iterable[Assignment]) -> None:
        with self.lock:
            for each in assignments:
                if type(holder := each.holder) is KeptClass:
                    self._assign_attribute(each, holder.cls, view)
                elif (latest := holder.assigned.get(each.name)) is None or latest.number < each.number:
                    self.assign(each)
                elif latest.number > each.number:
                    self._keep_for(view, holder, each.name, each.value)
            self._views.add(view)

    def _keep_for(self, view: CallView, namespace: Namespace, name: str, value: Any) -> None:
        view.earlier[id(namespace), name] = value
        if type(namespace) is Namespace:
            namespace.__class__ = _Contested
            self._contested.append(namespace)

    def end(self, view: CallView) -> None:
        if view not in self._views:
            return
        with self.lock:
            self._views.discard(view)
            view.earlier.clear()
            if self._contested and not any(each.earlier for each in self._views):
                while self._contested:
                    if isinstance(contested := self._contested.pop(), Namespace):
                        contested.__class__ = Namespace
                    else:
                        contested.settle()


class CallView(RunningCall):
    """One call's view of the script's variables."""

    __slots__ = ("client", "earlier", "reading")

    def __init__(self, client: ClientState, numbers: list[int]) -> None:
        self.client, self.numbers, self.old_copies = client, frozenset(numbers), []
        self.reading: Any = None  # A `Reading`, while it reads a bundle.
        self.earlier: dict[tuple[int, str], Any] = {}  # By the id of the namespace or class, and the name.


_clients: weakref.WeakSet[ClientState] = weakref.WeakSet()
