"""The graph of all objects that some functions and classes can reach. It follows what pickle would send."""

from __future__ import annotations

import gc
import io
import itertools
import types
from collections import OrderedDict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence, Set
from typing import Any

import cloudpickle
import numpy as np

from aiorpc.codec import Reference, arrays, bytecode, definitions, hooks
from aiorpc.lazy import imported, torch, torch_private
from aiorpc.scripting import digests
from aiorpc.utils.objects import ATOMS

MISSING: Any = Ellipsis, "missing"  # The value of an empty cell, or of a variable that was deleted.

_MANY = 512
_CONTAINERS = (list, set, tuple, frozenset)
_OPENED = frozenset({dict, *_CONTAINERS})
_ALWAYS_DATA = frozenset({dict, OrderedDict, *_CONTAINERS})
_BY_VALUE = (tuple, frozenset)
_classes = cloudpickle.Pickler(io.BytesIO())

Parts = tuple[Sequence[Any], Sequence[Any]]  # Asked for twice: what differs was made only for the pickle.


class CannotKeep(Exception):
    """The code reaches something that has to travel with each call."""


class ObjectNode:
    """One object of an `ObjectGraph`, as it was when the graph was built."""

    __slots__ = ("children", "constants", "content", "hook_keys", "key", "marks", "size", "target")

    def __init__(self, key: Hashable, target: Any) -> None:
        self.key, self.target = key, target
        self.marks = b""  # All of it but its children. They are equal only if nothing has changed.
        self.children: list[Hashable] = []
        self.size = 0  # Roughly, without its children.
        self.constants: list[Any] = []  # Those whose ids are in the marks.
        self.content: Any = None  # Of a cell. For a class, how cloudpickle would rebuild it.
        self.hook_keys: Sequence[int] = ()  # Of a parameter's hooks that travel.


class Globals(ObjectNode):
    """A module's or a notebook's. Its variables are not its children: it stays the same as they change."""

    __slots__ = ()


class Variable(ObjectNode):
    """A global, or an attribute of a class. The target is its value."""

    __slots__ = ("holder", "name")

    holder: ObjectNode
    name: str


class EarlierGraphs:
    """What a new `ObjectGraph` needs to know of earlier ones. This base class knows of none."""

    def names_sent(self, holder: Hashable) -> Collection[str]:
        """The variables that a class or a namespace had."""
        return ()

    def has_written_parts(self, container: Hashable) -> bool:
        """Whether a worker has changed an object in it, which so has to stay an object of its own."""
        return False


class ObjectGraph:
    def __init__(self, roots: Sequence[Any], past: EarlierGraphs | None = None) -> None:
        self.roots = roots
        self.nodes: dict[Hashable, ObjectNode] = {id(root): ObjectNode(id(root), root) for root in roots}
        self.variables: list[Variable] = []
        self.differentiable: list[ObjectNode] = []
        self.refs: list[Any] = []
        self.data: set[int] = set()  # The ids of what is neither code nor a ref.
        self.has_modules = False
        self._past = past or EarlierGraphs()
        self._bytes_of_records = 0  # In the object that is being described.
        self._hook_tables: set[int] = set()
        self._pending = list(self.nodes.values())
        for node in self._pending:
            self._describe(node)

    def is_unchanged(self) -> bool:
        """Whether the objects would still be pickled as they were seen. Variables and cells always would."""
        others = ObjectGraph((), self._past)
        for node in self.nodes.values():
            if type(node) is ObjectNode and not isinstance(node.target, type | types.CellType):
                others._describe(again := ObjectNode(node.key, node.target))
                if (again.marks, again.children) != (node.marks, node.children):
                    return False
        return True

    def captured(self) -> list[Any]:
        """What only the roots may hold, down to the objects that take weak references."""
        found = dict.fromkeys(pending := list[Hashable](map(id, self.roots)))
        for key in pending:
            for child in map(self.nodes.__getitem__, self.nodes[key].children):
                is_open = not (child.key in self.data and type(child.target).__weakrefoffset__)
                if is_open and type(child) is ObjectNode and child.key not in found:
                    found[child.key] = None
                    pending.append(child.key)
        return [] if self.data.isdisjoint(found) else [self.nodes[key].target for key in found]

    def holders_of_refs(self) -> set[Hashable]:
        """The keys of all that leads to a ref."""
        parents: dict[Hashable, list[Hashable]] = {}
        for node in self.nodes.values() if self.refs else ():
            for child in node.children:
                parents.setdefault(child, []).append(node.key)
        found: list[Hashable] = list(map(id, self.refs))
        for key in found:
            found += parents.pop(key, ())
        return set(found)

    def _describe(self, node: ObjectNode) -> None:
        target = node.target
        kind = type(target)
        marks: list[Any] = []
        if type(node) is Variable:
            self._add(node, marks, parts := (target,), parts)
        elif kind is types.FunctionType and not definitions.is_wrapper(target):
            self._add_function(node, marks, target)
        elif kind is types.CellType:
            node.content = content_of(target)
            self._add(node, marks, parts := (node.content,), parts)
        elif issubclass(kind, type):
            self._add_class(node, marks, target)
        elif kind is not types.CodeType:
            marks.append(id(kind))
            self._bytes_of_records = 0
            self._add(node, marks, *self._parts_of(target))
            if issubclass(kind, Reference):
                self.refs.append(target)
            elif kind not in definitions.FUNCTIONS:
                self.data.add(id(target))
                node.size = digests.bytes_in(target) + self._bytes_of_records
            if imported("torch") and issubclass(kind, torch.Tensor):
                self._note_tensor(node, marks)
        node.marks = digests.of_marks(marks)

    def _note_tensor(self, node: ObjectNode, marks: list[Any]) -> None:
        is_parameter = issubclass(type(tensor := node.target), torch.nn.Parameter)
        if is_parameter and digests.is_own_data(tensor) and (tables := hooks.tables_to_send(tensor)):
            node.hook_keys = [key for key, _ in _travelling(tables)]
            marks += node.hook_keys
        if _needs_gradient(tensor):
            self.differentiable.append(node)

    def _add(
        self, node: ObjectNode, marks: list[Any], values: Sequence[Any], repeated: Sequence[Any]
    ) -> None:
        for value, again in zip(values, repeated, strict=False):
            kind = type(value)
            if kind in ATOMS:
                marks.append(value)
            elif kind not in _ALWAYS_DATA and is_constant(value, kind):
                marks.append((id(value),))
                node.constants.append(value)
            elif value is again and kind not in _BY_VALUE:
                marks.append(...)
                node.children.append(key := id(value))
                if key not in self.nodes:
                    self._pending.append(self.nodes.setdefault(key, ObjectNode(key, value)))
            elif kind is not types.FunctionType:  # One that is made for the pickle goes as a plain copy.
                if _needs_gradient(value):
                    raise CannotKeep
                parts, parts_again = self._parts_of(value)
                marks.append((id(kind), len(parts)))
                self._add(node, marks, parts, parts_again if value is again else self._parts_of(again)[0])

    def _add_function(self, node: ObjectNode, marks: list[Any], function: Any) -> None:
        namespace, code = function.__globals__, function.__code__
        if (holder := self.nodes.get(key := (id(namespace),))) is None:
            holder = self.nodes[key] = Globals(key, namespace)
        node.children.append(key)
        parts = [code, function.__name__, function.__qualname__, function.__module__, function.__doc__]
        if function.__closure__:
            parts += function.__closure__
        if function.__defaults__:
            parts += "defaults", function.__defaults__
        for table in (function.__kwdefaults__, function.__annotations__):
            parts.append(len(table) if table else 0)
            if table:
                parts += *table, *table.values()
        parts.append(function.__dict__ or None)
        self._add(node, marks, parts, parts)
        for name in bytecode.global_names(code):
            if name in namespace:
                self._add_variable(holder, name, namespace[name])
            elif name in self._past.names_sent(key):
                self._add_variable(holder, name, MISSING)

    def _add_class(self, node: ObjectNode, marks: list[Any], cls: type) -> None:
        node.content = _, _, (attributes, _), *_ = _classes.reducer_override(cls)
        self._add(node, marks, parts := (type(cls), *cls.__bases__), parts)
        for name in dict.fromkeys(itertools.chain(attributes, list(self._past.names_sent(node.key)))):
            # pickle caches the first in the class. The second is made anew each time, and is mostly empty.
            if name != "__slotnames__" and (name != "_abc_impl" or attributes[name]):
                self._add_variable(node, name, attributes.get(name, MISSING))

    def _add_variable(self, holder: ObjectNode, name: str, value: Any) -> None:
        if (key := (holder.key, name)) not in self.nodes:
            variable = self.nodes[key] = Variable(key, value)
            variable.holder, variable.name = holder, name
            self.variables.append(variable)
            self._pending.append(variable)

    def _parts_of(self, obj: Any) -> Parts:
        kind = type(obj)
        parts: Sequence[Any] | None = None
        if kind is dict or kind is OrderedDict or kind in _CONTAINERS:
            is_whole = len(obj) >= _MANY and not self._past.has_written_parts(id(obj))
            if is_whole and (parts := digests.of_records(obj)) is not None:
                self._bytes_of_records += parts[0]
            if parts is None:
                parts = list(obj) if kind in _CONTAINERS else [*obj, *obj.values()]
            if kind is OrderedDict and vars(obj):
                parts = [*parts, *vars(obj).items()]
        elif kind is np.ndarray and arrays.is_plain(obj.dtype):
            parts = digests.of_array(obj)
        elif issubclass(kind, Reference):
            if obj.__handle__.by_value or obj.__handle__.streamed:
                raise CannotKeep
            parts = [id(obj.__handle__)]
        elif imported("torch"):
            if issubclass(kind, torch.nn.Module):
                return self._parts_of_module(obj)
            parts = self._parts_of_torch_type(obj, kind)
        return (self._reduced(obj), self._reduced(obj)) if parts is None else (parts, parts)

    def _parts_of_torch_type(self, obj: Any, kind: type) -> Sequence[Any] | None:
        if issubclass(kind, torch.Tensor):
            if digests.is_own_data(obj):
                return [kind, *digests.of_tensor(obj), *vars(obj).items()]
            if obj.requires_grad and not torch.nn.parameter.is_lazy(obj):
                raise CannotKeep
        elif kind is torch.utils.hooks.RemovableHandle:
            return [obj.id]
        return None

    def _parts_of_module(self, module: Any) -> Parts:
        if isinstance(module, torch.nn.parallel.DistributedDataParallel):
            return [module.module], [module.module]
        self.has_modules = True
        self._hook_tables.update(map(id, tables := list(torch_private.module_hook_tables(module))))
        # A hook that cannot be pickled is left behind, and must not fail the call.
        entries = _travelling(tables) if any(tables) else ()
        found = [(key, hooks.to_send(hook) is hook and hook) for key, hook in entries]
        parts = self._reduced(module) + found
        return parts, parts if _is_its_attributes(type(module)) else self._reduced(module) + found

    def _reduced(self, obj: Any) -> list[Any]:
        reducer = cloudpickle.Pickler.dispatch_table.get(type(obj))
        reduced = definitions.reduce_special(obj) or (reducer(obj) if reducer else obj.__reduce_ex__(4))
        if isinstance(reduced, str):
            return [reduced]
        parts = [tuple(part) if isinstance(part, Iterator) else part for part in reduced]
        if len(parts) > 2 and type(state := parts[2]) is dict:
            # Its items are copied into the new object, so the dict itself is not worth following.
            skipped = self._hook_tables
            parts[2:3] = [part for item in state.items() if id(item[1]) not in skipped for part in item]
        return parts


def _is_its_attributes(kind: Any) -> bool:
    """Whether pickling such a module makes nothing anew."""
    base = torch.nn.Module
    return (kind.__reduce_ex__, kind.__reduce__, kind.__getstate__, kind.__basicsize__) == (
        base.__reduce_ex__,
        base.__reduce__,
        base.__getstate__,
        base.__basicsize__,
    )


def _travelling(tables: Iterable[Any]) -> list[tuple[int, Any]]:
    """The hooks that go along with their module or parameter, with their keys."""
    entries = (entry for table in tables if table for entry in table.items())
    return [(key, hook) for key, hook in entries if callable(hook) and not hooks.stays_behind(hook)]


def holds_any(value: Any, ids: Set[int]) -> bool:
    """Looks through the built-in containers, a level at a time, so that C code visits the items."""
    level, opened = [value], set[int]()
    while not (kinds := set(map(type, level))) <= ATOMS:
        if not ids.isdisjoint(map(id, level)):
            return True
        found = (
            itertools.compress(level, map(_OPENED.__contains__, map(type, level))) if kinds & _OPENED else ()
        )
        new = {key: each for each in found if (key := id(each)) not in opened}
        opened.update(new)
        level = gc.get_referents(*new.values())
    return False


def content_of(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def is_constant(value: Any, kind: type) -> bool:
    """Whether the receiver has its own."""
    if kind in definitions.FUNCTIONS or issubclass(kind, type):
        return not definitions.goes_by_value(value)
    if issubclass(kind, types.ModuleType):
        return definitions.is_importable_module(value)
    if kind is types.BuiltinFunctionType:
        return value.__self__ is None or type(value.__self__) is types.ModuleType
    return value is MISSING or value is ... or value is NotImplemented


def _needs_gradient(value: Any) -> bool:
    is_tensor = imported("torch") and issubclass(type(value), torch.Tensor)
    return bool(is_tensor) and value.requires_grad and not torch.nn.parameter.is_lazy(value)
