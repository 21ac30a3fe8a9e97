"""torch's default process group, on workers.

A collective waits for every rank, so one that raises would leave the others waiting. The caller sees the
failure. If the others then wait and get nowhere, it ends their calls with that error and aborts the group.
"""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import torch

from aiorpc.client import Client
from aiorpc.concurrency import loops
from aiorpc.concurrency.future import Future, add_listener, failure_of, ignore_failure, reject, run_on
from aiorpc.concurrency.gathering import gather
from aiorpc.concurrency.opening import Opening
from aiorpc.config import check_seconds
from aiorpc.errors import Disconnected, RefLost
from aiorpc.lowlevel import Call, id_of_owner, loop_of_ref, watch_calls, when_created
from aiorpc.nn.collectives.rank import Rank
from aiorpc.rref import RRef

_PATIENCE_SECONDS = 1.0
_ANSWER_SECONDS = 10.0  # Longer than a connection takes by default to notice a silent peer.

_group_of: dict[bytes, ProcessGroup] = {}  # By the id of each worker.


def process_group(
    clients: Iterable[Client],
    *,
    devices: Iterable[torch.device | str | int] | None = None,
    backend: str | None = None,
    timeout: float | timedelta | None = None,
) -> Opening[ProcessGroup]:
    """Sets up torch's default process group on these workers, ranked in order, until it is closed.

    `devices` has one for each rank, which becomes its worker's current device. `backend` is torch's.
    `timeout` is for each collective, in seconds or as a `timedelta`.

    A worker can be in one group at a time, which also ends when its caller goes. If a rank dies just as Gloo
    connects them, the others may stay in the half-made group until its `timeout`.
    """
    workers = list(clients)
    for worker in workers:
        if not isinstance(worker, Client):
            raise TypeError(f"a process group takes clients, not {type(worker).__name__}")
    addresses = [worker.address for worker in workers]
    if not workers or len(set(addresses)) < len(workers):
        raise ValueError(f"a process group takes one or more different workers, not {addresses}")
    if isinstance(devices, str | torch.device):
        raise TypeError(f"devices is a list with one for each rank, not {devices!r}")
    # A number is left for the worker to read, since this process may have no accelerator.
    places: list[Any] = (
        [None] * len(workers)
        if devices is None
        else [each if type(each) is int else torch.device(each) for each in devices]
    )
    if len(places) != len(workers):
        raise ValueError(f"there are {len(places)} devices for {len(workers)} ranks")
    seconds = check_seconds("timeout", timeout.total_seconds() if isinstance(timeout, timedelta) else timeout)
    limit = None if seconds is None else timedelta(seconds=seconds)

    async def form() -> ProcessGroup:
        plain = [worker.with_options(grad=False) for worker in workers]
        ranks = [
            worker.remote(Rank, rank, addresses, backend, places[rank]) for rank, worker in enumerate(plain)
        ]
        group = ProcessGroup([worker.name for worker in workers], ranks)
        try:
            await gather([when_created(rank) for rank in ranks])
            address = await ranks[0].call(Rank.open_store)
            await gather([rank.call(Rank.connect, address) for rank in ranks])
            # This ends at the first failure, as the other ranks would wait for that one.
            await asyncio.gather(*(rank.call(Rank.join, limit) for rank in ranks))
        except BaseException:
            await asyncio.shield(group._end(True))
            raise
        group._watch()
        return group

    return Opening(form, ProcessGroup._end)


class ProcessGroup:
    """Get one from `process_group`."""

    def __init__(self, names: list[str], ranks: list[RRef[Rank]]) -> None:
        self._names, self._ranks = names, ranks
        self._loop = loop_of_ref(ranks[0]) if not ranks[0].is_owner() else loops.nearest()
        self._ids: list[bytes] = []
        # Only the loop uses these. For each rank, its calls in flight and how the last one failed.
        self._calls: list[set[Future[Any]]] = [set() for _ in ranks]
        self._failures: dict[int, BaseException] = {}
        self._rescue: asyncio.Task[None] | None = None

    def __repr__(self) -> str:
        return f"<aiorpc process group of {', '.join(self._names)}>"

    def close(self) -> Future[None]:
        """Ends the group on every worker that is left. Collectives that are under way fail."""
        return self._end(False)

    def _end(self, has_failed: bool) -> Future[None]:
        async def end() -> None:
            for worker in self._ids:
                _group_of.pop(worker, None)
            if self._rescue is not None:
                self._rescue.cancel()
            if has_failed or any(self._calls):
                await self._ask("abort")
            answers = await self._ask(Rank.leave, _ANSWER_SECONDS if has_failed else None)
            self._ids, self._ranks = [], []
            self._failures.clear()
            for rank, answer in enumerate(answers):
                # The others notice a death too, and their errors do not name it.
                if has_failed and isinstance(answer, Disconnected | RefLost):
                    raise Disconnected(
                        f"rank {rank} on {self._names[rank]} is lost: {answer}", maybe_ran=True
                    )

        return run_on(self._loop, end)

    async def _ask(self, method: Any, seconds: float | None = _ANSWER_SECONDS) -> list[Any]:
        calls = [rank.with_options(timeout=seconds).call(method) for rank in self._ranks]
        return await asyncio.gather(*calls, return_exceptions=True)

    def _watch(self) -> None:
        _start_watching()
        self._ids = list(map(id_of_owner, self._ranks))
        _group_of.update(dict.fromkeys(self._ids, self))

    def _on_call(self, worker: bytes, call: Future[Any]) -> None:
        if worker in self._ids:
            rank = self._ids.index(worker)
            self._calls[rank].add(call)
            self._failures.pop(rank, None)
            add_listener(call, functools.partial(self._loop.post, self._on_done, rank))
            self._rescue_if_due()

    def _on_done(self, rank: int, call: Future[Any]) -> None:
        self._calls[rank].discard(call)
        if self._ids and (error := failure_of(call)) is not None:
            self._failures.setdefault(rank, error)
        self._rescue_if_due()

    def _cause(self) -> BaseException | None:
        """The failure of a rank that has nothing more to do, while another has."""
        causes = (error for rank, error in self._failures.items() if not self._calls[rank])
        return next(causes, None) if any(self._calls) else None

    def _rescue_if_due(self) -> None:
        if self._ids and (self._rescue is None or self._rescue.done()) and self._cause() is not None:
            self._rescue = self._loop.start_task(self._rescue_the_others())

    async def _rescue_the_others(self) -> None:
        earlier = None
        while self._cause() is not None:
            answers = await self._ask("waiting_at")
            now = [answer if type(answer) is int else None for answer in answers]
            is_stuck = now == earlier and any(each is not None for each in now)
            if is_stuck and (cause := self._cause()) is not None:
                for call in [call for calls in self._calls for call in calls]:
                    ignore_failure(call)
                    reject(call, cause)
                await self._ask("abort")
                return
            earlier = now
            await asyncio.sleep(_PATIENCE_SECONDS)


@functools.cache
def _start_watching() -> None:
    def see(worker: bytes, call: Call) -> None:
        is_ours = type(call.function) is str and call.function in ("waiting_at", "abort")
        if not is_ours and (group := _group_of.get(worker)) is not None:
            group._loop.post(group._on_call, worker, call.future)

    watch_calls(_group_of.__len__, see)
