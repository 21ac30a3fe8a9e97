"""What the other side's script has left here: the lessons that came, and the objects in them by number."""

from __future__ import annotations

import dataclasses
import functools
import gc
import logging
import operator
import threading
import time
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from aiorpc.codec import Reference
from aiorpc.concurrency.future import Future, add_listener, ignore_failure, reject, resolve
from aiorpc.concurrency.jobs import off_the_loop
from aiorpc.errors import ProtocolError, SerializationError
from aiorpc.lazy import is_tensor
from aiorpc.runtime.connection import Connection, Host
from aiorpc.runtime.hooks import HandlerHook
from aiorpc.runtime.messages import IncomingMessage
from aiorpc.runtime.outgoing import Fetch
from aiorpc.runtime.resolving import ResolvedRefs
from aiorpc.runtime.scope import current_request
from aiorpc.scripting.guests import Assignment, Guest, KeptClass, Visit, current_visit
from aiorpc.scripting.kept_code import without_own_parameters
from aiorpc.scripting.lineages import Lineage, Reading
from aiorpc.v1 import exchange_pb2 as pb

logger = logging.getLogger("aiorpc")

_LEAST_PAUSE = 0.05
_PAUSE_FOR_EACH_SECOND_OF_COLLECTING = 10
_lesson_of, _value_of = operator.attrgetter("lesson"), operator.attrgetter("value")


class _Entry:
    __slots__ = ("__weakref__", "lesson", "value")

    def __init__(self, lesson: _Lesson) -> None:
        self.lesson: _Lesson | None = lesson  # Until that has been read.
        self.value: Any = None


class _Lesson:
    """It is read by the first request that needs it. If that fails, its sender is told."""

    def __init__(
        self, number: int, message: IncomingMessage, uses: list[_Entry], refs: ResolvedRefs | None
    ) -> None:
        self.number, self.message, self.uses, self.refs = number, message, uses, refs
        self.has_failed = False
        self.defines: list[tuple[int, weakref.ref[_Entry]]] = []
        self.complete: Future[None] = Future()
        ignore_failure(self.complete)
        message.when_ready(functools.partial(_settle, self.complete))


def _settle(future: Future[None], error: BaseException | None) -> None:
    resolve(future) if error is None else reject(future, error)


class Library:
    def __init__(self, connection: Connection, sender: bytes) -> None:
        self._connection = connection
        self._guest = Guest(sender)
        self._entries: dict[int, _Entry] = {}
        self._own_classes: weakref.WeakKeyDictionary[type, Any] = weakref.WeakKeyDictionary()
        self._reading = threading.RLock()
        has_class = functools.partial(_is_still_kept, self._own_classes)
        self.answering = dataclasses.replace(connection.sending, has_class=has_class)  # For results.
        weakref.finalize(self._guest, _collector.request, connection.endpoint).atexit = False
        add_listener(connection.ended, lambda _: self._close())

    # On the loop.

    def add(self, envelope: pb.Envelope) -> None:
        connection, message = self._connection, IncomingMessage(self._connection, envelope)
        uses = self._find(envelope.lesson.uses, message)
        has_refs = message.refs and message.defect is None
        lesson = _Lesson(
            envelope.id,
            message,
            uses,
            ResolvedRefs(connection, message, Fetch, 0, None, ()) if has_refs else None,
        )
        for index, number in enumerate(envelope.lesson.numbers):
            if number:
                self._entries[number] = entry = _Entry(lesson)
                lesson.defines.append((index, weakref.ref(entry)))

    def release(self, numbers: Iterable[int]) -> None:
        values = {each: entry.value for each in numbers if (entry := self._entries.pop(each, None))}
        drops_a_ref = any(issubclass(type(each), Reference) for each in values.values())
        for number, value in values.items():
            if type(value) is Assignment:
                self._guest.withdraw(value)
            elif drops_a_ref:
                self._guest.objects.withdraw(value, number)

    def lend(self, request: pb.Request, message: IncomingMessage) -> Loan:
        """The message then waits for its lessons too."""
        kept = request.kept[:]
        entries = self._find(kept + request.linked[:], message)
        self._guest.objects.users.add(visit := Visit(self._guest, kept))
        return Loan(self, visit, entries, len(kept), bool(request.hold))

    def _find(self, numbers: Sequence[int], message: IncomingMessage) -> list[_Entry]:
        try:
            entries = list(map(self._entries.__getitem__, numbers))
        except KeyError as error:
            raise ProtocolError(f"no lesson has brought object {error}") from None
        for lesson in set(filter(None, map(_lesson_of, entries))):
            message.wait_for(lesson.complete)
        return entries

    def unread_lessons(self) -> list[int]:
        """Those that have failed, and those that build on them."""
        lessons = set(filter(None, map(_lesson_of, list(self._entries.values()))))
        unread: set[_Lesson] = set()
        for lesson in sorted(lessons, key=lambda each: each.number):
            if lesson.has_failed or any(
                each in unread or each.has_failed for each in filter(None, map(_lesson_of, lesson.uses))
            ):
                unread.add(lesson)
        return [lesson.number for lesson in unread]

    def _close(self) -> None:
        self._connection.library = None
        self._entries.clear()

    # On any thread.

    def values_of(self, entries: list[_Entry]) -> list[Any]:
        for entry in filter(_lesson_of, entries):
            with self._reading:
                if entry.lesson is not None:
                    self._read(entry.lesson)
        return list(map(_value_of, entries))

    def _read(self, lesson: _Lesson) -> None:
        decoder = lesson.message.decoder(self._connection.receiving)
        decoder.kept = known = self.values_of(lesson.uses)
        reading = current_visit.get().reading = Reading(self._guest.objects, known)
        try:
            values = decoder.value([] if lesson.refs is None else lesson.refs.items(), leaves=True)
            if type(values) is not list or any(index >= len(values) for index, _ in lesson.defines):
                raise SerializationError("a lesson is not a list with an object for each of its numbers")
        except BaseException:
            lesson.has_failed = True
            raise
        finally:
            reading.end()
        for index, weak in lesson.defines:
            if (entry := weak()) is not None:
                entry.value, entry.lesson = values[index], None
                if isinstance(entry.value, type) and self._guest.has_defined(entry.value):
                    self._own_classes[entry.value] = weak


def _is_still_kept(entries: Mapping[type, weakref.ref[_Entry]], cls: type) -> bool:
    """The other side releases a class when its original is gone."""
    return cls in entries and entries[cls]() is not None


class Loan(HandlerHook):
    """What one request has named. It keeps that, whatever the sender releases meanwhile."""

    _has_begun = _has_returned = False
    _written: Sequence[int] = ()

    def __init__(
        self, library: Library, visit: Visit, entries: list[_Entry], first_linked: int, outlives_call: bool
    ) -> None:
        self._library, self.visit, self._entries = library, visit, entries
        self._first_linked, self._outlives_call = first_linked, outlives_call
        self._assignments: list[Assignment] = []
        self._lineages: list[Lineage] = []

    def begin(self) -> tuple[list[Any], list[Any]]:
        """Brings the variables up to date. Returns the kept objects, and the linked tensors."""
        values, visit = self._library.values_of(self._entries), self.visit
        if not all(map(is_tensor, linked := values[self._first_linked :])):
            raise SerializationError("a request links gradients to an object that is not a tensor")
        if assignments := [each for each in values if type(each) is Assignment]:
            if self._outlives_call or KeptClass in [type(each.holder) for each in assignments]:
                for each in assignments:
                    each.may_outlive_calls = True
            visit.guest.begin(visit, assignments)
        self._assignments, self._lineages = assignments, [each for each in values if type(each) is Lineage]
        self._has_begun = True
        request: Any = current_request.get()
        if assignments or self._lineages:
            request.hooks = (*request.hooks, self)
        return values, without_own_parameters(request.subject, linked) if linked else linked

    def on_outcome(self, request: Any, outcome: Any, encoded: Any) -> None:
        """Before the next method of the object begins, so that this call no longer counts as under way."""
        guest, self._has_returned = self.visit.guest, True
        guest.objects.leave(self.visit)
        if self._lineages:
            caller = request.fields.name, request.fields.kept[0]
            self._written = guest.objects.newly_written(self._lineages, caller)

    def on_reply(self, reply: dict[str, Any]) -> None:
        if not self._has_begun:
            reply["unread_lessons"] = self._library.unread_lessons()
            return
        guest = self.visit.guest
        if not self._has_returned:  # It has failed, or was a stream. The loop must not wait for a lock.
            self._written = guest.objects.newly_written(self._lineages, None)
        if written := [*self._written, *guest.newly_assigned(self._assignments)]:
            reply["written"] = written

    def end(self) -> None:
        self.visit.guest.end(self.visit)
        if not self._has_returned:
            try:
                self.visit.guest.objects.leave(self.visit)
            except SerializationError as conflict:  # Nobody is left to tell.
                logger.error("%s", conflict)


class _Collector:
    """Functions and their globals hold each other, and an idle worker would never collect them."""

    def __init__(self) -> None:
        self._waiting: weakref.WeakSet[Any] = weakref.WeakSet()
        self._pause = _LEAST_PAUSE

    def request(self, endpoint: Host) -> None:
        """From any thread, and in a finalizer."""
        if not endpoint.closed:
            endpoint.loop.post_later(self._schedule, endpoint)

    def _schedule(self, endpoint: Host) -> None:
        if endpoint not in self._waiting and not endpoint.closed:
            self._waiting.add(endpoint)
            endpoint.loop.call_later(self._pause, self._start, endpoint)

    def _start(self, endpoint: Host) -> None:
        self._waiting.discard(endpoint)
        if not endpoint.closed:
            off_the_loop(self._collect)

    def _collect(self) -> None:
        began = time.thread_time()
        gc.collect()
        self._pause = max(_LEAST_PAUSE, _PAUSE_FOR_EACH_SECOND_OF_COLLECTING * (time.thread_time() - began))


_collector = _Collector()
