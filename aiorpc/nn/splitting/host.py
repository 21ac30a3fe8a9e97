"""A worker's part of a split model."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from aiorpc import _torch
from aiorpc._torch import modules as insides
from aiorpc._torch import transformers
from aiorpc.client import Client, twin_in_background
from aiorpc.lowlevel import Section
from aiorpc.nn.packets import Packet
from aiorpc.nn.splitting import (
    ambient,
    captures,
    exchange,
    outputs,
    seeds,
    ties,
    unfetched,
    unread,
    variables,
)
from aiorpc.nn.splitting.ambient import Ambient, Generators
from aiorpc.nn.splitting.exchange import (
    ARGUMENTS,
    MODULES,
    VARIABLES,
    ChangeWriter,
    Keeping,
    Reader,
    Reply,
    Request,
)
from aiorpc.nn.splitting.paths import name_culprit
from aiorpc.nn.splitting.snapshots import Change, Snapshot
from aiorpc.nn.splitting.stand_ins import StandIn

ChainStep = tuple[int, tuple[Any, ...], dict[str, Any]]  # A module, and its arguments.

_INSTANCE = os.urandom(16)


def process_key() -> tuple[bytes, int]:
    return _INSTANCE, os.getpid()


def for_blocking(client: Client) -> Client:
    """A model's forward blocks, also on the thread of an event loop, so it needs a connection on another."""
    is_in_this_process = client.call(process_key).wait() == process_key()
    return client if is_in_this_process else twin_in_background(client)


class Host(nn.Module):
    """The placed modules on one worker and device, and the store of their tensors.

    It is a module so that it gets the thread which models run on.
    """

    def __init__(self, part_id: bytes, device: str | None) -> None:
        super().__init__()
        self.part_id = part_id
        self.device = _torch.CPU if device is None else torch.empty(0, device=device).device
        _torch.place_module_on(self, self.device)
        self._tensors: list[torch.Tensor] = []
        self._placed: list[nn.Module] = []
        self._paths: list[str] = []
        self._tied: dict[int, torch.Tensor] = {}  # By row, those that have copies elsewhere.
        self._variables = variables.Receiver()
        self._before_backward: Snapshot | None = None
        self._error: Exception | None = None
        # A request's number, and how to undo its changes.
        self._unconfirmed: tuple[int, list[Change]] = 0, []

    def __getitem__(self, row: int) -> torch.Tensor:
        return self._tensors[row]

    def rows(self) -> list[torch.Tensor]:
        return self._tensors.copy()

    def all_tensors(self) -> list[torch.Tensor]:
        """With the buffers that a forward has assigned."""
        buffers = (each for module in self._placed for each in module.buffers(recurse=False))
        return list(dict.fromkeys([*self._tensors, *buffers]))

    def repeat_row(self, row: int) -> None:
        self._tensors.append(self._tensors[row])

    def take_tensors(self, batch: Sequence[Any], *, on_cpu: bool = False) -> None:
        reader, device = unread.Reader(), _torch.CPU if on_cpu else self.device
        for values, grad, requires_grad, is_parameter, attributes, is_tied in batch:
            # A copy, so that it does not keep a transport's buffer.
            is_here = isinstance(values, torch.Tensor)
            tensor = values.to(device, copy=True) if is_here else reader.read(values, device)
            tensor = (
                nn.Parameter(tensor, requires_grad) if is_parameter else tensor.requires_grad_(requires_grad)
            )
            if grad is not None:
                tensor.grad = grad.to(device, copy=True)
            vars(tensor).update(attributes)
            if is_tied:
                self._tied[len(self._tensors)] = tensor
            self._tensors.append(tensor)
            exchange.in_stores[tensor] = None

    def keep_tensors(self, count: int) -> None:
        """Drops those of an addition that has failed."""
        del self._tensors[count:]

    def take_captures(self, described: Any) -> None:
        captures.install(self._placed, described)

    def take_modules(self, classes: Sequence[type[nn.Module]], names: list[str], packet: Packet) -> None:
        modules, self._paths = blank_modules(classes), names
        fill_modules(modules, self._reader({MODULES: modules, ARGUMENTS: self._tensors}).request(packet))
        self._placed, self._module_ids = modules, set(map(id, modules))
        self._attributes = Snapshot(modules, exchange.exempting(lambda _: False))  # As the caller has them.
        self._unconfirmed, self._variables = (0, []), variables.Receiver()

    def take_changes(self, packet: Packet, numbers: tuple[int, int]) -> None:
        self._start_from(numbers[1])
        changes = self._reader({MODULES: self._attributes}).request(packet)
        try:
            for change in changes:
                change.apply()
        finally:
            self._note(numbers[0], changes)

    def run(
        self,
        caller: Ambient,
        request: Request,
        numbers: tuple[int, int],
        update: variables.Update,
        script_classes: Sequence[type],
    ) -> tuple[Reply, Generators]:
        """Calls modules in turn. The reply has the last one's result, and all that they changed.

        A request without steps comes before or after a backward pass.
        """
        self._start_from(numbers[1])
        attributes, reader = self._attributes, self._reader({MODULES: self._attributes})
        steps, ends, passes_on, is_after_backward, collector = reader.request(*request)
        given = reader.arguments
        arguments = Snapshot(steps, exchange.exempting(lambda module: id(module) in self._module_ids))
        self._variables.update(update, reader.request, attributes)
        globals_ = self._before_backward if is_after_backward else None
        globals_ = globals_ or self._variables.install(script_classes)
        if not steps:
            self._before_backward = None if is_after_backward else globals_
        progress = _Progress(
            self._placed, self._paths, self.device, attributes, lambda: self._variables.changes(globals_)
        )
        with ties.noting_writes(self._tied) as written, captures.collecting(collector) as collected:
            result, drawn = ambient.run_in(caller, self.device, lambda: progress.run(steps, ends))
        self._error, progress.error = progress.error, None
        if passes_on and not progress.changed and progress.count == len(steps):
            box, result = {0: result}, None
            result = unfetched.left_waiting(box)
        in_modules = attributes.changes(progress.changed if steps else None)
        in_variables = self._variables.changes(globals_)
        value = (
            *(result, collected, None if self._error else progress.count),
            exchange.changes_to_send(arguments, attributes.has),
            [Keeping(None), *(each for each in in_variables if not attributes.has(id(each.target)))],
            [
                *filter(exchange.is_overwrite, in_modules),
                Keeping(lambda tensor: tensor.grad_fn is None),
                *(change for change in in_modules if not exchange.is_overwrite(change)),
            ],
            written,
        )
        try:
            known = {ARGUMENTS: arguments, MODULES: attributes, VARIABLES: globals_}
            reply = ChangeWriter(self.part_id, known, arguments=given).reply(value)
        finally:
            self._note(numbers[0], in_modules)
            self._variables.undo_in_script(globals_, in_variables)
        ambient.extend_to_backward(caller, lambda: exchange.nodes_of(reply))
        return reply, drawn

    def raise_error(self) -> None:
        """Raises the last run's error. The caller asks for it after taking what had changed until then."""
        try:
            raise self._error or RuntimeError("the last forward did not fail")
        finally:
            self._error = None

    def _note(self, number: int, changes: list[Change]) -> None:
        self._unconfirmed = number, self._attributes.undoing(changes)
        self._attributes.refresh(changes)

    def _start_from(self, agreed: int) -> None:
        """Undoes the last request's changes to attributes, if its reply was not taken, as after Ctrl-C."""
        (number, undoing), self._unconfirmed = self._unconfirmed, (0, [])
        self._error = None
        if number != agreed:
            for change in undoing:
                change.apply()
            self._attributes.refresh(undoing)

    def _reader(self, roots: dict[int, Any]) -> Reader:
        return Reader(self.part_id, self.device, StandIn, roots)


@dataclasses.dataclass
class _Progress:
    """Runs the steps of one request, and records how far it came."""

    modules: Sequence[nn.Module]
    paths: Sequence[str]
    device: torch.device
    attributes: Snapshot
    changes_in_variables: Callable[[], list[Change]]
    count: int = 0
    changed: list[nn.Module] = dataclasses.field(default_factory=list)
    error: Exception | None = None

    def run(self, steps: Sequence[ChainStep], ends: Collection[int]) -> Any:
        uses = (outputs.steps_in((*args, *kwargs.values())) for _, args, kwargs in steps)
        last_use = {earlier: at for at, used in enumerate(uses) for earlier in used}
        results: dict[int, Any] = {}
        for at, (index, args, kwargs) in enumerate(steps):
            module, self.count = self.modules[index], at + 1
            try:
                args = outputs.filled(args, results)
                kwargs = {name: outputs.filled(value, results) for name, value in kwargs.items()}
                results = {
                    earlier: each for earlier, each in results.items() if last_use.get(earlier, 0) > at
                }
                with Section(self.paths[index], "modules"):
                    results[at] = seeds.run_on(self.device, functools.partial(module, *args, **kwargs))
            except Exception as error:
                name_culprit(error, self.paths[index])
                self.error = error
            if self.attributes.may_differ(module) or self.changes_in_variables():
                self.changed.append(module)
            if self.error or (self.changed and at in ends):
                break
        return results.get(self.count - 1)


def run(
    host: Host,
    caller: Ambient,
    request: Request,
    numbers: Any,
    update: Any,
    *script_classes: type,
) -> tuple[Reply, Generators]:
    """Calls `Host.run`. A function is quicker to send than a method."""
    return host.run(caller, request, numbers, update, script_classes)


def blank_modules(classes: Sequence[type[nn.Module]]) -> list[nn.Module]:
    modules = [object.__new__(each) for each in classes]
    for module in modules:
        nn.Module.__init__(module)
    return modules


def fill_modules(modules: Sequence[nn.Module], states: Sequence[dict[str, Any]]) -> None:
    for module, state in reversed(list(zip(modules, states, strict=True))):  # Children first.
        module.__setstate__(state)
        if parametrize.is_parametrized(module):
            insides.restore_parametrized_class(module)
    transformers.register(modules)
    insides.avoid_ids_of_hooks(modules)


def class_to_send(module: nn.Module) -> type[nn.Module]:
    """A module's own class, without the subclass that placing it or a parametrization has made."""
    kind = getattr(type(module), "plain_class", type(module))
    return kind.__bases__[0] if parametrize.is_parametrized(module) else kind
