"""Runs steps and, after a loss, restores the last snapshot and runs them again. All of it blocks."""

from __future__ import annotations

import contextlib
import inspect
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar

from aiorpc.client import dialer_of
from aiorpc.concurrency import loops, task_modes
from aiorpc.concurrency.future import ignore_failure
from aiorpc.errors import Disconnected, RefLost, RpcError
from aiorpc.lowlevel import connection_of, loop_of_ref
from aiorpc.nn.recovery.arguments import Refused
from aiorpc.nn.recovery.history import History
from aiorpc.nn.recovery.inventory import Inventory
from aiorpc.nn.recovery.keepers import Action, Unrepeatable
from aiorpc.nn.recovery.ring import LOSSES, Ring, Worker
from aiorpc.nn.recovery.steps import Step, drain
from aiorpc.nn.recovery.watch import Watch, is_own_work
from aiorpc.nn.splitting import unfetched
from aiorpc.nn.splitting.patterns import Destination
from aiorpc.order import fence

T = TypeVar("T")

logger = logging.getLogger("aiorpc")

MAX_LOSSES_IN_A_ROW = 10  # The step itself may be what kills its worker.
_PAUSE_SECONDS = 0.1
_MAX_LOGGED_BYTES = 256 << 20
# Results of a step that runs again may differ by this much. Accelerators do not add in a fixed order.
_TOLERANCE, _TOLERANCE_ON_DEVICES = 1e-4, 2e-2

_SLOW_STEPS = 3  # After so many in a row that had to wait for a snapshot, it warns.

_INSIDE = "Make such changes inside a step"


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


class _Interrupted(BaseException):
    """Carries a Ctrl-C past a recovery that has been finished."""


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
        self._unsaved: str | None = None  # A change that the log does not have.
        self._slow_steps = 0
        self._unfinished: list[Step] = []  # The one that has begun, if it is not in the log yet.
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
            self.watch = Watch(ring, inventory.check_optimizer)
            self._settle()

    def take(self, step: Step) -> Any:
        if self._gave_up is not None:
            raise RuntimeError(f"this Recovery has given up: {self._gave_up}")
        fence.wait(bool)
        with _own_work(), self._between_gaps() as step.edits:
            history = self._history
            step.begin(self._inventory.state)
            self._unfinished = [step]
            self._slow_steps = self._slow_steps + 1 if self._unsaved else 0
            if self._slow_steps == _SLOW_STEPS:
                logger.warning("each step waits for a snapshot, because %s. %s.", self._unsaved, _INSIDE)
            self._fetch_state_dicts()
            self._surviving(self._save_if_unsaved, step.edits)
            rates = self._inventory.learning_rates()
            result = self._surviving(lambda: self._run(step), step.edits)
            if rates != (now := self._inventory.learning_rates()) and self._inventory.lacks_a_scheduler():
                raise RuntimeError("this step uses a scheduler that Recovery was not given; pass it too")
            with self._refusing_lost_writes():
                step.note(result, now)
            history.log.append(self._unfinished.pop())
            logged = sum(each.logged_bytes for each in self._inventory.keepers)
            if history.steps_unsaved >= self._every or logged > _MAX_LOGGED_BYTES:
                self._surviving(history.begin_snapshot, [])
            return result

    def loop_needed_for(self, fn: Any) -> loops.Loop | None:
        """The running loop, if a step cannot end without it."""
        loop, refs = loops.nearest(), (ref for each in self._ring.workers for ref in each.refs)
        return loop if inspect.iscoroutinefunction(fn) or loop in map(loop_of_ref, refs) else None

    def close(self, error: BaseException | None) -> None:
        """Leaves a whole model, even if a worker has died since the last step. `error` ends the block."""
        clients = [each.client for each in self._ring.workers if each.client]
        if error is not None and not isinstance(error, Exception):
            self._timeout = 0  # Ctrl-C waits for no replacement.
        try:
            if self._gave_up is None and not any(dialer_of(each).is_closed for each in clients):
                with contextlib.suppress(*(LOSSES if error is None else [Exception])):
                    fence.wait(bool)
                with _own_work(), self._between_gaps() as edits:
                    self._surviving(self._raise_if_lost, edits)
        except Exception as failure:
            if error is None:
                raise
            logger.warning("%s", failure)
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
            changed, edits = [f"the state on {name}" for name in self.watch.end_gap()], []
            for each in self._inventory.keepers:
                try:
                    edits += each.edits()
                except Unrepeatable as change:
                    changed.append(str(change))
            if changed:
                self._unsaved = f"{changed[0]} was changed outside recovery.step()"
            yield edits
        except BaseException as error:
            self._unsaved = "a step did not end"  # The program may go on from what that has left.
            if isinstance(error, Exception) and self._gave_up is None:
                with contextlib.suppress(RpcError):
                    self._save_if_unsaved()
            raise
        finally:
            self._unfinished = []
            self._settle()

    def _settle(self) -> None:
        try:
            for each in self._inventory.in_saving_order if self._gave_up is None else ():
                each.settle()
        except RpcError:
            self._unsaved = "some state could not be read"
        self.watch.begin_gap()

    def _fetch_state_dicts(self) -> None:
        """The values of one that the program keeps would die with their worker."""
        connections = [connection_of(ref) for each in self._ring.workers for ref in each.refs]
        if (fetching := unfetched.fetch_held(connections)) is not None:
            fetching.wait()

    def _save_if_unsaved(self) -> None:
        if self._unsaved:
            self._history.begin_snapshot()
        self._history.promote(waits=bool(self._unsaved))
        self._unsaved = None

    def _raise_if_lost(self) -> None:
        self._history.promote(waits=True)
        for error in self._ring.lost().values():
            raise error

    def _run(self, step: Step) -> Any:
        self._ring.raise_if_cut_off()
        with self._refusing_lost_writes(), self.watch.running():
            result = step.run(self._history.flags)
            self._ring.raise_if_cut_off()  # The step may have caught the error, and gone on without a part.
        return result

    @contextlib.contextmanager
    def _refusing_lost_writes(self) -> Iterator[None]:
        try:
            yield
        except Refused as reason:
            raise RuntimeError(self._fall_back(str(reason))) from None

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
                if self._gave_up is not None or (lost := self._losses_behind(error)) is None:
                    if isinstance(error, RefLost) and self._failures:
                        error.args = (f"{error}. To have a model rebuilt, pass it to Recovery too",)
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
        try:
            self._replace(lost, noted)
            if self._unsaved:
                self._give_up(RuntimeError, f"{names} was lost just after {self._unsaved}. {_INSIDE}")
            if is_last:
                self._give_up(Disconnected, f"{names} was lost {MAX_LOSSES_IN_A_ROW} times in a row")
            self._catch_up(edits)
        except _Interrupted as stop:
            raise stop.args[0] from None
        except BaseException as error:
            is_loss = isinstance(error, Exception) and self._losses_behind(error) is not None
            if self._gave_up is None and not is_loss:
                logger.warning("%s", self._fall_back(f"the recovery of {names} ended with {error!r}"))
            raise
        what = ", ".join(f"{each.worker} (now {each.replacement})" for each in noted) or names
        seconds = time.monotonic() - began
        logger.warning(
            "lost %s after %d steps; ran %d again, in %.1f s", what, history.steps, len(history.log), seconds
        )
        noted.clear()

    def _replace(self, lost: dict[Worker, BaseException], noted: list[Failure]) -> None:
        history, deadline = self._history, time.monotonic() + self._timeout
        for worker, cause in lost.items():
            name = worker.name
            if self._ring.replace(worker, deadline):
                noted.append(
                    Failure(name, worker.name, history.steps, len(history.log), time.time(), str(cause))
                )
                self._failures.append(noted[-1])
        for name in (each.name for each in lost if each.is_lost):
            self._give_up(
                Disconnected, f"{name} is lost, and neither it nor a spare answered in {self._timeout:g} s"
            )

    def _catch_up(self, edits: list[Action], *, defers_interrupt: bool = True) -> None:
        try:
            self._roll_back()
            self._run_again()
            for edit in edits:
                edit()
        except KeyboardInterrupt as interrupt:
            if not defers_interrupt:
                raise
            # Or a handler would save an earlier step's state as the latest.
            logger.warning("finishing the recovery first; press Ctrl-C again to stop it")
            drain()
            self._catch_up(edits, defers_interrupt=False)
            raise _Interrupted(interrupt) from None

    def _roll_back(self) -> None:
        self._ring.copy(self._history.whole.share)
        with contextlib.ExitStack() as watching:
            for step in (*self._history.log, *self._unfinished):
                for watch in step.arguments.around_restoring():
                    watching.enter_context(watch)
            self._history.restore()
        for each in self._ring.workers:
            each.has_lost_refs = False
        self._ring.keep_only(self._history.whole.share)

    def _run_again(self) -> None:
        tolerance = _TOLERANCE_ON_DEVICES if self._history.whole.share.is_on_devices else _TOLERANCE
        for number, step in enumerate(self._history.log, self._history.whole.steps):
            for edit in step.edits:
                edit()
            if not step.gave(self._run(step), self._inventory.learning_rates(), tolerance):
                self._give_up(
                    RuntimeError,
                    f"step {number} gave another result, loss or learning rate when it ran again, so it "
                    "reads something that has changed since. Pass that to Recovery, or to the step as "
                    "tensors or containers, which are copied",
                )

    def _give_up(self, kind: type[Exception], reason: str) -> NoReturn:
        raise _GaveUp(kind(self._fall_back(reason)))

    def _fall_back(self, reason: str) -> str:
        """Restores the last snapshot for good, and says so. A part without a worker lodges with its copy."""
        history, ring, self._gave_up = self._history, self._ring, reason
        drain()
        for worker in [each for each in ring.workers if each.is_lost]:
            if (holder := ring.holder_of(worker, history.whole.share)) is not None:
                worker.lodge_with(holder)
        try:
            ring.copy(history.whole.share, to_neighbours=False)
            history.restore()
        except RpcError as error:
            return f"{reason}. The last snapshot could not be restored either: {error}"
        return f"{reason}. All state is now as it was after {history.whole.steps} steps, and can be saved."
