"""Brings the sender's changes into the worker's objects, and keeps what the worker has written to them.

A change is merged in place, so all that holds the object sees it. But a call that is under way has to keep
the values of its own moment. Then the change goes into a new copy, and what that call writes to the old one
follows when it ends.
"""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

from aiorpc.concurrency import loops
from aiorpc.errors import SerializationError
from aiorpc.scripting import digests
from aiorpc.scripting.states import Conflict, State, Ties, blank_like, is_dense, is_reseeded

_SECONDS_OF_A_FREE_LOOK = 1e-4
_SECONDS_FOR_THE_LOCK = 0.1  # Another call's variables may take long to read.
_PAUSE_FOR_EACH_SECOND_OF_LOOKING = 20
_FUNCTIONS_REMEMBERED = 1024
_BOTH_SIDES = (
    "conflict: both you and the worker have changed {} of a {} among the script's variables. Change it on "
    "one side only, or assign its variable a new object, which replaces the worker's"
)
_TWO_CALLS = (
    "conflict: this call has changed {} of a {} among the script's variables, and meanwhile so have you or a "
    "later call. Wait for a call before you change an object that it writes to"
)


class VersionInfo(NamedTuple):
    """What the sender says of one version of an object."""

    number: int
    writes: int  # As a tensor counts them.
    doubts: int  # How often it has changed in a way that cannot be merged, or another may have got its id.
    has_refs: bool
    loads: int  # How often `load_state_dict` has overwritten it.


class KeptCopy:
    """An object on the worker. `base` is the state against which its changes are found."""

    __slots__ = ("__weakref__", "base", "info", "lineage", "sharers", "value", "writes")

    base: State

    def __init__(self, value: Any, info: VersionInfo, lineage: Lineage) -> None:
        self.value, self.info, self.lineage = value, info, weakref.ref(lineage)
        self.writes = digests.count_writes(value) if digests.is_own_data(value) else None
        self.sharers: list[RunningCall] = []  # Those whose copies may have the same memory.


class Lineage:
    """One object of the sender's, through all its versions."""

    __slots__ = ("__weakref__", "is_disowned", "is_written", "latest", "number")

    def __init__(self, number: int) -> None:
        self.number = number
        self.latest: KeptCopy | None = None
        self.is_written = False  # Whether the sender has been told so.
        self.is_disowned = False  # Whether what the worker writes to it is of no worth.

    def is_slow(self) -> bool:
        base = getattr(self.latest, "base", None)  # A copy that is being read has none yet.
        return base is not None and base.is_slow

    def has_changed(self, *, may_look: bool) -> bool:
        if (latest := self.latest) is None:
            return False
        if may_look:
            return not latest.base.matches(latest.value)
        return latest.writes is not None and latest.writes != digests.count_writes(latest.value)


class RunningCall:
    """A call, from its arrival until its handler has returned."""

    __slots__ = ("numbers", "old_copies")

    numbers: frozenset[int]  # Of the versions that it can reach.
    old_copies: list[KeptCopy]


class Objects:
    """The data of one client's script."""

    def __init__(self) -> None:
        self.users: set[RunningCall] = set()
        self.copies: weakref.WeakValueDictionary[int, KeptCopy] = weakref.WeakValueDictionary()  # By id.
        self.lock = threading.RLock()
        self._next_looks: dict[Hashable, float] = {}

    def add(self, value: Any, info: VersionInfo, lineage: Lineage) -> KeptCopy:
        made = self.copies[id(value)] = KeptCopy(value, info, lineage)
        return made

    def users_of(self, info: VersionInfo) -> list[RunningCall]:
        return [user for user in self.users.copy() if info.number in user.numbers]

    def disown(self, values: list[Any]) -> None:
        """Lets the sender's changes to these objects overwrite the worker's from now on."""
        for copy in filter(None, (self.copies.get(id(each)) for each in values)):
            if (lineage := copy.lineage()) is not None:
                lineage.is_disowned = True

    def leave(self, user: RunningCall) -> None:
        """Passes on what it has written to old copies, or raises."""
        self.users.discard(user)
        while user.old_copies:
            old = user.old_copies.pop()
            with self.lock:
                latest = None if (lineage := old.lineage()) is None or lineage.is_disowned else lineage.latest
                if latest is None or latest.value is old.value or old.base.matches(old.value):
                    continue
                base, old.base = old.base, State(old.value, self.copies)
                try:
                    put_in = base.merge(latest.value, old.value, Ties.RAISE, old.base)
                    if put_in(latest.value) is not latest.value:
                        raise Conflict("the values")
                except Conflict as conflict:
                    raise SerializationError(_TWO_CALLS.format(conflict, type(old.value).__name__)) from None

    def newly_written(self, lineages: list[Lineage], caller: Hashable) -> list[int]:
        """Looks after a function's first call, and then so that it costs little of the calls' time.

        In between, it goes by what torch has counted. With no `caller`, it reads no large data.
        """
        small: list[Lineage] = []
        large: list[Lineage] = []
        for each in lineages:
            if not (each.is_written or each.is_disowned):
                (large if each.is_slow() else small).append(each)
        # Apart, so that one large tensor does not put off the looks at the dict that holds it.
        found = self._changed(small, (caller, "small")) + self._changed(large, caller and (caller, "large"))
        for each in found:
            each.is_written = True
        return [each.number for each in found]

    def _changed(self, lineages: list[Lineage], schedule: Hashable) -> list[Lineage]:
        is_due = lineages and schedule and time.monotonic() >= self._next_looks.get(schedule, 0.0)
        if not (is_due and self.lock.acquire(timeout=0 if loops.running() else _SECONDS_FOR_THE_LOCK)):
            return [each for each in lineages if each.has_changed(may_look=False)]
        began = time.thread_time()
        try:
            found = [each for each in lineages if each.has_changed(may_look=True)]
        finally:
            self.lock.release()
        if (spent := time.thread_time() - began) > _SECONDS_OF_A_FREE_LOOK:
            if len(self._next_looks) >= _FUNCTIONS_REMEMBERED:
                self._next_looks.clear()
            self._next_looks[schedule] = time.monotonic() + _PAUSE_FOR_EACH_SECOND_OF_LOOKING * spent
        return found

    def withdraw(self, value: Any, number: int) -> None:
        """Frees a copy that may hold a ref which the sender has dropped, unless the worker has changed it."""
        old = self.copies.get(id(value))
        if old is None or old.info.number != number or not old.info.has_refs:
            return
        if (lineage := old.lineage()) is None or not self.lock.acquire(blocking=False):
            return
        try:
            if lineage.latest is old and not self.users_of(old.info) and old.base.matches(value):
                lineage.latest = None
                if (blank := blank_like(value)) is not None:  # The next version may hold itself.
                    lineage.latest = self.add(blank, old.info, lineage)
                    lineage.latest.base = State(blank, self.copies)
        finally:
            self.lock.release()


class Reading:
    """One attempt to read a bundle."""

    def __init__(self, objects: Objects, known: list[Any]) -> None:
        """It has the lock until its `end`, as the copies have no bases before then."""
        objects.lock.acquire()
        self.objects = objects
        self.known = known  # What the pickle names by index.
        self._unmarked: list[tuple[KeptCopy, Any]] = []

    def begin_lineage(self, number: int, info: VersionInfo, value: Any) -> Lineage:
        lineage = Lineage(number)
        if id(value) not in self.objects.copies:  # Or it is a singleton, such as a dtype.
            lineage.latest = self.objects.add(value, info, lineage)
            self.mark_later(lineage.latest, value)
        return lineage

    def mark_later(self, copy: KeptCopy, like: Any) -> None:
        self._unmarked.append((copy, like))

    def end(self) -> None:
        """Records the base states of the new copies, which are complete only now, and releases the lock."""
        try:
            for copy, like in self._unmarked:
                copy.base = State(like, self.objects.copies)
        finally:
            self._unmarked, self.known = [], []
            self.objects.lock.release()


class IncomingVersion:
    """A new version of an object, as it is read. The pickle uses it as that object's index."""

    def __init__(self, reading: Reading, lineage: Lineage, info: VersionInfo) -> None:
        """It picks the target at once, since the new content may hold the object itself."""
        self._reading, self._lineage, self._info = reading, lineage, info
        self._index, self._target, self._is_late = len(reading.known), None, False
        self._users: list[RunningCall] = []  # Of the copy that will not be the latest.
        if (old := lineage.latest) is not None:
            self._is_late = info.number < old.info.number  # Calls may begin in any order.
            if info.number != old.info.number:
                self._users = reading.objects.users_of(info if self._is_late else old.info)
            is_in_use = self._is_late or self._users or not reading.objects.users.isdisjoint(old.sharers)
            in_place = not is_in_use and info.doubts == old.info.doubts
            self._target = old.value if in_place else blank_like(old.value)
        reading.known.append(self._target)

    def __int__(self) -> int:
        return self._index

    def apply(self, fresh: Any) -> None:
        reading, old = self._reading, self._lineage.latest
        if old is None or fresh is old.value:
            reading.mark_later(self._make_latest(value := fresh), fresh)
        else:
            value = self._apply_late(old, fresh) if self._is_late else self._apply_to(old, fresh)
        reading.known[self._index] = value

    def _apply_to(self, old: KeptCopy, fresh: Any) -> Any:
        kept, base = self._reading.objects.copies, old.base
        is_loaded = self._info.loads != old.info.loads
        ties = Ties.OVERWRITE if is_loaded or self._lineage.is_disowned else Ties.AGREE
        if ties is Ties.AGREE and self._info.doubts != old.info.doubts and not base.matches(old.value):
            raise SerializationError(_BOTH_SIDES.format("the items or hooks", type(fresh).__name__))
        self._follow_up(old, fresh)  # First, so that no write of theirs falls in between.
        at_parting = State(old.value, kept) if self._users else base
        # The merge may give a tensor other data. Any other object has parts that are yet to be completed.
        as_sent = State(fresh, kept) if is_dense(fresh) else None
        was_written = is_loaded or self._info.writes != old.info.writes
        try:
            value = base.merge(old.value, fresh, ties, as_sent, was_written)(self._target)
        except Conflict as conflict:
            raise SerializationError(_BOTH_SIDES.format(conflict, type(fresh).__name__)) from None
        old.base, latest = at_parting, self._make_latest(value)
        if as_sent is not None:
            latest.base = as_sent
            latest.sharers = [*self._users, *self._reading.objects.users.intersection(old.sharers)]
        else:
            self._reading.mark_later(latest, fresh)
        return value

    def _apply_late(self, latest: KeptCopy, fresh: Any) -> Any:
        objects = self._reading.objects
        value = latest.base.merge(latest.value, fresh, Ties.OVERWRITE)(self._target)
        if value is not latest.value:
            self._reading.mark_later(copy := objects.add(value, self._info, self._lineage), value)
            self._follow_up(copy, latest.value, fresh)
        if is_dense(value):
            latest.sharers += self._users
        return value

    def _follow_up(self, old: KeptCopy, *successors: Any) -> None:
        for user in () if not self._users or any(map(is_reseeded, successors)) else self._users:
            user.old_copies.append(old)

    def _make_latest(self, value: Any) -> KeptCopy:
        latest = self._lineage.latest = self._reading.objects.add(value, self._info, self._lineage)
        return latest
