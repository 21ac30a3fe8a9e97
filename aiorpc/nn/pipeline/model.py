"""A sequence of remote modules that work on microbatches at once."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from aiorpc import _torch
from aiorpc.concurrency.future import Future, finished
from aiorpc.concurrency.gathering import all_done, gather
from aiorpc.nn.nesting import RemoteModel
from aiorpc.nn.pipeline import calls
from aiorpc.nn.pipeline.chain import Chain
from aiorpc.nn.pipeline.original import Copies, Original
from aiorpc.nn.pipeline.step import Batch, Programs, Stages, Step
from aiorpc.nn.remote_module import (
    IncompatibleKeys,
    RemoteModule,
    in_order,
    send_mode,
    send_state_dict,
)
from aiorpc.nn.splitting.exchange import device_of
from aiorpc.order import operations
from aiorpc.rref import target_of


class Pipeline(RemoteModel):
    """Runs a split model, or remote modules in sequence, on `microbatches` so that the workers work at once.

    Activations and their gradients go straight from worker to worker.
    """

    def __init__(self, stages: torch.nn.Module | Iterable[RemoteModule], *, microbatches: int) -> None:
        if isinstance(microbatches, bool) or not isinstance(microbatches, int) or microbatches < 1:
            raise ValueError(f"microbatches is a positive int, not {microbatches!r}")
        self.microbatches = microbatches
        self.model = stages if isinstance(stages, torch.nn.Module) else None
        self.stages = [] if isinstance(stages, torch.nn.Module) else _checked(stages)
        if self.model is not None:
            self._original = Original(self.model)
            self._stages = Stages(list(self._original.hosts.values()))
        else:
            distinct = {target_of(each.ref): each.ref for each in self.stages}
            self._route = [list(distinct).index(target_of(each.ref)) for each in self.stages]
            self._stages = Stages(list(distinct.values()))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Splits the tensors on dimension 0, and joins the microbatches' outputs. Scalars are stacked.

        A remote module's output is the next one's argument or, if it is a tuple, its arguments.
        """
        if self.model is not None or not torch.is_grad_enabled():
            return self._step(args, kwargs, None, None).infer()
        send = functools.partial(calls.forward, self._stages, self._route, (args, kwargs), self.microbatches)
        return in_order(operations.READ, self.stages, send)

    def _step(self, args: Any, kwargs: dict[str, Any], target: Any, loss_fn: Any) -> Step:
        programs: Programs
        if self.model is None:
            programs = Chain(self._stages.modules, self._route, loss_fn)
        else:
            kwargs = self._original.without_cache(kwargs)
            programs = Copies(self._original, loss_fn, device_of((args, kwargs), _torch.CPU).type)
        return Step(self._stages, programs, Batch(args, kwargs, target), self.microbatches)

    def forward_backward(
        self,
        /,
        *args: Any,
        target: Any = None,
        loss_fn: Callable[[Any, Any], Any] | None = None,
        **kwargs: Any,
    ) -> Future[torch.Tensor]:
        """Adds the gradients of the batch's mean loss, on the 1F1B schedule, and returns that loss.

        The last stage computes `loss_fn(output, target)` for each microbatch. Without `loss_fn`, the loss is
        the output, or its `loss` field.
        """
        if loss_fn is None and target is not None:
            raise TypeError("a target is for loss_fn; without one, pass it through the stages")
        if loss_fn is not None and not callable(loss_fn):
            raise TypeError(f"loss_fn has to be callable, not {type(loss_fn).__name__}")
        if not torch.is_grad_enabled():
            raise RuntimeError(
                "forward_backward() adds to .grad, so it cannot run with gradients off. For a validation "
                "loss, call the pipeline and apply the loss function to its output."
            )
        return self._step(args, kwargs, target, loss_fn).train()

    def state_dict(self) -> Future[dict[str, Any]]:
        """A copy of the state, as the model or `nn.Sequential(*stages)` would give it."""
        if self.model is not None:
            return finished(self.model.state_dict())

        def join(states: Future[list[dict[str, Any]]]) -> dict[str, Any]:
            entries: dict[str, Any] = {}
            versions = {"": {"version": 1}}
            for index, state in enumerate(states.value()):
                own, own_versions = _torch.split_state_dict(state)
                entries |= {f"{index}.{key}": value for key, value in own.items()}
                versions |= {f"{index}.{key}".rstrip("."): each for key, each in (own_versions or {}).items()}
            return _torch.join_state_dict(entries, versions)

        return in_order(
            operations.READ,
            self.stages,
            lambda: gather([stage.state_dict() for stage in self.stages]).then(join),
        )

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> Future[IncompatibleKeys]:
        """Takes the state of the model, or of `nn.Sequential(*stages)`. A worker gets only its part."""
        if not isinstance(state, Mapping):
            raise TypeError(f"a state dict is a mapping, not {type(state).__name__}")
        if self.model is not None:
            return finished(IncompatibleKeys(*self.model.load_state_dict(state, strict)))
        return in_order(operations.LOAD, self.stages, lambda: self._load(state, strict))

    def _load(self, state: Mapping[str, Any], strict: bool) -> Future[IncompatibleKeys]:
        entries, versions = _torch.split_state_dict(state)
        names = [str(index) for index in range(len(self.stages))]
        loads = [
            send_state_dict(
                stage,
                _torch.join_state_dict(_under(name, entries), versions and _under(name, versions)),
                False,
            )
            for name, stage in zip(names, self.stages, strict=True)
        ]
        stray = [key for key in entries if key.partition(".")[0] not in names]

        def check(loaded: Future[list[IncompatibleKeys]]) -> IncompatibleKeys:
            keys = IncompatibleKeys([], stray)
            for name, own in zip(names, loaded.value(), strict=True):
                for whole, part in zip(keys, own, strict=True):
                    whole += [f"{name}.{key}" for key in part]
            if strict and any(keys):
                raise RuntimeError(
                    f"the state dict does not fit the pipeline. Missing keys: {keys.missing_keys}. "
                    f"Unexpected keys: {keys.unexpected_keys}."
                )
            return keys

        return gather(loads).then(check)

    def train(self, mode: bool = True) -> Future[None]:
        if self.model is not None:
            self.model.train(mode)
            return finished(None)
        return in_order(
            operations.SWITCH,
            self.stages,
            lambda: all_done([send_mode(stage, mode) for stage in self.stages]),
        )

    def eval(self) -> Future[None]:
        return self.train(False)


def _checked(given: Any) -> list[RemoteModule]:
    stages: list[Any] = [given] if isinstance(given, Future) else list(given)
    if not stages:
        raise ValueError("a pipeline needs at least one stage")
    for stage in stages:
        if not isinstance(stage, RemoteModule):
            hint = "; await it first" if isinstance(stage, Future) else ""
            raise TypeError(f"a stage is a RemoteModule, not {type(stage).__name__}{hint}")
    return stages


def _under(name: str, entries: dict[str, Any]) -> dict[str, Any]:
    return {key.partition(".")[2]: value for key, value in entries.items() if key.partition(".")[0] == name}
