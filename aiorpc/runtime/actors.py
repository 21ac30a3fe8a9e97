"""One plain method at a time on each object, in the order that each client sent them.

Two queues do it. On its connection, a request waits in a `Lines` line until those before it are complete,
so a slow upload delays only its own sender. Then it waits for a `Turn` on the object.
"""

from __future__ import annotations

import os
import threading
from collections import OrderedDict
from collections.abc import Collection, Hashable
from typing import TYPE_CHECKING

from aiorpc.executor import Executor, Job
from aiorpc.fair_queue import FairQueue

if TYPE_CHECKING:
    from aiorpc.runtime.invocation import Invocation


class Lines:
    def __init__(self) -> None:
        self._lines: dict[Hashable, OrderedDict[Invocation, None]] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._lines

    def join(self, key: Hashable, invocation: Invocation) -> None:
        self._lines.setdefault(key, OrderedDict())[invocation] = None
        invocation.line = key

    def leave(self, invocation: Invocation) -> None:
        key, invocation.line = invocation.line, None
        del self._lines[key][invocation]
        # Through the queue, or a line of requests that all fail would recurse.
        invocation.connection.home.post_later(self.advance, key)

    def advance(self, key: Hashable) -> None:
        while line := self._lines.get(key):
            first = next(iter(line))
            if not first.ready:
                return
            del line[first]
            first.line = None
            first.take_off()
        self._lines.pop(key, None)


class _Gate:
    """Admits one turn at a time."""

    __slots__ = ("holder", "waiting")

    def __init__(self) -> None:
        self.holder: Turn | None = None
        self.waiting: FairQueue[Turn] = FairQueue()


# By the id of the object, for as long as some turn on it exists. It spans endpoints, as objects can.
_gates: dict[int, _Gate] = {}
_lock = threading.Lock()


class Turn(_Gate):
    """The right to run one job on an object. It is also the gate for its own nested calls that re-enter."""

    __slots__ = ("_executor", "_gate", "_job", "_sender", "_subject", "_token", "over")

    def __init__(self, subject: object, executor: Executor, job: Job, sender: Hashable) -> None:
        super().__init__()
        self._subject = subject
        self._executor = executor
        self._job: Job | None = job
        self._sender = sender
        self._token: bytes | None = None
        self._gate: _Gate | None = None
        self.over = False

    @property
    def token(self) -> bytes:
        with _lock:
            if self._token is None:
                self._token = os.urandom(16)
            return self._token

    def enter(self, tokens: Collection[bytes]) -> None:
        with _lock:
            gate = _gates.get(id(self._subject))
            if gate is None:
                gate = _gates[id(self._subject)] = _Gate()
            while gate.holder is not None and gate.holder._token in tokens:
                gate = gate.holder
            self._gate = gate
            if gate.holder is not None:
                gate.waiting.put(self, self._sender)
                return
            gate.holder = self
        self._submit(urgent=bool(tokens))

    def withdraw(self) -> bool:
        """Gives the turn up if it has not come yet."""
        with _lock:
            if self._gate is None or not self._gate.waiting.remove(self):
                return False
        self._job = None
        return True

    def leave(self) -> None:
        """The object passes on once this turn, and every turn that re-entered under it, is over."""
        following = None
        with _lock:
            self.over = True
            turn: _Gate | None = self
            while isinstance(turn, Turn) and turn.over and turn.holder is None:
                gate = turn._gate
                assert gate is not None
                following = gate.holder = gate.waiting.take() if gate.waiting else None
                if following is None and not isinstance(gate, Turn):
                    del _gates[id(self._subject)]
                turn = gate
        self._subject = None
        if following is not None:
            following._submit(urgent=False)

    def _submit(self, *, urgent: bool) -> None:
        job, self._job = self._job, None
        assert job is not None
        self._executor.submit(job, self._sender, urgent=urgent)


def is_busy(subject: object) -> bool:
    return id(subject) in _gates


def may_reenter(subject: object, tokens: Collection[bytes]) -> bool:
    gate = _gates.get(id(subject))
    holder = gate.holder if gate is not None else None
    return holder is not None and holder._token in tokens
