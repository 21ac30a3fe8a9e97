"""What a task can start on a model, and which of those operations have to wait for which."""

from __future__ import annotations

import logging
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from aiorpc.concurrency import loops
from aiorpc.concurrency.future import Future, add_listener, failed, failure_of, has_failed, ignore_failure
from aiorpc.concurrency.loops import Loop
from aiorpc.protocol.refs import RemoteRef
from aiorpc.rref import RRef, target_of
from aiorpc.runtime.connection import Connection
from aiorpc.runtime.delays import Delay

T = TypeVar("T")

logger = logging.getLogger("aiorpc")

_GRADIENTS, _WEIGHTS, _MODE = 1, 2, 4

_lock = threading.RLock()

# The passes and updates that are under way in this process, each with the asyncio task that started it.
under_way: dict[Operation, Any] = {}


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
FORWARD = Kind(_WEIGHTS, _MODE)  # One that takes several turns on its modules, and may write to buffers.
INSPECT = Kind(_GRADIENTS | _WEIGHTS)  # A user's call that is about gradients.
BACKWARD = Kind(_WEIGHTS, _GRADIENTS, is_pass=True)
GRAD = Kind(is_pass=True)
CLEAR = Kind(writes=_GRADIENTS)
SCALE = Kind(_GRADIENTS, _GRADIENTS)
STEP = Kind(_GRADIENTS | _WEIGHTS, _WEIGHTS)
LOAD = Kind(writes=_WEIGHTS)
SWITCH = Kind(writes=_MODE)
RUN = Kind(_WEIGHTS, _MODE)  # The user's own function, whose failure is its own business.


class Extent:
    """The values that an operation acts on, and where they are."""

    def __init__(self, refs: Iterable[RRef[Any]] = (), *, is_locked: bool = True) -> None:
        """`is_locked` says that the workers keep the operation in order with the model's other calls."""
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

    def clear(self) -> None:
        self.is_locked, self.values, self.workers, self.connections = True, set(), set(), set()

    @property
    def loops(self) -> list[Loop]:
        return [each.loop for each in self.connections]

    def can_block(self) -> bool:
        """Whether this thread may wait for an operation without holding up an event loop."""
        return loops.running() is None and not any(map(Loop.would_block_itself, self.loops))


class _Failure:
    """Holds an error until somebody has seen it, and logs it if nobody has by the end, or at exit."""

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
    # What goes on if it is cancelled.
    remainder: Callable[[], Future[Any]] | None = None
    is_needed = False  # By a later one, which will pass its failure on.
    is_moot = False  # Its context has ended, so nothing can come to depend on it.
    _needs: Sequence[tuple[Operation, Future[Any]]] = ()

    def __init__(self, kind: Kind, extent: Extent, context_id: int = 0) -> None:
        self.kind, self.extent, self.context_id = kind, extent, context_id

    def conflicts(self, earlier: Iterable[Operation]) -> tuple[list[Future[Any]], list[Future[Any]]]:
        """Returns the futures that this operation only waits for, and those whose failure fails it too."""
        kind, extent, waits = self.kind, self.extent, []
        self._needs = needs = []
        for other in earlier:
            if (future := other.future) is not None and has_failed(future):
                other.on_done(future)  # The user may have seen it before its listener has run.
            future, failure = other.future, other.failure  # In the reverse order of `on_done`.
            is_read = kind.reads & other.kind.writes
            if other.kind.is_pass:
                is_needed = is_read and other.context_id == self.context_id
                is_awaited: object = kind.writes and not kind.is_pass
                if not (is_awaited or other.extent.is_locked):
                    is_awaited = not extent.values.isdisjoint(other.extent.values)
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
                other.is_needed = True
            elif is_awaited and future is not None:
                waits.append(future)
        return waits, [future for _, future in needs]

    def on_done(self, future: Future[Any]) -> None:
        if has_failed(future):
            on_cancel, self.on_cancel = self.on_cancel, None
            if future.cancelled() and on_cancel is not None:
                on_cancel()
            with _lock:
                if self.future is not future:
                    return
                if future.cancelled() and self.remainder is not None:
                    self.future = self.remainder()
                    add_listener(self.future, self.on_done)
                    return
                self._note_failure(future)
        else:
            self.future, self.is_live = None, False
        under_way.pop(self, None)
        self.awaited = self.on_cancel = self.remainder = None
        self._needs = ()

    def _note_failure(self, future: Future[Any]) -> None:
        if (error := failure_of(future)) is not None:
            causes = [other.failure for other, needed in self._needs if failure_of(needed) is error]
            self.failure = causes[0] if causes else _Failure(error) if self.kind.changes_values else None
            if self.failure is not None:
                PassFuture.share(future, self.failure)  # type: ignore[arg-type]
        self.future = None


class PassFuture(Future[T]):
    """The future of a pass. Ctrl-C in its `wait` stops the pass, as it does torch's own."""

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
        """Makes a look at this failed future, of any class, count for all that failed for the same reason."""
        own: Any = self._unseen
        self._unseen = failure  # type: ignore[assignment]
        if own.error is None:
            failure.error = None
        own.error = None
