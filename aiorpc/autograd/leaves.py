"""The one place where a leaf's gradient is diverted from its `.grad`.

That happens for a leaf that stands for a caller's tensor, for what `grad()` asks for, in a gradient context,
and for a leaf with hooks. Several calls may reach that one, so its hooks wait until the pass is through.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeGuard

import torch
from torch.utils.weak import WeakIdKeyDictionary

from aiorpc import _torch
from aiorpc._torch import ddp, patches
from aiorpc._torch import hooks as leaf_hooks
from aiorpc.autograd.graphs import ANCHOR, Grads, Root, accumulators_under, add, leaves_under
from aiorpc.concurrency.executor import blocking

ByLeaf = dict[Any, torch.Tensor | None]
Engine = Callable[[list[Any] | None], Grads]
"""Runs the nodes. It fills `.grad` or, given tensors, returns their gradients."""

# The parameters of fetched modules, whose gradients go on to their originals.
linked_parameters = WeakIdKeyDictionary()

_lock = threading.Lock()

STOPPED = "the backward pass was cancelled"


class _ThreadState(threading.local):
    run: Any = None  # The run that has started this thread's engine.
    unreached = 0  # The id of the leaf whose accumulator is running, if that has got no gradient.


this_thread = _ThreadState()


class Sum:
    """A leaf's gradient in one pass. It is diverted for as long as a run keeps this."""

    grad: torch.Tensor | None = None
    has_parts = False  # Then nothing else uses the memory of `grad`.

    def __init__(self, leaf: Any, *, is_callers: bool = False, awaits_hooks: bool = False) -> None:
        self.leaf, self.is_callers, self.awaits_hooks = leaf, is_callers, awaits_hooks
        # A reentrant checkpoint's leaves are in no graph until the engine is running.
        self._pins = _torch.pin_accumulators([leaf])
        self.accumulators = accumulators_under(self._pins)
        _watch(self.accumulators)

    def add(self, grad: torch.Tensor | None) -> None:
        with _lock:
            if (total := self.grad) is None or grad is None:
                self.grad = grad if total is None else total
            elif self.has_parts and _is_plain(total) and not (total.requires_grad or grad.requires_grad):
                total.add_(grad.to(total.device))
            else:
                self.grad, self.has_parts = add(total, grad), True

    def take(self) -> torch.Tensor | None:
        with _lock:
            grad, self.grad, self.has_parts = self.grad, None, False
        return grad

    def take_own(self) -> torch.Tensor | None:
        """Takes the gradient, in memory that may be written to."""
        has_parts = self.has_parts
        if (grad := self.take()) is None or has_parts:
            return grad
        grad = grad.detach()
        return grad if _is_spare(grad) else grad.clone()


# By pass and leaf. A callback's run may reach a leaf that another run of the pass is diverting.
_sums: weakref.WeakValueDictionary[tuple[bytes, int], Sum] = weakref.WeakValueDictionary()


class Diverting:
    """The part of a run that decides where its leaves' gradients go."""

    key: bytes  # Of the pass.
    gradients: Gradients | None = None  # Of its context.
    create_graph = False
    is_stopped = False
    sums: dict[int, Sum] = {}  # noqa: RUF012 - It is replaced, never changed.
    for_hooks: tuple[Sum, ...] = ()
    _reads_grad = False

    def check_not_stopped(self) -> None:
        if self.is_stopped:
            raise RuntimeError(STOPPED)

    def divert(self, leaves: Collection[Any], *, are_callers: bool) -> list[Sum]:
        """Returns the sums that these leaves' gradients go to."""
        sums = self.sums = dict(self.sums)
        for leaf in leaves:
            if id(leaf) not in sums:
                sums[id(leaf)] = new = Sum(leaf, is_callers=are_callers)
                with _lock:
                    _sums.setdefault((self.key, id(leaf)), new)
        return [sums[id(leaf)] for leaf in leaves]

    def sum_for(self, leaf_id: int) -> Sum | None:
        return self.sums.get(leaf_id) or _sums.get((self.key, leaf_id))

    def take_for_hooks(self, *, only_linked: bool) -> ByLeaf:
        """Ends the wait of the leaves that have hooks."""
        due = {each: None for each in self.for_hooks if not only_linked or each.leaf in linked_parameters}
        self.for_hooks = tuple(each for each in self.for_hooks if each not in due)
        with _lock:
            for each in due:
                _sums.pop((self.key, id(each.leaf)), None)
        return {each.leaf: grad for each in due if (grad := each.take()) is not None}

    def fill(self, engine: Engine, roots: Sequence[Root], accumulators: list[Any], is_partial: bool) -> None:
        """Runs a pass that adds to `.grad` or a context. If it `is_partial`, hooks wait for the rest."""
        own = [each.leaf for each in self.sums.values() if not each.awaits_hooks] if self.sums else []
        hooked = []
        if is_partial or self.gradients is not None:
            hooked = leaf_hooks.leaves_with_hooks([*roots, *own], accumulators)
        if hooked and is_partial:
            self._put_hooks_off(hooked)
        if self.gradients is not None:
            self._fill_context(self.gradients, engine, roots, accumulators, hooked)
            return
        _watch(accumulators)
        if own and self.may_lock() and _use_grad_attribute(own):
            self._route(self._through_grad(engine, own))
        else:
            engine(None)

    def may_lock(self) -> bool:
        raise NotImplementedError

    def capture(self, engine: Engine, roots: Sequence[Root], accumulators: list[Any], prunes: bool) -> None:
        """Runs a pass of `grad()`. If it `prunes`, only nodes run that lead to a diverted leaf."""
        with _lock:
            wanted = {key[1]: each.leaf for key, each in _sums.items() if key[0] == self.key}
        wanted |= {key: each.leaf for key, each in self.sums.items()}
        for leaf in leaf_hooks.leaves_with_hooks(
            [each.leaf for each in self.sums.values() if each.is_callers], ()
        ):
            guard_hooks(leaf)
        # Asking for these makes the engine run what leads to other processes.
        exits = [] if prunes else [ANCHOR]
        if linked_parameters and not prunes:
            exits += filter(linked_parameters.__contains__, leaves_under(roots, accumulators))
        leaves = list(wanted.values())
        self._route(dict(zip(leaves, engine(leaves + exits), strict=False)))

    def accumulate(self, found: ByLeaf) -> None:
        """Adds gradients where the engine would have put them."""
        if self.gradients is not None:
            self.gradients.absorb(found, self.create_graph)
            return
        for tensor, gradient in found.items():
            if gradient is not None and not tensor.retains_grad:  # Or the engine has added it already.
                tensor.retain_grad()  # As torch does for an input that is no leaf.
                tensor.grad = add_to_leaf(tensor, tensor.grad, gradient)
                _torch.run_post_accumulate_hooks(tensor)

    def _fill_context(
        self, context: Gradients, engine: Engine, roots: Any, accumulators: list[Any], hooked: list[Any]
    ) -> None:
        leaves = [leaf for leaf in leaves_under(roots, accumulators) if leaf is not ANCHOR]
        if replicated := ddp.data_parallel_parameters(leaves):
            _watch(accumulators)
            found = self._route(self._through_grad(engine, list(dict.fromkeys([*leaves, *replicated]))))
        else:
            found = self._route(dict(zip(leaves, engine([*leaves, ANCHOR]), strict=False)))
            # The engine has run none of the hooks that belong to accumulating.
            hooks: Any = {leaf: ([], []) for leaf in hooked if leaf_hooks.has_post_accumulate_hooks(leaf)}
            hooks |= {node.variable: own for node in accumulators if any(own := _users_hooks_of(node))}
            for leaf, (before, after) in hooks.items():
                if (gradient := found.pop(leaf, None)) is not None:
                    context.absorb_through(leaf, gradient, before, after, self.create_graph)
        context.absorb(found, self.create_graph)

    def _through_grad(self, engine: Engine, leaves: list[torch.Tensor]) -> ByLeaf:
        """For DDP and hooks, which work only on `.grad`."""
        self._reads_grad = True
        try:
            with swapped(dict.fromkeys(leaves)) as found:
                engine(None)
        finally:
            self._reads_grad = False
        return found

    def _route(self, found: ByLeaf) -> ByLeaf:
        """Moves the gradients of diverted leaves to their sums, and returns the rest."""
        for leaf in list(found) if self.sums or _sums else ():
            if (total := self.sum_for(id(leaf))) is not None:
                total.add(found.pop(leaf))
        return found

    def _put_hooks_off(self, hooked: list[torch.Tensor]) -> None:
        for leaf in hooked:
            guard_hooks(leaf)
        bound = bound_to_accumulators(accumulators_under(_torch.pin_accumulators(hooked)))
        # The original's hooks are waiting for what such a copy gets.
        bound.update(
            each for each in hooked if each in linked_parameters and leaf_hooks.has_only_copies(each)
        )
        for leaf in hooked:
            if leaf not in bound and id(leaf) not in self.sums:
                new = Sum(leaf, awaits_hooks=True)
                with _lock:
                    total = _sums.setdefault((self.key, id(leaf)), new)
                self.for_hooks += (total,) * total.awaits_hooks


def bound_to_accumulators(accumulators: list[Any]) -> set[torch.Tensor]:
    """The leaves whose gradients cannot wait: an accumulator's hooks, such as DDP's, would run twice."""
    hooked = (node.variable for node in accumulators if any(_users_hooks_of(node)))
    return {*ddp.data_parallel_parameters([node.variable for node in accumulators]), *hooked}


def _use_grad_attribute(leaves: list[torch.Tensor]) -> bool:
    return any(map(leaf_hooks.has_post_accumulate_hooks, leaves)) or bool(
        ddp.data_parallel_parameters(leaves)
    )


def _watch(accumulators: list[Any]) -> None:
    """Call it before the engine runs, since a hook cannot safely be added after."""
    for node in accumulators:
        notes = node.metadata
        if _before_accumulating not in notes and (leaf := node.variable) is not ANCHOR:
            notes[_before_accumulating] = hook = functools.partial(_before_accumulating, id(leaf))
            node.register_prehook(hook)


def _before_accumulating(leaf_id: int, grads: Grads) -> tuple[None] | None:
    run, this_thread.unreached = this_thread.run, leaf_id if grads[0] is None else 0
    if run is None:
        return None
    if run.is_stopped:  # Nothing can interrupt the engine from outside.
        run.check_not_stopped()
    total = run.sum_for(leaf_id) if run.sums or _sums else None
    if total is None or (run._reads_grad and not total.awaits_hooks):
        return None
    total.add(grads[0])
    return (None,)


def _is_watched(node: Any) -> bool:
    return node is not None and _before_accumulating in node.metadata


def _users_hooks_of(accumulator: Any) -> tuple[list[Any], list[Any]]:
    before, after = _torch.node_hooks(accumulator)
    ours = accumulator.metadata.get(_before_accumulating)
    return [hook for hook in before if hook is not ours], after


def guard_hooks(leaf: torch.Tensor) -> None:
    """Keeps from the leaf's hooks what one process would not show them: a part of a gradient, or None."""
    leaf_hooks.skip_when(leaf, functools.partial(_skips_hook, id(leaf)))


def guard_unused(accumulator: Any) -> None:
    """For a leaf that gets None from a call, where one process would not come to it at all."""
    guard_hooks(accumulator.variable)
    if leaf_hooks.has_post_accumulate_hooks(accumulator.variable):
        _watch([accumulator])


def _skips_hook(leaf_id: int, is_copied: bool, comes_after: bool) -> bool:
    """A gradient that goes back to the caller will meet the originals of the copied hooks."""
    if comes_after and this_thread.unreached == leaf_id and _is_watched(_torch.running_node()):
        return True
    total = None if this_thread.run is None else this_thread.run.sum_for(leaf_id)
    return total is not None and (total.awaits_hooks or (is_copied and total.is_callers))


_leaf_locks = WeakIdKeyDictionary()


@contextlib.contextmanager
def swapped(grads: ByLeaf) -> Iterator[ByLeaf]:
    """For the block, these are the leaves' `.grad`. After it, the dict has what they have become."""
    with contextlib.ExitStack() as stack:
        for leaf in sorted(grads, key=id):
            with _lock:
                lock = _leaf_locks.setdefault(leaf, threading.RLock())
            if not lock.acquire(blocking=False):
                with blocking():
                    lock.acquire()
            stack.callback(lock.release)
        swap(grads)
        try:
            yield grads
        finally:
            swap(grads)


def swap(grads: ByLeaf) -> None:
    for leaf, gradient in grads.items():
        grads[leaf], leaf.grad = leaf.grad, gradient


class Gradients:
    """This process's share of a gradient context: a sum for each leaf."""

    was_read = False  # By the user.
    awaits_step = False  # Since a plain `backward()`, whose author may expect the gradients in `.grad`.

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._sums: dict[torch.Tensor, torch.Tensor] = {}

    def absorb(self, found: ByLeaf, keeps_history: bool = False) -> None:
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

    def absorb_through(
        self, leaf: torch.Tensor, grad: torch.Tensor, before: list[Any], after: list[Any], keeps_history: bool
    ) -> None:
        """Runs the leaf's hooks, and those `before` and `after` its accumulator, as that would."""
        grads = (grad,)
        for hook in before:
            grads = hook(grads) or grads
        self.absorb({leaf: grads[0]}, keeps_history)
        if leaf_hooks.has_post_accumulate_hooks(leaf):
            with swapped({leaf: self.take(leaf)}) as left:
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


_followers = WeakIdKeyDictionary()


def follow_replacements(parameter: torch.Tensor, adopt: Callable[[torch.Tensor], None]) -> None:
    """`adopt` gets each parameter that `Module.to` puts in this one's place. It must not keep this alive.

    Between most devices `to` keeps the object and swaps its data, but not between all.
    """
    patches.wrap_conversions(_on_replaced)
    _followers[parameter] = adopt


def _on_replaced(old: torch.Tensor, new: torch.Tensor) -> None:
    if (adopt := _followers.get(old)) is not None and new.requires_grad:
        _followers[new] = adopt
        adopt(new)
