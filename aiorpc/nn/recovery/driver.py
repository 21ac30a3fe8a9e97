"""Runs steps and, after a loss, restores the last snapshot and runs them again. All of it blocks."""

from __future__ import annotations

import contextlib
import inspect
import logging
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar

from aiorpc.client import dialer_of
from aiorpc.concurrency import loops, task_modes
from aiorpc.concurrency.future import ignore_failure
from aiorpc.errors import Disconnected, RefLost, RpcError
from aiorpc.lowlevel import loop_of_ref
from aiorpc.nn.recovery.history import History
from aiorpc.nn.recovery.inventory import Inventory
from aiorpc.nn.recovery.keepers import Action
from aiorpc.nn.recovery.ring import LOSSES, Ring, Worker
from aiorpc.nn.recovery.steps import Step
from aiorpc.nn.recovery.watch import Watch, is_own_work
from aiorpc.nn.splitting.patterns import Destination
from aiorpc.order import fence

T = TypeVar("T")

logger = logging.getLogger("aiorpc")

MAX_LOSSES_IN_A_ROW = 10  # The step itself may be what kills its worker.
_PAUSE_SECONDS = 0.1
# Results of a step that runs again may differ by this much. Accelerators do not add in a fixed order.
_TOLERANCE, _TOLERANCE_ON_DEVICES = 1e-4, 2e-2

_CHANGED_OUTSIDE = (
    "its state had been changed outside recovery.step(), or by a step that did not end, and that cannot be "
    "repeated. Make such changes inside a step"
)


class Failure(NamedTuple):
    worker: str
    replacement: str
    step: int  # How many steps had finished.
    steps_run_again: int
    time: float  # As `time.time()` gives it.
    cause: str


class _GaveUp(Exception):
    def __init__(self, error: Exception) -> None:
        self.error = error


@contextlib.contextmanager
def _own_work() -> Iterator[None]:
    token, modes = is_own_work.set(True), task_modes.DEFAULT.install()
    try:
        yield
    finally:
        modes.install()
        is_own_work.reset(token)


class Driver:
    def __init__(
        self,
        stateful: Sequence[Any],
        every: int,
        spares: Sequence[Destination],
        timeout: float,
        failures: list[Failure],
    ) -> None:
        self._every, self._timeout, self._failures = every, timeout, failures
        self._written: set[Hashable] = set()
        self._is_unsaved = False  # Whether the state has changed in a way that the log does not have.
        self._gave_up: str | None = None
        fence.wait(bool)
        with _own_work():
            self._ring = ring = Ring(spares)
            self._inventory = inventory = Inventory(stateful, ring)
            self._history = History(inventory, ring)
            self._warming = [
                call for spare in spares for each in inventory.keepers for call in each.warm_up(spare.client)
            ]
            for each in self._warming:
                ignore_failure(each)
            self.watch = Watch(ring, inventory.has)
            self._settle()

    def take(self, step: Step) -> Any:
        if self._gave_up is not None:
            raise RuntimeError(f"this Recovery has given up: {self._gave_up}")
        fence.wait(bool)
        with _own_work(), self._between_gaps() as step.edits:
            history = self._history
            self._surviving(self._save_if_unsaved, step.edits)
            try:
                result = self._surviving(lambda: self._run(step), step.edits)
            except BaseException as error:
                self._is_unsaved = True
                if isinstance(error, Exception) and self._gave_up is None:
                    with contextlib.suppress(RpcError):
                        self._save_if_unsaved()
                raise
            step.note(result)
            history.log.append(step)
            if history.steps_unsaved >= self._every:
                self._surviving(history.begin_snapshot, [])
            return result

    def loop_needed_for(self, fn: Any) -> loops.Loop | None:
        """The running loop, if a step cannot end without it."""
        loop, refs = loops.nearest(), (ref for each in self._ring.workers for ref in each.refs)
        return loop if inspect.iscoroutinefunction(fn) or loop in map(loop_of_ref, refs) else None

    def close(self, *, repairs: bool) -> None:
        """If it `repairs`, the model is whole afterwards, even if a worker has died since the last step."""
        clients = [each.client for each in self._ring.workers if each.client]
        try:
            if repairs and self._gave_up is None and not any(dialer_of(each).is_closed for each in clients):
                with contextlib.suppress(*LOSSES):
                    fence.wait(bool)
                with _own_work(), self._between_gaps() as edits:
                    self._surviving(self._raise_if_lost, edits)
        finally:
            self.watch.close()
            for each in self._warming:
                each.cancel()
            self._history.stop_copying()
            for worker in self._ring.holders():
                worker.vault.release()
            del self._history, self._inventory

    @contextlib.contextmanager
    def _between_gaps(self) -> Iterator[list[Action]]:
        """Gives what repeats the caller's changes since the last step."""
        try:
            self._is_unsaved |= self.watch.end_gap()
            edits = [each.edits() for each in self._inventory.keepers]
            self._is_unsaved |= None in edits
            yield [edit for each in edits for edit in each or ()]
        finally:
            self._settle()

    def _settle(self) -> None:
        try:
            for each in self._inventory.in_saving_order if self._gave_up is None else ():
                each.settle()
        except RpcError:
            self._is_unsaved = True
        self.watch.begin_gap()

    def _save_if_unsaved(self) -> None:
        if self._is_unsaved:
            self._history.begin_snapshot()
        self._history.promote(waits=self._is_unsaved)
        self._is_unsaved = False

    def _raise_if_lost(self) -> None:
        self._history.promote(waits=True)
        for error in self._ring.lost().values():
            raise error

    def _run(self, step: Step) -> Any:
        self._ring.raise_if_cut_off()
        with self.watch.running():
            result = step.run(self._written)
            self._ring.raise_if_cut_off()  # The step may have caught the error, and gone on without a part.
        return result

    def _surviving(self, work: Callable[[], T], edits: list[Action]) -> T:
        """Runs `work` until no worker is lost in it. `edits` lead from the end of the log to its start."""
        noted: list[Failure] = []
        lost: dict[Worker, BaseException] | None = None
        for losses in range(MAX_LOSSES_IN_A_ROW + 1):
            try:
                if lost is not None:
                    self._recover(lost, edits, noted, is_last=losses == MAX_LOSSES_IN_A_ROW)
                return work()
            except _GaveUp as end:
                raise end.error from None
            except Exception as error:
                if (lost := self._losses_behind(error)) is None:
                    raise
                time.sleep(0 if lost else _PAUSE_SECONDS * losses)
        self._gave_up = f"workers were lost {MAX_LOSSES_IN_A_ROW} times in a row"
        raise Disconnected(self._gave_up)

    def _losses_behind(self, error: BaseException) -> dict[Worker, BaseException] | None:
        """None if the error is the step's own. Empty if only a link between two workers was lost."""
        chain = [error]
        for each in chain:
            chain += [link for link in (each.__cause__, each.__context__) if link and link not in chain]
            chain += getattr(each, "exceptions", ())
        if not any(isinstance(each, RpcError) for each in chain):
            return None
        with contextlib.suppress(Exception):  # Or its copying would go on during the recovery.
            self._history.promote(waits=True)
        lost = self._ring.lost()
        addresses = [each.client.address for each in self._ring.workers if each.client]
        kind = getattr(error, "remote_type", type(error).__name__).rpartition(".")[2]
        is_link = kind in ("Disconnected", "RefLost") and any(each in str(error) for each in addresses)
        return lost if lost or is_link else None

    def _recover(
        self, lost: dict[Worker, BaseException], edits: list[Action], noted: list[Failure], *, is_last: bool
    ) -> None:
        history, ring, began = self._history, self._ring, time.monotonic()
        names = " and ".join(each.name for each in lost) or "a link between two workers"
        if gone := [each.name for each in ring.workers if ring.holder_of(each, history.whole.share) is None]:
            self._gave_up = f"the state of {gone[0]} is lost, and so is its copy ({names} died together)"
            raise _GaveUp(RefLost(f"{self._gave_up}. Start again from a checkpoint."))
        for worker, cause in lost.items():
            name = worker.name
            if ring.replace(worker, began + self._timeout):
                noted.append(
                    Failure(name, worker.name, history.steps, len(history.log), time.time(), str(cause))
                )
                self._failures.append(noted[-1])
        if missing := [each for each in lost if each.is_lost]:
            reason = f"{missing[0].name} is lost, and neither it nor a spare answered in {self._timeout:g} s"
            self._give_up(Disconnected, reason, missing)
        if self._is_unsaved:
            self._give_up(RuntimeError, f"{names} was lost after {_CHANGED_OUTSIDE}")
        if is_last:
            self._give_up(
                Disconnected, f"workers were lost {MAX_LOSSES_IN_A_ROW} times in a row, last {names}"
            )
        try:
            self._roll_back()
            self._run_again()
            for edit in edits:
                edit()
        except BaseException as error:
            if not isinstance(error, _GaveUp) and (
                not isinstance(error, Exception) or self._losses_behind(error) is None
            ):
                self._gave_up = f"its recovery ended with {error!r}"
            raise
        what = ", ".join(f"{each.worker} (now {each.replacement})" for each in noted) or names
        seconds = time.monotonic() - began
        logger.warning(
            "lost %s after %d steps; ran %d again, in %.1f s", what, history.steps, len(history.log), seconds
        )
        noted.clear()

    def _roll_back(self) -> None:
        self._ring.copy(self._history.whole.share)
        self._history.restore()
        for each in self._ring.workers:
            each.has_lost_refs = False
        self._ring.keep_only(self._history.whole.share)

    def _run_again(self) -> None:
        tolerance = _TOLERANCE_ON_DEVICES if self._history.whole.share.is_on_devices else _TOLERANCE
        for number, step in enumerate(self._history.log, self._history.whole.steps):
            for edit in step.edits:
                edit()
            if not step.gave(self._run(step), tolerance):
                self._give_up(
                    RuntimeError,
                    f"step {number} gave another result when it ran again, so it reads something that "
                    "has changed since. Pass that to the step as an argument, or to Recovery as state",
                )

    def _give_up(self, kind: type[Exception], reason: str, missing: Sequence[Worker] = ()) -> NoReturn:
        """Leaves the last snapshot in the model. A part without a worker lodges where its copy is."""
        history = self._history
        for worker in missing:
            holder = self._ring.holder_of(worker, history.whole.share)
            assert holder is not None
            worker.lodge_with(holder)
        self._gave_up = reason
        try:
            self._ring.copy(history.whole.share, to_neighbours=False)
            history.restore()
        except RpcError as error:
            raise _GaveUp(
                kind(f"{reason}. The last snapshot could not be restored either: {error}")
            ) from None
        raise _GaveUp(
            kind(f"{reason}. All state is now as it was after {history.whole.steps} steps, and can be saved.")
        )
