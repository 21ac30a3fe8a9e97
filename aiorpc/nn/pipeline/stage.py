"""One stage's part in one `Pipeline.forward_backward`, on its worker."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from aiorpc import autograd
from aiorpc.autograd import Grads, Graph
from aiorpc.concurrency import modes
from aiorpc.concurrency.future import Future, ignore_failure
from aiorpc.nn import batches, packets
from aiorpc.nn.pipeline import loss_shares, loss_state
from aiorpc.nn.remote_module import forward_on_device
from aiorpc.rref import RRef
from aiorpc.scripting.kept_code import without_own_parameters

Payload = tuple[bytes, list[Any], list[int]]
"""A packet without its history, and the rows of the leaves that need gradients."""


def payload_of(value: Any) -> tuple[Payload, list[torch.Tensor]]:
    """Also returns the tensors that its gradients are for."""
    data, leaves = packets.pack(value)
    rows = [row for row, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
    sources = [leaves[row] for row in rows]
    for row in rows:
        leaves[row] = leaves[row].detach()
    return (data, leaves, rows), sources


class Stage:
    def __init__(
        self,
        module: torch.nn.Module,
        pass_: Sequence[Any],
        feeds: list[Any],
        global_leaves: list[torch.Tensor],
        weights: list[float] | None,
        loss_fn: Payload | None,
    ) -> None:
        """A feed is what the caller has for a microbatch: its arguments and its target. These are the first.

        Only the last stage gets `weights`, which are the microbatches' shares of the loss.
        """
        self._pass = autograd.Pass(*pass_)
        self._feeds: dict[int, Any] = dict(enumerate(feeds))
        self._weights, self._loss_fn = weights, loss_fn
        self._copy: loss_state.Copy | None = None  # Of `loss_fn`, once its device is known.
        # The leaves that all microbatches share: first those of `loss_fn`, then the script's.
        self._kept = [loss_fn[1][row].requires_grad_() for row in loss_fn[2]] if loss_fn else []
        self._functions = len(self._kept)
        self._kept += without_own_parameters(module, global_leaves)
        # For each microbatch that awaits its backward: its graph, and how many inputs each payload has.
        self._graphs: dict[int, tuple[Graph, list[int]]] = {}
        self._holds: list[object] = []  # They keep a context's gradients alive.
        self._with_hooks: list[
            autograd.Run
        ] = []  # A leaf's hooks are to see the gradient of the whole batch.
        self._loss: Any = 0.0
        self._loss_dtype = torch.float32
        self._divisors = loss_shares.Divisors()
        self._for_caller: dict[str, Any] = {"arguments": {}, "target": {}, "loss_fn": [], "globals": []}

    def work(
        self, module: torch.nn.Module, backward: Any, forward: Any, later_feed: tuple[int, RRef[Any]] | None
    ) -> Any:
        """`backward` and `forward` are each None, or a microbatch and what a neighbour made for it."""
        if later_feed is not None:
            fetching = self._feeds[later_feed[0]] = later_feed[1].with_options(grad=False).to_here()
            ignore_failure(fetching)
        result = None if backward is None else self._backward(*backward)
        if forward is not None:
            index, incoming = forward
            with torch.enable_grad(), autograd.forward(module):
                result = self._forward(module, index, incoming)
            if self._weights is not None:
                result = self._backward(index, [result])
        return result

    def _forward(self, module: torch.nn.Module, index: int, incoming: Payload | None) -> Any:
        """Returns the payload for the next stage or, on the last, the seed of the backward."""
        feed = self._feeds.pop(index, (None, None))
        arguments, target = feed.wait() if isinstance(feed, Future) else feed
        graph, counts, (given, target) = _linked([incoming or arguments, target], self._kept)
        value = packets.unpack(given)
        args, kwargs = value if incoming is None else (value if isinstance(value, tuple) else (value,), {})
        output = forward_on_device(module, *args, **kwargs)
        if self._weights is None:
            result, outputs = payload_of(output)
        else:
            weight = self._weights[index]
            if self._loss_fn is not None:
                output = self._loss_of(output, target, self._loss_fn, weight)
            loss = _checked(output, self._loss_fn is not None)
            if weight:  # Or it is a mean of nothing.
                self._loss_dtype, wide = loss.dtype, torch.promote_types(loss.dtype, torch.float32)
                self._loss = self._loss + loss.detach().reshape(()).to(wide) * weight
            result, outputs = torch.full_like(loss, weight), [loss]  # type: ignore[assignment]
        graph.end(outputs)
        self._graphs[index] = graph, [incoming is None, *counts]
        return result

    def _loss_of(self, output: Any, target: packets.Packet, loss_fn: Payload, weight: float) -> Any:
        device = next((tensor.device for tensor in batches.tensors_of(output)), None)
        if self._copy is None:
            self._copy = loss_state.Copy(packets.unpack((loss_fn[0], packets.on_device(loss_fn[1], device))))
        unpacked = packets.unpack((target[0], packets.on_device(target[1], device)))
        with self._divisors.of_microbatch(weight):
            return self._copy.loss_fn(output, unpacked)

    def _backward(self, index: int, seeds: Grads) -> Grads | None:
        """Returns the gradients for the stage before."""
        graph, (is_first, given, targets) = self._graphs.pop(index)
        outer = modes.GRAD.install()  # Autocast is for the forward alone.
        try:
            grads, run = autograd.backward_through(graph, self._pass, seeds)
        finally:
            outer.install()
        self._holds += run.holds
        if run.for_hooks or run.unfinished:
            self._with_hooks.append(run)
        run.check_balance()
        grads = list(grads) or [None] * (given + targets + len(self._kept))
        if targets:
            self._for_caller["target"][index] = grads[given : given + targets]
        shared, functions = grads[given + targets :], self._functions
        for name, part in (("loss_fn", shared[:functions]), ("globals", shared[functions:])):
            if part:
                earlier = self._for_caller[name] or [None] * len(part)
                self._for_caller[name] = list(map(autograd.add, earlier, part))
        if is_first and given:
            self._for_caller["arguments"][index] = grads[:given]
        return None if is_first else grads[:given]

    def end(self) -> dict[str, Any]:
        """Whether the step has failed or not."""
        self._graphs.clear()
        self._feeds.clear()
        while self._with_hooks:
            self._with_hooks.pop().finish()
        result, self._for_caller = self._for_caller, {}
        if isinstance(self._loss, torch.Tensor):
            result["loss"] = self._loss.to(self._loss_dtype)
            result["has_uneven_divisors"] = self._divisors.are_uneven()
        if self._copy is not None:
            result["loss_fn_changes"], self._copy = self._copy.changes(), None
        return result


def work(module: torch.nn.Module, stage: Stage, _previous: object, *turn: Any) -> Any:
    """It depends on the stage's previous turn, so that a failure ends all later ones."""
    return stage.work(module, *turn)


def end(_module: object, stage: Stage) -> dict[str, Any]:
    return stage.end()


def _linked(payloads: list[Payload | None], kept: list[torch.Tensor]) -> tuple[Graph, list[int], list[Any]]:
    """Makes the payloads' tensors the inputs of one graph. Returns how many each has, and their packets."""
    leaves: list[Any] = []
    rows, starts = [], []
    for _, own, needy in (each or (b"", [], []) for each in payloads):
        starts.append(len(leaves))
        rows += [len(leaves) + row for row in needy]
        leaves += own
    graph = autograd.record(leaves, rows, kept)
    opened = [
        each and (each[0], leaves[at : at + len(each[1])]) for each, at in zip(payloads, starts, strict=True)
    ]
    return graph, [len(each[2]) if each else 0 for each in payloads], opened


def _checked(loss: Any, has_loss_fn: bool) -> torch.Tensor:
    source = "loss_fn" if has_loss_fn else "without a loss_fn, the last stage"
    if not isinstance(loss, torch.Tensor):
        raise TypeError(f"{source} has to return a tensor, not {type(loss).__name__}")
    if loss.numel() != 1:
        raise ValueError(
            f"{source} has to return one number, the mean loss, not a tensor of {list(loss.shape)}"
        )
    if not loss.requires_grad:
        raise RuntimeError(
            "the loss does not require gradients: it is detached, or every parameter is frozen"
        )
    return loss
