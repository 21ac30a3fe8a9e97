"""Gives a checkpoint's recomputation the random numbers that its forward drew, and raises if weights changed.

torch rewinds the process's generators, which goes wrong as soon as another thread draws, and does not reach
other processes. Here a forward logs the generator's state before each random operator. The recomputation puts
that state in for the one operator and takes it out again, under a lock that all random operators take
meanwhile. A call is logged like an operator: its entry is a hold on the log that the callee keeps.

Some forwards change a generator by other means, such as `manual_seed` or a custom kernel. Their recomputation
rewinds the generators as torch's does, and keeps the lock throughout. It rewinds them too if a thread that is
not aiorpc's drew during the forward, since that may have been a helper of the function.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch.autograd.graph import GradientEdge

from aiorpc import _torch, trees
from aiorpc._torch import CPU, frames, generators, patches, storage_of
from aiorpc.autograd.graphs import nodes_under
from aiorpc.concurrency import executor, loops
from aiorpc.errors import RpcError, UnsupportedTorch
from aiorpc.protocol.refs import RefTable, RemoteRef
from aiorpc.runtime import hooks
from aiorpc.runtime.hooks import HandlerHook
from aiorpc.runtime.incoming import IncomingRequest
from aiorpc.runtime.outgoing import Call
from aiorpc.utils.forking import on_fork
from aiorpc.v1 import exchange_pb2 as pb

_drawing: set[torch.device] = set()  # An operator may draw by way of another.
_unclaimed_draws = 0  # By threads that run neither handlers nor a loop.

innermost: contextvars.ContextVar[Region | None] = contextvars.ContextVar("aiorpc.draws", default=None)


class Log:
    """The generator states from which one forward drew."""

    __slots__ = ("devices", "entries", "may_wait", "starts")

    def __init__(self) -> None:
        # By operator and shape, because selective checkpointing leaves some operators out the second time.
        self.entries: dict[Hashable, list[Any]] = {}
        self.starts: dict[torch.device, torch.Tensor] = {}  # Only if the entries do not tell all.
        self.devices: Collection[torch.device] = ()
        self.may_wait = False  # For another thread, which may need the lock.


class Region:
    """A run of code, from `open` to `close`. The tasks that it starts are in it too."""

    def __init__(self, log: Log) -> None:
        self.log = log
        self.is_open = False
        self.outer: Region | None = None

    def open(self, args: Any = ()) -> None:
        generators.gate.add_user(self)
        self.outer, self.is_open = current_checkpoint(), True
        innermost.set(self)

    def close(self) -> None:
        self.is_open = False
        generators.gate.users.discard(self)

    @contextlib.contextmanager
    def entered(self, args: Any = ()) -> Iterator[None]:
        self.open(args)
        try:
            yield
        finally:
            self.close()
            innermost.set(self.outer)

    def take(self, key: Hashable, fresh: Any) -> Any:
        """The next entry: `fresh` in a first run, and later what was logged, or None if nothing was."""
        raise NotImplementedError

    def take_call(self, key: Hashable, fresh: Any) -> Any:
        region: Region | None = self
        while region is not None:
            region.log.may_wait, region = True, region.outer
        return self.take(key, fresh)

    @property
    def replay(self) -> Replay | None:
        """The recomputation that this is, or is part of."""
        return None if self.outer is None else self.outer.replay


class FirstRun(Region):
    """A checkpoint's forward, which writes the log."""

    def open(self, args: Any = ()) -> None:
        super().open()
        with generators.lock:
            generators.watch(1)
            self._starts = {device: generators.read(device) for device in _devices_in_use(args)}
            self.log.devices = list(self._starts)
            self._jumps, self._unclaimed_draws = generators.jumps, _unclaimed_draws

    def close(self) -> None:
        with generators.lock:
            if not self.is_open:
                return
            for device in self._starts:
                generators.read(device)
            has_helpers = _unclaimed_draws != self._unclaimed_draws
            self.log.may_wait |= has_helpers
            if has_helpers or generators.jumps != self._jumps:
                self.log.starts = self._starts
            generators.watch(-1)
            super().close()

    def take(self, key: Hashable, fresh: Any) -> Any:
        entry = fresh if self.outer is None else self.outer.take(key, fresh)
        self.log.entries.setdefault(key, []).append(entry)
        return entry


class Replay(Region):
    """A recomputation, which reads the log."""

    def __init__(self, log: Log) -> None:
        super().__init__(log)
        self._taken: Counter[Hashable] = Counter()
        self._rewound: dict[torch.device, torch.Tensor] = {}

    def open(self, args: Any = ()) -> None:
        super().open()
        with generators.lock:
            self._before = {device: generators.read(device) for device in self.log.devices}
            if self.log.starts:
                self._rewound = {device: generators.read(device) for device in self.log.starts}
                for device, state in self.log.starts.items():
                    generators.write(device, state)

    def close(self) -> None:
        if self._rewound:
            with generators.lock:
                while self._rewound:
                    generators.write(*self._rewound.popitem())
        super().close()

    def take(self, key: Hashable, fresh: Any) -> Any:
        entries, index = self.log.entries.get(key, ()), self._taken[key]
        self._taken[key] += 1
        return entries[index] if index < len(entries) else None

    def state_outside(self, device: torch.device, found: torch.Tensor, logged: Any) -> torch.Tensor:
        """The state to leave after a draw. If it was as in the forward, the function has reseeded."""
        return self._before.get(device, found) if logged is not None and torch.equal(found, logged) else found

    @property
    def replay(self) -> Replay:
        return self


def current_checkpoint() -> Region | None:
    region = innermost.get()
    while region is not None and not region.is_open:
        region = region.outer
    return region


def _draw(run: Callable[[], Any], operator: object, tensor: torch.Tensor) -> Any:
    """Runs a random operator, under the generators' lock."""
    global _unclaimed_draws
    device, region = tensor.device, current_checkpoint()
    if (region is None and not generators.watchers) or device in _drawing or not generators.exists(device):
        return run()
    found = state = generators.read(device)
    if region is not None:
        state = region.take((operator, device, 0 if tensor.is_nested else tensor.numel()), found)
    elif not executor.is_on_its_thread() and loops.running() is None:
        _unclaimed_draws += 1
    replay = None if region is None else region.replay
    is_rewound = replay is not None and device in replay.log.starts
    _drawing.add(device)
    try:
        if state is not None and state is not found:
            generators.write(device, state)
        result = run()
    finally:
        _drawing.discard(device)
        after = generators.read_after_drawing(device)
        if replay is not None and not is_rewound:
            generators.write(device, replay.state_outside(device, found, state))
    if state is None and not is_rewound and not torch.equal(after, found):
        raise RuntimeError(
            f"the recomputation of a checkpoint draws random numbers ({operator}) that its forward did not "
            "draw here. Let it run the same code on the same workers, and not by way of a pool or a batched "
            "function; or pass preserve_rng_state=False if the numbers may differ."
        )
    return result


def _devices_in_use(args: Any) -> set[torch.device]:
    devices = {CPU, *(each.device for each in trees.leaves(args, torch.Tensor))}
    if len(devices) == 1 and (current := _torch.current_device_if_started()) is not None:
        devices.add(current)
    return {device for device in devices if generators.exists(device)}


# Weights.

_WEIGHTS_CHANGED = (
    "an optimizer step changed the parameters between this forward and its backward, so activation "
    "checkpointing would recompute with other weights. Step after the backward, or do not checkpoint here."
)

pending: set[weakref.ref[Weights]] = set()  # Of the checkpoints that may yet recompute.


class Weights:
    """Notes the parameters that have been updated since a checkpoint's forward began."""

    def __init__(self) -> None:
        self.updated: dict[int, torch.Tensor] = {}
        self._first_node = _torch.next_priority()
        pending.add(weakref.ref(self, pending.discard))

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        """Surrounds the recomputation, which raises if it uses one of them."""
        known = list(self.updated.values())
        try:
            with _Refusing(known) if known else contextlib.nullcontext():
                yield
        finally:
            if len(self.updated) > len(known):  # While it was waiting on a call.
                raise RuntimeError(_WEIGHTS_CHANGED)

    def recompute(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Also searches the checkpoint's graph, since compiled code hides what its operators use."""
        if self.updated and (node := _torch.running_node()) and not _torch.is_reentrant_checkpoint(node):
            self._refuse_in([GradientEdge(node, 0)], self._first_node)
        first_node = _torch.next_priority()
        with self.unchanged():
            outputs = function(*args, **kwargs)
        if self.updated:
            self._refuse_in(trees.leaves(outputs, torch.Tensor), first_node)
        return outputs

    def _refuse_in(self, roots: Sequence[Any], first_node: int) -> None:
        for node in nodes_under(roots):
            for source, _ in node.next_functions if _torch.priority_of(node) >= first_node else ():
                if id(getattr(source, "variable", None)) in self.updated:
                    raise RuntimeError(_WEIGHTS_CHANGED)


def note_update(parameters: Sequence[torch.Tensor]) -> None:
    for ref in pending.copy():
        if (weights := ref()) is not None:
            weights.updated.update(zip(map(id, parameters), parameters, strict=True))


def recomputes(node: Any) -> bool:
    return _torch.is_reentrant_checkpoint(node) or any(
        each.is_recomputed for each in _torch.saved_tensors(node)
    )


def refuse_to_recompute(node: Any) -> None:
    if _WEIGHTS_CHANGED not in node.metadata:
        node.metadata[_WEIGHTS_CHANGED] = node.register_prehook(_refuse)


def _refuse(_grads: object) -> None:
    raise RuntimeError(_WEIGHTS_CHANGED)


class _Refusing(torch.overrides.TorchFunctionMode):
    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self._storages = set(map(storage_of, parameters)) - {None}

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_compiling():
            with _torch.ignoring_subclasses():
                for each in trees.leaves((args, kwargs), torch.Tensor):
                    if storage_of(each) in self._storages:
                        raise RuntimeError(_WEIGHTS_CHANGED)
        return func(*args, **(kwargs or {}))


# Checkpoints in this process, and calls inside a caller's.


@contextlib.contextmanager
def _around_forward(args: Any, preserves_rng_state: bool) -> Iterator[Callable[[Any], Any]]:
    log, weights = Log(), Weights()

    def recompute(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            if preserves_rng_state:
                # Before the lock, which the operators that it waits for may need.
                generators.gate.add_user(stack)
                stack.callback(generators.gate.users.discard, stack)
                if log.starts and not log.may_wait:
                    stack.enter_context(generators.lock)
                stack.enter_context(Replay(log).entered())
            return weights.recompute(function, *args, **kwargs)

    with FirstRun(log).entered(args) if preserves_rng_state else contextlib.nullcontext():
        yield lambda function: functools.partial(recompute, function)


class _CallLog(Log):
    """What a call inside a checkpoint leaves for its recomputation."""

    def __init__(self) -> None:
        super().__init__()
        self.weights = Weights()


class _InCheckpoint(HandlerHook):
    _weights: Weights | None = None

    def __init__(self, table: RefTable, scope: pb.Scope) -> None:
        log = _CallLog()
        self._region: Region
        if number := scope.record_draws:
            table.check_peer_number(number)
            table.keep_graph(number, log)
            self._region = FirstRun(log)
        elif isinstance(kept := table.graphs.get(scope.replay_draws), _CallLog):
            self._region, self._weights = Replay(kept), kept.weights
        else:
            self._region = Replay(log)

    def around_steps(self, request: Any) -> Any:
        return self._weights and self._weights.unchanged

    def on_start(self, request: Any, args: Any) -> Any:
        self._region.open(args)
        return self._weights and self._weights.unchanged()

    def close(self) -> None:
        self._region.close()

    on_return = close


def _on_call(call: Call) -> None:
    """Inside a checkpoint, has the handler draw the same random numbers both times."""
    table, region = call.connection.refs, current_checkpoint()
    if region is None or call.encoded is None:
        return
    fresh = RemoteRef(table, table.next_number())
    log = call.keeps = region.take_call((table, call.name), fresh)
    if log is fresh:
        call.scope["record_draws"] = fresh.number
    else:
        call.scope["replay_draws"] = 0 if log is None else log.number


def _on_scope(request: IncomingRequest) -> None:
    if request.runs_code and request.scope.HasField("draws"):
        request.hooks = (*request.hooks, _InCheckpoint(request.connection.refs, request.scope))


# Checkpoints that the patch has missed.

misfit = ""  # Why torch's checkpoints could not be patched, if so.

_begun_before: contextvars.ContextVar[FrameType | None] = contextvars.ContextVar("aiorpc.early", default=None)


def refuse_under(roots: Sequence[Any]) -> None:
    """Raises for a graph with a checkpoint. Call it only if there is a `misfit`."""
    if any(map(recomputes, nodes_under(roots))):
        raise UnsupportedTorch(misfit)


def _refuse_if_missed(_call: Call) -> None:
    frame = frames.outermost_checkpoint()
    if frame is not None and misfit:
        raise UnsupportedTorch(misfit)
    if frame is not None and frame is _begun_before.get():
        raise RpcError(
            "this checkpoint began before aiorpc's first connection, so it would not get the same random "
            "numbers from a worker twice. Connect outside the checkpoint."
        )
    _begun_before.set(None)


def attach() -> None:
    global misfit
    generators.gate.around_draws = _draw
    on_fork(after_in_child=_drawing.clear)
    try:
        patches.wrap_checkpoints(_around_forward)
    except UnsupportedTorch as error:
        misfit = str(error)
        hooks.on_call.append((misfit.__len__, _refuse_if_missed))
    else:
        if (frame := frames.outermost_checkpoint()) is not None:
            _begun_before.set(frame)
            hooks.on_call.append((_begun_before.get, _refuse_if_missed))
    hooks.on_call.append((innermost.get, _on_call))
    hooks.on_scope.append(_on_scope)
