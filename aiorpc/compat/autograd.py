"""`torch.distributed.autograd`."""

from __future__ import annotations

import contextlib
import itertools
import secrets
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

import aiorpc
from aiorpc.compat import _core, agent, calls
from aiorpc.compat.agent import UNSET_TIMEOUT

__all__ = ["backward", "context", "get_gradients", "is_available"]

# As in torch, the top of an id is the rank that opened the context. A restarted worker counts from elsewhere.
_RANK_SHIFT = 48
_numbers = itertools.count(1 + secrets.randbits(_RANK_SHIFT - 1))


# Each value is called once with its key before a context opens: the next one, or the first beside another.
on_next_context: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = weakref.WeakKeyDictionary()
on_overlap: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = weakref.WeakKeyDictionary()


def is_available() -> bool:
    return True


class context:
    """Calls inside the block are recorded for `backward`. Entering gives the context's id."""

    def __enter__(self) -> int:
        if _core.ambient_context.get():
            raise RuntimeError("this thread is already inside an autograd context")
        self._context = _core.new_context(agent.current().me.id << _RANK_SHIFT | next(_numbers))
        self._context.__enter__()
        try:
            _call_once(on_next_context)
            if _core.has_several_open():
                _call_once(on_overlap)
        except BaseException:
            self.__exit__()
            raise
        return self._context.id

    def __exit__(self, *_: object) -> None:
        self._context.__exit__()


def _call_once(listeners: weakref.WeakKeyDictionary[Any, Callable[[Any], None]]) -> None:
    for key, listener in list(listeners.items()) if listeners else ():
        listener(key)
        listeners.pop(key, None)  # Only now, so that no other thread's context gets ahead of it.


def backward(context_id: int, roots: Sequence[torch.Tensor], retain_graph: bool = False) -> None:
    """Runs a backward pass from the scalars `roots`, through all workers, into the context."""
    if not isinstance(roots, Sequence) or not all(isinstance(root, torch.Tensor) for root in roots):
        raise TypeError(f"roots is a list of tensors, not {roots!r:.80}")
    check_open(context_id)
    if not roots:
        raise RuntimeError("backward() needs at least one root")
    for index, root in enumerate(roots):
        if root.numel() != 1:
            raise RuntimeError(f"root {index} is not a scalar: its shape is {tuple(root.shape)}")
        if root.grad_fn is None:
            raise RuntimeError(f"root {index} is not computed from anything that requires gradients")
    if _is_ours(context_id):
        _core.backward(context_id, list(roots), retain_graph)
        return
    with _core.visiting(context_id) as kept:
        _core.backward(context_id, list(roots), retain_graph)
    # The gradients have to last until the context ends, and only its opener knows when that is.
    keeper = aiorpc.RRef(kept)
    calls.start(
        context_id >> _RANK_SHIFT, UNSET_TIMEOUT, "run", _core.keep_until_closed, context_id, keeper
    ).wait()


def get_gradients(context_id: int) -> dict[torch.Tensor, torch.Tensor]:
    """The context's gradients for this worker's leaves."""
    check_open(context_id)
    return _core.gradients_of(context_id)


def _is_ours(context_id: int) -> bool:
    return context_id >> _RANK_SHIFT == agent.current().me.id


def check_open(context_id: int) -> None:
    if type(context_id) is not int:
        raise TypeError(f"a context's id is an int, not {type(context_id).__name__}")
    if _is_ours(context_id):
        is_open = _core.is_open_here(context_id)
    elif context_id == _core.ambient_context.get() != 0:
        is_open = True
    else:
        opener = context_id >> _RANK_SHIFT
        is_open = (
            opener >= 0 and calls.start(opener, UNSET_TIMEOUT, "run", _core.is_open_here, context_id).wait()
        )
    if not is_open:
        raise RuntimeError(f"there is no open autograd context with id {context_id}")


@contextlib.contextmanager
def inside(context_id: int) -> Iterator[None]:
    check_open(context_id)
    entered = _core.ambient_context.set(context_id)
    try:
        yield
    finally:
        _core.ambient_context.reset(entered)
