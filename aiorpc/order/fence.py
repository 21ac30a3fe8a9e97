"""Delays an operation or a call until the task's earlier operations that it conflicts with are done.

A worker runs the calls on one module in the order they were sent, but a backward pass takes no lock, and a
step may fail or involve several workers. So each task keeps its unfinished `Operation`s in a context
variable. A later call that conflicts with one is encoded at once and delayed until that is done, and fails if
it depends on it. A failure goes on failing its dependents until somebody has looked at one of their futures.
"""

from __future__ import annotations

import asyncio
import contextvars
import functools
import operator
import re
import types
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

from aiorpc import _torch
from aiorpc.codec import bytecode
from aiorpc.concurrency import loops
from aiorpc.concurrency.future import Future, add_listener, block_on, end_of, failure_of, has_failed, loop_of
from aiorpc.concurrency.gathering import combine
from aiorpc.concurrency.loops import Loop
from aiorpc.order.operations import CLEAR, INSPECT, READ, Extent, Kind, Operation, PassFuture, under_way
from aiorpc.protocol.refs import RemoteRef
from aiorpc.runtime import hooks
from aiorpc.runtime.delays import Delay
from aiorpc.runtime.outgoing import Call
from aiorpc.runtime.scope import current_request
from aiorpc.utils.forking import on_fork

T = TypeVar("T")

Program = tuple[Operation, ...]

_NOT_AWAITED = (
    "this has to come after a backward pass or an optimizer call that is still under way, and blocking here "
    "would stop the event loop that it needs. Await that first, as in `await optimizer.step()`, and use "
    "`await aiorpc.backward(loss)`."
)
_POLL_SECONDS = 0.05
_RECENT = 64  # So many of a task's operations are all kept.
_ABOUT_GRADIENTS = re.compile(r"(?<!no_)(?<!enable_)(?<![a-z])grad|^step$")

_is_live = operator.attrgetter("is_live")


class KeepsOrder:
    """Marks an optimizer whose methods go through `start`."""


class _Inside(Program):
    """The program of an operation's own work, which has had its turn."""


_INSIDE = _Inside()

# A new task inherits it, and so comes after what its parent had started.
_program: contextvars.ContextVar[Program] = contextvars.ContextVar("aiorpc.program", default=())
# The operations of all tasks whose calls are delayed.
_delayed: dict[Operation, None] = {}


def unfinished() -> Program:
    """This task's operations that are under way, or whose failure it has not seen. Oldest first."""
    kept: dict[Hashable, Operation] = {}
    program = _program.get()
    for age, each in enumerate(program, _RECENT - len(program)):
        if each.future is not None and age < 0 and each.is_needed:
            # Or a loop that never waits would take quadratic time.
            kept[each.kind, each.context_id, frozenset(each.extent.values)] = each
        elif each.future is not None:
            kept[each] = each
        elif each.sent is not None and not each.sent.done():
            kept[frozenset(each.extent.workers)] = each  # It comes after the one that it replaces.
        elif each.failure is not None and each.failure.error is not None and not (age < 0 and each.is_moot):
            kept[each.failure, each.kind, each.context_id, frozenset(each.extent.values)] = each
    return tuple(kept.values())


def end_context(context_id: int) -> None:
    for each in _program.get():
        each.is_moot |= each.kind.is_pass and each.context_id == context_id


def follow(operation: Operation, future: Future[T], earlier: Program | None = None) -> Future[T]:
    """Makes `operation` the newest of this task's operations. It lasts until `future` is done."""
    if earlier is None:
        earlier = unfinished() if any(map(_is_live, _program.get())) else ()
    operation.future = future
    if operation.kind.is_pass:
        future.__class__ = PassFuture
    if operation.kind.writes and loops.running() is not None:
        under_way[operation] = asyncio.current_task()
    _program.set((*earlier, operation))
    add_listener(future, operation.on_done)
    return future


def start(
    kind: Kind,
    extent: Extent,
    send: Callable[[], Future[T]],
    context_id: int = 0,
    *,
    lock: Any = None,
    blocks: bool = False,
    remainder: Callable[[], Future[Any]] | None = None,
) -> Future[T]:
    """Starts an operation by running `send`. Calls that have to wait go out later, together, under `lock`.

    With `blocks`, this thread waits for its turn instead, if it can. If the future is cancelled, the
    operation lasts until the one from `remainder` is done.
    """
    operation, delay = Operation(kind, extent, context_id), None
    operation.remainder = remainder
    earlier = unfinished() if any(map(_is_live, _program.get())) else ()
    waits, needs = operation.conflicts(earlier) if earlier else ([], [])
    if _delayed:
        waits += _delayed_on(extent)
    if under_way and (orphans := _orphans()):
        waits += [each for own in Operation(kind, extent, context_id).conflicts(orphans) for each in own]
    if waits or needs:
        if blocks and extent.can_block():
            wait_for([*waits, *needs])
        if not all(map(Future.done, (*waits, *needs))) or any(map(has_failed, needs)):
            inside = Operation(kind, extent)
            inside.delay = delay = Delay(waits, needs, collects=True, lock=lock)
            operation.sent = end_of(delay.sent)
    # A continuation that `send` sets up inherits this, and so does not wait for its own operation.
    _program.set(_Inside([inside]) if delay else _INSIDE)
    try:
        future = send()
    except BaseException:
        _program.set(earlier)
        raise
    finally:
        if delay is not None:
            inside.delay = None
            delay.close()
    if operation.sent is not None and kind.writes:
        _delayed[operation] = None
        add_listener(operation.sent, lambda _: _delayed.pop(operation, None))
    return follow(operation, future, earlier)


def current_delay() -> Delay | None:
    """The delay of the operation whose `send` is running, if its calls have to wait."""
    program = _program.get()
    return program[0].delay if program else None


# What other tasks have started. Their failures are theirs.


def _may_be_waited_for() -> bool:
    """Whether this code may be a part of another task's operation."""
    request = current_request.get()
    is_nested = request is not None and request.depth > 0
    return is_nested or type(_program.get()) is _Inside or _torch.backward_pass_id() >= 0


def _delayed_on(extent: Extent) -> list[Future[Any]]:
    """For each of these values, the sending of its newest delayed update, which keeps its place in line."""
    left, waits = set() if _may_be_waited_for() else extent.values.copy(), []
    for each in reversed(_delayed.copy()):
        if each.sent is not None and not left.isdisjoint(each.extent.values):
            waits.append(each.sent)
            if not (left := left - each.extent.values):
                break
    return waits


def _orphans() -> list[Operation]:
    """The operations that this loop's ended tasks have left unfinished. This task may have awaited those."""
    loop, tasks = loops.running(), under_way.copy()
    ended = {task for task in set(tasks.values()) if task and task.done() and task.get_loop() is loop}
    if not ended or _may_be_waited_for():
        return []
    return [each for each, task in tasks.items() if task in ended]


# Single calls.


def _delay_if_due(call: Call) -> None:
    """Delays a call behind updates of the values that it names: it reads their weights, and maybe more."""
    program = _program.get()
    if program and program[0].delay is not None:
        call.delay = program[0].delay
        return
    live = list(filter(_is_live, program))
    for each in live:
        if (each.kind.writes and each.kind is not CLEAR) or each.sent or not each.extent.is_locked:
            break
    else:
        if not _delayed:
            if not live and type(program) is tuple:
                _program.set(())
            return
    earlier, extent = unfinished(), Extent()
    extent.workers.add(call.connection.refs.peer.id)
    for place in (call.target, *(row.place for row in call.message.refs)):
        if isinstance(place, RemoteRef):
            extent.add(place)
            if place.created is not None:  # A ref that was never made stands for the cause.
                extent.values.update(*(each.extent.values for each in _failed_like(place.created, earlier)))
    inspects = extent.values and call.kind != "backward" and _is_about_gradients(call.function)
    operation = Operation(INSPECT if inspects else READ, extent)
    waits, needs = operation.conflicts(earlier)
    waits += _delayed_on(extent)
    if waits or needs:
        call.delay = delay = Delay(waits, needs)
        operation.sent = end_of(delay.sent)
        earlier = (*earlier, operation)
        add_listener(call.future, lambda _: delay.close())  # It may fail before it is sent.
        if call.new_ref is None:
            add_listener(call.future, functools.partial(_hand_over, earlier))
    _program.set(type(program)(earlier))


def _is_about_gradients(function: Any) -> bool:
    """Whether a function's name, or a name in its code, speaks of gradients.

    Other calls must not wait for a pass, which may be waiting for them.
    """
    names = [function if isinstance(function, str) else getattr(function, "__name__", "")]
    if isinstance(code := getattr(function, "__code__", None), types.CodeType):
        names += [name for each in bytecode.with_nested(code) for name in each.co_names]
    return any(map(_ABOUT_GRADIENTS.search, names))


def _failed_like(future: Future[Any], operations: Iterable[Operation]) -> list[Operation]:
    error = failure_of(future)
    return [each for each in operations if error is not None and each.failure and each.failure.error is error]


def _hand_over(earlier: Iterable[Operation], future: Future[Any]) -> None:
    """Marks the failure that stopped a call as seen, since the call's own future now reports it."""
    for each in _failed_like(future, earlier):
        assert each.failure is not None
        each.failure.error = None


def _delay_behind_others(call: Call) -> None:
    if call.delay is None:
        _delay_if_due(call)


hooks.on_call += [(_program.get, _delay_if_due), (_delayed.__len__, _delay_behind_others)]


# Waiting on a thread.


def _is_update(operation: Operation) -> bool:
    return operation.kind.is_pass or operation.kind.changes_values


def wait(concerns: Callable[[Operation], object] = _is_update) -> None:
    """Blocks until this task's passes and updates are through, and raises a failure that it has not seen."""
    if not _program.get() and not (under_way and loops.running()):
        return
    operations = list(filter(concerns, unfinished()))
    wait_for([future for each in (*filter(concerns, _orphans()), *operations) if (future := each.future)])
    for each in operations:
        if each.failure is not None and (error := each.failure.error) is not None:
            each.failure.error = None
            raise error


def wait_for(futures: Iterable[Future[Any]]) -> None:
    """Blocks until the futures are done, without looking at their failures. Raises if it would deadlock."""
    for future in futures:
        while not future.done():
            # A pass has no loop of its own, and may come to need the one that this thread should be running.
            for each in (*_orphans(), *_program.get()):
                needed = filter(None, (*each.extent.loops, *map(loop_of, (each.awaited or tuple)())))
                if each.future is not None and any(map(Loop.would_block_itself, needed)):
                    raise RuntimeError(_NOT_AWAITED)
                if future is each.future:
                    break
            block_on(future, _POLL_SECONDS if loops.running() else None)


def run_after(ahead: Sequence[Future[Any]], run: Callable[[], T]) -> T:
    """Runs `run` on this thread after the futures `ahead`. Its own calls then wait for nothing else."""
    if ahead:
        wait_for(ahead)
    token = _program.set(_INSIDE)
    try:
        return run()
    finally:
        _program.reset(token)


# Backward takes no lock on a module, so it could overtake a `zero_grad()` that nobody awaited, in any task.

# Unfinished optimizer calls, with the id of their gradient context, their delay, and what they keep alive.
_updates: dict[object, tuple[Sequence[Future[Any]], int, Delay | None, object]] = {}


def hold_passes(
    calls: Sequence[Future[Any]], context_id: int, keep: object, finish: Callable[[], Any] | None = None
) -> Future[Any]:
    """Keeps later passes of any task behind an optimizer's calls, and returns their `combine`."""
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


on_fork(after_in_child=lambda: [each.clear() for each in (under_way, _delayed, _updates)])
