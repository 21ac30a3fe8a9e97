"""Snapshots of a script's code, and the bundles in which a worker gets what it lacks of one."""

from __future__ import annotations

import dataclasses
import functools
import threading
import types
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any

from aiorpc import codec
from aiorpc.codec import Encoded, Options, bytecode, classes, definitions, pickling
from aiorpc.errors import LimitExceeded
from aiorpc.scripting import client_state, rebuilding, states
from aiorpc.scripting.assignments import is_update
from aiorpc.scripting.lineages import VersionInfo
from aiorpc.scripting.object_graph import MISSING, Globals, ObjectGraph, ObjectNode, Variable
from aiorpc.scripting.sources import SourcePickler
from aiorpc.scripting.versions import Version, Versions, build_graph, pin_written, reconcile, sender_id

_MAX_KEPT = 2_000_000
_MODULE_NAMES = ("__name__", "__package__", "__path__", "__file__")
_FUNCTION_ATTRIBUTES = (
    *("__name__", "__qualname__", "__module__", "__doc__"),
    *("__defaults__", "__kwdefaults__", "__annotations__"),
)


class CodeSnapshot:
    """Some functions and classes, and all that they reach, as they were at one moment."""

    # What `kept_code_of` has found. Only a snapshot that is used again and again has this memo.
    kept_code: dict[bool, Any] | None = None

    def __init__(self, roots: Sequence[Any]) -> None:
        """May raise `CannotKeep`."""
        graph = self.graph = build_graph(roots)
        versions = self.versions = reconcile(graph)
        named = [versions[key] for key in (*map(id, roots), *(each.key for each in graph.variables))]
        # The worker needs these to tell which objects a call is using, and what it writes to.
        self.identities = [each for version in versions.values() if (each := version.identity) is not None]
        for key, version in versions.items():
            if version.identity is not None and type(graph.nodes[key]) is ObjectNode:
                named += version, version.identity
        linked = [versions[node.key] for node in graph.differentiable]
        self.kept = named + linked
        self.numbers = [version.number for version in self.kept]
        self.fields = {"kept": self.numbers[: len(named)]}  # Of a request.
        if linked:
            self.fields["linked"] = self.numbers[len(named) :]
        self.differentiable = [node.target for node in graph.differentiable]
        self.captured = graph.captured() if graph.data else ()


@dataclasses.dataclass(slots=True, eq=False)
class CodeBundle:
    """The pickled objects that a worker lacks. It leaves ahead of the first request that needs it."""

    sender: bytes
    defines: list[weakref.ref[Version]]
    uses: list[Version]
    after: list[CodeBundle]  # Those that have some of `uses`, and had not left.
    size: int
    message: Any  # None once it has left.
    number: int = 0
    is_unread: bool = False  # The worker has tried, and failed.

    def leave(self) -> None:
        self.message, self.defines, self.uses, self.after = None, [], [], []


class CodeSender:
    """Tracks which versions one worker has, and bundles the others. Any thread may use it."""

    def __init__(self, to_message: Callable[[Encoded], Any], release: Callable[[int], None]) -> None:
        self._to_message, self._release = to_message, release
        self._bundled: dict[int, tuple[CodeBundle, weakref.ref[Version]]] = {}
        self._sent: set[int] = set()  # Some of those whose bundles have left.
        self._lock = threading.RLock()
        self.written: set[int] = set()  # The identities of what the worker has changed.
        self.lost: set[int] = set()  # Those that it had changed on an earlier connection.

    def has_sent(self, snapshot: CodeSnapshot) -> bool:
        return not any(map(self._lacks, snapshot.kept))

    def bundles_for(self, snapshot: CodeSnapshot, options: Options) -> tuple[Sequence[CodeBundle], int]:
        """Returns the bundles that have to go ahead of a call, and the size of the new one among them."""
        if self._sent.issuperset(snapshot.numbers):
            return (), 0
        new = self._bundle_missing(snapshot.graph, snapshot.versions, options)
        if not (bundles := self._unsent(snapshot.kept)):
            self._sent.update(snapshot.numbers)
        return bundles, 0 if new is None else new.size

    def _bundle_missing(self, graph: ObjectGraph, versions: Versions, options: Options) -> CodeBundle | None:
        """Pickles the versions that the worker lacks. Returns None if it has them all."""
        bundled = self._bundled
        with self._lock:
            new_lineages = {
                key: version.identity
                for key, version in versions.items()
                if version.identity and type(graph.nodes[key]) is ObjectNode and self._lacks(version.identity)
            }
            lacking = [
                key for key, version in versions.items() if key in new_lineages or self._lacks(version)
            ]
            if not lacking:
                return None
            if len(bundled) + len(lacking) + len(new_lineages) > _MAX_KEPT:
                raise LimitExceeded(
                    f"the worker would keep over {_MAX_KEPT} objects of this script's code and variables; "
                    "drop functions that are done with, or pass data as arguments"
                )
            # Variables come first, so that the script's code can run as its objects are rebuilt.
            nodes = sorted(map(graph.nodes.__getitem__, lacking), key=lambda each: type(each) is not Variable)
            uses: dict[Version, int] = {}
            updated = {key for key in lacking if versions[key].identity and key not in new_lineages}
            pickler = functools.partial(_BundlePickler, graph, versions, set(lacking), updated, uses)
            items = [*map(_stand_in, nodes), *(_NewLineage(graph.nodes[key]) for key in new_lineages)]
            encoded = codec.encode_with(pickler, items, options)
            fresh = [*(versions[node.key] for node in nodes), *new_lineages.values()]
            defines = [weakref.ref(each, functools.partial(self._forget, each.number)) for each in fresh]
            bundle = CodeBundle(
                sender_id(), defines, list(uses), self._unsent(uses), encoded.size, self._to_message(encoded)
            )
            bundled.update((each.number, (bundle, watch)) for each, watch in zip(fresh, defines, strict=True))
            return bundle

    def _lacks(self, version: Version) -> bool:
        return version.number not in self._bundled or self._bundled[version.number][0].is_unread

    def _unsent(self, versions: Iterable[Version]) -> list[CodeBundle]:
        """The bundles that have these versions, and have yet to leave."""
        bundles = [self._bundled[version.number][0] for version in versions]
        return [bundle for bundle in dict.fromkeys(bundles) if bundle.message is not None]

    def on_unread(self, numbers: Collection[int]) -> None:
        """Later calls send again what they need of these bundles, without what they no longer reach."""
        for bundle, _ in list(self._bundled.values()):
            bundle.is_unread |= bundle.number in numbers
        self._sent.clear()

    def on_written(self, numbers: Iterable[int], captured: Sequence[Any]) -> None:
        for number in numbers:
            self.written.add(number)
            if (bundled := self._bundled.get(number)) is not None and (identity := bundled[1]()) is not None:
                identity.is_written = True
        pin_written(captured)

    def _forget(self, number: int, _: object) -> None:
        self._bundled.pop(number, None)
        self._sent.discard(number)
        self.written.discard(number)
        self._release(number)

    def close(self) -> None:
        for bundle, _ in list(self._bundled.values()):
            bundle.leave()


def _stand_in(node: ObjectNode) -> Any:
    return node.target if type(node) is ObjectNode else node


@dataclasses.dataclass(slots=True, eq=False)
class _NewLineage:
    node: ObjectNode


@dataclasses.dataclass(slots=True, eq=False)
class _Update:
    """The persistent id of an object that the worker has in another version. It brings the new content."""

    node: ObjectNode


class _BundlePickler(pickling.Pickler, SourcePickler):
    is_for_keeping = True

    def __init__(
        self,
        graph: ObjectGraph,
        versions: Versions,
        lacking: set[Hashable],
        updated: set[Hashable],
        uses: dict[Version, int],
        *rest: Any,
    ) -> None:
        """It fills `uses`, with the index by which the pickle names each."""
        super().__init__(*rest)
        self._graph, self._nodes, self._versions = graph, graph.nodes, versions
        self._lacking, self._uses = lacking, uses
        self._updates = {
            key: _Update(self._nodes[key]) for key in updated if type(self._nodes[key]) is ObjectNode
        }
        self._unfolding: set[Hashable] = set()  # At their next mention, these stand for the new content.
        self._holding_refs = graph.holders_of_refs()

    def persistent_id(self, obj: Any) -> Any:
        key = obj.key if type(obj) is Globals else id(obj)
        if key not in self._nodes:
            return None
        if key in self._unfolding:
            self._unfolding.remove(key)
            return None
        return self._updates.get(key) if key in self._lacking else self._index_of(self._versions[key])

    def _index_of(self, version: Any) -> int:
        return self._uses.setdefault(version, len(self._uses))

    def _info_of(self, node: ObjectNode) -> VersionInfo:
        version, has_refs = self._versions[node.key], node.key in self._holding_refs
        return VersionInfo(
            version.number, states.count_writes(node.target), version.doubts, has_refs, version.loads
        )

    def is_elsewhere(self, obj: Any) -> bool:
        return id(obj) in self._nodes and id(obj) not in self._lacking

    def reducer_override(self, obj: Any) -> Any:
        reduced = self._reduce(obj)
        if (
            id(obj) in self._updates
            and type(reduced) is tuple
            and len(reduced) > 5
            and reduced[2] is not None
            and reduced[5]
        ):
            self._unfolding.add(id(obj))  # pickle mentions the object again, for the setter of its state.
        return reduced

    def _reduce(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is _NewLineage:
            identity: Any = self._versions[obj.node.key].identity
            return rebuilding.lineage, (identity.number, tuple(self._info_of(obj.node)), obj.node.target)
        if kind is _Update:
            self._unfolding.add(obj.node.key)
            args = self._index_of(self._versions[obj.node.key].identity), tuple(self._info_of(obj.node))
            return rebuilding.update, args, (obj.node.target,), None, None, rebuilding.apply_update
        if kind is Variable:
            return self._reduce_variable(obj)
        if kind is Globals:
            names = {name: obj.target[name] for name in _MODULE_NAMES if name in obj.target}
            return rebuilding.namespace, (self._versions[obj.key].number, names)
        if (node := self._nodes.get(id(obj))) is not None:
            if kind is types.CellType:
                content = None if node.content is MISSING else (node.content,)
                return rebuilding.cell, (), content, None, None, rebuilding.fill_cell
            if kind is types.FunctionType and not definitions.is_wrapper(obj):
                return self._reduce_function(obj, self._nodes[node.children[0]])
            if issubclass(kind, type):
                return self._reduce_kept_class(obj, node)
        return super().reducer_override(obj)

    def _reduce_variable(self, variable: Variable) -> Any:
        holder: Any = variable.holder
        if type(holder) is not Globals:
            holder = holder.target, holder.content[5]
        value = () if variable.target is MISSING else (variable.target,)
        version: Any = self._versions[variable.key]
        origin = client_state.origin_of(variable.holder.target, variable.name, variable.target)
        is_computed = is_update(variable.holder.target, variable.name, variable.target)
        details = version.number, variable.key in self._holding_refs, version.identity.number, is_computed
        return rebuilding.assignment, (holder, variable.name, details, origin, *value)

    def _reduce_function(self, function: Any, holder: ObjectNode) -> Any:
        code, closure = function.__code__, function.__closure__
        names = bytecode.global_names(code)
        values = [*map(holder.target.get, names), *(self._nodes[id(cell)].content for cell in closure or ())]
        attributes = {name: getattr(function, name) for name in _FUNCTION_ATTRIBUTES}
        if vars(function):  # As one object, which its versions share.
            attributes["__dict__"] = vars(function)
        args = code, holder, closure, bytecode.submodules(code, values)
        state = attributes, self._new_variables(holder, names)
        return rebuilding.function, args, state, None, None, rebuilding.fill_function

    def _reduce_kept_class(self, cls: type, node: ObjectNode) -> Any:
        make, args, (attributes, _), *_ = node.content
        args = make, classes.on_leaving(cls, args), classes.is_original[cls]
        # An attribute may hold an instance, whose rebuilding needs the methods.
        names = sorted(
            attributes, key=lambda name: (not hasattr(attributes[name], "__get__"), name[:2] != "__")
        )
        return rebuilding.a_class, args, self._new_variables(node, names), None, None, rebuilding.fill_class

    def _new_variables(self, holder: ObjectNode, names: Iterable[str]) -> list[ObjectNode]:
        return [self._nodes[key] for name in names if (key := (holder.key, name)) in self._lacking]
