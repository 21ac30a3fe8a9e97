"""Chooses among a pool's replicas, and holds what has none to go to."""

from __future__ import annotations

import asyncio
import itertools
import time
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from aiorpc.cluster.replica import Replica
from aiorpc.concurrency.future import Future, add_listener, ignore_failure, reject, resolve
from aiorpc.errors import Disconnected, Overloaded, RpcError, Unauthorized
from aiorpc.runtime.connection import Connection
from aiorpc.runtime.dialer import Dialer
from aiorpc.runtime.endpoint import Endpoint

_CLOSED = "the pool is closed"
_STRAGGLER_SECONDS = 1.0
_LEAST_WAIT_SECONDS = 1.0


class _Wait(NamedTuple):
    since: float
    tried: Collection[Connection]
    is_due: bool = False


class Balancer:
    def __init__(self, endpoint: Endpoint, dialers: Iterable[Dialer], patience: float | None) -> None:
        self.endpoint = endpoint
        self.replicas = [Replica(dialer, self._review) for dialer in dialers]
        self._patience = patience
        self._turns = itertools.count()
        self._waits: dict[Future[Replica], _Wait] = {}

    # On any thread.

    def choose(self, tried: Collection[Connection] = ()) -> Replica | None:
        """The live replica with the fewest unanswered calls from this pool. Equals take turns."""
        live = [each for each in self.replicas if each.is_live and each.connection not in tried]
        if not live:
            return None
        first = next(self._turns) % len(live)
        return min(live[first:] + live[:first], key=lambda each: len(each.calls))

    def choose_any(self) -> Replica:
        """If none is live, one that was: its connection turns the call away, and so starts the search."""
        return self.choose() or next(each for each in self.replicas if each.connection is not None)

    # On the loop.

    def find(self, tried: Collection[Connection] = ()) -> Future[Replica]:
        """Like `choose`, but waits: for `patience` seconds, or else a moment and one dial of each replica."""
        found: Future[Replica] = Future(self.endpoint.loop)
        ignore_failure(found)
        wait, limit = _Wait(time.monotonic(), tried), self.endpoint.limits.max_calls_in_flight
        if self._settle(found, wait):
            return found
        if len(self._waits) >= limit:
            reject(found, Overloaded(f"too many calls wait for a replica (max_calls_in_flight={limit})"))
            return found
        self._waits[found] = wait
        add_listener(found, self._waits.pop)
        seconds = _LEAST_WAIT_SECONDS if self._patience is None else self._patience
        timer = self.endpoint.loop.call_later(seconds, self._on_due, found)
        add_listener(found, lambda _: timer.cancel())
        for replica in self.replicas:
            replica.hurry()
        return found

    async def open(self) -> None:
        """Returns once a replica is live, and the others have answered or had a moment more."""
        found = self.find()
        for replica in self.replicas:
            replica.dial()
        await found
        greetings = [each.latest.opened for each in self.endpoint.dialers.values() if each.latest]
        await asyncio.wait(greetings, timeout=_STRAGGLER_SECONDS)  # type: ignore[type-var]

    async def close(self) -> None:
        for replica in self.replicas:
            replica.stop()
        self.endpoint.closed = True
        self._review()
        await self.endpoint.close(_CLOSED)

    def _on_due(self, found: Future[Replica]) -> None:
        wait = self._waits[found] = self._waits[found]._replace(is_due=True)
        self._settle(found, wait)

    def _review(self) -> None:
        for found, wait in list(self._waits.items()):
            self._settle(found, wait)

    def _settle(self, found: Future[Any], wait: _Wait) -> bool:
        if self.endpoint.closed:
            reject(found, Disconnected(_CLOSED))
        elif (replica := self.choose(wait.tried)) is not None:
            resolve(found, replica)
        elif self._is_hopeless(wait):
            reject(found, self._no_replica())
        return found.done()

    def _is_hopeless(self, wait: _Wait) -> bool:
        if wait.is_due and self._patience is not None:
            return True
        is_refused = all(isinstance(each.error, Unauthorized) for each in self.replicas)
        return (wait.is_due or is_refused) and all(each.is_known_since(wait.since) for each in self.replicas)

    def _no_replica(self) -> RpcError:
        errors = [
            each.error
            or Disconnected(f"{each.address} {'is shutting down' if each.connection else 'has not answered'}")
            for each in self.replicas
        ]
        kinds = {type(error) for error in errors}
        kind = kinds.pop() if len(kinds) == 1 else Disconnected
        return kind(f"no replica can take calls: {'; '.join(map(str, errors))}")
