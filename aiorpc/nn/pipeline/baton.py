"""Runs one forward of an unmodified model across stages.

Every stage runs the same Python code from the top. The one that has the baton computes, and logs each
operator and each call of a placed module. When it meets a module or a weight of another stage, it unwinds,
and hands on the log with the tensors that the code still refers to. That stage answers the code from the log,
without computing, until it has caught up. So branches, loops and skips need no tracing, and each visit is one
graph.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import inspect
import random
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, NoReturn, Protocol

import numpy as np
import torch
import torch.utils.checkpoint
from torch import nn
from torch.overrides import TorchFunctionMode

from aiorpc import _torch, trees
from aiorpc._torch import modules as insides
from aiorpc._torch import patches
from aiorpc.nn import packets
from aiorpc.nn.pipeline import log
from aiorpc.nn.pipeline.effects import State, effects_of
from aiorpc.nn.pipeline.stage import Handover
from aiorpc.nn.pipeline.values import Values
from aiorpc.nn.splitting.snapshots import Snapshot
from aiorpc.nn.splitting.stand_ins import is_about_shape

_DIVERGED = (
    "the model's forward took another path on this worker than on the one before ({} in place of {}). In a "
    "pipeline, the code between placed modules may depend on its inputs and on the model, but not on the "
    "process, the clock or the device."
)
_PASSES = ("grad", "backward")


class Model(Protocol):
    """What a baton needs of a stage's copy of the model."""

    stage: int
    device: torch.device
    state: State
    placed: list[torch.Tensor]  # The tensors that are on workers. Those of other stages are `Absent`.
    rows: dict[int, int]  # Theirs in that list, by id.
    holders: list[list[int]]  # The stages that have each.
    uses_other_generators: bool

    def spread_variables(self) -> None: ...


class Call(NamedTuple):
    """A call that is one event, whatever happens inside."""

    module: nn.Module | None = None
    stage: int | None = None  # That it has to run on.
    hooks: Iterable[dict[int, Any]] = ()  # The tables of the module and of those inside it.


class _Unwind(BaseException):
    """No `except Exception` in the model may catch it."""


class _ThisThread(threading.local):
    baton: Baton | None = None  # While the code between events runs.


_this_thread = _ThisThread()


class Baton(TorchFunctionMode):
    def __init__(self, model: Model, seed: int, packet: packets.Packet | None) -> None:
        """The first stage has no `packet`."""
        super().__init__()
        patches.catch_opaque_calls(_call_unseen)
        patches.divert_checkpoints(_checkpoint_block)
        self._model, self._seed = model, seed
        self._log: list[log.Entry]
        self._log, carried = ([], None) if packet is None else packets.unpack(packet)
        self._values = Values(model.placed, model.rows, carried)
        self._position = 0
        self._is_first, self._is_leading = packet is None, False
        self._checkpoints = 0  # That the code is inside of.
        self._handover: Handover | None = None
        self._variables = contextvars.copy_context()
        self._modules_imported = len(sys.modules)

    def run(self, feed: Callable[[], Any], program: Callable[..., Any]) -> Any:
        """Returns `program(*feed())`, or a `Handover`. Only the first stage calls `feed`."""
        self._values.begin()
        _this_thread.baton = self
        try:
            with self:
                result = program(*call_as_one("the batch", Call(), feed))
        except _Unwind:
            pass
        except Exception:
            if self._handover is None:  # Or it comes from a `finally` block, which the last stage will run.
                raise
        finally:
            _this_thread.baton = None
        if self._handover is None and not self._is_leading:
            raise RuntimeError(_DIVERGED.format("its end", "more"))
        self._values.check_lent()
        return self._handover or result

    def is_in_an_import(self) -> bool:
        """A module's own code is no part of the forward: another stage may have imported it already."""
        if (imported := len(sys.modules)) == self._modules_imported:
            return False
        for frame, _ in traceback.walk_stack(inspect.currentframe()):
            if frame.f_code is Baton.run.__code__:
                break
            if frame.f_code.co_filename == "<frozen importlib._bootstrap>":
                return True
        self._modules_imported = imported
        return False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _in_charge() is not self:
            return func(*args, **kwargs or {})
        return self.event(insides.name_of_operator(func), None, func, args, kwargs or {})

    def event(self, name: str, call: Call | None, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        _this_thread.baton = None
        try:
            tensors = trees.leaves((args, kwargs), torch.Tensor)
            numbers = [
                each for each in (*args, *kwargs.values()) if type(each) in (int, float) and each == each
            ]
            mark = name, list(map(self._values.key_of, tensors)), numbers
            if self._position == len(self._log):
                return self._lead(mark, call, func, args, kwargs, tensors)
            if (entry := self._log[self._position])[0] == mark:
                self._position += 1
                return self._replay(entry, call, args, kwargs)
            # What has to do with no tensor is not logged. It may set the thread's modes.
            if tensors or call or trees.leaves(result := func(*args, **kwargs), torch.Tensor):
                raise RuntimeError(_DIVERGED.format(log.describe(mark), log.describe(entry[0])))
            return result
        finally:
            if call is not None and self._model.uses_other_generators:
                random.seed(self._seed + self._position)  # Alike on all stages, whatever a call has drawn.
                np.random.seed(random.getrandbits(32))
            _this_thread.baton = self if self._handover is None else None

    def _replay(self, entry: log.Entry, call: Call | None, args: Any, kwargs: dict[str, Any]) -> Any:
        roots = () if call is None else self._roots_of(call, args, kwargs)
        result, effects, error = log.read(entry, self._values, self._model.state, roots)
        for effect in effects:
            effect.apply()
        if effects:
            self._model.spread_variables()
        try:
            if error is not None:
                raise error
            return result
        finally:
            del error  # Its traceback holds this frame.

    def _roots_of(self, call: Call, args: Any, kwargs: dict[str, Any]) -> list[Any]:
        """What a call can reach besides the model. transformers collects outputs in a context variable."""
        earlier, now = self._variables, contextvars.copy_context()
        names = sorted(
            (each for each in now if now[each] is not earlier.get(each)), key=lambda each: each.name
        )
        hooks = [hook for table in call.hooks if table for hook in table.values()]
        attributes = list(map(vars, trees.leaves((args, kwargs), torch.Tensor)))
        return [[*args, *kwargs.values()], [now[each] for each in names], hooks, attributes]

    def _lead(
        self, mark: Any, call: Call | None, func: Any, args: Any, kwargs: Any, tensors: list[Any]
    ) -> Any:
        values, state, name = self._values, self._model.state, mark[0]
        if not self._is_leading:
            self._is_leading = True
            values.catch_up()
        if call is None and name in _PASSES and not self._is_first:
            raise RuntimeError("a forward that spans stages cannot run a backward pass of its own")
        rows = [] if call is None and is_about_shape(name) else values.rows_among(tensors)
        if rows or (call is not None and call.stage is not None):
            args, kwargs = self._bring_together(call and call.stage, rows, (args, kwargs))
        if tensors or call is None:
            args, kwargs = _on_one_device(name, call, (args, kwargs), tensors, self._model.device)
        arguments, effects, result, error = None, [], None, None
        if call is not None:
            values.forget_unused()
            state.note(state.changes(call.module))
            arguments = Snapshot(self._roots_of(call, args, kwargs), _is_tensor_or_module)
        values.before(name, tensors)
        try:
            if self._checkpoints and call is not None and call.module is not None and torch.is_grad_enabled():
                run = functools.partial(func, **kwargs)
                result = torch.utils.checkpoint.checkpoint(run, *args, use_reentrant=False)
            else:
                result = func(*args, **kwargs)
        except Exception as raised:  # The model may catch it.
            error = raised
        if call is not None and arguments is not None:
            changes = state.changes(call.module)
            known = {id(each.target) for each in changes}
            others = [each for each in arguments.changes() if id(each.target) not in known]
            effects = [*effects_of(changes, state.now), *effects_of(others, arguments)]
        if tensors or call or trees.leaves(result, torch.Tensor):
            self._log.append(log.write(mark, (result, effects, error), values, state, arguments))
            self._position += 1
        if effects:
            state.note([*changes, *others])
        try:
            if error is not None:
                raise error
            return result
        finally:
            del error

    def _bring_together(self, stage: int | None, rows: list[int], arguments: Any) -> Any:
        """Hands over unless the event can run here. A weight that is needed elsewhere is lent."""
        here, holders, values = self._model.stage, self._model.holders, self._values
        if stage is None:
            is_possible = all(here in holders[row] or row in values.lent for row in rows)
            stage = here if is_possible else next(holders[row][0] for row in rows if row not in values.lent)
        missing = [row for row in rows if stage not in holders[row] and row not in values.lent]
        for row in missing:
            if here in holders[row]:
                values.lend(row)
        stage = next((holders[row][0] for row in missing if row not in values.lent), stage)
        if stage != here:
            self._hand_over(stage)
        return trees.replace(arguments, values.borrowed, torch.Tensor) if rows else arguments

    def _hand_over(self, stage: int) -> NoReturn:
        packer = packets.Packer(with_attributes=False)  # The next stage sets each at its moment.
        self._handover = Handover(stage, packer.pack((self._log, self._values.to_carry())))
        raise _Unwind

    @contextlib.contextmanager
    def checkpoint(self) -> Iterator[None]:
        """A checkpoint may span stages, so each placed module inside it gets one of its own."""
        self._checkpoints += 1
        try:
            yield
        finally:
            self._checkpoints -= 1


def _in_charge() -> Baton | None:
    baton = _this_thread.baton
    return None if baton is None or baton.is_in_an_import() else baton


def call_as_one(name: str, call: Call, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (baton := _in_charge()) is None:
        return func(*args, **kwargs)
    with insides.outside_mode(baton):
        return baton.event(name, call, func, args, kwargs)


def _call_unseen(owner: Any, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """For what computes with tensors behind the back of a `TorchFunctionMode`."""
    if (baton := _in_charge()) is None:
        return func(*args, **kwargs)
    if owner is torch.utils.checkpoint.CheckpointFunction:
        with baton.checkpoint():
            return args[0](*args[2:])
    return call_as_one(getattr(owner, "__name__", "a function"), Call(), func, *args, **kwargs)


def _checkpoint_block() -> contextlib.AbstractContextManager[None] | None:
    return None if (baton := _in_charge()) is None else baton.checkpoint()


def _is_tensor_or_module(_value: Any) -> bool:
    return True


def _on_one_device(
    name: str, call: Call | None, arguments: Any, tensors: list[Any], own: torch.device
) -> Any:
    """The code was written for one device, and may have kept another stage's in a variable."""
    args, kwargs = arguments

    def local(value: Any) -> Any:
        return own if type(value) is torch.device and value.type not in ("cpu", "meta") else value

    if torch.device in map(type, (*args, *kwargs.values())):
        arguments = tuple(map(local, args)), {key: local(value) for key, value in kwargs.items()}
    if own == _torch.CPU or name == "to":
        return arguments
    devices = {each.device for each in tensors if each.dim() and not each.is_meta}
    if len(devices | {own} if call is not None and call.module is not None else devices) < 2:
        return arguments
    is_in_place = name.startswith(("__i", "__setitem")) or (name.endswith("_") and not name.endswith("__"))
    device = tensors[0].device if is_in_place and call is None else own
    return trees.replace(arguments, lambda each: each.to(device) if each.dim() else each, torch.Tensor)
