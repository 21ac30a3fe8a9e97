"""Steps in at the leaves while the engine runs: to stop a pass, take a gradient aside, or put hooks off.

A leaf may be in several runs, and its hooks have to see the sum. So the gradient of a leaf with hooks waits
in the ledger, until the root goes down the tree of runs a second time.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Collection, Sequence
from typing import Any

import torch

from aiorpc import _torch
from aiorpc._torch import ddp
from aiorpc._torch import hooks as leaf_hooks
from aiorpc.autograd import gradients
from aiorpc.autograd.ledgers import Ledger

Grads = Sequence[torch.Tensor | None]


class _ThreadState(threading.local):
    run: Any = None  # The one that has started this thread's engine.


this_thread = _ThreadState()


class Steering:
    """The part of a run that its leaves consult."""

    ledger: Ledger
    set_aside: dict[int, torch.Tensor | None] | None = None  # By the id of a leaf.
    put_off: Collection[int] = ()  # The ids of the leaves whose hooks run later.

    def check_not_stopped(self) -> None:
        if self.ledger.is_stopped:
            raise RuntimeError("the backward pass was cancelled")

    def steer(self, accumulators: list[Any], aside: list[torch.Tensor]) -> list[torch.Tensor]:
        """Before the engine runs, since a hook cannot safely be added after. Keep the result meanwhile."""
        for node in accumulators:  # Nothing can interrupt the engine from outside.
            if _refuse_if_stopped not in node.metadata:
                node.metadata[_refuse_if_stopped] = node.register_prehook(_refuse_if_stopped)
        pins = _torch.pin_accumulators(aside) if aside else []
        for node in gradients.accumulators_under(pins) if pins else ():
            if _set_aside not in node.metadata:
                hook = functools.partial(_set_aside, id(node.variable))
                node.metadata[_set_aside] = node.register_prehook(hook)
        return pins

    def put_hooks_off(self, hooked: list[torch.Tensor]) -> list[torch.Tensor]:
        """Returns those of the leaves that can wait."""
        leaves = [leaf for leaf in hooked if id(leaf) not in self.ledger.borrowed]
        # The hooks of an accumulator, such as DDP's, would run both now and then.
        bound = set(ddp.data_parallel_parameters(leaves))
        for node in gradients.accumulators_under(_torch.pin_accumulators(leaves)):
            before, after = _torch.node_hooks(node)
            if after or len(before) > (_refuse_if_stopped in node.metadata) + (_set_aside in node.metadata):
                bound.add(node.variable)
        leaves = [leaf for leaf in leaves if leaf not in bound]
        self.put_off = set(map(id, leaves))
        return leaves

    def keep_for_hooks(self, leaves: Sequence[torch.Tensor], caught: dict[torch.Tensor, Any]) -> None:
        sums = self.ledger.for_hooks
        for leaf in leaves:
            if (grad := caught.pop(leaf, None)) is not None:
                with self.ledger.lock:
                    sums[leaf] = gradients.add(sums.get(leaf), grad)


def guard_hooks(leaf: torch.Tensor) -> None:
    """Keeps from the leaf's hooks what one process would not show them: a part of a gradient, or None."""
    leaf_hooks.skip_when(leaf, functools.partial(_skips_hook, id(leaf)))


def _skips_hook(leaf_id: int, is_copied: bool) -> bool:
    """A gradient that goes back to the caller will meet the originals of the copied hooks."""
    run = this_thread.run
    return run is not None and (leaf_id in run.put_off or (is_copied and leaf_id in run.ledger.borrowed))


def _set_aside(leaf_id: int, grads: Grads) -> tuple[None] | None:
    run = this_thread.run
    if run is None or run.set_aside is None or leaf_id not in run.set_aside:
        return None
    run.set_aside[leaf_id] = gradients.add(run.set_aside[leaf_id], grads[0])
    return (None,)


def _refuse_if_stopped(_grads: object) -> None:
    run = this_thread.run
    if run is not None and run.ledger.is_stopped:
        run.check_not_stopped()
