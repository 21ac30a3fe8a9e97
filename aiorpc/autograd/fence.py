"""Program order: what a task or a thread starts on a model takes effect in that order, awaited or not.

A worker runs the calls on one module in the order they were sent, but a backward pass takes no lock, and a
step may fail or involve several workers. So each task keeps its unfinished `Operation`s in a context
variable. A later call that conflicts with one is encoded at once and delayed until that is done, and fails if
it depends on it. A failure goes on failing its dependents until somebody has looked at one of their futures.
"""

from __future__ import annotations

import contextvars
import functools
import logging
import operator
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from aiorpc.concurrency import loops
from aiorpc.concurrency.future import (
    Future,
    add_listener,
    block_on,
    end_of,
    failed,
    failure_of,
    has_failed,
    ignore_failure,
    loop_of,
)
from aiorpc.concurrency.gathering import combine
from aiorpc.concurrency.loops import Loop
from aiorpc.protocol.refs import RemoteRef
from aiorpc.rref import RRef, target_of
from aiorpc.runtime import hooks
from aiorpc.runtime.connection import Connection
from aiorpc.runtime.delays import Delay
from aiorpc.runtime.outgoing import Call

T = TypeVar("T")

logger = logging.getLogger("aiorpc")

_NOT_AWAITED = (
    "this has to come after a backward pass or an optimizer call that is still under way, and blocking here "
    "would stop the event loop that it needs. Await that first, as in `await optimizer.step()`, and use "
    "`await aiorpc.backward(loss)`."
)
_POLL_SECONDS = 0.05
_GRADIENTS, _WEIGHTS, _MODE = 1, 2, 4

_lock = threading.RLock()
_is_live = operator.attrgetter("is_live")


class Kind(NamedTuple):
    """What an operation does to a model."""

    reads: int = 0
    writes: int = 0
    is_pass: bool = False  # It may reach any model.

    @property
    def changes_values(self) -> bool:
        return bool(self.writes & ~_MODE)

    @property
    def reads_gradients(self) -> bool:
        return bool(self.reads & _GRADIENTS)

    @property
    def changes_weights(self) -> bool:
        return bool(self.writes & _WEIGHTS)


READ = Kind(_WEIGHTS)  # A forward or a state dict.
BACKWARD = Kind(_WEIGHTS, _GRADIENTS, is_pass=True)
GRAD = Kind(is_pass=True)
CLEAR = Kind(writes=_GRADIENTS)
SCALE = Kind(_GRADIENTS, _GRADIENTS)
STEP = Kind(_GRADIENTS | _WEIGHTS, _WEIGHTS)
LOAD = Kind(writes=_WEIGHTS)
SWITCH = Kind(writes=_MODE)
RUN = Kind(_WEIGHTS, _MODE)  # The user's own function, whose failure is its own business.


class KeepsOrder:
    """Marks an optimizer whose methods go through `start`."""


class Extent:
    """The values that an operation acts on, and where they are."""

    def __init__(self, refs: Iterable[RRef[Any]] = (), *, is_locked: bool = True) -> None:
        """Unless it `is_locked`, the workers do not keep it in order with the model's other calls."""
        self.is_locked = is_locked
        self.values: set[Hashable] = set()
        self.workers: set[bytes] = set()
        self.connections: set[Connection] = set()
        for ref in refs:
            self.add(target_of(ref))

    def add(self, place: RemoteRef) -> None:
        self.values.add(place.id or (id(place.table), place.number))
        self.workers.add((place.owner or place.table.peer).id)
        self.connections.add(place.table.connection)

    @property
    def loops(self) -> list[Loop]:
        return [each.loop for each in self.connections]

    def can_block(self) -> bool:
        """Whether this thread may wait for an operation without holding up an event loop."""
        return loops.running() is None and not any(map(Loop.would_block_itself, self.loops))


class _Failure:
    """An error, until somebody has seen it. Otherwise it is logged in the end, or at exit."""

    def __init__(self, error: BaseException) -> None:
        self.error: BaseException | None = error
        weakref.finalize(self, _log_if_unseen, vars(self))


def _log_if_unseen(failure: dict[str, Any]) -> None:
    if failure["error"] is not None:
        logger.error("a call failed and nobody looked at its future", exc_info=failure["error"])


class Operation:
    """A pass, an optimizer call or the like, which a task has started."""

    is_live = True  # Until it has succeeded.
    future: Future[Any] | None = None  # Until it is done.
    sent: Future[None] | None = None  # If its calls were delayed. It keeps no error, and so no frames.
    delay: Delay | None = None  # Only in the one that stands for it while its calls are being made.
    failure: _Failure | None = None
    # Of a pass, until it is done.
    awaited: Callable[[], Iterable[Future[Any]]] | None = None
    on_cancel: Callable[[], None] | None = None
    _needs: Sequence[tuple[Operation, Future[Any]]] = ()

    def __init__(self, kind: Kind, extent: Extent, context_id: int = 0) -> None:
        self.kind, self.extent, self.context_id = kind, extent, context_id

    def conflicts(self, earlier: Iterable[Operation]) -> tuple[list[Future[Any]], list[Future[Any]]]:
        """What it has to wait for, and what it fails with."""
        kind, extent, waits = self.kind, self.extent, []
        self._needs = needs = []
        for other in earlier:
            if (future := other.future) is not None and has_failed(future):
                other._on_done(future)  # The user may have seen it before its listener has run.
            future, failure = other.future, other.failure  # In the reverse order of `_on_done`.
            is_read = kind.reads & other.kind.writes
            if other.kind.is_pass:
                is_needed = is_read and other.context_id == self.context_id
                is_awaited: object = kind.writes and not kind.is_pass
            else:
                is_needed = is_read and not extent.values.isdisjoint(other.extent.values)
                is_near = not extent.workers.isdisjoint(other.extent.workers)
                is_awaited = is_near and other.kind.writes and (is_read or not other.extent.is_locked)
            if other.sent and not other.sent.done() and not extent.workers.isdisjoint(other.extent.workers):
                waits.append(other.sent)
            if is_needed and future is None and failure and (error := failure.error) is not None:
                ignore_failure(future := failed(error))
            if is_needed and future is not None:
                needs.append((other, future))
            elif is_awaited and future is not None:
                waits.append(future)
        return waits, [future for _, future in needs]

    def follow(self, future: Future[T], earlier: tuple[Operation, ...] | None = None) -> Future[T]:
        """Puts it last among the task's operations, until `future` is done."""
        if earlier is None:
            earlier = unfinished() if any(map(_is_live, _program.get())) else ()
        self.future = future
        if self.kind.is_pass:
            future.__class__ = _PassFuture
        _program.set((*earlier, self))
        add_listener(future, self._on_done)
        return future

    def _on_done(self, future: Future[Any]) -> None:
        if has_failed(future):
            if future.cancelled() and (on_cancel := self.on_cancel) is not None:
                on_cancel()
            with _lock:
                if self.future is future:
                    self._note_failure(future)
        else:
            self.future, self.is_live = None, False
        self.awaited = self.on_cancel = None
        self._needs = ()

    def _note_failure(self, future: Future[Any]) -> None:
        if (error := failure_of(future)) is not None:
            causes = [other.failure for other, needed in self._needs if failure_of(needed) is error]
            self.failure = causes[0] if causes else _Failure(error) if self.kind.changes_values else None
            if self.failure is not None:
                _PassFuture.share(future, self.failure)  # type: ignore[arg-type]
        self.future = None


class _PassFuture(Future[T]):
    """Ctrl-C in its `wait` stops the pass, as it does torch's own."""

    __slots__ = ()

    def wait(self, timeout: float | None = None) -> T:
        try:
            return super().wait(timeout)
        except KeyboardInterrupt:
            self.cancel()
            raise
        finally:
            del self  # The error's traceback holds this frame.

    def share(self, failure: _Failure) -> None:
        """For any failed future. From now on, a look at it counts for all that failed for the same reason."""
        own: Any = self._unseen
        self._unseen = failure  # type: ignore[assignment]
        if own.error is None:
            failure.error = None
        own.error = None


# A new task inherits it, and so comes after what its parent had started.
_program: contextvars.ContextVar[tuple[Operation, ...]] = contextvars.ContextVar("aiorpc.program", default=())


def unfinished() -> tuple[Operation, ...]:
    """This task's operations that are under way, or whose failure it has not seen. Oldest first."""
    kept: dict[Hashable, Operation] = {}
    for each in _program.get():
        if each.future is not None:
            kept[each] = each
        elif each.sent is not None and not each.sent.done():
            kept[frozenset(each.extent.workers)] = each  # It comes after the one that it replaces.
        elif each.failure is not None and each.failure.error is not None:
            kept[each.failure, each.kind, each.context_id, frozenset(each.extent.values)] = each
    return tuple(kept.values())


def start(
    kind: Kind,
    extent: Extent,
    send: Callable[[], Future[T]],
    context_id: int = 0,
    *,
    lock: Any = None,
    blocks: bool = False,
) -> Future[T]:
    """Runs `send`, whose calls are delayed if they have to be, and then go out together under `lock`.

    With `blocks`, this thread waits for its turn instead, if it can.
    """
    operation, delay = Operation(kind, extent, context_id), None
    earlier = unfinished() if any(map(_is_live, _program.get())) else ()
    waits, needs = operation.conflicts(earlier) if earlier else ((), ())
    if waits or needs:
        if blocks and extent.can_block():
            wait_for([*waits, *needs])
        if not all(map(Future.done, (*waits, *needs))) or any(map(has_failed, needs)):
            inside = Operation(kind, extent)
            inside.delay = delay = Delay(waits, needs, collects=True, lock=lock)
            operation.sent = end_of(delay.sent)
    # A continuation that `send` sets up inherits this, and so does not wait for its own operation.
    _program.set((inside,) if delay else ())
    try:
        future = send()
    except BaseException:
        _program.set(earlier)
        raise
    finally:
        if delay is not None:
            inside.delay = None
            delay.close()
    return operation.follow(future, earlier)


def current_delay() -> Delay | None:
    """Inside the `send` of `start`, what its calls wait for."""
    program = _program.get()
    return program[0].delay if program else None


def _delay_if_due(call: Call) -> None:
    """Any single call counts as a forward of the values that it names."""
    program = _program.get()
    if program[0].delay is not None:
        call.delay = program[0].delay
        return
    for each in program:
        if each.is_live and (each.kind.writes & _WEIGHTS or each.sent or not each.extent.is_locked):
            break
    else:
        if not any(map(_is_live, program)):
            _program.set(())
        return
    _program.set(earlier := unfinished())
    operation = Operation(READ, extent := Extent())
    extent.workers.add(call.connection.refs.peer.id)
    for place in (call.target, *(row.place for row in call.message.refs)):
        if isinstance(place, RemoteRef):
            extent.add(place)
            if place.created is not None:  # A ref that was never made stands for the cause.
                extent.values.update(*(each.extent.values for each in _failed_like(place.created, earlier)))
    waits, needs = operation.conflicts(earlier)
    if waits or needs:
        call.delay = delay = Delay(waits, needs)
        operation.sent = end_of(delay.sent)
        _program.set((*earlier, operation))
        add_listener(call.future, lambda _: delay.close())  # It may fail before it is sent.
        if call.new_ref is None:
            add_listener(call.future, functools.partial(_hand_over, earlier))


def _failed_like(future: Future[Any], operations: Iterable[Operation]) -> list[Operation]:
    error = failure_of(future)
    return [each for each in operations if error is not None and each.failure and each.failure.error is error]


def _hand_over(earlier: Iterable[Operation], future: Future[Any]) -> None:
    """The call's own future takes the failure to the user from here."""
    for each in _failed_like(future, earlier):
        assert each.failure is not None
        each.failure.error = None


hooks.on_call.append((_program.get, _delay_if_due))


# Waiting on a thread.


def _is_update(operation: Operation) -> bool:
    return operation.kind.is_pass or operation.kind.changes_values


def wait(concerns: Callable[[Operation], object] = _is_update) -> None:
    """Blocks until this task's passes and updates are through, and raises a failure that it has not seen."""
    if not _program.get():
        return
    operations = list(filter(concerns, unfinished()))
    wait_for([future for each in operations if (future := each.future) is not None])
    for each in operations:
        if each.failure is not None and (error := each.failure.error) is not None:
            each.failure.error = None
            raise error


def wait_for(futures: Iterable[Future[Any]]) -> None:
    """Their failures are for whoever started them."""
    for future in futures:
        while not future.done():
            # A pass has no loop of its own, and may come to need the one that this thread should be running.
            for each in _program.get():
                needed = filter(None, (*each.extent.loops, *map(loop_of, (each.awaited or tuple)())))
                if each.future is not None and any(map(Loop.would_block_itself, needed)):
                    raise RuntimeError(_NOT_AWAITED)
                if future is each.future:
                    break
            block_on(future, _POLL_SECONDS if loops.running() else None)


def run_pass(ahead: Sequence[Future[Any]], run: Callable[[], T]) -> T:
    """Runs a pass after what is `ahead` of it. Its own calls then wait for nothing that the task started."""
    wait_for(ahead)
    token = _program.set(())
    try:
        return run()
    finally:
        _program.reset(token)


# Backward takes no lock on a module, so it could overtake a `zero_grad()` that nobody awaited, in any task.

# Unfinished optimizer calls, with the id of their gradient context, their delay, and what they keep alive.
_updates: dict[object, tuple[Sequence[Future[Any]], int, Delay | None, object]] = {}


def add(
    calls: Sequence[Future[Any]], context_id: int, keep: object, finish: Callable[[], Any] | None = None
) -> Future[Any]:
    """Inside `send`, keeps later passes behind these calls. Returns their `combine`."""
    key, program = object(), _program.get()
    _updates[key] = calls, context_id, program[0].delay if program else None, keep

    def end() -> Any:
        del _updates[key]
        return None if finish is None else finish()

    return combine(calls, end)


def ahead_of(context_id: int) -> list[Future[Any]]:
    """What a pass that starts now has to wait for."""
    ahead = []
    for each in _program.get():
        if (future := each.future) is not None and _is_update(each):
            ahead.append(future)
    for calls, context, delay, _ in _updates.copy().values():
        if context == context_id and (delay is None or delay.sent.done()):  # Or they may be waiting for it.
            ahead += calls
    return ahead
