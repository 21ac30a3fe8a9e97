"""The last whole snapshot, the one that is being copied, and the steps since."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from aiorpc.concurrency.future import Future, end_of, ignore_failure
from aiorpc.concurrency.gathering import gather
from aiorpc.concurrency.jobs import in_thread
from aiorpc.errors import RpcError
from aiorpc.nn.recovery.inventory import Inventory
from aiorpc.nn.recovery.keepers import Action, Keeper
from aiorpc.nn.recovery.ring import Ring, Share
from aiorpc.nn.recovery.steps import Bindings, Step

T = TypeVar("T")


@dataclasses.dataclass
class Snapshot:
    steps: int  # How many had been taken.
    share: Share
    restores: dict[Keeper, Action]


class History:
    def __init__(self, inventory: Inventory, ring: Ring) -> None:
        self._inventory, self._ring = inventory, ring
        self._numbers = itertools.count()
        self.log: list[Step] = []
        self.flags: Bindings = {}
        self._pending: tuple[Snapshot, Future[None]] | None = None
        self.whole = self._save(0)
        ring.copy(self.whole.share)

    @property
    def steps(self) -> int:
        return self.whole.steps + len(self.log)

    @property
    def steps_unsaved(self) -> int:
        return self.steps - (self._pending[0] if self._pending else self.whole).steps

    def begin_snapshot(self) -> None:
        """Each worker copies its own state now, and gives it to its neighbour while training goes on."""
        self.promote(waits=True)
        try:
            snapshot = self._save(self.steps)
        except Exception:
            with contextlib.suppress(RpcError):
                self._ring.keep_only(self.whole.share)
            raise
        ignore_failure(copied := in_thread(functools.partial(self._ring.copy, snapshot.share)))
        self._pending = snapshot, copied

    def promote(self, *, waits: bool) -> None:
        """Once the new snapshot is whole everywhere, drops the old one. Raises if it will never be."""
        if self._pending is None or not (waits or self._pending[1].done()):
            return
        end_of(self._pending[1]).wait()
        (snapshot, copied), self._pending = self._pending, None
        copied.value()
        del self.log[: snapshot.steps - self.whole.steps]
        self.whole = snapshot
        self.flags = {
            key: each for key, each in self.flags.items() if any(key in step.bindings for step in self.log)
        }
        self._ring.keep_only(snapshot.share)

    def stop_copying(self) -> None:
        if self._pending is not None:
            end_of(self._pending[1]).wait()
            self._pending = None

    def restore(self) -> None:
        restores = self.whole.restores
        _in_phases(self._inventory.keepers, lambda each: restores[each]())

    def _save(self, steps: int) -> Snapshot:
        share = Share(next(self._numbers))
        return Snapshot(
            steps, share, _in_phases(self._inventory.in_saving_order, lambda each: each.save(share))
        )


def _in_phases(keepers: Sequence[Keeper], work: Callable[[Keeper], T]) -> dict[Keeper, T]:
    results: dict[Keeper, Any] = {}
    for _, of_phase in itertools.groupby(keepers, operator.attrgetter("phase", "is_remote")):
        group = list(of_phase)
        if len(group) > 1 and group[0].is_remote:
            jobs = gather([in_thread(functools.partial(work, each)) for each in group])
            try:
                done = jobs.wait()
            finally:
                end_of(jobs).wait()  # After Ctrl-C, none may go on writing.
        else:
            done = list(map(work, group))
        results.update(zip(group, done, strict=True))
    return results
