"""The sender's side: what one worker has been sent, and the pickles of what it lacks."""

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
from aiorpc.scripting import guests, rebuilding, states
from aiorpc.scripting.assignments import is_update
from aiorpc.scripting.lineages import Edition
from aiorpc.scripting.sources import SourcePickler
from aiorpc.scripting.survey import MISSING, Globals, Sight, Survey, Variable
from aiorpc.scripting.versions import Version, Versions, reconcile, sender_id, take_survey

_MAX_TAUGHT = 2_000_000
_MODULE_NAMES = ("__name__", "__package__", "__path__", "__file__")
_FUNCTION_ATTRIBUTES = (
    *("__name__", "__qualname__", "__module__", "__doc__"),
    *("__defaults__", "__kwdefaults__", "__annotations__"),
)


class Syllabus:
    """Some functions and classes, and all that they reach, as they were at one moment."""

    def __init__(self, roots: Sequence[Any]) -> None:
        """May raise `CannotKeep`."""
        survey = self.survey = take_survey(roots)
        versions = self.versions = reconcile(survey)
        named = [versions[key] for key in (*map(id, roots), *(each.key for each in survey.variables))]
        # The worker needs these to tell which objects a call is using, and what it writes to.
        self.identities = [each for version in versions.values() if (each := version.identity) is not None]
        for key, version in versions.items():
            if version.identity is not None and type(survey.sights[key]) is Sight:
                named += version, version.identity
        linked = [versions[sight.key] for sight in survey.differentiable]
        self.kept = named + linked
        self.numbers = [version.number for version in self.kept]
        self.fields = {"kept": self.numbers[: len(named)]}  # Of a request.
        if linked:
            self.fields["linked"] = self.numbers[len(named) :]
        self.differentiable = [sight.target for sight in survey.differentiable]


@dataclasses.dataclass(slots=True, eq=False)
class Lesson:
    """It leaves ahead of the first request that needs it."""

    sender: bytes
    defines: list[weakref.ref[Version]]
    uses: list[Version]
    after: list[Lesson]  # Those that have some of `uses`, and had not left.
    size: int
    message: Any  # None once it has left.
    number: int = 0
    is_unread: bool = False  # The worker has tried, and failed.

    def leave(self) -> None:
        self.message, self.defines, self.uses, self.after = None, [], [], []


class Teacher:
    """Any thread may use it."""

    def __init__(self, to_message: Callable[[Encoded], Any], release: Callable[[int], None]) -> None:
        self._to_message, self._release = to_message, release
        self._taught: dict[int, tuple[Lesson, weakref.ref[Version]]] = {}
        self._sent: set[int] = set()  # Some of those whose lessons have left.
        self._lock = threading.RLock()
        self.written: set[int] = set()  # The identities of what the worker has changed.
        self.lost: set[int] = set()  # Those that it had changed on an earlier connection.

    def has_sent(self, syllabus: Syllabus) -> bool:
        return not any(map(self._lacks, syllabus.kept))

    def teach(self, syllabus: Syllabus, options: Options) -> tuple[Sequence[Lesson], int]:
        """Returns the lessons that have to go ahead of a call, and the size of the new one among them."""
        if self._sent.issuperset(syllabus.numbers):
            return (), 0
        new = self._take_snapshot(syllabus.survey, syllabus.versions, options)
        if not (lessons := self._unsent(syllabus.kept)):
            self._sent.update(syllabus.numbers)
        return lessons, 0 if new is None else new.size

    def _take_snapshot(self, survey: Survey, versions: Versions, options: Options) -> Lesson | None:
        """Of what the worker lacks."""
        taught = self._taught
        with self._lock:
            new_lineages = {
                key: version.identity
                for key, version in versions.items()
                if version.identity and type(survey.sights[key]) is Sight and self._lacks(version.identity)
            }
            lacking = [
                key for key, version in versions.items() if key in new_lineages or self._lacks(version)
            ]
            if not lacking:
                return None
            if len(taught) + len(lacking) + len(new_lineages) > _MAX_TAUGHT:
                raise LimitExceeded(
                    f"the worker would keep over {_MAX_TAUGHT} objects of this script's code and variables; "
                    "drop functions that are done with, or pass data as arguments"
                )
            # Variables come first, so that the script's code can run as its objects are rebuilt.
            sights = sorted(
                map(survey.sights.__getitem__, lacking), key=lambda each: type(each) is not Variable
            )
            uses: dict[Version, int] = {}
            updated = {key for key in lacking if versions[key].identity and key not in new_lineages}
            pickler = functools.partial(_LessonPickler, survey, versions, set(lacking), updated, uses)
            items = [*map(_stand_in, sights), *(_NewLineage(survey.sights[key]) for key in new_lineages)]
            encoded = codec.encode_with(pickler, items, options)
            fresh = [*(versions[sight.key] for sight in sights), *new_lineages.values()]
            defines = [weakref.ref(each, functools.partial(self._forget, each.number)) for each in fresh]
            lesson = Lesson(
                sender_id(), defines, list(uses), self._unsent(uses), encoded.size, self._to_message(encoded)
            )
            taught.update((each.number, (lesson, watch)) for each, watch in zip(fresh, defines, strict=True))
            return lesson

    def _lacks(self, version: Version) -> bool:
        return version.number not in self._taught or self._taught[version.number][0].is_unread

    def _unsent(self, versions: Iterable[Version]) -> list[Lesson]:
        """The lessons that have these versions, and have yet to leave."""
        lessons = [self._taught[version.number][0] for version in versions]
        return [lesson for lesson in dict.fromkeys(lessons) if lesson.message is not None]

    def on_unread(self, numbers: Collection[int]) -> None:
        """Later calls send again what they need of these lessons, without what they no longer reach."""
        for lesson, _ in list(self._taught.values()):
            lesson.is_unread |= lesson.number in numbers
        self._sent.clear()

    def on_written(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self.written.add(number)
            if (taught := self._taught.get(number)) is not None and (identity := taught[1]()) is not None:
                identity.is_written = True

    def _forget(self, number: int, _: object) -> None:
        self._taught.pop(number, None)
        self._sent.discard(number)
        self.written.discard(number)
        self._release(number)

    def close(self) -> None:
        for lesson, _ in list(self._taught.values()):
            lesson.leave()


def _stand_in(sight: Sight) -> Any:
    return sight.target if type(sight) is Sight else sight


@dataclasses.dataclass(slots=True, eq=False)
class _NewLineage:
    sight: Sight


@dataclasses.dataclass(slots=True, eq=False)
class _Update:
    """The persistent id of an object that the worker has in another version. It brings the new content."""

    sight: Sight


class _LessonPickler(pickling.Pickler, SourcePickler):
    def __init__(
        self,
        survey: Survey,
        versions: Versions,
        lacking: set[Hashable],
        updated: set[Hashable],
        uses: dict[Version, int],
        *rest: Any,
    ) -> None:
        """It fills `uses`, with the index by which the pickle names each."""
        super().__init__(*rest)
        self._survey, self._sights, self._versions = survey, survey.sights, versions
        self._lacking, self._uses = lacking, uses
        self._updates = {
            key: _Update(self._sights[key]) for key in updated if type(self._sights[key]) is Sight
        }
        self._unfolding: set[Hashable] = set()  # At their next mention, these stand for the new content.
        self._holding_refs = survey.holders_of_refs()

    def persistent_id(self, obj: Any) -> Any:
        key = obj.key if type(obj) is Globals else id(obj)
        if key not in self._sights:
            return None
        if key in self._unfolding:
            self._unfolding.remove(key)
            return None
        return self._updates.get(key) if key in self._lacking else self._index_of(self._versions[key])

    def _index_of(self, version: Any) -> int:
        return self._uses.setdefault(version, len(self._uses))

    def _edition_of(self, sight: Sight) -> Edition:
        version, has_refs = self._versions[sight.key], sight.key in self._holding_refs
        return Edition(
            version.number, states.count_writes(sight.target), version.doubts, has_refs, version.loads
        )

    def is_elsewhere(self, obj: Any) -> bool:
        return id(obj) in self._sights and id(obj) not in self._lacking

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
            identity: Any = self._versions[obj.sight.key].identity
            return rebuilding.lineage, (identity.number, tuple(self._edition_of(obj.sight)), obj.sight.target)
        if kind is _Update:
            self._unfolding.add(obj.sight.key)
            args = self._index_of(self._versions[obj.sight.key].identity), tuple(self._edition_of(obj.sight))
            return rebuilding.update, args, (obj.sight.target,), None, None, rebuilding.apply_update
        if kind is Variable:
            return self._reduce_variable(obj)
        if kind is Globals:
            names = {name: obj.target[name] for name in _MODULE_NAMES if name in obj.target}
            return rebuilding.namespace, (self._versions[obj.key].number, names)
        if (sight := self._sights.get(id(obj))) is not None:
            if kind is types.CellType:
                content = None if sight.content is MISSING else (sight.content,)
                return rebuilding.cell, (), content, None, None, rebuilding.fill_cell
            if kind is types.FunctionType and not definitions.is_wrapper(obj):
                return self._reduce_function(obj, self._sights[sight.children[0]])
            if issubclass(kind, type):
                return self._reduce_kept_class(obj, sight)
        return super().reducer_override(obj)

    def _reduce_variable(self, variable: Variable) -> Any:
        holder: Any = variable.holder
        if type(holder) is not Globals:
            holder = holder.target, holder.content[5]
        value = () if variable.target is MISSING else (variable.target,)
        version: Any = self._versions[variable.key]
        origin = guests.origin_of(variable.holder.target, variable.name, variable.target)
        is_computed = is_update(variable.holder.target, variable.name, variable.target)
        details = version.number, variable.key in self._holding_refs, version.identity.number, is_computed
        return rebuilding.assignment, (holder, variable.name, details, origin, *value)

    def _reduce_function(self, function: Any, holder: Sight) -> Any:
        code, closure = function.__code__, function.__closure__
        names = bytecode.global_names(code)
        values = [*map(holder.target.get, names), *(self._sights[id(cell)].content for cell in closure or ())]
        attributes = {name: getattr(function, name) for name in _FUNCTION_ATTRIBUTES}
        if vars(function):  # As one object, which its versions share.
            attributes["__dict__"] = vars(function)
        args = code, holder, closure, bytecode.submodules(code, values)
        state = attributes, self._new_variables(holder, names)
        return rebuilding.function, args, state, None, None, rebuilding.fill_function

    def _reduce_kept_class(self, cls: type, sight: Sight) -> Any:
        make, args, (attributes, _), *_ = sight.content
        args = make, classes.on_leaving(cls, args), classes.is_original[cls]
        # An attribute may hold an instance, whose rebuilding needs the methods.
        names = sorted(
            attributes, key=lambda name: (not hasattr(attributes[name], "__get__"), name[:2] != "__")
        )
        return rebuilding.a_class, args, self._new_variables(sight, names), None, None, rebuilding.fill_class

    def _new_variables(self, holder: Sight, names: Iterable[str]) -> list[Sight]:
        return [self._sights[key] for name in names if (key := (holder.key, name)) in self._lacking]
