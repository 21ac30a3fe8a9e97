"""Makes neighbouring modules on one worker cost one round trip.

The model's own code calls them one by one. The first time, each call is made at once and teaches the form of
its result. Later, such a call is put off and returns `Pending` tensors, which the next may take. The calls go
out together as soon as anything could tell the difference, or when the forward that made them ends.
"""

from __future__ import annotations

import functools
import threading
import warnings
import weakref
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from aiorpc._torch import modules as insides
from aiorpc.autograd import randomness
from aiorpc.concurrency import modes
from aiorpc.containers import ATOMS
from aiorpc.nn.splitting import exchange, pending, traps
from aiorpc.nn.splitting.host import Step, outputs_in, with_outputs
from aiorpc.nn.splitting.part import Outcome, Part
from aiorpc.nn.splitting.pending import Output, Pending, Probe, this_thread
from aiorpc.nn.splitting.snapshots import are_equal
from aiorpc.nn.splitting.stand_ins import StandIn

Form = tuple[bool, ...] | None  # For a tuple, which items are tensors and not None. None for one tensor.

_MAX_LESSONS = 4096
_FLAG_RANGE = range(-1, 4)  # Such an int may choose what a module returns. Larger ones are positions.
_CHANGED_LATE = (
    "a module on a worker changed its own attributes, as it had not before, after the forward had gone on "
    "without it. Code that read them meanwhile saw the old values. It will be waited for from now on."
)


class Lesson(NamedTuple):
    form: Form
    overwrites: bool  # An argument, as `ReLU(inplace=True)` does.


class _Forwards(threading.local):
    def __init__(self) -> None:
        self.running: set[int] = set()
        self.lessons: list[tuple[Part, Hashable, Lesson]] = []  # They hold if no probe objects in time.


_forwards = _Forwards()


def watch(module: nn.Module) -> None:
    """Lets its forward put calls off."""
    if _begin not in insides.call_hooks(module)[0].values():
        module.register_forward_pre_hook(_begin)
        module.register_forward_hook(_end, prepend=True, always_call=True)


def _begin(module: nn.Module, _args: Any) -> None:
    _forwards.running.add(id(module))


def _end(module: nn.Module, _args: Any, _result: Any) -> None:
    _forwards.running.discard(id(module))
    Probe.detach_all()
    while _forwards.lessons:
        part, key, lesson = _forwards.lessons.pop()
        if len(part.lessons) < _MAX_LESSONS:
            part.lessons.setdefault(key, lesson)
    pending.flush()


def call(part: Part, step: Step, caller: int) -> Any:
    """`caller` is the id of the watched module whose forward may put this call off."""
    key = _key_of(step) if caller in _forwards.running and randomness.active() is None else None
    lesson, batch = part.lessons.get(key), this_thread.deferred
    if lesson is not None and not (lesson.overwrites and _has_tensors_of_its_own(step, batch)):
        if not (isinstance(batch, _Batch) and batch.takes(part)):
            pending.flush()
            batch = this_thread.deferred = _Batch(part)
        return batch.add(step, key, lesson.form)
    pending.flush()
    outcome = part.run([step])
    if key is not None and key not in part.lessons:
        _learn(part, key, outcome)
    return outcome.result


def _key_of(step: Step) -> Hashable | None:
    """What the form of the result is taken to depend on. None if the call cannot be put off."""
    index, args, kwargs = step
    key: list[Any] = [index, torch.is_grad_enabled(), len(args), *kwargs]
    for value in _flat((args, *kwargs.values())):
        kind = type(value)
        if kind in ATOMS:
            key.append(value if kind in (bool, str) or (kind is int and value in _FLAG_RANGE) else kind)
        elif issubclass(kind, torch.Tensor):
            key.append(torch.Tensor)
        elif kind in (torch.dtype, torch.device, torch.Size) or traps.can_catch(kind):
            key.append(traps.plain(kind))
        else:
            return None
    return tuple(key)


def _flat(values: tuple[Any, ...]) -> Iterator[Any]:
    for value in values:
        if type(value) is tuple:
            yield from _flat(value)
        else:
            yield value


def _has_tensors_of_its_own(step: Step, batch: object) -> bool:
    tensors = (each for each in _flat((step[1], *step[2].values())) if issubclass(type(each), torch.Tensor))
    return not all(type(each) is Pending and each.origin[0] is batch for each in tensors)


def _form_of(result: Any) -> Any:
    """`NotImplemented` if pending tensors cannot stand for it."""
    if type(result) is tuple and all(each is None or _is_ordinary(each) for each in result):
        return tuple(each is not None for each in result)
    return None if _is_ordinary(result) else NotImplemented


def _is_ordinary(value: Any) -> bool:
    return type(value) in (torch.Tensor, Probe)


def _learn(part: Part, key: Hashable, outcome: Outcome) -> None:
    form, object_to = _form_of(outcome.result), functools.partial(part.lessons.__setitem__, key, None)
    if form is NotImplemented or outcome.has_changed_modules:
        return
    for tensor in filter(_is_ordinary, _flat((outcome.result,))):
        Probe.attach(tensor, object_to)
    lesson = Lesson(form, any(map(exchange.is_overwrite, outcome.changes)))
    _forwards.lessons.append((part, key, lesson))


class _Call(NamedTuple):
    step: Step
    key: Hashable
    form: Form
    outputs: list[weakref.ref[Pending]]


class _Batch:
    def __init__(self, part: Part) -> None:
        self._part, self._modes = part, _current_modes()
        self._calls: list[_Call] = []
        self._copies: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # By the id of the original.
        self._originals: dict[int, torch.Tensor] = {}  # By the id of the copy.
        self._trapped: list[Any] = []
        self._error: BaseException | None = None
        self._has_run = False
        self._lock = threading.RLock()

    def takes(self, part: Part) -> bool:
        return part is self._part and not self._has_run and self._modes == _current_modes()

    def add(self, step: Step, key: Hashable, form: Form) -> Any:
        index, args, kwargs = step
        with Probe.lifted():
            held = index, self._hold(args), {name: self._hold(value) for name, value in kwargs.items()}
        at = len(self._calls)
        positions = [None] if form is None else [position for position, is_one in enumerate(form) if is_one]
        outputs = {position: Pending.of(self, Output(at, position)) for position in positions}
        self._calls.append(_Call(held, key, form, [weakref.ref(each) for each in outputs.values()]))
        return outputs[None] if form is None else tuple(map(outputs.get, range(len(form))))

    def _hold(self, value: Any) -> Any:
        """Keeps an argument as it is now: a tensor by a copy, and an object by running when it is used."""
        kind = type(value)
        if kind is tuple:
            return tuple(map(self._hold, value))
        if kind is Pending and value.origin[0] is self:
            return value.origin[1]
        if issubclass(kind, torch.Tensor) and kind is not StandIn:
            known = self._copies.get(id(value))
            if known is None or not are_equal(value, known[1]):
                known = self._copies[id(value)] = value, value.clone()
                self._originals[id(known[1])] = value
            return known[1]
        if traps.can_catch(kind):
            traps.arm(value)
            self._trapped.append(value)
        return value

    def run(self) -> None:
        with self._lock:
            if not self._has_run:
                self._has_run = True
                for each in self._trapped:
                    traps.disarm(each)
                inference, others = self._modes
                try:
                    with torch.inference_mode(inference):
                        outer = others.install()
                        try:
                            self._run_calls()
                        finally:
                            outer.install()
                except BaseException as error:
                    self._error = error
                finally:
                    self._calls, self._copies, self._originals, self._trapped = [], {}, {}, []
                    if this_thread.deferred is self:
                        this_thread.deferred = None
            if self._error is not None:
                raise self._error

    def _run_calls(self) -> None:
        values: dict[Output, Any] = {}
        start = 0
        for end in self._ends():

            def value_of(output: Output, start: int = start) -> Any:
                return values[output] if output.step < start else output._replace(step=output.step - start)

            outcome = self._part.run([with_outputs(each.step, value_of) for each in self._calls[start:end]])
            if outcome.has_changed_modules:
                self._part.lessons.update({each.key: None for each in self._calls[start:end]})
                warnings.warn(_CHANGED_LATE, stacklevel=1)
            for change in outcome.changes:
                if (original := self._originals.get(id(change.target))) is not None:
                    change._replace(target=original).apply()
            values.update(self._fulfil(end - 1, outcome.result))
            start = end

    def _ends(self) -> list[int]:
        """A result that the model still holds ends a trip, so that the later ones are in its graph."""
        last_use = {each.step: at for at, call in enumerate(self._calls) for each in outputs_in(call.step)}
        ends = [len(self._calls)]
        for at in reversed(range(len(self._calls) - 1)):
            if last_use.get(at, 0) >= ends[-1] or any(each() is not None for each in self._calls[at].outputs):
                ends.append(at + 1)
        return ends[::-1]

    def _fulfil(self, at: int, result: Any) -> dict[Output, torch.Tensor]:
        _, key, form, references = self._calls[at]
        if _form_of(result) != form:
            self._part.lessons[key] = None
            raise RuntimeError(
                "a module on a worker returned another kind of result than before for such arguments, after "
                "the forward had gone on without it. It will be waited for from now on: call the model again."
            )
        values = (
            {Output(at, None): result} if form is None else {Output(at, k): v for k, v in enumerate(result)}
        )
        for output in filter(lambda each: each is not None, [each() for each in references]):
            name = output.origin[1]  # type: ignore[union-attr]
            value = self._originals.get(id(values[name]), values[name])
            with Probe.lifted():
                output.fulfil(value.view_as(value))  # type: ignore[union-attr]
            values[name] = output
        return values


def _current_modes() -> tuple[bool, modes.Modes]:
    return torch.is_inference_mode_enabled(), modes.current()
