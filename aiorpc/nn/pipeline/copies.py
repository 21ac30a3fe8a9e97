"""A stage's copy of a whole split model, for one step. Of the placed tensors, it has only its own."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import marshal
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from aiorpc import _torch
from aiorpc._torch import modules as insides
from aiorpc._torch.transformers import is_capture
from aiorpc.nn import packets
from aiorpc.nn.pipeline.baton import Baton, Call, call_as_one
from aiorpc.nn.pipeline.channels import Station
from aiorpc.nn.pipeline.effects import State, effects_of
from aiorpc.nn.pipeline.feeds import Payload, payload_of
from aiorpc.nn.pipeline.probe import Probe
from aiorpc.nn.pipeline.stage import Finish, Handover
from aiorpc.nn.pipeline.values import Absent
from aiorpc.nn.splitting import ambient, host, seeds, ties, variables
from aiorpc.nn.splitting.contents import are_equal
from aiorpc.nn.splitting.exchange import ARGUMENTS, MODULES, VARIABLES, ChangeWriter, Reader
from aiorpc.nn.splitting.snapshots import Snapshot
from aiorpc.nn.splitting.stand_ins import StandIn

_COMES_BACK = (
    "the forward changes attributes or globals, and comes back to a worker that it has left, which cannot "
    "keep the microbatches' changes apart. Place the modules in the order in which they run."
)


class Report(NamedTuple):
    effects: Payload | None
    tensors: dict[int, torch.Tensor]  # Of those that are not placed, the new values.
    tied: list[int]  # The placed ones with copies elsewhere that were written to.


def hooks_of(module: nn.Module) -> list[Any]:
    tables = insides.call_hooks(module)
    return [hook for table in tables if table for hook in table.values() if not is_capture(hook)]


class Copy:
    target_depth: int | None = None

    def __init__(
        self,
        module: host.Host,
        station: Station,
        layout: bytes,
        classes: Sequence[type[nn.Module]],
        model: Payload,
        of_variables: Payload | None,
        script_classes: Sequence[type],
        script_leaves: list[torch.Tensor],
    ) -> None:
        kinds, homes, placed, parameters, surroundings, (origins, keys) = marshal.loads(layout)
        self._device_type, self._settings, self.uses_other_generators = surroundings
        self.module, self.stage, self.device = module, station.index, module.device
        self.holders = [list(rows) for _, rows in placed]
        self.placed = [
            module[rows[self.stage]] if self.stage in rows else _absent(spec, self.device)
            for spec, rows in placed
        ]
        self.rows = {id(each): row for row, each in enumerate(self.placed)}
        own = {row: each for row, each in enumerate(self.placed) if type(each) is not Absent}
        self.parameters = list(own.values())
        self._tied = {row: each for row, each in own.items() if len(self.holders[row]) > 1}
        self._written_tied: set[int] = set()

        self.callers_leaves: list[torch.Tensor] = []
        self._tensors = self._leaves_of(model, parameters)
        self._as_sent = {
            row: each.clone()
            for row, each in enumerate(self._tensors)
            if isinstance(each, torch.Tensor) and not each.requires_grad
        }
        self._variables, self._script_classes = variables.Receiver(), script_classes
        packet = of_variables and (of_variables[0], self._leaves_of(of_variables, ()))
        self._variables.update((origins, keys, packet), self._reader({}).request, Snapshot.of_roots([]))
        self._variables.put_in_place()
        self.callers_leaves += script_leaves
        roots = [self._variables.values, *script_classes]

        modules = host.blank_modules([classes[each] for each in kinds])
        reader = self._reader({MODULES: modules, ARGUMENTS: self.placed, VARIABLES: roots})
        states, self._loss_fn = reader.request((model[0], self._tensors))
        host.fill_modules(modules, states)
        self._model, self.has_loss_fn = modules[0], self._loss_fn is not None
        self._modules = modules
        for each, home in zip(modules, homes, strict=True):
            if home >= 0:
                call = Call(each, home, _Hooks(each))
                insides.wrap_call(each, functools.partial(call_as_one, type(each).__name__, call))
        others = [[self._loss_fn, *(hook for each in modules for hook in hooks_of(each))], *roots]
        self.state = State(modules, others, self._variables.read_back)
        self._is_final = False

    def _leaves_of(self, payload: Payload, parameters: Sequence[int]) -> list[Any]:
        leaves = packets.on_device(payload[1], self.device)
        for row in parameters:
            leaves[row] = nn.Parameter(leaves[row], requires_grad=False)
        self.callers_leaves += [leaves[row].requires_grad_() for row in payload[2]]
        return leaves

    def _reader(self, roots: dict[int, Any]) -> Reader:
        return Reader(self.module.part_id, self.device, StandIn, roots)

    def spread_variables(self) -> None:
        self._variables.put_in_place()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self._variables.put_in_place()
        try:
            with (
                ambient.under(self._settings, keeps_generators=self.uses_other_generators),
                ties.noting_writes(self._tied) as written,
            ):
                yield
        except BaseException:
            self._close()
            raise
        self._written_tied.update(written)

    def visit(self, route: list[int], seed: int, given: Any, target: Any) -> Handover | Finish:
        state = self.state
        state.note(state.changes(self._model), is_backward=True)
        if self.stage in route and state.in_forward:
            raise RuntimeError(_COMES_BACK)
        given = given[0], packets.on_device(given[1], self.device)
        baton = Baton(self, seed, given if route else None)
        run = functools.partial(baton.run, functools.partial(packets.unpack, given), self._forward)
        with _torch.computing_on(self.device, self._device_type):
            outcome = seeds.run_on(self.device, functools.partial(contextvars.copy_context().run, run))
        state.note(state.changes(self._model))
        self._is_final = isinstance(outcome, Finish)
        return outcome

    def _forward(self, args: Sequence[Any], kwargs: dict[str, Any], target: Any) -> Finish:
        output = self._model(*args, **kwargs)
        return Finish(output, target, None if self._loss_fn is None else self._loss_fn(output, target))

    def probe(self) -> Probe:
        ours = {*map(id, self._modules), *self.rows}
        return Probe(self._loss_fn, lambda each: id(each) in ours or getattr(each, "requires_grad", False))

    def report(self) -> tuple[Any, ...]:
        """The last stage has repeated every forward's changes, but not those of others' backwards."""
        state = self.state
        state.note(state.changes(self._model), is_backward=True)
        changes, own = state.since_start(), state.in_backward - state.in_forward
        changes = [each for each in changes if self._is_final or id(each.target) in own]
        effects = None
        try:
            if changes:
                writer = ChangeWriter(self.module.part_id, {MODULES: state.at_start})
                effects, _ = payload_of(writer.pack(effects_of(changes, state.at_start)))
        finally:
            self._close()
        now = self._tensors
        tensors = {
            row: now[row].detach() for row, old in self._as_sent.items() if not are_equal(now[row], old)
        }
        self._as_sent |= {row: each.clone() for row, each in tensors.items()}
        return tuple(Report(effects, tensors, sorted(self._written_tied)))

    def _close(self) -> None:
        """Undoes changes to globals: the caller makes those its own, and then sends them again."""
        for each in self._modules:
            insides.unwrap_call(each)  # It is a cycle, which would keep the caller's tensors.
        state = self.state
        state.note(state.changes(self._model))
        start = state.at_start
        shared = [each for each in state.since_start() if start.path_of(each.target)[0] > len(self._modules)]  # type: ignore[index, operator]
        for change in start.undoing(shared):
            change.apply()
        self._variables.put_in_place()


class _Hooks:
    """The tables of hooks in a module, found when they are first needed."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    @functools.cached_property
    def _tables(self) -> list[Any]:
        return [table for each in self._module.modules() for table in insides.call_hooks(each)]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._tables)


def _absent(spec: bytes, device: torch.device) -> torch.Tensor:
    shape, dtype, requires_grad, is_parameter = marshal.loads(spec)
    return insides.without_data(Absent, shape, _torch.DTYPES[dtype], device, requires_grad, is_parameter)
