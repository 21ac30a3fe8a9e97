"""Finds what has changed in some objects, so that their copies in another process can be changed alike.

The two sides name an object by its path from a root: attributes by name, and items by position.
"""

from __future__ import annotations

import functools
import logging
import operator
import pickle
import types
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import cloudpickle
import numpy as np
import torch

from aiorpc._torch.modules import HOOK_ATTRIBUTES
from aiorpc.containers import ATOMS
from aiorpc.lowlevel import Ref

T = TypeVar("T")
Path = tuple[int | str, ...]

PLACE = "_aiorpc_place"  # The attribute in which a module notes where it runs.
STAYS_AT_HOME = HOOK_ATTRIBUTES | {PLACE, "forward"}  # Of a module's attributes.

_CONSTANTS = ATOMS | {torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size}
_CONTAINERS = (tuple, list, dict, set, deque, bytearray)
_NOT_DATA = (
    *(type, types.ModuleType, types.FunctionType, types.MethodType, types.BuiltinFunctionType),
    *(functools.partial, weakref.ref, logging.Logger, Ref),
)


def cached_by_class(function: Callable[[Any], T]) -> Callable[[type], T]:
    return functools.lru_cache(maxsize=1024)(function)


class Change(NamedTuple):
    target: Any
    content: Any  # A container's items, a tensor's values or an opaque object's pickle. None if unchanged.
    attributes: dict[str, Any]
    removed: list[str]

    def apply(self) -> None:
        target, content = self.target, self.content
        if content is None:
            pass
        elif isinstance(target, torch.Tensor):
            overwrite(target, content)
        elif isinstance(target, _CONTAINERS):
            _refill(target, content)
        else:
            _restore(target, pickle.loads(content))
        slots = _slots_of(type(target))
        for name, value in self.attributes.items():
            slots[name].__set__(target, value) if name in slots else vars(target).update({name: value})
        for name in self.removed:
            slots[name].__delete__(target) if name in slots else vars(target).pop(name, None)


class _Node:
    """An object as it was. This kind is not looked into."""

    __slots__ = ("parent", "step", "target")
    members: dict[int | str, Any] = {}  # noqa: RUF012

    def __init__(self, target: Any, parent: _Node | None, step: int | str) -> None:
        self.target, self.parent, self.step = target, parent, step

    def change(self) -> Change | None:
        return None


class _Holder(_Node):
    """A container, an object with attributes, or both."""

    __slots__ = ("attributes", "items", "members", "seen")

    def __init__(self, target: Any, parent: _Node | None, step: int | str) -> None:
        self.target, self.parent, self.step = target, parent, step
        self.items, self.attributes = _items_of(target), _attributes_of(target)
        self.members = self.attributes.copy()  # type: ignore[assignment]
        if self.items and not isinstance(target, set):  # Its order differs between processes.
            self.members.update(enumerate(self.items))
        self.seen = vars(target).copy() if isinstance(target, torch.nn.Module) else self.attributes

    def change(self) -> Change | None:
        items, now, before = _items_of(self.target), _attributes_of(self.target), self.attributes
        has_same_items = _are_same(items, self.items)
        changed = {name: value for name, value in now.items() if before.get(name, self) is not value}
        removed = [name for name in before if name not in now]
        if has_same_items and not changed and not removed:
            return None
        return Change(self.target, None if has_same_items else items, changed, removed)

    def views(self) -> Iterable[tuple[Collection[Any], Collection[Any]]]:
        """Live collections of all that it holds, each with what it showed."""
        target, middle = self.target, len(self.items) // 2
        if isinstance(target, dict):
            yield from ((target.keys(), self.items[:middle]), (target.values(), self.items[middle:]))
        elif isinstance(target, _CONTAINERS) and not isinstance(target, tuple):
            yield target, self.items
        if hasattr(target, "__dict__"):
            yield vars(target).values(), self.seen.values()


class _Values(_Node):
    """A tensor. Its version is not enough: writes through `.data`, and batch norm's, leave that alone."""

    __slots__ = ("history", "values")

    def __init__(self, target: Any, parent: _Node | None, step: int | str) -> None:
        super().__init__(target, parent, step)
        self.history, self.values = target.grad_fn, target.detach().clone()

    def change(self) -> Change | None:
        tensor = self.target
        # A view's `grad_fn` is made anew when its base changes.
        if tensor.grad_fn is not self.history and tensor.requires_grad:
            return Change(tensor, tensor.view_as(tensor), {}, [])
        return None if are_equal(tensor, self.values) else Change(tensor, tensor.detach(), {}, [])


class _Opaque(_Node):
    """An object that only its pickle describes, such as an array or a random generator."""

    __slots__ = ("pickled",)

    def __init__(self, target: Any, parent: _Node | None, step: int | str) -> None:
        super().__init__(target, parent, step)
        self.pickled = cloudpickle.dumps(target)

    def change(self) -> Change | None:
        now = cloudpickle.dumps(self.target)
        return None if now == self.pickled else Change(self.target, now, {}, [])


class Snapshot:
    def __init__(self, roots: Sequence[Any], is_exempt: Callable[[Any], bool]) -> None:
        """The tensors and modules that are exempt, and are no roots, are not looked into."""
        nodes = [_Holder(root, None, index) for index, root in enumerate(roots)]
        self._nodes: dict[int, _Node] = {id(node.target): node for node in nodes}
        pending: list[_Node] = list(nodes)
        for node in pending:
            for step, member in node.members.items():
                if type(member) not in _CONSTANTS and id(member) not in self._nodes:
                    kind = _node_for(type(member))
                    if issubclass(type(member), torch.Tensor | torch.nn.Module) and is_exempt(member):
                        kind = _Node
                    pending.append(self._nodes.setdefault(id(member), kind(member, node, step)))

    @staticmethod
    def of_roots(roots: Sequence[Any]) -> Snapshot:
        """One that only names them."""
        snapshot = Snapshot((), bool)
        snapshot._nodes = {id(root): _Node(root, None, index) for index, root in enumerate(roots)}
        return snapshot

    def path_of(self, target: Any) -> Path | None:
        if (node := self._nodes.get(id(target))) is None:
            return None
        steps = []
        while node is not None:
            steps.append(node.step)
            node = node.parent
        return tuple(reversed(steps))

    def changes(self) -> list[Change]:
        return [change for node in self._nodes.values() if (change := node.change()) is not None]

    def objects_under(self, roots: Iterable[Any]) -> list[Any]:
        return [node.target for node in self._nodes_under(roots)]

    def watch(self, root: Any) -> Callable[[], bool]:
        """A quick test of whether anything under `root` may have changed."""
        nodes = self._nodes_under([root])
        slow = [node for node in nodes if type(node) in (_Values, _Opaque) or _slots_of(type(node.target))]
        pairs = [
            pair for node in nodes if type(node) is _Holder and node not in slow for pair in node.views()
        ]
        views, sizes = [view for view, _ in pairs], [len(shown) for _, shown in pairs]
        before = [each for _, shown in pairs for each in shown]
        return lambda: (
            list(map(len, views)) != sizes
            or any(map(operator.is_not, chain.from_iterable(views), before))
            or any(node.change() is not None for node in slow)
        )

    def _nodes_under(self, roots: Iterable[Any]) -> list[_Node]:
        found = {id(root): self._nodes[id(root)] for root in roots}
        pending = list(found.values())
        for node in pending:
            for key in map(id, node.members.values()):
                if key in self._nodes and key not in found:
                    pending.append(found.setdefault(key, self._nodes[key]))
        return pending


def follow(roots: Sequence[Any], path: Path) -> Any:
    target: Any = roots
    for step in path:
        if isinstance(step, str):
            slot = _slots_of(type(target)).get(step)
            target = vars(target)[step] if slot is None else slot.__get__(target)
        else:
            target = (target if type(target) in (list, tuple) else _items_of(target))[step]
    return target


def are_equal(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    if tensor.is_nested:
        return all(map(are_equal, tensor.detach().unbind(), other.unbind()))
    if tensor.layout is not torch.strided:
        return are_equal(tensor.detach().to_dense(), other.to_dense())
    if (tensor.shape, tensor.dtype, tensor.device) != (other.shape, other.dtype, other.device):
        return False
    return torch.equal(tensor, other) or bool(((tensor == other) | tensor.isnan() & other.isnan()).all())


@cached_by_class
def _node_for(kind: Any) -> type[_Node]:
    if issubclass(kind, torch.Tensor):
        return _Values
    if issubclass(kind, _NOT_DATA):
        return _Node
    has_own_pickle = (
        kind.__reduce_ex__ is not object.__reduce_ex__ or kind.__reduce__ is not object.__reduce__
    )
    if issubclass(kind, (*_CONTAINERS, torch.nn.Module, types.SimpleNamespace)) or not has_own_pickle:
        return _Holder
    return _Opaque if kind.__hash__ in (None, object.__hash__) else _Node  # What hashes by value is constant.


@cached_by_class
def _slots_of(kind: Any) -> dict[str, Any]:
    members = (each for base in kind.__mro__ if vars(base).get("__slots__") for each in vars(base).items())
    return {name: member for name, member in members if type(member) is types.MemberDescriptorType}


def _items_of(target: Any) -> list[Any]:
    """A dict's keys, and then its values."""
    if isinstance(target, dict):
        return [*target.keys(), *target.values()]
    return list(target) if isinstance(target, _CONTAINERS) else []


def _attributes_of(target: Any) -> dict[str, Any]:
    attributes = getattr(target, "__dict__", None)
    if isinstance(target, torch.nn.Module):
        return {name: value for name, value in vars(target).items() if name not in STAYS_AT_HOME}
    slots = {name: getattr(target, name) for name in _slots_of(type(target)) if hasattr(target, name)}
    return attributes | slots if attributes else slots


def _are_same(items: list[Any], others: list[Any]) -> bool:
    return len(items) == len(others) and all(map(operator.is_, items, others))


def _refill(container: Any, items: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items, items[len(items) // 2 :], strict=False):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(items)


def overwrite(tensor: torch.Tensor, values: torch.Tensor) -> None:
    if values.requires_grad:
        if values.shape != tensor.shape:
            raise TypeError("a module on a worker reshaped, in place, an argument that needs gradients")
        tensor.copy_(values)
    elif (values.shape, values.dtype) == (tensor.shape, tensor.dtype):
        tensor.detach().copy_(values)
    else:
        tensor.data = values.to(tensor.device)


def _restore(target: Any, like: Any) -> None:
    if isinstance(target, np.ndarray) and target.shape == like.shape:
        target[...] = like
    elif isinstance(target, np.random.Generator):
        target.bit_generator.state = like.bit_generator.state
    elif hasattr(target, "__setstate__"):
        target.__setstate__(like.__reduce_ex__(4)[2])
    elif getattr(like, "__dict__", None):
        vars(target).update(vars(like))
    else:
        raise TypeError(
            f"a {type(target).__name__} was changed in place, and its copy in the other process cannot be; "
            "return the new value instead"
        )
