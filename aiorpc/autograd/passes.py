"""The state of a backward pass.

A `Pass` spans processes. Each time a process's engine runs for it, that is a `Run`; runs form a tree, in
which each keeps its children alive. The runs of one pass in one process share a `Ledger`.
"""

from __future__ import annotations

import contextlib
import os
import threading
import warnings
import weakref
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import get_gradient_edge

from aiorpc import _torch
from aiorpc.autograd import exclusion, fence, gradients, stash
from aiorpc.autograd.gradients import Gradients, Root
from aiorpc.errors import RefLost
from aiorpc.future import Future

Grads = Sequence[torch.Tensor | None]

# An input of all our nodes. It makes a result differentiable when only the worker has parameters, and
# asking for its gradient makes the engine run those nodes.
with torch.inference_mode(False), torch.enable_grad():
    ANCHOR = torch.empty(0, dtype=torch.float32, device="cpu", requires_grad=True)
    _ANCHOR_PIN = _torch.pin_accumulators([ANCHOR])
    _ANCHOR_NODE = get_gradient_edge(ANCHOR).node


# For each open context in this process: what keeps its gradients alive on the workers.
context_holds: dict[int, list[object]] = {}

_NOTHING_TO_DO = contextlib.nullcontext()
_OUTSIDE_CONTEXT = (
    "tensor.backward() fills .grad, not the gradient context that it was called in; use aiorpc.backward"
)


def empty() -> torch.Tensor:
    """A link between two nodes, or its gradient. On the CPU, so that no device thread waits for a call."""
    return torch.empty(0, dtype=torch.float32, device="cpu")


def recording() -> contextlib.AbstractContextManager[Any]:
    """Builds graph nodes whatever mode another task has left this thread in."""
    # Leaving inference mode turns gradients on too.
    return _NOTHING_TO_DO if torch.is_grad_enabled() else torch.inference_mode(False)


class Pass(NamedTuple):
    id: bytes
    accumulate: bool
    retain_graph: bool
    context: int = 0


# Passes whose ledger went with gradients still in it. One that comes back has lost a connection on the way.
# This only gives the error its type: the root's balance catches any that have been forgotten here.
_dropped: deque[bytes] = deque(maxlen=256)


class Ledger:
    def __init__(self, pass_id: bytes) -> None:
        self._pass_id = pass_id
        self.lock = threading.Lock()
        self.deposits: dict[bytes, tuple[list[torch.Tensor | None], int]] = {}  # Ref id -> sums and count.
        self.wanted: list[torch.Tensor] = []  # Leaves that `grad()` asks for, which a callee may reach.
        self.found = Gradients()

    def __del__(self) -> None:
        if self.deposits:
            _dropped.append(self._pass_id)


_ledgers: weakref.WeakValueDictionary[bytes, Ledger] = weakref.WeakValueDictionary()
_plain_runs: weakref.WeakValueDictionary[int, Run] = weakref.WeakValueDictionary()
_lock = threading.Lock()


class _ThreadState(threading.local):
    run: Run | None = None


_this_thread = _ThreadState()


class Run:
    def __init__(self, pass_: Pass, call: object = None) -> None:
        self.pass_ = pass_
        self.call = call  # Identifies the call whose graph this runs. The root of a pass has none.
        self.input_grads: Grads | None = None
        self.started: dict[object, Future[Any]] = {}  # Remote backward calls that have not been collected.
        self.holds: list[object] = []  # On the children.
        self.balance: Counter[bytes] = Counter()  # Deposits less claims, in this run and below it.
        self.excused: set[bytes] = set()
        self.gradients = gradients.of_context(pass_.context) if pass_.context else None
        with _lock:
            self.ledger = _ledgers.setdefault(pass_.id, Ledger(pass_.id))
        if pass_.id in _dropped:
            raise RefLost("a connection was lost during backward, and gradients with it", maybe_ran=True)

    @staticmethod
    def is_running() -> bool:
        """Whether this thread's engine was started by aiorpc, and not by a plain call of torch."""
        return _this_thread.run is not None

    @staticmethod
    def current() -> Run:
        """The run that the engine is in. For a plain `tensor.backward()`, the first node to ask makes it."""
        run = _this_thread.run
        if run is not None:
            return run
        task = _torch.backward_pass_id()
        run = _plain_runs.get(task)
        if run is None:
            accumulate = _torch.backward_pass_will_run(_ANCHOR_NODE)
            new = Run(Pass(os.urandom(16), accumulate, _torch.backward_pass_keeps_graph()))
            with _lock:
                run = _plain_runs.setdefault(task, new)
            if run is new:
                _torch.after_backward_pass(run.finish_root)
                fence.wait_for(fence.ahead_of(0))
                if accumulate and gradients.ambient_context.get() in context_holds:
                    warnings.warn(_OUTSIDE_CONTEXT, stacklevel=1)
        return run

    @property
    def has_state_to_keep(self) -> bool:
        return bool(self.holds or self.ledger.deposits or self.gradients)

    def unsettled(self) -> dict[bytes, int]:
        return {ref: count for ref, count in self.balance.items() if count and ref not in self.excused}

    @contextlib.contextmanager
    def running(self, roots: Sequence[Root]) -> Iterator[None]:
        outer, _this_thread.run = _this_thread.run, self
        stash.watch(self, roots)
        _pins = _torch.pin_accumulators(roots)
        try:
            # All nodes then run on this thread, which is how they find their run.
            with exclusion.reading(), torch.autograd.set_multithreading_enabled(False):
                yield
        finally:
            stash.unwatch(self)
            _this_thread.run = outer
            self.wait_for_started()

    def wait_for_started(self) -> None:
        """After an error, so that no gradient of this pass lands during the next."""
        while self.started:
            with contextlib.suppress(Exception):
                self.started.popitem()[1].wait()

    def execute(self, roots: Sequence[Root], seeds: Grads, borrowed: Sequence[torch.Tensor] = ()) -> Grads:
        """Runs the engine. The gradients of `borrowed`, which stand for the caller's leaves, are returned."""
        if not self.pass_.accumulate:
            wanted = self.ledger.wanted
            caught = self._capture(roots, seeds, [*borrowed, *wanted])
            returned = [caught[leaf] for leaf in borrowed]
            self.ledger.found.absorb({leaf: caught.pop(leaf) for leaf in wanted})
            return returned
        if self.gradients is None:
            caught = self._accumulate(roots, seeds, borrowed)
        else:
            leaves = [leaf for leaf in gradients.leaves_under(roots) if leaf is not ANCHOR]
            if replicated := gradients.data_parallel_parameters(leaves):
                caught = self._accumulate(roots, seeds, list(dict.fromkeys([*leaves, *replicated])))
            else:
                caught = self._capture(roots, seeds, leaves)
            self.gradients.absorb({leaf: caught.pop(leaf) for leaf in caught.keys() - set(borrowed)})
        return [caught.get(leaf) for leaf in borrowed]

    def _accumulate(self, roots: Any, seeds: Any, apart: Sequence[torch.Tensor]) -> dict[torch.Tensor, Any]:
        with gradients.diverted(apart) as caught, self.running(roots):
            torch.autograd.backward(roots, seeds, retain_graph=self.pass_.retain_graph)
        return caught

    def _capture(self, roots: Any, seeds: Any, leaves: list[torch.Tensor]) -> dict[torch.Tensor, Any]:
        with self.running(roots):
            found = torch.autograd.grad(
                roots, [*leaves, ANCHOR], seeds, retain_graph=self.pass_.retain_graph, allow_unused=True
            )
        return dict(zip(leaves, found, strict=False))

    def finish_root(self) -> None:
        self.holds = []
        if self.unsettled():
            raise RuntimeError(
                "a gradient reached the value behind an RRef, but not the call that made it. Pass the RRef "
                "as an argument of each call that uses it, in the process that created it; use "
                "retain_graph=True if an earlier pass went through it; or detach the value."
            )
