"""The parameters of a module that was fetched from its owner.

They stay leaves with a `.grad` of their own, so that the copy can be trained. A hook collects what a pass
gives them, and the pass ends by sending that on to the originals.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence

import torch

from aiorpc._torch import hooks as leaf_hooks
from aiorpc.autograd import gradients, successors
from aiorpc.autograd.passes import Originals, Run, mirrored


def link(parameters: Sequence[torch.Tensor], originals: Originals) -> None:
    for index, parameter in enumerate(parameters):
        adopt = functools.partial(_adopt, originals, index, len(parameters))
        adopt(parameter.requires_grad_())
        successors.follow(parameter, adopt)


def _adopt(originals: Originals, index: int, count: int, parameter: torch.Tensor) -> None:
    hook = functools.partial(_collect, originals, index, count)
    leaf_hooks.add_last_hook(parameter, torch.utils.hooks.unserializable_hook(hook))
    mirrored[parameter], originals.copies[index] = True, weakref.ref(parameter)


def _collect(originals: Originals, index: int, count: int, grad: torch.Tensor | None) -> None:
    if grad is None or originals.are_gone:
        return
    run = Run.current(behind_optimizers=False)
    if run.call is None and not run.pass_.accumulate:
        return  # Where the pass started, `grad` can only be asking for the copy's own.
    originals.check_link()
    if not originals.are_gone:
        grads = run.for_originals.setdefault(originals, [None] * count)
        # A copy, since `.grad` may take this one's memory over, and add to it.
        grads[index] = gradients.add(grads[index], grad.clone())
