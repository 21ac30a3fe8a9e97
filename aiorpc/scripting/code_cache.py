"""Keeps the code bundles that the other side's script has sent, and the objects in them by number."""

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
from aiorpc.scripting.client_state import Assignment, CallView, ClientState, KeptClass, current_view
from aiorpc.scripting.kept_code import without_own_parameters
from aiorpc.scripting.lineages import Lineage, Reading
from aiorpc.v1 import exchange_pb2 as pb

logger = logging.getLogger("aiorpc")

_STATEFUL = frozenset({Assignment, Lineage})
_LEAST_PAUSE = 0.05
_PAUSE_FOR_EACH_SECOND_OF_COLLECTING = 10
_bundle_of, _value_of = operator.attrgetter("bundle"), operator.attrgetter("value")


class _Entry:
    __slots__ = ("__weakref__", "bundle", "value")

    def __init__(self, bundle: _ReceivedBundle) -> None:
        self.bundle: _ReceivedBundle | None = bundle  # Until that has been read.
        self.value: Any = None


class _ReceivedBundle:
    """A bundle that the first request which needs it will unpickle. If that fails, the sender is told."""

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


class CodeCache:
    def __init__(self, connection: Connection, sender: bytes) -> None:
        self._connection = connection
        self._client = ClientState(sender)
        self._entries: dict[int, _Entry] = {}
        self._own_classes: weakref.WeakKeyDictionary[type, Any] = weakref.WeakKeyDictionary()
        self._reading = threading.RLock()
        has_class = functools.partial(_is_still_kept, self._own_classes)
        self.answering = dataclasses.replace(connection.sending, has_class=has_class)  # For results.
        weakref.finalize(self._client, _collector.request, connection.endpoint).atexit = False
        add_listener(connection.ended, lambda _: self._close())

    # On the loop.

    def add(self, envelope: pb.Envelope) -> None:
        connection, message = self._connection, IncomingMessage(self._connection, envelope)
        uses = self._find(envelope.lesson.uses, message)
        has_refs = message.refs and message.defect is None
        bundle = _ReceivedBundle(
            envelope.id,
            message,
            uses,
            ResolvedRefs(connection, message, Fetch, 0, None, ()) if has_refs else None,
        )
        for index, number in enumerate(envelope.lesson.numbers):
            if number:
                self._entries[number] = entry = _Entry(bundle)
                bundle.defines.append((index, weakref.ref(entry)))

    def release(self, numbers: Iterable[int]) -> None:
        values = {each: entry.value for each in numbers if (entry := self._entries.pop(each, None))}
        drops_a_ref = any(issubclass(type(each), Reference) for each in values.values())
        for number, value in values.items():
            if type(value) is Assignment:
                self._client.withdraw(value)
            elif drops_a_ref:
                self._client.objects.withdraw(value, number)

    def lease(self, request: pb.Request, message: IncomingMessage) -> CodeLease:
        """Looks up the objects that a request names, and makes its message wait for their bundles."""
        kept = request.kept[:]
        entries = self._find(kept + request.linked[:], message)
        self._client.objects.users.add(view := CallView(self._client, kept))
        return CodeLease(self, view, entries, len(kept), bool(request.hold))

    def _find(self, numbers: Sequence[int], message: IncomingMessage) -> list[_Entry]:
        try:
            entries = list(map(self._entries.__getitem__, numbers))
        except KeyError as error:
            raise ProtocolError(f"no bundle has brought object {error}") from None
        for bundle in set(filter(None, map(_bundle_of, entries))):
            message.wait_for(bundle.complete)
        return entries

    def unread_bundles(self) -> list[int]:
        """The numbers of the bundles that could not be read, and of those that build on them."""
        bundles = set(filter(None, map(_bundle_of, list(self._entries.values()))))
        unread: set[_ReceivedBundle] = set()
        for bundle in sorted(bundles, key=lambda each: each.number):
            if bundle.has_failed or any(
                each in unread or each.has_failed for each in filter(None, map(_bundle_of, bundle.uses))
            ):
                unread.add(bundle)
        return [bundle.number for bundle in unread]

    def _close(self) -> None:
        self._connection.code_cache = None
        self._entries.clear()

    # On any thread.

    def values_of(self, entries: list[_Entry]) -> list[Any]:
        for entry in filter(_bundle_of, entries):
            with self._reading:
                if entry.bundle is not None:
                    self._read(entry.bundle)
        return list(map(_value_of, entries))

    def _read(self, bundle: _ReceivedBundle) -> None:
        decoder = bundle.message.decoder(self._connection.receiving)
        decoder.kept = known = self.values_of(bundle.uses)
        reading = current_view.get().reading = Reading(self._client.objects, known)
        try:
            values = decoder.value([] if bundle.refs is None else bundle.refs.items(), leaves=True)
            if type(values) is not list or any(index >= len(values) for index, _ in bundle.defines):
                raise SerializationError("a bundle is not a list with an object for each of its numbers")
        except BaseException:
            bundle.has_failed = True
            raise
        finally:
            reading.end()
        for index, weak in bundle.defines:
            if (entry := weak()) is not None:
                entry.value, entry.bundle = values[index], None
                if isinstance(entry.value, type) and self._client.has_defined(entry.value):
                    self._own_classes[entry.value] = weak


def _is_still_kept(entries: Mapping[type, weakref.ref[_Entry]], cls: type) -> bool:
    """The other side releases a class when its original is gone."""
    return cls in entries and entries[cls]() is not None


class CodeLease(HandlerHook):
    """Keeps the objects that one request has named alive, whatever the sender releases meanwhile."""

    _has_begun = _has_returned = False
    _written: Sequence[int] = ()

    def __init__(
        self, cache: CodeCache, view: CallView, entries: list[_Entry], first_linked: int, outlives_call: bool
    ) -> None:
        self._cache, self.view, self._entries = cache, view, entries
        self._first_linked, self._outlives_call = first_linked, outlives_call
        self._assignments: list[Assignment] = []
        self._lineages: list[Lineage] = []

    def enter(self) -> None:
        current_view.set(self.view)

    def begin(self) -> tuple[list[Any], list[Any]]:
        """Brings the variables up to date. Returns the kept objects, and the linked tensors."""
        values = self._cache.values_of(self._entries)
        if not all(map(is_tensor, linked := values[self._first_linked :])):
            raise SerializationError("a request links gradients to an object that is not a tensor")
        request: Any = current_request.get()
        if not _STATEFUL.isdisjoint(map(type, values)):
            self._take_state(values)
            request.hooks = (*request.hooks, self)
        self._has_begun = True
        return values, without_own_parameters(request.subject, linked) if linked else linked

    def _take_state(self, values: list[Any]) -> None:
        if assignments := [each for each in values if type(each) is Assignment]:
            if self._outlives_call or KeptClass in [type(each.holder) for each in assignments]:
                for each in assignments:
                    each.may_outlive_calls = True
            self.view.client.begin(self.view, assignments)
        self._assignments, self._lineages = assignments, [each for each in values if type(each) is Lineage]

    def on_outcome(self, request: Any, outcome: Any, encoded: Any) -> None:
        """Merges the call's writes, before the object's next method begins and would see it as running."""
        client, self._has_returned = self.view.client, True
        client.objects.leave(self.view)
        if self._lineages:
            caller = request.fields.name, request.fields.kept[0]
            self._written = client.objects.newly_written(self._lineages, caller)

    def on_reply(self, reply: dict[str, Any]) -> None:
        if not self._has_begun:
            reply["unread_lessons"] = self._cache.unread_bundles()
            return
        client = self.view.client
        if not self._has_returned:  # It has failed, or was a stream. The loop must not wait for a lock.
            self._written = client.objects.newly_written(self._lineages, None)
        if written := [*self._written, *client.newly_assigned(self._assignments)]:
            reply["written"] = written

    def end(self) -> None:
        self.view.client.end(self.view)
        if not self._has_returned:
            try:
                self.view.client.objects.leave(self.view)
            except SerializationError as conflict:  # Nobody is left to tell.
                logger.error("%s", conflict)


class _Collector:
    """Runs the garbage collector after a client leaves, as functions and their globals hold each other."""

    def __init__(self) -> None:
        self._waiting: weakref.WeakSet[Any] = weakref.WeakSet()
        self._pause = _LEAST_PAUSE

    def request(self, endpoint: Host) -> None:
        """Asks for a collection soon. Any thread may call it, also from a finalizer."""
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
