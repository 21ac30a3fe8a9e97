"""One plain method at a time on each object, in the order that each client sent them.

Two queues do it. On its connection, a request waits in a `Lines` line until those before it are complete,
so a slow upload delays only its own sender. Then it waits for the object's lock.
"""

from __future__ import annotations

import os
import threading
from collections import OrderedDict
from collections.abc import Collection, Hashable
from typing import Any, Protocol

from aiorpc.concurrency.executor import Executor, Job
from aiorpc.concurrency.fair_queue import FairQueue
from aiorpc.concurrency.loops import Loop
from aiorpc.lazy import imported, torch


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
    _rivals: FairQueue[ObjectLock] | None = None  # Those that wait for its place, or that it waits among.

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
                    holder._rivals = FairQueue()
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
                following = (
                    claim._rivals.take() if claim._rivals is not None and claim._rivals.waiting else None
                )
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


def is_busy(subject: object) -> bool:
    return id(subject) in _holders


def may_reenter(subject: object, tokens: Collection[bytes]) -> bool:
    holder = _holders.get(id(subject))
    return holder is not None and holder._token in tokens
