"""The state of a backward pass.

A `Pass` spans processes. Each time a process's engine runs for it, that is a `Run`. Runs form a tree, in
which each keeps its children alive.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import functools
import os
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from aiorpc import _torch
from aiorpc._torch import patches
from aiorpc.autograd import isolation
from aiorpc.autograd.graphs import Grads, Root, accumulators_under, add
from aiorpc.autograd.leaves import ByLeaf, Diverting, Gradients, this_thread
from aiorpc.concurrency.future import Future
from aiorpc.errors import RefLost
from aiorpc.order import fence
from aiorpc.runtime.connection import dialled

ID_BYTES = 16  # A pass that starts inside another has that one's id, and further bytes.
_REMEMBERED_STOPS = 1024

# The ids from here on are those of `aiorpc.autograd.context()`. In compat's, torch's rules hold.
FIRST_NATIVE_CONTEXT = 1 << 62

# The id of the gradient context that this task or handler runs in, or 0.
ambient_context: contextvars.ContextVar[int] = contextvars.ContextVar("aiorpc.context", default=0)

# For each open context in this process: what keeps its gradients alive on the workers.
context_holds: dict[int, list[object]] = {}

# Passes that have lost pending gradients with a connection. This only gives the error its type: the root's
# balance catches any that have been forgotten here.
lost: deque[bytes] = deque(maxlen=256)

runs: set[weakref.ref[Run]] = set()

_lock = threading.Lock()
_stopped: OrderedDict[bytes, None] = OrderedDict()
_contexts: weakref.WeakValueDictionary[int, Gradients] = weakref.WeakValueDictionary()
_plain_runs: weakref.WeakValueDictionary[int, Run] = weakref.WeakValueDictionary()


class Pass(NamedTuple):
    id: bytes
    accumulate: bool = True
    retain_graph: bool = False
    context: int = 0


class Returned(NamedTuple):
    """The outcome of a remote backward."""

    grads: Grads
    balance: dict[bytes, int]
    hold: object
    finish: Callable[[], Future[Returned]] | None = None  # If gradients there are waiting for their hooks.


class Planned(Protocol):
    """What nodes need of a pass that has a plan."""

    def has(self, node: Any) -> bool: ...

    def send_to_results(self, link: Any, grads: Grads) -> bool: ...

    def send_to_arguments(self, arguments: Any, by_row: dict[int, torch.Tensor | None]) -> None: ...

    def receive(self, link: Any) -> Grads: ...


def gradients_of(context_id: int) -> Gradients:
    """This process's share of a context. It lives while someone keeps it."""
    with _lock:
        gradients = _contexts.get(context_id)
        if gradients is None:
            gradients = _contexts[context_id] = Gradients()
        return gradients


def stop(pass_id: bytes) -> None:
    """From now on the pass adds no gradient in this process, even if it has yet to get here."""
    key = pass_id[:ID_BYTES]
    with _lock:
        _stopped[key] = None
        if len(_stopped) > _REMEMBERED_STOPS:
            _stopped.popitem(last=False)
    for run in filter(None, [each() for each in runs.copy()]):
        if run.key == key:
            run.is_stopped = True
            for future in [each for table in (run.started, *run.awaited) for each in table.copy().values()]:
                future.cancel()


def give_up(pass_id: bytes) -> None:
    """Stops the pass on the workers too, ahead of any later request, such as a `zero_grad()`."""
    stop(pass_id)
    # Every worker is told, since one that the pass reaches only through another could hear of it too late.
    for connection in dialled.copy():
        connection.loop.post(connection.outbox.put, {"cancel": {"pass_id": pass_id}})


class Run(Diverting):
    plan: Planned | None = None
    arguments: Any = None  # Of the call whose graph it runs.
    argument_grads: Any = None  # By row.
    engines = 0  # More than one inside a reentrant checkpoint.
    ahead: Sequence[Future[Any]] = ()  # Optimizer calls that a plain pass has yet to wait for.
    awaited: Sequence[dict[Any, Future[Any]]] = ()  # What a plan waits for.
    pruned: frozenset[bytes] = frozenset()  # Refs whose producers `grad()` rightly skips.
    unfinished: tuple[Callable[[], Future[Returned]], ...] = ()  # The children whose hooks are waiting.

    def __init__(self, pass_: Pass, *, is_root: bool = False, create_graph: bool = False) -> None:
        if lost and pass_.id in lost:
            raise RefLost("a connection was lost during backward, and gradients with it", maybe_ran=True)
        self.pass_, self.key = pass_, pass_.id[:ID_BYTES]
        self.is_root, self.create_graph = is_root, create_graph
        self.has_sound_seeds = not is_root  # A user's need torch's checks, which are slow.
        self.started: dict[object, Future[Any]] = {}  # Remote backwards that have not been collected.
        self.holds: list[object] = []  # What has to last until the pass, or its context, ends.
        self.balance: dict[bytes, int] = {}  # For each ref, gradients left at its owner less those taken.
        self.for_originals: dict[Any, list[torch.Tensor | None]] = {}  # Of linked parameters.
        if pass_.context:
            self.gradients = gradients_of(pass_.context)
            self.holds.append(self.gradients)
        runs.add(weakref.ref(self, runs.discard))
        if self.key in _stopped:
            self.is_stopped = True

    @staticmethod
    def current(*, behind_optimizers: bool = True) -> Run:
        """The run that the engine is in. For a plain `tensor.backward()`, the first node to ask makes it."""
        run = this_thread.run
        if run is not None:
            return run
        task = _torch.backward_pass_id()
        run = _plain_runs.get(task)
        if run is None:
            accumulate = not plain_pass.has_inputs and _torch.backward_pass_is_whole()
            new = Run(
                Pass(os.urandom(ID_BYTES), accumulate, _torch.backward_pass_keeps_graph()), is_root=True
            )
            with _lock:
                run = _plain_runs.setdefault(task, new)
            if run is new:
                _torch.after_backward_pass(run.finish)
                run.ahead = fence.ahead_of(0)
        if run.ahead and behind_optimizers:
            fence.wait_for(run.ahead)
        return run

    def may_lock(self) -> bool:
        return self.plan is None  # Two plans could lock their leaves in opposite orders.

    def execute(
        self,
        roots: Sequence[Root],
        seeds: Any,
        accumulators: list[Any] | None = None,
        *,
        prunes: bool = False,
        is_partial: bool = False,
    ) -> None:
        """Runs the engine. `accumulators` are those under `roots`, if they are known.

        With `prunes`, only the nodes run that lead to what `grad()` asks for. If it `is_partial`, other runs
        may add to its leaves, and somebody has to call `run_hooks` after them all.
        """
        if accumulators is None:
            accumulators = accumulators_under(roots)
        engine = functools.partial(self._run_engine, roots, seeds)
        if self.pass_.accumulate:
            self.fill(engine, roots, accumulators, is_partial)
        else:
            self.capture(engine, roots, accumulators, prunes)

    def _run_engine(self, roots: Any, seeds: Any, wanted: list[Any] | None) -> Grads:
        if self.is_stopped:
            self.check_not_stopped()
        outer, this_thread.run = this_thread.run, self
        settings = self.pass_.retain_graph, self.create_graph
        found: Grads = ()
        _pins = _torch.pin_accumulators(roots)
        try:
            # All nodes then run on this thread, which is how they find their run.
            with isolation.backward(roots), torch.autograd.set_multithreading_enabled(False):
                if self.has_sound_seeds:
                    self.engines = 1
                    found = _torch.run_engine(roots, seeds, *settings, wanted)
                elif wanted is None:
                    torch.autograd.backward(roots, seeds, *settings)
                else:
                    found = torch.autograd.grad(roots, wanted, seeds, *settings, allow_unused=True)
            if self.started or self.for_originals:
                self._collect_the_rest()
            if self.is_stopped:
                self.check_not_stopped()
            return found
        finally:
            this_thread.run = outer
            if self.started:
                self.wait_for_started()

    def add_to_arguments(self, by_row: Any) -> None:
        for row, grad in by_row:
            earlier = self.argument_grads.get(row)
            self.argument_grads[row] = grad if earlier is None else add(earlier, grad)

    # Remote backwards.

    def start(self, key: object, future: Future[Any]) -> None:
        """Takes a request that has just been sent."""
        self.started[key] = future
        if self.is_stopped:
            future.cancel()

    def collect(self, key: object, *, keeps: bool = False) -> Returned:
        """Waits for a request. If it `keeps` that, it has to be collected again."""
        try:
            # Not through a variable: a failure's traceback holds this frame, and the future holds that.
            returned = self.started[key].wait()
        except BaseException as error:
            del self.started[key]
            if isinstance(error, KeyboardInterrupt):
                give_up(self.pass_.id)
            self.wait_for_started()
            raise
        if not keeps:
            del self.started[key]
            if returned.balance or returned.hold is not None:
                self.take_over(returned)
        return returned

    def take_over(self, returned: Returned) -> None:
        for ref_id, count in returned.balance.items():
            self.balance[ref_id] = self.balance.get(ref_id, 0) + count
        if returned.hold is not None:
            self.holds.append(returned.hold)
        if returned.finish is not None:
            self.unfinished += (returned.finish,)

    def wait_for_started(self) -> None:
        """After an error, so that no gradient of this pass lands during the next."""
        for key in list(self.started):
            with contextlib.suppress(Exception, asyncio.CancelledError):
                self.started[key].wait()
            del self.started[key]

    def _collect_the_rest(self) -> None:
        """Waits for the calls that return no gradients to the engine, and those of linked parameters."""
        due, self.for_originals = self.for_originals, {}
        for originals, grads in due.items():
            self.check_not_stopped()
            self.start(originals, originals.add(self, grads))
        for key in list(self.started):
            self.collect(key)

    # The end.

    def unsettled(self) -> dict[bytes, int]:
        return {ref: count for ref, count in self.balance.items() if count and ref not in self.pruned}

    def run_hooks(self) -> None:
        """When the pass is through, gives the leaves that have hooks their gradients, here and below."""
        # A fetched module's go on to its owner, which may be below or here. So all others come last.
        self._release(self.take_for_hooks(only_linked=True))
        due, self.unfinished = self.unfinished, ()
        for finish in due:
            self.start(finish, finish())
        self._collect_the_rest()
        self._release(self.take_for_hooks(only_linked=False))

    def _release(self, sums: ByLeaf) -> None:
        if sums:
            pins = _torch.pin_accumulators(sums)
            self.execute(list(sums), list(sums.values()), accumulators_under(pins))

    def finish(self) -> None:
        """Ends a pass where it started."""
        if self.started or self.for_originals:
            self._collect_the_rest()
        if self.for_hooks or self.unfinished:
            self.run_hooks()
        self.holds = []
        if self.balance:
            self.check_balance()

    def check_balance(self) -> None:
        if self.unsettled():
            raise RuntimeError(
                "a gradient reached the value behind an RRef, but not the call that made it. Pass the RRef "
                "as an argument of each call that uses it, in the process that created it; use "
                "retain_graph=True if an earlier pass went through it; or detach the value."
            )


class _PlainPass(threading.local):
    """The pass of torch's own that this thread is in."""

    has_inputs = False  # The hook of an input cannot ask the engine.


plain_pass = _PlainPass()
engine_wrappers: list[Callable[..., Any]] = []


@functools.cache
def watch_plain_passes() -> None:
    """Call it when a graph gets a call in it, or is a call's."""
    patches.wrap_backward_passes(*engine_wrappers)
