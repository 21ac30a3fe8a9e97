"""Gradients across calls. A call is a node in the caller's graph, and its backward is another request.

Only `context` is public here, and `aiorpc` exports `backward` and `grad`. The other names are all that `nn`
and `optim` may use.
"""

# ruff: noqa: I001

# The two ends of a computation that is no plain call, such as a stage's or a replica's.
from aiorpc.autograd.caller import RemoteOp as RemoteOp
from aiorpc.autograd.recording import Graph as Graph, record as record
from aiorpc.autograd.roots import BackwardPass as BackwardPass, backward_through as backward_through
from aiorpc.autograd.held import HeldGradients as HeldGradients
from aiorpc.autograd.passes import Pass as Pass, Returned as Returned, Run as Run, give_up as give_up
from aiorpc.autograd.graphs import Grads as Grads, add as add, leaves_under as leaves_under

# Changing parameters, and their gradients, while other trainers go on.
from aiorpc.autograd.contexts import (
    before_updates as before_updates,
    preserve as preserve,
    updating as updating,
)
from aiorpc.autograd.isolation import add_updater as add_updater, forward as forward
from aiorpc.autograd.leaves import STOPPED as STOPPED, add_to_leaf as add_to_leaf

# The log of random numbers of the activation checkpoint that this code runs in.
from aiorpc.autograd.checkpoint import current_checkpoint as current_checkpoint

# What the passes of a step start from.
from aiorpc.autograd.losses import Losses as Losses, listing_losses as listing_losses
from aiorpc.autograd.losses import note_losses as note_losses

# Gradient contexts.
from aiorpc.autograd.contexts import holds_of as holds_of, native_id as native_id
from aiorpc.autograd.roots import Context, context, id_of_context as id_of_context

__all__ = ["Context", "context"]
