"""Gradients across calls.

A call is a node in the caller's ordinary graph, and its backward is another request. `caller` and `nodes`
are the caller's half, `callee` and `graph` the callee's, `deposits` what happens behind an RRef, and `passes`
the state of one backward pass. Only `context` is public here; `backward` and `grad` are exported by `aiorpc`.
"""

from aiorpc.autograd.contexts import Context, context

__all__ = ["Context", "context"]
