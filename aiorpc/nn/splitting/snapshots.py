"""Finds what has changed in some objects, so that their copies in another process can be changed alike.

The two sides name an object by its path from a root: fields by name, and items by position.
"""

from __future__ import annotations

import functools
import io
import logging
import operator
import pickle
import types
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import cloudpickle
import torch

from aiorpc.codec import definitions
from aiorpc.lowlevel import Ref
from aiorpc.nn.packets import attributes_on
from aiorpc.nn.splitting import contents
from aiorpc.nn.splitting.contents import CONTAINERS, fields_of, items_of
from aiorpc.nn.splitting.outputs import Output
from aiorpc.utils.objects import ABSENT, ATOMS, cached_by_class, slots_of

Path = tuple[int | str, ...]

_CONSTANTS = ATOMS | {torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size, Output}
_NOT_DATA = (
    types.ModuleType,
    types.GetSetDescriptorType,
    definitions.CACHED,
    weakref.ref,
    logging.Logger,
    Ref,
)
_CALLABLES = (types.FunctionType, types.MethodType, types.BuiltinMethodType)


class Change(NamedTuple):
    target: Any
    content: Any  # A container's items, a tensor's values or an opaque object's pickle. None if unchanged.
    fields: dict[str, Any]
    removed: list[str]

    def apply(self) -> None:
        target, content = self.target, self.content
        if content is None:
            pass
        elif isinstance(target, torch.Tensor):
            contents.overwrite(target, content)
        elif isinstance(target, CONTAINERS):
            contents.refill(target, content)
        else:
            contents.restore(target, pickle.loads(content))
        for name, value in (self.fields | dict.fromkeys(self.removed, ABSENT)).items():
            contents.set_field(target, name, value)


class _Node:
    """An object as it was. This kind is not looked into."""

    __slots__ = ("holders", "parent", "step", "target")
    members: dict[int | str, Any] = {}  # noqa: RUF012

    def __init__(self, target: Any, parent: _Node | None, step: int | str) -> None:
        self.target, self.parent, self.step, self.holders = target, parent, step, 1
        self.look()

    def look(self) -> None:
        pass

    def change(self) -> Change | None:
        return None

    def undoing(self) -> Change | None:
        return None

    def find_step(self) -> bool:
        """Whether its parent still holds it."""
        members = self.parent.members if self.parent else {}
        if members.get(self.step) is not self.target:
            self.step = next((step for step, member in members.items() if member is self.target), self.step)
        return members.get(self.step) is self.target


class _Holder(_Node):
    """A container, an object with fields, or both."""

    __slots__ = ("fields", "items", "members", "seen")

    def look(self) -> None:
        target = self.target
        self.items, self.fields = items_of(target), fields_of(target)
        self.members = self.fields.copy()  # type: ignore[assignment]
        if self.items and not isinstance(target, set):  # Its order differs between processes.
            self.members.update(enumerate(self.items))
        self.seen = vars(target).copy() if isinstance(target, torch.nn.Module) else self.fields

    def change(self) -> Change | None:
        return self._between(self.items, self.fields, items_of(self.target), fields_of(self.target))

    def undoing(self) -> Change | None:
        return self._between(items_of(self.target), fields_of(self.target), self.items, self.fields)

    def _between(
        self, old_items: list[Any], old: dict[str, Any], items: list[Any], new: dict[str, Any]
    ) -> Change | None:
        has_same_items = len(items) == len(old_items) and all(map(operator.is_, items, old_items))
        changed, removed = _differences(old, new)
        if has_same_items and not changed and not removed:
            return None
        return Change(self.target, None if has_same_items else items, changed, removed)

    def has_views(self) -> bool:
        return not slots_of(type(self.target)) and not isinstance(self.target, type)

    def views(self) -> Iterable[tuple[Collection[Any], Collection[Any]]]:
        """Live collections of all that it holds, each with what it showed."""
        target, middle = self.target, len(self.items) // 2
        if isinstance(target, dict):
            yield target.keys(), self.items[:middle]
            if self.items:
                yield target.values(), self.items[middle:]
        elif isinstance(target, CONTAINERS) and not isinstance(target, tuple):
            yield target, self.items
        if type(target).__dictoffset__:
            yield from ((vars(target).keys(), self.seen.keys()), (vars(target).values(), self.seen.values()))


class _Values(_Node):
    """A tensor. Its version is not enough: writes through `.data`, and batch norm's, leave that alone."""

    __slots__ = ("history", "members", "values")

    def look(self) -> None:
        self.history, self.values = self.target.grad_fn, self.target.detach().clone()
        self.members = {**attributes_on(self.target)}  # type: ignore[dict-item]

    def change(self) -> Change | None:
        tensor, values = self.target, None
        # A view's `grad_fn` is made anew when its base changes.
        if tensor.grad_fn is not self.history and tensor.requires_grad:
            values = tensor.clone()
        elif not contents.are_equal(tensor, self.values):
            values = tensor.detach().clone()
        changed, removed = _differences(self.members, attributes_on(tensor))
        return Change(tensor, values, changed, removed) if values is not None or changed or removed else None

    def undoing(self) -> Change | None:
        return Change(self.target, self.values, *_differences(attributes_on(self.target), self.members))


def _differences(old: dict[Any, Any], new: dict[Any, Any]) -> tuple[dict[str, Any], list[str]]:
    changed = {name: value for name, value in new.items() if old.get(name, ABSENT) is not value}
    return changed, [name for name in old if name not in new]


class _Opaque(_Node):
    """An object that only its pickle describes, such as an array or a random generator."""

    __slots__ = ("pickled",)

    def look(self) -> None:
        self.pickled = _pickle_of(self.target)

    def change(self) -> Change | None:
        now = _pickle_of(self.target)
        return None if now == self.pickled else Change(self.target, now, {}, [])

    def undoing(self) -> Change | None:
        return Change(self.target, self.pickled, {}, [])


def _generator(device: torch.device, state: bytes) -> torch.Generator:
    return torch.Generator(device).set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


class _SteadyPickler(cloudpickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is torch.Generator:  # Its own pickle has the address of a new tensor each time.
            return _generator, (obj.device, obj.get_state().numpy().tobytes())
        return super().reducer_override(obj)


def _pickle_of(value: Any) -> bytes | None:
    try:
        _SteadyPickler(file := io.BytesIO()).dump(value)
        return file.getvalue()
    except Exception:  # Then the other process has no copy.
        return None


class Snapshot:
    def __init__(
        self, roots: Sequence[Any], is_exempt: Callable[[Any], bool], closed: tuple[type, ...] = ()
    ) -> None:
        """Classes, exempt tensors and modules, and instances of `closed` are looked into only as roots."""
        self._roots, self._is_exempt, self._closed = roots, is_exempt, closed
        nodes: list[_Node] = [_Holder(root, None, index) for index, root in enumerate(roots)]
        self._nodes = {id(node.target): node for node in nodes}
        self._watches: dict[int, Callable[[], bool]] = {}
        self._add_members(nodes)

    def _add_members(self, pending: list[_Node]) -> None:
        for node in pending:
            for step, member in node.members.items():
                if type(member) in _CONSTANTS:
                    continue
                if (known := self._nodes.get(id(member))) is None:
                    pending.append(
                        self._nodes.setdefault(id(member), self._kind_of(member)(member, node, step))
                    )
                else:
                    known.holders += 1

    def _kind_of(self, member: Any) -> type[_Node]:
        kind = type(member)
        if kind is dict or kind is list or kind is tuple:
            return _Holder
        if issubclass(kind, self._closed):
            return _Node
        if kind in _CALLABLES:
            return _Holder if _travels_as_a_copy(member) else _Node
        if issubclass(kind, torch.Tensor | torch.nn.Module) and self._is_exempt(member):
            return _Node
        return _node_for(kind)

    @staticmethod
    def of_roots(roots: Sequence[Any]) -> Snapshot:
        """A snapshot that names the roots, and does not look into them."""
        snapshot = Snapshot((), bool)
        snapshot._nodes = {id(root): _Node(root, None, index) for index, root in enumerate(roots)}
        return snapshot

    def naming_only(self, objects: Iterable[Any]) -> Snapshot:
        snapshot = Snapshot((), bool)
        snapshot._nodes = {id(each): self._nodes[id(each)] for each in objects}
        return snapshot

    def path_of(self, target: Any) -> Path | None:
        if (node := self._nodes.get(id(target))) is None:
            return None
        steps = []
        while node is not None:
            steps.append(node.step)
            node = node.parent
        return tuple(reversed(steps))

    def at(self, path: Path) -> Any:
        """The object that was at a path, whatever has changed since."""
        target = self._roots[path[0]]  # type: ignore[index]
        for step in path[1:]:
            target = self._nodes[id(target)].members[step]
        return target

    def ids(self) -> Collection[int]:
        """The ids of the objects in it, until the next `refresh`."""
        return self._nodes

    def has(self, key: int) -> bool:
        return key in self._nodes

    def changes(self, roots: Iterable[Any] | None = None) -> list[Change]:
        """The changes since the snapshot, in all objects or in those under some of the roots."""
        nodes = self._nodes.values() if roots is None else self._nodes_under(filter(self.may_differ, roots))
        return [change for node in nodes if (change := node.change()) is not None]

    def changes_in(self, objects: Iterable[Any]) -> list[Change]:
        nodes = filter(None, map(self._nodes.get, map(id, objects)))
        return [change for node in nodes if (change := node.change()) is not None]

    def undoing(self, changes: Iterable[Change]) -> list[Change]:
        return [undo for each in changes if (undo := self._nodes[id(each.target)].undoing()) is not None]

    def restore(self) -> None:
        """Makes all objects what they were."""
        for change in self.undoing(self.changes()):
            change.apply()

    def refresh(self, changes: Iterable[Change]) -> None:
        """Takes the changed objects as they are now, at a cost that does not grow with the others."""
        nodes = [self._nodes[id(each.target)] for each in changes if id(each.target) in self._nodes]
        former = [(node, member) for node in nodes for member in node.members.values()]
        for node in nodes:
            node.look()
            self._watches = {}
        self._add_members(nodes)
        for _, member in former:
            if (child := self._nodes.get(id(member))) is not None:
                child.holders -= 1
                if not child.holders:
                    del self._nodes[id(member)]
                    former += [(child, each) for each in child.members.values()]
        for parent, member in former:
            child = self._nodes.get(id(member))
            if child is not None and child.parent is parent and not (parent.holders and child.find_step()):
                self._find_paths()
                return

    def _find_paths(self) -> None:
        """Among the objects as they were seen. It forgets those that only hold each other."""
        pending = [self._nodes[id(root)] for root in self._roots]
        found = {id(node.target): node for node in pending}
        for node in pending:
            node.holders = 1
        for node in pending:
            for step, member in node.members.items():
                if id(member) in found:
                    found[id(member)].holders += 1
                elif (child := self._nodes.get(id(member))) is not None:
                    child.parent, child.step, child.holders = node, step, 1
                    pending.append(found.setdefault(id(member), child))
        self._nodes = found

    def objects_under(self, roots: Iterable[Any]) -> list[Any]:
        return [node.target for node in self._nodes_under(roots)]

    def may_differ(self, root: Any) -> bool:
        """A quick test of whether anything under `root` has changed."""
        watches = self._watches
        if id(root) not in watches:
            watches[id(root)] = self._watch(root)
        return watches[id(root)]()

    def _watch(self, root: Any) -> Callable[[], bool]:
        slow: list[_Node] = []
        pairs: list[tuple[Collection[Any], Collection[Any]]] = []
        for node in self._nodes_under([root]):
            if type(node) is _Holder and node.has_views():
                pairs += node.views()
            elif type(node) is not _Node:
                slow.append(node)
        filled = [(view, shown) for view, shown in pairs if shown]
        views, sizes = [view for view, _ in filled], [len(shown) for _, shown in filled]
        before = [each for _, shown in filled for each in shown]
        empty = [view for view, shown in pairs if not shown]  # Most are, such as a module's table of buffers.
        return lambda: (
            any(map(len, empty))
            or list(map(len, views)) != sizes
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


def follow(roots: Sequence[Any] | Snapshot, path: Path) -> Any:
    if isinstance(roots, Snapshot):
        return roots.at(path)
    target: Any = roots
    for step in path:
        if isinstance(step, str):
            target = fields_of(target)[step]
        else:
            target = (target if type(target) in (list, tuple) else items_of(target))[step]
    return target


def _travels_as_a_copy(function: Any) -> bool:
    if definitions.reduce_special(function) is not None:
        return False
    return type(function) is not types.FunctionType or definitions.goes_by_value(function)


@cached_by_class
def _node_for(kind: Any) -> type[_Node]:
    if issubclass(kind, torch.Tensor):
        return _Values
    if issubclass(kind, (type, *_NOT_DATA)):
        return _Node
    has_own_pickle = (
        kind.__reduce_ex__ is not object.__reduce_ex__ or kind.__reduce__ is not object.__reduce__
    )
    is_plain = issubclass(kind, (*CONTAINERS, torch.nn.Module, types.SimpleNamespace, functools.partial))
    if is_plain or not has_own_pickle:
        return _Holder
    return _Opaque if kind.__hash__ in (None, object.__hash__) else _Node  # What hashes by value is constant.
