"""The tables in which torch keeps the hooks of leaves and nodes."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

import torch

_LAST_HOOK = -1


class _WithTail(OrderedDict[int, Any]):
    """A table that ends with the last hook, and then those that have been copied."""

    copied: tuple[int, ...] = ()

    def __setitem__(self, key: int, hook: Any) -> None:
        super().__setitem__(key, hook)
        for each in (_LAST_HOOK, *self.copied):
            # torch reads the plain dict, whose order `move_to_end` does not change.
            super().__setitem__(each, self.pop(each))


def add_last_hook(leaf: torch.Tensor, hook: Callable[[Any], None]) -> None:
    """Gives a leaf without hooks one that runs after any that it gets later."""
    leaf._backward_hooks = _WithTail({_LAST_HOOK: hook})


def leaves_with_hooks(roots: Iterable[Any], accumulators: Iterable[Any]) -> list[torch.Tensor]:
    """The leaves, of these accumulators or among the roots, that a user has given a hook."""
    found: dict[torch.Tensor, None] = {}
    for each in (*roots, *accumulators):
        leaf = each if isinstance(each, torch.Tensor) else getattr(each, "variable", None)
        if leaf is not None and leaf.is_leaf:
            before = leaf._backward_hooks
            if leaf._post_accumulate_grad_hooks or (before and len(before) > (_LAST_HOOK in before)):
                found[leaf] = None
    return list(found)


def has_only_copies(leaf: torch.Tensor) -> bool:
    """Whether all its hooks have come from its original."""
    return all({*table} <= {_LAST_HOOK, *getattr(table, "copied", ())} for table in tables_of(leaf) if table)


def has_post_accumulate_hooks(leaf: torch.Tensor) -> bool:
    return bool(leaf._post_accumulate_grad_hooks)


def is_users_function(node: Any) -> bool:
    """Whether it is the node of an `autograd.Function` that is not aiorpc's."""
    return hasattr(node, "_forward_cls") and not node._forward_cls.__module__.startswith("aiorpc.")


class _Skippable:
    def __init__(self, hook: Callable[[Any], Any], skips: Callable[[], bool], takes_leaf: bool) -> None:
        functools.update_wrapper(self, hook)  # With its marks.
        self.hook, self._skips, self._takes_leaf = hook, skips, takes_leaf

    def __call__(self, tensor: Any) -> Any:
        grad = tensor.grad if self._takes_leaf else tensor
        # The hooks of `register_multi_grad_hook` count their calls.
        is_unused = grad is None and self.__module__ != torch.autograd.graph.__name__
        return None if is_unused or self._skips() else self.hook(tensor)


def skip_when(leaf: torch.Tensor, skips: Callable[[bool, bool], bool]) -> None:
    """Makes the leaf's present hooks do nothing while `skips(is_copied, comes_after)`, and for None.

    They keep their order and their handles. A hook keeps the first `skips` that it is given.
    """
    for takes_leaf, table in enumerate(tables_of(leaf)):
        for key, hook in list(table.items()) if table else ():
            if type(hook) is not _Skippable and key in table:
                own = functools.partial(skips, key in getattr(table, "copied", ()), bool(takes_leaf))
                OrderedDict.__setitem__(table, key, _Skippable(hook, own, bool(takes_leaf)))


def tables_of(leaf: torch.Tensor) -> list[Any]:
    """The tables of a leaf's hooks before accumulation, and after. An empty one may be None."""
    return [leaf._backward_hooks, leaf._post_accumulate_grad_hooks]


def unwrap(hook: Any) -> Any:
    return hook.hook if type(hook) is _Skippable else hook


def give_copies(leaf: Any, tables: list[Any], can_run: Callable[[Any], bool]) -> None:
    """Gives the copy of a leaf the hooks of its original.

    Those of a linked copy come after its last hook, since what that collects will meet the originals.
    """
    own, after = tables_of(leaf)
    if not leaf.is_leaf or after or (own and len(own) > (_LAST_HOOK in own)):
        return
    if own:
        tables = [OrderedDict(item for item in (each or {}).items() if can_run(item[1])) for each in tables]
        for key, hook in tables[0].items():
            own.copied += (key,)
            own[key] = hook
        tables[0] = None
    for name, table in zip(("_backward_hooks", "_post_accumulate_grad_hooks"), tables, strict=True):
        if table:
            table.copied = frozenset(table)
            setattr(leaf, name, table)


def run_copies(leaf: torch.Tensor, grad: torch.Tensor) -> torch.Tensor:
    """Passes a gradient through the hooks of `register_hook` that have come from the original."""
    table: Any = leaf._backward_hooks
    for key in sorted(table.keys() & getattr(table, "copied", ())) if table else ():
        if (changed := unwrap(table[key])(grad)) is not None:
            grad = changed
    return grad
