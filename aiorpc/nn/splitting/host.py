"""A worker's part of a split model."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from aiorpc import _torch
from aiorpc._torch import modules as insides
from aiorpc.nn.packets import Packet
from aiorpc.nn.splitting import exchange
from aiorpc.nn.splitting.attributes import Attributes
from aiorpc.nn.splitting.checkpoints import Stored
from aiorpc.nn.splitting.exchange import ARGUMENTS, MODULES, ChangeWriter, Keeping, Reader, Reply
from aiorpc.nn.splitting.pending import Output
from aiorpc.nn.splitting.stand_ins import StandIn

Step = tuple[int, tuple[Any, ...], dict[str, Any]]  # A module, and its arguments.

_INSTANCE = os.urandom(16)


def process_key() -> tuple[bytes, int]:
    return _INSTANCE, os.getpid()


class Host(nn.Module):
    """It is the shelf of its modules' tensors. As a module, it gets the thread that models run on."""

    def __init__(self, site: bytes, device: str | None) -> None:
        super().__init__()
        self._site = site
        self._device = _torch.CPU if device is None else torch.empty(0, device=device).device
        self._tensors: list[torch.Tensor] = []
        self._tied: list[int] = []  # The rows that have copies elsewhere.

    def __getitem__(self, row: int) -> torch.Tensor:
        return self._tensors[row]

    def take_tensor(
        self,
        values: torch.Tensor | Stored,
        grad: torch.Tensor | None,
        requires_grad: bool,
        is_parameter: bool,
        attributes: dict[str, Any],
        is_tied: bool,
    ) -> None:
        # A copy, so that it does not keep a transport's buffer.
        tensor = (
            values.read(self._device) if isinstance(values, Stored) else values.to(self._device, copy=True)
        )
        tensor = nn.Parameter(tensor, requires_grad) if is_parameter else tensor.requires_grad_(requires_grad)
        if grad is not None:
            tensor.grad = grad.to(self._device, copy=True)
        vars(tensor).update(attributes)
        if is_tied:
            self._tied.append(len(self._tensors))
        self._tensors.append(tensor)
        exchange.on_shelves[tensor] = None

    def take_modules(self, classes: Sequence[type[nn.Module]], packet: Packet) -> None:
        modules = [object.__new__(each) for each in classes]
        for module in modules:
            nn.Module.__init__(module)
        states = self._read(packet, {MODULES: modules, ARGUMENTS: self._tensors})
        for module, state in reversed(list(zip(modules, states, strict=True))):  # Children first.
            module.__setstate__(state)
            if parametrize.is_parametrized(module):
                insides.restore_parametrized_class(module)
        self._attributes = Attributes(modules, lambda _: False)

    def take_changes(self, packet: Packet) -> None:
        exchange.apply_changes(self._read(packet, {MODULES: self._attributes.modules}))
        self._attributes.note_in_step()

    def run(self, packet: Packet, device_type: str) -> Reply:
        """Calls modules in turn. The reply has the last one's result, and all that they changed."""
        attributes, modules = self._attributes, self._attributes.modules
        steps = self._read(packet, {MODULES: modules})
        snapshot = exchange.snapshot_of_arguments(steps, modules)
        tied = {row: _torch.version(self._tensors[row]) for row in self._tied}
        with exchange.casting_like(device_type, self._device):
            result = _run_steps(modules, steps)
        is_changed = any(attributes.may_have_changed(index) for index, _, _ in steps)
        changes = attributes.snapshot.changes() if is_changed else []
        written = [row for row, version in tied.items() if _torch.version(self._tensors[row]) != version]
        value = (
            result,
            exchange.changes_to_send(snapshot),
            [
                Keeping(None),
                *filter(exchange.is_overwrite, changes),
                Keeping(lambda tensor: tensor.grad_fn is None),
                *(change for change in changes if not exchange.is_overwrite(change)),
            ],
            written,
        )
        reply = ChangeWriter(self._site, {ARGUMENTS: snapshot, MODULES: attributes.snapshot}).reply(value)
        if is_changed:
            attributes.note_in_step()
        return reply

    def _read(self, packet: Packet, roots: dict[int, Sequence[Any]]) -> Any:
        return Reader(self._site, self._device, StandIn, roots).request(packet)


def run(host: Host, packet: Packet, device_type: str, *_classes: type) -> Reply:
    """A function is quicker to send than a method."""
    return host.run(packet, device_type)


def class_to_send(module: nn.Module) -> type[nn.Module]:
    """Not one that was made for this module, by placing it or by a parametrization."""
    kind = getattr(type(module), "plain_class", type(module))
    return kind.__bases__[0] if parametrize.is_parametrized(module) else kind


def outputs_in(step: Step) -> list[Output]:
    """Those of earlier steps that it takes."""
    found: list[Output] = []
    with_outputs(step, found.append)
    return found


def with_outputs(step: Step, value_of: Callable[[Output], Any]) -> Step:
    index, args, kwargs = step
    return index, _filled(args, value_of), {name: _filled(each, value_of) for name, each in kwargs.items()}


def _filled(value: Any, value_of: Callable[[Output], Any]) -> Any:
    if type(value) is tuple:
        return tuple([_filled(each, value_of) for each in value])
    return value_of(value) if type(value) is Output else value


def _run_steps(modules: Sequence[nn.Module], steps: Sequence[Step]) -> Any:
    last_use = {output.step: at for at, step in enumerate(steps) for output in outputs_in(step)}
    results: dict[int, Any] = {}
    for at, step in enumerate(steps):
        index, args, kwargs = with_outputs(step, lambda output: output.within(results[output.step]))
        for earlier in [each for each in results if last_use.get(each, 0) <= at]:
            del results[earlier]
        results[at] = modules[index](*args, **kwargs)
    return results[len(steps) - 1]
