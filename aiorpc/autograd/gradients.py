"""Gradients that are kept apart from `.grad`, and how a pass is steered into them."""

from __future__ import annotations

import contextlib
import contextvars
import operator
import threading
import types
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeGuard

import torch
from torch.autograd.graph import GradientEdge
from torch.utils.weak import WeakIdKeyDictionary

from aiorpc import _torch
from aiorpc._torch import hooks as leaf_hooks
from aiorpc.concurrency.executor import blocking

Root = torch.Tensor | GradientEdge
Hooks = dict[torch.Tensor, tuple[list[Any], list[Any]]]  # Before and after each leaf's accumulator node.

# The id of the gradient context that this task or handler runs in, or 0.
ambient_context: contextvars.ContextVar[int] = contextvars.ContextVar("aiorpc.context", default=0)


# The ids from here on are those of `aiorpc.autograd.context()`. In compat's, torch's rules hold.
FIRST_NATIVE_CONTEXT = 1 << 62


class Gradients:
    """A sum of gradients for each leaf."""

    was_read = False  # By the user.
    awaits_step = False  # Since a plain `backward()`, whose author may expect the gradients in `.grad`.

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._sums: dict[torch.Tensor, torch.Tensor] = {}

    def absorb(self, found: dict[torch.Tensor, torch.Tensor | None], keeps_history: bool = False) -> None:
        """Adds and empties `found`. A gradient whose memory has no other user is kept without a copy."""
        aliases = {
            leaf: gradient.clone() if keeps_history else gradient.detach()
            for leaf, gradient in found.items()
            if gradient is not None
        }
        found.clear()
        for leaf, alias in aliases.items():
            with self._lock:
                earlier = self._sums.get(leaf)
                # The engine may hand one tensor to several leaves.
                is_spare = earlier is None and _is_spare(alias)
                self._sums[leaf] = add_to_leaf(leaf, earlier, alias, may_keep=is_spare)

    def absorb_through(self, hooks: Hooks, found: dict[torch.Tensor, Any], keeps_history: bool) -> None:
        """Takes the leaves that have `hooks` out of `found`, and runs those as their accumulators would."""
        for leaf, (before, after) in hooks.items():
            if (gradient := found.pop(leaf, None)) is None:
                continue
            grads = (gradient,)
            for hook in before:
                grads = hook(grads) or grads
            self.absorb({leaf: grads[0]}, keeps_history)
            if leaf_hooks.has_post_accumulate_hooks(leaf):
                with diverted([leaf]) as left:
                    leaf.grad = self.take(leaf)
                    _torch.run_post_accumulate_hooks(leaf)
                self.set(leaf, left[leaf])
            for hook in after:
                hook((), grads)

    def get(self, leaf: torch.Tensor) -> torch.Tensor | None:
        return self._sums.get(leaf)

    def take(self, leaf: torch.Tensor) -> torch.Tensor | None:
        with self._lock:
            return self._sums.pop(leaf, None)

    def set(self, leaf: torch.Tensor, gradient: torch.Tensor | None) -> None:
        with self._lock:
            if gradient is None:
                self._sums.pop(leaf, None)
            else:
                self._sums[leaf] = gradient

    def to_dict(self) -> dict[torch.Tensor, torch.Tensor]:
        with self._lock:
            return dict(self._sums)


def _is_spare(tensor: torch.Tensor) -> bool:
    if type(tensor) is not torch.Tensor or tensor.layout is not torch.strided or not tensor.is_contiguous():
        return False
    if _torch.is_lazy_zero(tensor):  # It cannot be written to.
        return False
    storage = tensor.untyped_storage()
    # One that cannot be resized is somebody else's memory, such as NumPy's.
    return storage.resizable() and storage.nbytes() == tensor.nbytes and _torch.has_one_user(storage)


def add(one: torch.Tensor | None, other: torch.Tensor | None) -> Any:
    if one is None or other is None:
        return other if one is None else one
    other = other.to(one.device)
    return other + one if one.layout is not torch.strided else one + other


def add_to_leaf(
    leaf: Root, earlier: torch.Tensor | None, gradient: torch.Tensor, *, may_keep: bool = False
) -> torch.Tensor:
    """The sum to store for a leaf. It has the leaf's strides, as `.grad` has: fused optimizers count on that.

    Unless it `may_keep` the gradient itself, the sum has memory of its own.
    """
    total = add(earlier, gradient)
    if _is_plain(leaf) and _is_plain(total) and total.stride() != leaf.stride():
        return torch.empty_like(leaf, dtype=total.dtype).copy_(total)
    return total.clone() if total is gradient and not may_keep else total


def _is_plain(tensor: Root) -> TypeGuard[torch.Tensor]:
    return isinstance(tensor, torch.Tensor) and tensor.layout is torch.strided and not tensor.is_nested


def moved(grads: Sequence[torch.Tensor | None], devices: Sequence[torch.device]) -> list[Any]:
    """Each gradient on the device of its tensor, whichever it arrived on."""
    arrived = list(grads)
    for index, (grad, device) in enumerate(zip(grads, devices, strict=True)):
        if grad is not None and grad.device != device:
            arrived[index] = grad.to(device)
    return arrived


def are_all_none(grads: Sequence[torch.Tensor | None]) -> bool:
    return {types.NoneType}.issuperset(map(type, grads))


_of_context: weakref.WeakValueDictionary[int, Gradients] = weakref.WeakValueDictionary()
_lock = threading.Lock()


def of_context(context_id: int) -> Gradients:
    """This process's share of a context. It lives while someone keeps it."""
    with _lock:
        gradients = _of_context.get(context_id)
        if gradients is None:
            gradients = _of_context[context_id] = Gradients()
        return gradients


def of_native_context() -> Gradients | None:
    """This process's share of the one that this task or handler runs in."""
    context_id = ambient_context.get()
    return _of_context.get(context_id) if context_id >= FIRST_NATIVE_CONTEXT else None


node_of_edge = operator.itemgetter(0)


def nodes_of(roots: Sequence[Root]) -> list[Any]:
    return [root.grad_fn if isinstance(root, torch.Tensor) else root.node for root in roots]


def nodes_under(roots: Sequence[Root]) -> list[Any]:
    pending = nodes_of(roots)
    seen: dict[Any, None] = {None: None}
    while pending:
        node = pending.pop()
        if node not in seen:
            seen[node] = None
            pending += map(node_of_edge, node.next_functions)
    return list(seen)[1:]


def nodes_above(roots: Sequence[Root], is_goal: Callable[[Any], bool]) -> set[Any]:
    """The nodes under `roots` that have a goal under them."""
    users, pending, found = defaultdict(list), [], set()
    for node in nodes_under(roots):
        if is_goal(node):
            pending.append(node)
        for source, _ in node.next_functions:
            users[source].append(node)
    while pending:
        new = users.pop(pending.pop(), [])
        found.update(new)
        pending += new
    return found


def nodes_leading_to(roots: Sequence[Root], wanted: Sequence[Root]) -> set[Any]:
    """Those that `torch.autograd.grad` runs."""
    nodes, leaves = set(nodes_of(wanted)), {each for each in wanted if isinstance(each, torch.Tensor)}
    return nodes_above(roots, lambda node: node in nodes or getattr(node, "variable", None) in leaves)


def accumulators_under(roots: Sequence[Root]) -> list[Any]:
    return [node for node in nodes_under(roots) if hasattr(node, "variable")]


def hooks_of(hooked: list[torch.Tensor], accumulators: list[Any], but_for: Sequence[torch.Tensor]) -> Hooks:
    """Of the leaves that are `hooked` themselves, or whose accumulators are."""
    found: Hooks = {leaf: ([], []) for leaf in hooked if leaf_hooks.has_post_accumulate_hooks(leaf)}
    found |= {node.variable: hooks for node in accumulators if any(hooks := _torch.node_hooks(node))}
    for leaf in but_for:
        found.pop(leaf, None)
    return found


def leaves_of(roots: Sequence[Root], accumulators: list[Any]) -> list[torch.Tensor]:
    leaves = [root for root in roots if isinstance(root, torch.Tensor) and root.grad_fn is None]
    leaves += [node.variable for node in accumulators]
    return list(dict.fromkeys(leaves))


def leaves_under(roots: Sequence[Root]) -> list[torch.Tensor]:
    return leaves_of(roots, accumulators_under(roots))


@contextlib.contextmanager
def diverted(leaves: Sequence[torch.Tensor]) -> Iterator[dict[torch.Tensor, torch.Tensor | None]]:
    """What the block adds to the leaves' `.grad` ends up in the dict, and `.grad` is as it was."""
    caught: dict[torch.Tensor, torch.Tensor | None] = {}
    with contextlib.ExitStack() as stack:
        for leaf in sorted(leaves, key=id):
            with _lock:
                lock = _leaf_locks.setdefault(leaf, threading.RLock())
            if not lock.acquire(blocking=False):
                with blocking():
                    lock.acquire()
            stack.callback(lock.release)
        before = [leaf.grad for leaf in leaves]
        for leaf in leaves:
            leaf.grad = None
        try:
            yield caught
        finally:
            for leaf, gradient in zip(leaves, before, strict=True):
                caught[leaf], leaf.grad = leaf.grad, gradient


_leaf_locks = WeakIdKeyDictionary()
