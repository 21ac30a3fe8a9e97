"""The program of a pipeline that is a list of remote modules: each one's output goes to the next."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch

from aiorpc import _torch
from aiorpc.nn import batches, packets
from aiorpc.nn.pipeline import loss_state
from aiorpc.nn.pipeline.channels import Station
from aiorpc.nn.pipeline.feeds import Payload, payload_of
from aiorpc.nn.pipeline.probe import Probe
from aiorpc.nn.pipeline.stage import Finish, Handover
from aiorpc.nn.remote_module import forward_on_device
from aiorpc.nn.splitting import seeds
from aiorpc.rref import RRef, leaves_of_code
from aiorpc.scripting.kept_code import without_own_parameters


class Chain:
    """At the caller, for one step."""

    def __init__(self, modules: Sequence[RRef[Any]], route: list[int], loss_fn: Any) -> None:
        """`route` has the index of each of the pipeline's stages among the distinct `modules`."""
        self.target_stage: int | None = route[-1]
        self.leaves = list(map(leaves_of_code, modules))
        self.arguments: list[tuple[Any, ...]] = [(Link, route, list(each), None) for each in self.leaves]
        self.loss_fn = b""
        if loss_fn is not None:
            payload, sources = payload_of(packets.pack(loss_fn))
            self.loss_fn, self._original = payload[0], loss_state.Original(loss_fn)
            self.arguments[route[-1]] = (*self.arguments[route[-1]][:-1], payload)
            self.leaves[route[-1]] = [*self.leaves[route[-1]], *sources]

    def take(self, changes: list[Any], may_get_gradients: bool) -> None:
        for each in filter(None, changes):
            self._original.take(each)


def run_stage(module: torch.nn.Module, given: Any, kwargs: dict[str, Any]) -> Any:
    args = given if isinstance(given, tuple) else (given,)
    forward = functools.partial(forward_on_device, module, *args, **kwargs)
    return seeds.run_on(_torch.device_of_module(module) or _torch.CPU, forward)


class Link:
    """On a stage, for one step."""

    def __init__(
        self,
        module: torch.nn.Module,
        _station: Station,
        route: list[int],
        global_leaves: list[torch.Tensor],
        loss_fn: Payload | None,
    ) -> None:
        self.module, self._route, self._loss_fn = module, route, loss_fn
        self.target_depth: int | None = len(route) - 1
        self.parameters = list(module.parameters())
        self.callers_leaves = list(without_own_parameters(module, global_leaves))
        self.callers_leaves += [loss_fn[1][row].requires_grad_() for row in loss_fn[2]] if loss_fn else []
        self.has_loss_fn = loss_fn is not None
        self._copy: loss_state.Copy | None = None  # Of `loss_fn`, once its device is known.

    def running(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def visit(self, route: list[int], seed: int, given: Any, target: Any) -> Handover | Finish:
        value = packets.unpack(given)
        output = run_stage(self.module, *((value, {}) if route else value))
        if len(route) != self.target_depth:
            return Handover(self._route[len(route) + 1], packets.pack(output))
        if (loss_fn := self._loss_fn) is None:
            return Finish(output)
        device = next((tensor.device for tensor in batches.tensors_of(output)), None)
        if self._copy is None:
            self._copy = loss_state.Copy(packets.unpack((loss_fn[0], packets.on_device(loss_fn[1], device))))
        target = packets.unpack((target[0], packets.on_device(target[1], device)))
        return Finish(output, target, self._copy.loss_fn(output, target))

    def probe(self) -> Probe:
        assert self._copy is not None
        return Probe(self._copy.loss_fn, loss_state.is_weight)

    def report(self) -> Any:
        return None if self._copy is None else self._copy.changes()
