"""One plain method at a time on each object, in the order that each client sent them.

Two queues do it. On its connection, a request waits in a `Lines` line until those before it are complete,
so a slow upload delays only its own sender. Then it waits for the object's lock, which goes to the senders in
rotation. A client that hands a ref on puts a `Barrier` behind its methods, which nobody overtakes.
"""

from __future__ import annotations

import os
import threading
from collections import OrderedDict
from collections.abc import Collection, Hashable, Sequence
from typing import Any, Protocol

from aiorpc.concurrency.executor import Executor, Job
from aiorpc.concurrency.fair_queue import FairQueue
from aiorpc.concurrency.future import Future, add_listener, end_of, resolve
from aiorpc.concurrency.jobs import FutureJob
from aiorpc.concurrency.loops import Loop
from aiorpc.lazy import imported, torch
from aiorpc.protocol.owned import OwnedValue


class Waiting(Protocol):
    line: Hashable
    ready: bool

    def go(self) -> None: ...


class Lines:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self.waiting: dict[Hashable, OrderedDict[Waiting, None]] = {}

    def join(self, key: Hashable, request: Waiting) -> None:
        self.waiting.setdefault(key, OrderedDict())[request] = None
        request.line = key

    def leave(self, request: Waiting) -> None:
        key, request.line = request.line, None
        del self.waiting[key][request]
        # Through the queue, or a line of requests that all fail would recurse.
        self._loop.post_later(self.advance, key)

    def advance(self, key: Hashable) -> None:
        while line := self.waiting.get(key):
            first = next(iter(line))
            if not first.ready:
                return
            del line[first]
            first.line = None
            first.go()
        self.waiting.pop(key, None)


class _Rivals(FairQueue["ObjectLock"]):
    __slots__ = ("ahead",)

    def __init__(self) -> None:
        super().__init__()
        self.ahead: OrderedDict[ObjectLock, None] = OrderedDict()

    def fix_order(self) -> None:
        """Those that wait now go before all that come later."""
        while self.waiting:
            self.ahead[super().take()] = None

    def next_claim(self) -> ObjectLock | None:
        return self.ahead.popitem(last=False)[0] if self.ahead else self.take() if self.waiting else None

    def remove(self, item: ObjectLock) -> bool:
        return self.ahead.pop(item, True) is None or super().remove(item)


# By the id of the object, whoever holds its lock. It spans endpoints, as objects can.
_holders: dict[int, ObjectLock] = {}
_mutex = threading.Lock()


class ObjectLock:
    """One job's claim on an object. The job is submitted when the claim is granted.

    Nested calls that show the holder's token may enter the object again. They too go one at a time.
    """

    over = False
    _token: bytes | None = None
    _outer: ObjectLock | None = None  # The claim that this one entered under.
    _inner: ObjectLock | None = None  # The one that has entered under this one.
    _rivals: _Rivals | None = None  # Those that wait for its place, or that it waits among.

    def __init__(self, subject: object, executor: Executor, job: Job, sender: Hashable) -> None:
        self._subject = subject
        self._executor = executor
        self._job: Any = job
        self._sender = sender

    @property
    def token(self) -> bytes:
        with _mutex:
            if self._token is None:
                self._token = os.urandom(16)
            return self._token

    def acquire(self, tokens: Collection[bytes]) -> None:
        with _mutex:
            holder = _holders.get(id(self._subject))
            while holder is not None and holder._token in tokens:
                self._outer, holder = holder, holder._inner
            if holder is not None:
                if holder._rivals is None:
                    holder._rivals = _Rivals()
                self._rivals = holder._rivals
                self._rivals.put(self, self._sender)
                return
            if self._outer is None:
                _holders[id(self._subject)] = self
            else:
                self._outer._inner = self
        self._submit(urgent=bool(tokens))

    def _submit(self, *, urgent: bool = False) -> None:
        job, self._job = self._job, None
        if self._outer is None and imported("torch") and issubclass(type(self._subject), torch.nn.Module):
            self._executor.submit_for_model(id(self._subject), job, self._sender, urgent=urgent)
        else:
            self._executor.submit(job, self._sender, urgent=urgent)

    def withdraw(self) -> bool:
        """Gives the claim up if it has not been granted yet."""
        with _mutex:
            if self._rivals is None or not self._rivals.remove(self):
                return False
        self._job = None
        return True

    def release(self) -> None:
        """The object passes on once this claim, and every one that entered under it, is over."""
        following = None
        with _mutex:
            self.over = True
            claim: ObjectLock | None = self
            while claim is not None and claim.over and claim._inner is None:
                following = None if claim._rivals is None else claim._rivals.next_claim()
                if claim._outer is not None:
                    claim._outer._inner = following
                elif following is not None:
                    _holders[id(self._subject)] = following
                else:
                    del _holders[id(self._subject)]
                claim = claim._outer
        self._subject = None
        if following is not None:
            following._submit()


class Barrier:
    """Follows one sender's requests on a value until they wait for its lock, and keeps later ones behind."""

    ready = True
    line: Hashable = None

    def __init__(self, connection: Any, value: OwnedValue, origin: int, tokens: Sequence[bytes]) -> None:
        """On the loop, as a request arrives."""
        self.passed: Future[None] = Future()
        self._connection, self._value, self._origin, self._tokens = connection, value, origin, tokens
        for key in ((origin, value), self._key()):
            if key in connection.lines.waiting:
                connection.lines.join(key, self)
                return
        self.go()

    def _key(self) -> Hashable:
        return order_key(self._value.value, self._origin, self._tokens)

    def go(self) -> None:
        if (in_middleware := self._connection.turns.get(self._key())) is None:
            self._fix_order()
        else:
            add_listener(in_middleware, self._fix_order)

    def _fix_order(self, _: object = None) -> None:
        with _mutex:
            holder = _holders.get(id(self._value.value))
            while holder is not None:
                if holder._rivals is not None:
                    holder._rivals.fix_order()
                holder = holder._inner
        resolve(self.passed)


def take_turn(subject: object, executor: Executor, sender: Hashable, tokens: Sequence[bytes]) -> Future[None]:
    """Finishes when the object's lock has come to this sender, and passed on."""
    job = FutureJob(lambda: None)
    lock = ObjectLock(subject, executor, job, sender)
    add_listener(job.future, lambda _: lock.release())
    lock.acquire(tokens)
    return end_of(job.future)


def order_key(subject: object, origin: int, tokens: Sequence[bytes]) -> Hashable:
    """A method's nested calls keep their own order, but must not queue behind those that wait for it."""
    return origin, id(subject), tokens[-1] if tokens and may_reenter(subject, tokens) else None


def is_busy(subject: object) -> bool:
    return id(subject) in _holders


def may_reenter(subject: object, tokens: Collection[bytes]) -> bool:
    holder = _holders.get(id(subject))
    return holder is not None and holder._token in tokens
