"""Chooses among a pool's replicas, and holds what has none to go to."""

from __future__ import annotations

import asyncio
import functools
import itertools
import time
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from aiorpc.cluster.replica import Replica
from aiorpc.concurrency.future import Future, add_listener, ignore_failure, reject, resolve, run_on
from aiorpc.concurrency.gathering import all_done
from aiorpc.config import PoolOptions
from aiorpc.errors import Disconnected, Overloaded, RpcError, Unauthorized
from aiorpc.runtime.connection import Connection
from aiorpc.runtime.dialer import Dialer
from aiorpc.runtime.endpoint import Endpoint
from aiorpc.transport.grpc_client import Target

_CLOSED = "the pool is closed"
_FOR_EVER = 1e9
_STRAGGLER_SECONDS = 1.0
_LEAST_WAIT_SECONDS = 1.0


class _Wait(NamedTuple):
    since: float
    tried: Collection[Connection]
    patience: float | None
    among: Sequence[Replica] | None  # None means those that the pool has at the time.
    is_due: bool = False


class Balancer:
    def __init__(self, endpoint: Endpoint, options: PoolOptions) -> None:
        self.endpoint = endpoint
        self.replicas: list[
            Replica
        ] = []  # It is replaced, never changed, and always has one that has opened.
        self.options = options
        self._patience = None if options.connect_timeout is None else min(options.connect_timeout, _FOR_EVER)
        self._keys = map(str, itertools.count())
        self._all: dict[Replica, str] = {}  # With those that come or go, and the keys of their dialers.
        self._turns = itertools.count()
        self._waits: dict[Future[Replica], _Wait] = {}

    # On any thread.

    def choose(
        self, tried: Collection[Connection] = (), among: Sequence[Replica] | None = None
    ) -> Replica | None:
        """The live replica with the least `load` from this pool. Equals take turns."""
        live = [each for each in among or self.replicas if each.is_live and each.connection not in tried]
        if not live:
            return None
        chosen = min(live, key=lambda each: (each.load, each.last_turn))
        chosen.last_turn = next(self._turns)
        return chosen

    def live_connections(self) -> list[Connection | None]:
        return [each.connection for each in self.replicas if each.is_live]

    def choose_any(self) -> Replica:
        """A live replica, or else one that was: its connection turns the call away, which starts a search."""
        return self.choose() or next(each for each in self.replicas if each.connection is not None)

    # On the loop.

    def find(self, tried: Collection[Connection] = ()) -> Future[Replica]:
        """Chooses a replica, waiting `patience` seconds for one, or else a moment and one dial of each."""
        return self._find(_Wait(time.monotonic(), tried, self._patience, None))

    def _find(self, wait: _Wait) -> Future[Replica]:
        found: Future[Replica] = Future(self.endpoint.loop)
        ignore_failure(found)
        limit = self.endpoint.limits.max_calls_in_flight
        if self._settle(found, wait):
            return found
        if len(self._waits) >= limit:
            reject(found, Overloaded(f"too many calls wait for a replica (max_calls_in_flight={limit})"))
            return found
        self._waits[found] = wait
        add_listener(found, self._waits.pop)
        seconds = _LEAST_WAIT_SECONDS if wait.patience is None else wait.patience
        timer = self.endpoint.loop.call_later(seconds, self._on_due, found)
        add_listener(found, lambda _: timer.cancel())
        for replica in wait.among or self.replicas:
            replica.hurry()
        return found

    async def use(self, targets: Iterable[Target | Dialer], *, is_patient: bool = True) -> Future[None]:
        """Makes these the replicas, once one is live and the others have answered or had a moment more.

        The future is the end of those that are left out.
        """
        if self.endpoint.closed:
            raise Disconnected(_CLOSED)
        by_address, present = (
            {str(target.address): target for target in targets},
            {each.address for each in self.replicas},
        )
        added = [
            self._add(target)
            for address, target in by_address.items()
            if address not in present
            for _ in range(self.options.connections if isinstance(target, Target) else 1)
        ]
        wanted = [*(each for each in self.replicas if each.address in by_address), *added]
        try:
            found = self._find(_Wait(time.monotonic(), (), self._patience if is_patient else None, wanted))
            greetings = [replica.dial() for replica in added]
            await found
            if greetings:
                await asyncio.wait(greetings, timeout=_STRAGGLER_SECONDS)  # type: ignore[type-var]
        except BaseException:
            self._retire(added)
            raise
        left_out, self.replicas = [each for each in self.replicas if each not in wanted], wanted
        self._review()
        return self._retire(left_out)

    def _add(self, target: Target | Dialer) -> Replica:
        key, dialer = next(self._keys), target
        if isinstance(dialer, Target):
            dialer = self.endpoint.dialers[key] = Dialer(
                self.endpoint, dialer, device_map=self.options.device_map
            )
        self._all[replica := Replica(dialer, self._review, is_borrowed=dialer is target)] = key
        return replica

    def _retire(self, replicas: Iterable[Replica]) -> Future[None]:
        async def retire(replica: Replica) -> None:
            await replica.retire()
            self.endpoint.dialers.pop(self._all.pop(replica), None)

        return all_done([run_on(self.endpoint.loop, functools.partial(retire, each)) for each in replicas])

    async def close(self) -> None:
        for replica in self._all:
            replica.abandon(_CLOSED)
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
        elif (replica := self.choose(wait.tried, wait.among)) is not None:
            resolve(found, replica)
        elif self._is_hopeless(wait):
            reject(found, _no_replica(wait.among or self.replicas))
        return found.done()

    def _is_hopeless(self, wait: _Wait) -> bool:
        if wait.is_due and wait.patience is not None:
            return True
        replicas = wait.among or self.replicas
        is_refused = all(isinstance(each.error, Unauthorized) for each in replicas)
        return (wait.is_due or is_refused) and all(each.is_known_since(wait.since) for each in replicas)


def _no_replica(replicas: Sequence[Replica]) -> RpcError:
    errors = [
        each.error
        or Disconnected(f"{each.address} {'takes no more calls' if each.connection else 'has not answered'}")
        for each in replicas
    ]
    kinds = {type(error) for error in errors}
    kind = kinds.pop() if len(kinds) == 1 else Disconnected
    return kind(f"no replica can take calls: {'; '.join(dict.fromkeys(map(str, errors)))}")
