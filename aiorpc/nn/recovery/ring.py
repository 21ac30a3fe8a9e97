"""The workers under a `Recovery`: who keeps whose copy, who is lost, and who takes its place."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from aiorpc.client import Client, dialer_of
from aiorpc.concurrency.future import Future, block_on, end_of, failure_of, has_failed, ignore_failure
from aiorpc.concurrency.gathering import all_done
from aiorpc.config.addresses import Address
from aiorpc.errors import Disconnected, RefLost
from aiorpc.lowlevel import client_of, id_of_owner, is_cut_off, when_created
from aiorpc.nn.recovery.vault import Kept, Key, Vault
from aiorpc.nn.splitting.host import for_blocking, process_key
from aiorpc.nn.splitting.patterns import Destination, check_takes_code
from aiorpc.rref import RRef

LOSSES = (Disconnected, RefLost)

_BATCH_BYTES = 32 << 20
_POLL_SECONDS = 0.005
_REDIAL_SECONDS = 0.2


class Worker:
    """A place in the ring. It outlives the process that fills it."""

    def __init__(self, client: Client | None) -> None:
        """Without a client, it is this process."""
        self.refs: list[RRef[Any]] = []  # The parts and modules that live there.
        self.fill(client, None)

    def fill(self, client: Client | None, device: str | None) -> None:
        """With a `device`, what was on an accelerator goes there."""
        vault = (
            RRef(Vault()) if client is None else for_blocking(client).with_options(grad=False).remote(Vault)
        )
        vault = vault.with_options(grad=False, timeout=None)
        self.watcher: bytes = vault.call("name").wait()
        self.client, self.device, self.vault = client, device, vault
        self.name = "this process" if client is None else client.name
        self.id = b"" if client is None else id_of_owner(vault)
        self.has: set[Key] = set()
        self.has_lost_refs, self.is_lost, self.is_lodging = bool(self.refs), False, False

    def lodge_with(self, other: Worker) -> None:
        """Shares the other's process, and only its host memory."""
        refs = self.refs
        vars(self).update(vars(other), refs=refs, device="cpu", has_lost_refs=True, is_lodging=True)


Keys = dict[Worker, dict[Key, int]]  # Each worker's own tensors, with their sizes.


@dataclasses.dataclass
class Share:
    """One snapshot's tensors."""

    number: int
    keys: Keys = dataclasses.field(default_factory=dict)
    is_on_devices: bool = False

    def add(self, worker: Worker, kept: Iterable[Kept]) -> None:
        kept = list(kept)
        self.is_on_devices |= any(each.device != "cpu" for each in kept)
        sizes = {each.key: each.size for each in kept}
        self.keys.setdefault(worker, {}).update(sizes)
        worker.has.update(sizes)


class Ring:
    def __init__(self, spares: Sequence[Destination]) -> None:
        self.workers: list[Worker] = []
        self.spares = list(spares)
        self._caller: Worker | None = None

    def join(self, ref: RRef[Any]) -> Worker:
        """Returns the worker on which the ref's value lives."""
        when_created(ref).wait()
        if (client := client_of(ref)) is None:
            raise ValueError(f"Recovery needs a module that this process has made on a worker, not {ref!r}")
        check_takes_code(client, "Recovery")
        worker = next((each for each in self.workers if each.id == id_of_owner(ref)), None)
        if worker is None:
            self.workers.append(worker := Worker(client))
        worker.refs.append(ref)
        return worker

    def neighbours(self) -> dict[Worker, Worker]:
        """Who keeps each one's copy: on another machine as far as possible, since machines die whole."""
        if len(self.workers) == 1:
            self._caller = self._caller or Worker(None)
            return {self.workers[0]: self._caller}
        ordered = sorted(self.workers, key=_machine_of)
        most = max(collections.Counter(map(_machine_of, ordered)).values(), default=0)
        shift = most if most < len(ordered) else 1
        return dict(zip(ordered, ordered[shift:] + ordered[:shift], strict=True))

    def holders(self) -> list[Worker]:
        return [*self.workers, *filter(None, [self._caller])]

    def copy(self, share: Share, *, to_neighbours: bool = True) -> None:
        """Gives each worker and its neighbour what they lack of its tensors, a few at a time."""
        transfers = [
            self._transfers(share.keys.get(owner, {}), target)
            for owner, neighbour in self.neighbours().items()
            for target in ((owner, neighbour) if to_neighbours else (owner,))
        ]
        for calls in itertools.zip_longest(*transfers):
            all_done(list(filter(None, calls))).wait()

    def _transfers(self, sizes: dict[Key, int], target: Worker) -> Iterator[Future[None]]:
        for source in self.holders():
            due = [key for key in sizes if key in source.has and key not in target.has]
            for keys in _in_batches(due, sizes):
                call = target.vault.call("take", keys, source.vault.remote("select", keys).by_value())
                yield call
                target.has.update(keys)  # The call has been waited for.

    def keep_only(self, share: Share) -> None:
        wanted: dict[Worker, set[Key]] = {each: set() for each in self.holders()}
        for owner, neighbour in self.neighbours().items():
            for each in (owner, neighbour):
                wanted[each].update(share.keys.get(owner, ()))
        for worker, keys in wanted.items():
            worker.has &= keys
        # Waited for, or it could drop what the next snapshot adds.
        all_done([each.vault.call("keep_only", list(each.has), share.number) for each in wanted]).wait()

    def holder_of(self, owner: Worker, share: Share) -> Worker | None:
        """One who has all of the owner's tensors."""
        keys = share.keys.get(owner, {}).keys()
        return next((each for each in self.holders() if not each.is_lost and keys <= each.has), None)

    def raise_if_cut_off(self) -> None:
        """Asks nobody."""
        for worker in self.workers:
            if any(map(is_cut_off, [worker.vault, *worker.refs])):
                raise Disconnected(f"{worker.name} is out of reach")

    def lost(self) -> dict[Worker, BaseException]:
        """Asks all. For one that is frozen, that takes until its connection gives it up."""
        asked = {
            worker: all_done(
                [worker.vault.call("name"), *map(when_created, () if worker.has_lost_refs else worker.refs)]
            )
            for worker in self.workers
        }
        for each in asked.values():
            ignore_failure(each)
            end_of(each).wait()
        lost: dict[Worker, BaseException] = {
            worker: error for worker, each in asked.items() if isinstance(error := failure_of(each), LOSSES)
        }
        for worker in lost:
            worker.has, worker.is_lost = set(), True
        return lost

    def replace(self, worker: Worker, deadline: float) -> bool:
        """Fills its place with a spare or its own successor, whichever answers first."""
        assert worker.client is not None
        own = Destination(worker.client, worker.device)
        taken = {each.id for each in self.workers if not each.is_lost}
        while (found := _first_to_answer([*self.spares, own], taken, deadline)) is not None:
            try:
                worker.fill(*found)
            except LOSSES:
                continue
            if found is not own:  # The lost one may come back, and be a spare.
                self.spares = [*(each for each in self.spares if each is not found), own]
            return True
        return False


def _first_to_answer(candidates: list[Destination], taken: set[bytes], deadline: float) -> Destination | None:
    asked: dict[int, tuple[Future[Any], float]] = {}
    try:
        while left := [at for at, each in enumerate(candidates) if not dialer_of(each.client).is_closed]:
            for at in left:
                client = candidates[at].client
                call, began = asked.get(at, (None, 0.0))
                if call is None or (has_failed(call) and time.monotonic() > began + _REDIAL_SECONDS):
                    ignore_failure(call := client.call(process_key))
                    asked[at] = call, time.monotonic()
                elif call.done() and not has_failed(call) and _id_of(client) not in taken:
                    return candidates[at]
            if time.monotonic() > deadline:
                break
            block_on(Future(), _POLL_SECONDS)
        return None
    finally:
        for call, _ in asked.values():
            call.cancel()


def _id_of(client: Client) -> bytes:
    return dialer_of(client).connection().refs.peer.id


def _in_batches(keys: Sequence[Key], sizes: dict[Key, int]) -> Iterator[list[Key]]:
    batch, size = [], 0
    for key in keys:
        batch.append(key)
        if (size := size + sizes[key]) >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _machine_of(worker: Worker) -> str:
    address = Address.parse(worker.client.address) if worker.client else None
    return "" if address is None or address.is_loopback else address.host
