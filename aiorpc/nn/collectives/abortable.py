"""Process groups whose operations all fail when they are aborted. A plain group here is NCCL's.

Gloo ignores `abort`, and even when a connection closes it forgets an operation that was in the middle of a
message, which then lasts until its timeout. So nobody waits for Gloo's own work: each waits for an outcome
that either the work or the abort settles.
"""

from __future__ import annotations

import atexit
import concurrent.futures
import contextlib
import functools
import inspect
import operator
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from aiorpc._torch import distributed as torch_distributed
from aiorpc._torch import nccl, patches
from aiorpc._torch.distributed import Work, finished_work, never_compiled
from aiorpc.nn import batches
from aiorpc.utils.forking import on_fork

_UNUSED_TAG = 0x7FFF_FFFF
_THREAD_NAME = "aiorpc-gloo"
_EXIT_SECONDS = 1.0
_ABORTED = "the process group was aborted"

_aborted_nccl: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()
_step_checks: list[Callable[[], None]] = []
_groups: weakref.WeakSet[AbortableGroup] = weakref.WeakSet()
on_fork(after_in_child=_groups.clear)  # Their connections are the parent's.


def abort(group: dist.ProcessGroup) -> None:
    """It does not block."""
    if isinstance(group, AbortableGroup):
        group.abort()
    elif group not in _aborted_nccl:
        _aborted_nccl.add(group)
        start_thread(abort_plain, [group])


def abort_plain(groups: Sequence[dist.ProcessGroup]) -> None:
    """For groups of torch's own class. Gloo's part comes first, since NCCL's may block."""
    for group in groups:
        if torch_distributed.has_gloo(group):
            close_gloo_connections(group)
        elif nccl.backend_of(group) is None:
            with contextlib.suppress(AttributeError, RuntimeError):  # Not every backend can.
                group.abort()
    nccl.abort(groups)


def check_not_aborted(group: dist.ProcessGroup) -> None:
    """An aborted kernel of NCCL ends as if it had succeeded, so ask before its result is believed."""
    if group._is_aborted if isinstance(group, AbortableGroup) else group in _aborted_nccl:
        raise RuntimeError(_ABORTED)


def wait_for_queued(group: dist.ProcessGroup) -> None:
    """NCCL's operations return once they are queued, whether or not the other members ever come."""
    if not isinstance(group, AbortableGroup):
        wait_for_nccl([group])
        check_not_aborted(group)


def wait_for_nccl(groups: Iterable[dist.ProcessGroup], stream: torch.cuda.Stream | None = None) -> None:
    """After a timeout, torch's watchdog ends the kernels as if they had succeeded."""
    if with_nccl := list(filter(nccl.backend_of, groups)):
        if torch.cuda.is_initialized():
            (stream or torch.cuda.current_stream()).synchronize()
        if any(map(nccl.has_failed, with_nccl)):
            raise RuntimeError("a collective of NCCL has failed or timed out")


@contextlib.contextmanager
def checking_steps(check: Callable[[], None]) -> Iterator[None]:
    """In the block, `check` comes before the step of any optimizer in the process."""
    patches.check_steps(_check_step)
    _step_checks.append(check)
    try:
        yield
    finally:
        _step_checks.remove(check)


def _check_step(*_: object) -> None:
    for check in _step_checks.copy():
        check()


def is_in_collective(group: dist.ProcessGroup) -> bool:
    if isinstance(group, AbortableGroup):  # Not every torch records Gloo's operations.
        return group.is_in_collective()
    return torch_distributed.is_in_collective(group)


def retire(group: dist.ProcessGroup) -> None:
    """For a group that has had its last use. Freeing it would wait for what a job has left pending."""
    if not isinstance(group, AbortableGroup):
        abort(group)
        return
    group._recent.clear()
    if group._unfinished and not group._is_aborted:
        group.abort()


def close_gloo_connections(group: dist.ProcessGroup) -> None:
    """Gloo closes them all when a receive times out."""
    # One from a peer whose connection is closed already fails without doing so, hence all peers.
    for peer in set(range(group.size())) - {group.rank()}:
        with contextlib.suppress(RuntimeError):
            nothing = torch.empty(1, device="cpu")
            group.recv([nothing], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


class AbortableGroup(dist.ProcessGroup):
    """Passes everything on to `plain`, which has Gloo alone. `abort` works from any thread."""

    def __init__(self, plain: dist.ProcessGroup) -> None:
        dist.ProcessGroup.__init__(self, plain.rank(), plain.size())  # type: ignore[call-arg]
        self._plain = plain
        self._unfinished: set[_Outcome] = set()
        self._recent: deque[_Operation] = deque(maxlen=torch_distributed.WORKS_TO_KEEP)
        self._is_aborted = False
        _groups.add(self)

    def abort(self) -> None:
        close_gloo_connections(self._plain)
        self._is_aborted = True
        for outcome in self._unfinished.copy():
            outcome.give_up(self._plain)

    def is_in_collective(self) -> bool:
        return any(outcome.is_collective for outcome in self._unfinished.copy())

    @never_compiled
    def _forward(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if not all(tensor.is_cpu for tensor in batches.tensors_of((args, kwargs))):
            return self._through_host(name, args, kwargs)
        result = getattr(self._plain, name)(*args, **kwargs)
        if isinstance(result, dist.Work):
            self._recent.append(result := _Operation(result, self))
        return result

    def _through_host(self, name: str, args: Any, kwargs: Any) -> dist.Work:
        """For tensors on an accelerator. The operation is over when this returns."""
        host_args, host_kwargs = staged = batches.map_tensors(
            lambda tensor: tensor.detach().cpu(), (args, kwargs)
        )
        self._forward(name, *host_args, **host_kwargs).wait()
        for tensor, copy in zip(batches.tensors_of((args, kwargs)), batches.tensors_of(staged), strict=True):
            tensor.data.copy_(copy)
        return finished_work(args[0])

    def _new_outcome(self) -> _Outcome:
        outcome = _Outcome(self._unfinished)
        if self._is_aborted:
            outcome.give_up(self._plain)
        return outcome


class _Outcome:
    """Gloo's threads hold this. It must not lead to the group, which joins them when it is freed."""

    is_collective = False

    def __init__(self, unfinished: set[_Outcome]) -> None:
        # A failure is kept as its message, since a stored exception would form a cycle with its waiter.
        self.settled: concurrent.futures.Future[tuple[Any, str | None]] = concurrent.futures.Future()
        self._work_ended = threading.Event()
        self._unfinished = unfinished
        unfinished.add(self)

    def record(self, result_of: Callable[[Any], Any], work: Any) -> None:
        try:
            result, failure = result_of(work), None
        except Exception as error:
            result, failure = None, str(error)
        self._unfinished.discard(self)
        self._work_ended.set()
        self._settle(result, failure)

    def give_up(self, plain: dist.ProcessGroup) -> None:
        # Freeing the group would block until the work ends, so a thread that nobody joins holds it till then.
        start_thread(lambda _held: self._work_ended.wait(), plain)
        self._settle(None, _ABORTED)

    def value(self, seconds: float | None = None) -> Any:
        try:
            result, failure = self.settled.result(seconds)
        except concurrent.futures.TimeoutError:
            result, failure = None, f"the operation is still pending after {seconds} s"
        if failure is not None:
            raise RuntimeError(failure)
        return result

    def _settle(self, result: Any, failure: str | None) -> None:
        with contextlib.suppress(concurrent.futures.InvalidStateError):
            self.settled.set_result((result, failure))


class _Operation(Work):
    def __init__(self, work: dist.Work, group: AbortableGroup) -> None:
        super().__init__()
        self._plain = work
        self._group = group
        self._outcome: _Outcome | None = None
        try:
            future = work.get_future()
        except RuntimeError:  # Sends and receives have none.
            return
        self._outcome = group._new_outcome()
        self._outcome.is_collective = True
        future.add_done_callback(functools.partial(self._outcome.record, torch.Future.value))

    @never_compiled
    def wait(self, timeout: timedelta | float = 0.0) -> bool:
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        self._followed().value(seconds or None)
        return True

    @never_compiled
    def get_future(self) -> torch.futures.Future[Any]:
        outcome = self._followed()
        trigger: torch.futures.Future[None] = torch.futures.Future()
        # Through `then`, because DDP's C++ takes the error of `set_exception` for a result.
        future = trigger.then(lambda _: outcome.value())
        outcome.settled.add_done_callback(lambda _: trigger.set_result(None))
        return future

    def is_completed(self) -> bool:
        return self._outcome is not None and self._outcome.settled.done()

    def _followed(self) -> _Outcome:
        # No sooner, because Gloo's timeout for a receive runs from the start of the wait.
        if self._outcome is None:
            self._outcome = self._group._new_outcome()
            start_thread(self._outcome.record, dist.Work.wait, self._plain)
        return self._outcome

    def _forward(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(self._plain, name)(*args, **kwargs)


def start_thread(fn: Callable[..., object], *args: Any) -> None:
    """For work that a backend may hold up for good. The process's exit waits only briefly for it."""
    threading.Thread(target=fn, args=args, name=_THREAD_NAME, daemon=True).start()


@atexit.register
def _let_threads_end() -> None:
    """A thread that returns from Gloo while the interpreter is torn down aborts the process."""
    deadline = time.monotonic() + _EXIT_SECONDS
    for group in list(_groups):
        retire(group)
    for thread in threading.enumerate():
        if thread.name == _THREAD_NAME:
            thread.join(max(deadline - time.monotonic(), 0))


def _forward_the_rest(front: Any) -> None:
    for name, member in vars(front.__base__).items():
        if name in vars(front) or name.startswith(("__", "_pybind")) or isinstance(member, staticmethod):
            continue
        if isinstance(member, property):
            setattr(front, name, property(operator.attrgetter(f"_plain.{name}")))
        elif inspect.isroutine(member):
            setattr(front, name, functools.partialmethod(front._forward, name))


_forward_the_rest(AbortableGroup)
_forward_the_rest(_Operation)
