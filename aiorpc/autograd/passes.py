"""The state of a backward pass.

A `Pass` spans processes. Each time a process's engine runs for it, that is a `Run`; runs form a tree, in
which each keeps its children alive. The runs of one pass in one process share a `Ledger`.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
import os
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch.utils.weak import WeakIdKeyDictionary

from aiorpc import _torch
from aiorpc._torch import ddp
from aiorpc._torch import hooks as leaf_hooks
from aiorpc.autograd import gradients, isolation, ledgers, sharing
from aiorpc.autograd.gradients import Root
from aiorpc.autograd.steering import Grads, Steering, guard_hooks, this_thread
from aiorpc.concurrency.future import Future
from aiorpc.order import fence

# An input of all our nodes. It makes a result differentiable when only the worker has parameters, and
# asking for its gradient makes the engine run those nodes.
with torch.inference_mode(False), torch.enable_grad():
    ANCHOR = torch.empty(0, dtype=torch.float32, device="cpu", requires_grad=True)
    _ANCHOR_PIN = _torch.pin_accumulators([ANCHOR])


# For each open context in this process: what keeps its gradients alive on the workers.
context_holds: dict[int, list[object]] = {}

# Parameters that arrived in a result, and whose gradients go on to their originals.
mirrored = WeakIdKeyDictionary()

# Each tells the workers of a pass that has been given up here.
stop_listeners: list[Callable[[bytes], None]] = []

_NOTHING_TO_DO = contextlib.nullcontext()


# A link between two nodes, or its gradient. On the CPU, so that no device thread waits for a call.
empty = functools.partial(torch.empty, 0, dtype=torch.float32, device=_torch.CPU)


def recording() -> contextlib.AbstractContextManager[Any]:
    """Builds graph nodes whatever mode another task has left this thread in."""
    # Leaving inference mode turns gradients on too.
    return _NOTHING_TO_DO if torch.is_grad_enabled() else torch.inference_mode(False)


class Pass(NamedTuple):
    id: bytes
    accumulate: bool
    retain_graph: bool
    context: int = 0


class Returned(NamedTuple):
    """The outcome of a remote backward."""

    grads: Grads
    balance: dict[bytes, int]
    hold: object
    finish: Callable[[], Future[Returned]] | None = None  # If gradients there are waiting for their hooks.


class Planned(Protocol):
    """What nodes need of a pass that has a plan; see `plans`."""

    def has(self, node: Any) -> bool: ...

    def send_to_results(self, link: Any, grads: Grads) -> bool: ...

    def send_to_arguments(self, inputs: Any, by_row: dict[int, torch.Tensor | None]) -> None: ...

    def receive(self, link: Any) -> Grads: ...


class RemoteGraph(Protocol):
    def backward(self, pass_: Pass, grads: Grads) -> Future[Returned]: ...


class Originals(Protocol):
    """The parameters that some mirrored ones are copies of."""

    are_gone: bool
    copies: dict[int, weakref.ref[torch.Tensor]]  # By position.

    def check_link(self) -> None:
        """Raises if they are out of reach, and may still exist."""

    def add(self, run: Run, grads: Grads) -> Future[Returned]: ...


def give_up(pass_id: bytes) -> None:
    """Stops the pass on the workers too, ahead of any later request, such as a `zero_grad()`."""
    ledgers.stop(pass_id)
    for listener in stop_listeners:
        listener(pass_id)


class _PlainPass(threading.local):
    has_inputs = False


_plain = _PlainPass()  # The one that this thread is in.
_plain_runs: weakref.WeakValueDictionary[int, Run] = weakref.WeakValueDictionary()
_lock = threading.Lock()


@contextlib.contextmanager
def plain_pass(*, has_inputs: bool) -> Iterator[None]:
    """Around a pass of torch's own. The hook of one of its inputs cannot ask the engine what kind it is."""
    outer, _plain.has_inputs = _plain.has_inputs, has_inputs
    try:
        yield
    finally:
        _plain.has_inputs = outer


class Run(Steering):
    plan: Planned | None = None
    engines = 0  # More than one inside a reentrant checkpoint.
    _unfinished: tuple[Callable[[], Future[Returned]], ...] = ()  # The children that have such leaves.

    def __init__(self, pass_: Pass, call: object = None, *, create_graph: bool = False) -> None:
        self.pass_ = pass_
        self.create_graph = create_graph
        self.ahead: list[Future[Any]] = []  # Optimizer calls that a plain pass has yet to wait for.
        self.call = call  # Identifies the call whose graph this runs. The root of a pass has none.
        self.input_grads: Grads = ()
        self.for_originals: dict[Originals, list[torch.Tensor | None]] = {}
        self.started: dict[object, Future[Any]] = {}  # Remote backward calls that have not been collected.
        self.holds: list[object] = []  # On the children.
        self.balance: Counter[bytes] = Counter()  # Deposits less claims, in this run and below it.
        self.excused: set[bytes] = set()
        self.gradients = gradients.of_context(pass_.context) if pass_.context else None
        self.ledger = ledgers.ledger_of(pass_.id)
        self.ledger.started.append(self.started)

    @staticmethod
    def current(*, behind_optimizers: bool = True) -> Run:
        """The run that the engine is in. For a plain `tensor.backward()`, the first node to ask makes it."""
        run = this_thread.run
        if run is not None:
            return run
        task = _torch.backward_pass_id()
        run = _plain_runs.get(task)
        if run is None:
            accumulate = not _plain.has_inputs and _torch.backward_pass_is_whole()
            new = Run(Pass(os.urandom(16), accumulate, _torch.backward_pass_keeps_graph()))
            with _lock:
                run = _plain_runs.setdefault(task, new)
            if run is new:
                _torch.after_backward_pass(run.finish_root)
                run.ahead = fence.ahead_of(0)
        if run.ahead and behind_optimizers:
            fence.wait_for(run.ahead)
        return run

    @property
    def is_current(self) -> bool:
        return this_thread.run is self

    @property
    def is_nested(self) -> bool:
        return self.engines > 1

    @property
    def has_state_to_keep(self) -> bool:
        return bool(self.holds or self.ledger.deposits or self.gradients)

    @property
    def has_hooks_to_run(self) -> bool:
        return bool(self.put_off or self._unfinished)

    def unsettled(self) -> dict[bytes, int]:
        if not self.balance:
            return {}
        return {ref: count for ref, count in self.balance.items() if count and ref not in self.excused}

    @contextlib.contextmanager
    def running(self, roots: Sequence[Root]) -> Iterator[None]:
        self.check_not_stopped()
        if not self.pass_.retain_graph and sharing.is_needed_later(roots, self.call):
            self.pass_ = self.pass_._replace(retain_graph=True)
        outer, this_thread.run = this_thread.run, self
        isolation.watch(self, roots)
        _pins = _torch.pin_accumulators(roots)
        try:
            # All nodes then run on this thread, which is how they find their run.
            with isolation.reading(), torch.autograd.set_multithreading_enabled(False):
                yield
            if self.for_originals:
                self._send_to_originals()
            self.check_not_stopped()
        finally:
            isolation.unwatch(self)
            this_thread.run = outer
            if self.started:
                self.wait_for_started()

    def start(self, key: object, future: Future[Any]) -> None:
        """Takes a remote backward that has just been sent."""
        self.started[key] = future
        if self.ledger.is_stopped:
            future.cancel()

    def result_of(self, key: object) -> Any:
        try:
            # Not through a variable: a failure's traceback holds this frame, and the future holds that.
            return self.started[key].wait()
        except KeyboardInterrupt:
            give_up(self.pass_.id)
            raise
        except BaseException:
            self.wait_for_started()
            raise
        finally:
            self.started.pop(key, None)

    def collect(self, returned: Returned) -> Grads:
        if returned.balance:
            self.balance.update(returned.balance)
        if returned.hold is not None:
            self.holds.append(returned.hold)
        if returned.finish is not None:
            self._unfinished += (returned.finish,)
        return returned.grads

    def wait_for_started(self) -> None:
        """After an error, so that no gradient of this pass lands during the next."""
        for key in list(self.started):
            with contextlib.suppress(Exception, asyncio.CancelledError):
                self.started[key].wait()
            del self.started[key]

    def _send_to_originals(self) -> None:
        due, self.for_originals = self.for_originals, {}
        for originals, grads in due.items():
            self.check_not_stopped()
            self.start(originals, originals.add(self, grads))
        for originals in due:
            self.collect(self.result_of(originals))

    def execute(
        self,
        roots: Sequence[Root],
        seeds: Grads,
        borrowed: Sequence[torch.Tensor] = (),
        accumulators: list[Any] | None = None,
        *,
        prunes: bool = False,
        is_planned: bool = False,
        is_partial: bool = False,
    ) -> Grads:
        """Runs the engine. The gradients of `borrowed`, which stand for the caller's leaves, are returned.

        `accumulators` are those under `roots`, if they are known. With `prunes`, only the nodes run that lead
        to what `grad()` asks for. If it `is_partial`, other runs may add to its leaves, and somebody has to
        call `run_hooks` after them all.
        """
        if accumulators is None:
            accumulators = gradients.accumulators_under(roots)
        self.ledger.borrowed.update(map(id, borrowed))
        needs_hooks = is_partial or self.gradients is not None
        hooked = leaf_hooks.leaves_with_hooks([*roots, *borrowed], accumulators) if needs_hooks else []
        for leaf in hooked if is_partial else ():
            guard_hooks(leaf)
        put_off = self.put_hooks_off(hooked) if hooked and is_partial and self.pass_.accumulate else []
        if not self.pass_.accumulate:
            self.ledger.wanted += borrowed  # A callback may reach them too.
            sums, wanted = self.ledger.found, list(dict.fromkeys(self.ledger.wanted))
            leaves = gradients.leaves_of(roots, accumulators) if mirrored and not prunes else []
            copies = [leaf for leaf in leaves if leaf in mirrored]
            caught = self._capture(roots, seeds, wanted, [] if prunes else [*copies, ANCHOR])
        elif self.gradients is not None:
            sums = self.gradients
            leaves = [leaf for leaf in gradients.leaves_of(roots, accumulators) if leaf is not ANCHOR]
            if replicated := ddp.data_parallel_parameters(leaves):
                apart = list(dict.fromkeys([*leaves, *replicated]))
                caught = self._accumulate(roots, seeds, accumulators, apart, put_off)
            else:
                caught = self._capture(roots, seeds, leaves, [ANCHOR])
                self.keep_for_hooks(put_off, caught)
                if with_hooks := gradients.hooks_of(hooked, accumulators, borrowed):
                    sums.absorb_through(with_hooks, caught, self.create_graph)
        elif is_planned:
            caught = self._accumulate(roots, seeds, accumulators, (), put_off, borrowed)
        else:
            caught = self._accumulate(roots, seeds, accumulators, borrowed, put_off)
        if self._unfinished and not is_partial:
            self.run_hooks()
        # In a plan, a context may have gradients for the borrowed leaves that are meant to stay.
        if self.pass_.accumulate and (is_planned or self.gradients is None):
            lent = list(map(caught.pop, borrowed, itertools.repeat(None)))
            if self.gradients is not None:
                self.gradients.absorb(caught, self.create_graph)
            return lent
        sums.absorb(caught, self.create_graph)
        return [sums.take(leaf) for leaf in borrowed]

    def run_hooks(self) -> None:
        """When the pass is through, gives the leaves that have hooks their gradients, here and below."""
        with self.ledger.lock:
            sums, self.ledger.for_hooks = self.ledger.for_hooks, {}
        self.put_off = ()
        if sums:  # First, since a fetched module's go on to its owner.
            pins = _torch.pin_accumulators(sums)
            self.execute(list(sums), list(sums.values()), (), gradients.accumulators_under(pins))
        due, self._unfinished = self._unfinished, ()
        for finish in due:
            self.start(finish, finish())
        for finish in due:
            self.collect(self.result_of(finish))

    def accumulate(self, found: dict[torch.Tensor, torch.Tensor | None]) -> None:
        """Adds gradients where the engine would have put them."""
        if self.gradients is not None:
            self.gradients.absorb(found, self.create_graph)
            return
        for tensor, gradient in found.items():
            if gradient is not None and not tensor.retains_grad:  # Or the engine has added it already.
                tensor.retain_grad()  # As torch does for an input that is no leaf.
                tensor.grad = gradients.add_to_leaf(tensor, tensor.grad, gradient)
                _torch.run_post_accumulate_hooks(tensor)

    def _accumulate(
        self,
        roots: Any,
        seeds: Any,
        accumulators: list[Any],
        apart: Sequence[torch.Tensor],
        put_off: Sequence[torch.Tensor],
        aside: Sequence[torch.Tensor] = (),
    ) -> dict[torch.Tensor, Any]:
        """Returns the gradients of the leaves that are `apart` or `aside`, whose `.grad` stays as it is.

        The first are locked, and get what other threads add too. Two plans could lock in opposite orders.
        """
        aside = [*aside, *put_off]
        _pins = self.steer(accumulators, aside)
        found = self.set_aside = dict.fromkeys(map(id, aside))
        diverting: Any = gradients.diverted(apart) if apart else contextlib.nullcontext({})
        try:
            with diverting as caught, self.running(roots):
                torch.autograd.backward(roots, seeds, self.pass_.retain_graph, self.create_graph)
        finally:
            self.set_aside = None
        if aside:
            caught.update(zip(aside, map(found.get, map(id, aside)), strict=True))
            self.keep_for_hooks(put_off, caught)
        return caught

    def _capture(
        self, roots: Any, seeds: Any, leaves: list[torch.Tensor], others: list[torch.Tensor]
    ) -> dict[torch.Tensor, Any]:
        """Asking for the `others` makes the engine run what leads to them."""
        with self.running(roots):
            found = torch.autograd.grad(
                roots, leaves + others, seeds, self.pass_.retain_graph, self.create_graph, allow_unused=True
            )
        return dict(zip(leaves, found, strict=False))

    def finish_root(self) -> None:
        if self.for_originals:
            self._send_to_originals()
        if self.put_off or self._unfinished:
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
