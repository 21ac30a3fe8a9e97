"""What saves and restores one piece of the training state, and the keepers of this process's own."""

from __future__ import annotations

import copy
import enum
import functools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch

from aiorpc import trees
from aiorpc.client import Client
from aiorpc.concurrency.future import Future
from aiorpc.nn.recovery import belongings, tensors
from aiorpc.nn.recovery.generators import Generators
from aiorpc.nn.recovery.ring import Share
from aiorpc.nn.splitting import ambient, contents, place_in, repair
from aiorpc.nn.splitting.snapshots import Change, Path, follow

Action = Callable[[], None]


class Phase(enum.IntEnum):
    """The order of restoring."""

    ATTRIBUTES = enum.auto()
    TENSORS = enum.auto()
    MODULES = enum.auto()
    GROUPS = enum.auto()
    OBJECTS = enum.auto()
    OPTIMIZERS = enum.auto()  # After the objects, since loading a scheduler may set the learning rate.
    GENERATORS = enum.auto()


class Unrepeatable(Exception):
    """Its text names what has changed."""


class Keeper:
    phase: Phase
    is_remote = False  # Then it works on a thread, beside the others of its phase.
    logged_bytes = 0  # Of the tensors in its `edits` since it was last saved.

    def save(self, share: Share) -> Action:
        """Returns what restores the present state, any number of times."""
        raise NotImplementedError

    def here(self) -> Sequence[Any]:
        """The objects of this process that it now keeps."""
        return ()

    def listed(self) -> Sequence[Any]:
        """The parts of a state dict. Loading it sets them back, or replaces them."""
        return ()

    def perhaps_here(self, kept: Mapping[int, Any]) -> Sequence[Any]:
        """What a state dict may hold copies of. It does not look inside the objects with these ids."""
        return ()

    def settle(self) -> None:
        """A step has ended."""

    def edits(self) -> list[Action]:
        """What repeats the changes made here since `settle`. Raises `Unrepeatable` if nothing can."""
        return []

    def warm_up(self, spare: Client) -> list[Future[Any]]:
        """Has a spare import what it would need."""
        return []


class Structure(Keeper):
    """All that a model or a torch optimizer holds here, but for the values of tensors."""

    def __init__(self, root: Any, phase: Phase) -> None:
        self.root, self.phase = root, phase
        self._look()

    def _look(self) -> None:
        if isinstance(self.root, torch.nn.Module):
            place_in(self.root)  # A later forward would move what a snapshot has as tensors of this process.
        self._seen = repair.structure_of(self.root)
        self.objects = repair.objects_in(self._seen)

    def _may_differ(self) -> bool:
        return self._seen.may_differ(self._seen.at((0,)))

    def save(self, share: Share) -> Action:
        self.settle()
        return self._seen.restore

    def here(self) -> Sequence[Any]:
        self.settle()
        return self.objects

    def settle(self) -> None:
        if self._may_differ():
            self._look()

    def edits(self) -> list[Action]:
        """Only plain data can be set again, since running a step again makes its other objects anew."""
        edits: list[Action] = []
        for change in self._seen.changes() if self._may_differ() else ():
            (undoing,) = self._seen.undoing([change])
            items, path = (
                _replaced_items(undoing.content, change.content),
                self._seen.path_of(change.target) or (),
            )
            if items is None or not _is_plain([items, change.fields]):
                names = [each for each in (*path, *change.fields) if type(each) is str and each != "_modules"]
                raise Unrepeatable(".".join([type(self.root).__name__, *names[:6]]))
            items, fields = _copied((items, change.fields))
            edits.append(functools.partial(self._set, path, items, fields, change.removed))
        return edits

    def _set(self, path: Path, items: dict[int, Any], fields: dict[str, Any], removed: list[str]) -> None:
        target, (items, fields) = follow([[self.root]], path), _copied((items, fields))
        content = (
            [items.get(at, each) for at, each in enumerate(contents.items_of(target))] if items else None
        )
        Change(target, content, fields, removed).apply()


def _replaced_items(old: Any, new: Any) -> dict[int, Any] | None:
    if new is None:
        return {}
    if type(new) is not list or len(old) != len(new):
        return None
    return {at: each for at, each in enumerate(new) if each is not old[at]}


def _is_plain(value: Any) -> bool:
    return all(isinstance(each, belongings.CONSTANTS) for each in trees.leaves(value))


def _copied(value: Any) -> Any:
    return trees.replace(value, lambda each: each, copy_all=True)


class LocalTensors(Keeper):
    """The values and gradients of the tensors that are in this process."""

    phase = Phase.TENSORS

    def __init__(self, sources: Sequence[Callable[[], Sequence[Any]]]) -> None:
        self._sources = sources
        self._listed: list[Sequence[Any]] = []
        self._tensors: list[torch.Tensor] = []
        self._copies: dict[torch.Tensor, torch.Tensor] = {}
        self._marks: list[Hashable] = []
        self._lasting: set[torch.Tensor] | None = None  # Those that all snapshots have had.

    def _all(self) -> list[torch.Tensor]:
        listed = [each() for each in self._sources]
        if len(listed) != len(self._listed) or not all(map(operator.is_, listed, self._listed)):
            found = (each for objects in listed for each in objects if tensors.is_state(each))
            self._listed, self._tensors = listed, list(dict.fromkeys(found))
        return self._tensors

    def _read_marks(self) -> list[Hashable]:
        return [(tensors.mark_of(each, reads_weights=True), each.requires_grad) for each in self._tensors]

    def save(self, share: Share) -> Action:
        self._copies = {each: tensors.copy_of(each, self._copies.get(each)) for each in self._all()}
        self._lasting = set(self._copies) if self._lasting is None else self._lasting & set(self._copies)
        self.logged_bytes = 0
        return _putting_back(self._copies)

    def here(self) -> Sequence[Any]:
        return [*self._all(), *(each.grad for each in self._tensors if each.grad is not None)]

    def settle(self) -> None:
        self._all()
        self._marks = self._read_marks()

    def edits(self) -> list[Action]:
        marks = zip(self._tensors, self._read_marks(), self._marks, strict=True)
        changed = [each for each, now, then in marks if now != then]
        if not (self._lasting or set()).issuperset(changed):
            raise Unrepeatable("a tensor that a step has made")
        self.logged_bytes += sum(each.numel() * each.element_size() for each in changed)
        return [_putting_back({each: tensors.copy_of(each) for each in changed})] if changed else []


def _putting_back(copies: dict[torch.Tensor, torch.Tensor]) -> Action:
    rows = [
        (each, values, None if each.grad is None else tensors.copy_of(each.grad), each.requires_grad)
        for each, values in copies.items()
    ]

    def put_back() -> None:
        for row in rows:
            tensors.put_back(*row)

    return put_back


class Stateful(Keeper):
    """Anything with `state_dict` and `load_state_dict`."""

    phase = Phase.OBJECTS

    def __init__(self, value: Any) -> None:
        self._value = value
        self._mark: Any = None

    def _read(self) -> Any:
        return _waited(self._value.state_dict())

    def _read_mark(self) -> Any:
        def mark(leaf: Any) -> Any:
            # A fingerprint does not open a module.
            sums = [tensors.checksum(each) for each in belongings.under(leaf, ()) if tensors.is_state(each)]
            return sums if isinstance(leaf, torch.Tensor) else (leaf, sums)

        return trees.fingerprint(trees.replace(self._read(), mark))

    def here(self) -> Sequence[Any]:
        return [self._value]

    def listed(self) -> Sequence[Any]:
        return [*trees.leaves(state := self._read()), *trees.containers(state)]

    def perhaps_here(self, kept: Mapping[int, Any]) -> Sequence[Any]:
        return belongings.under(self._value, kept.keys() - {id(self._value)})

    def save(self, share: Share | None = None) -> Action:
        state = copy.deepcopy(self._read())
        size = sum(each.numel() * each.element_size() for each in trees.leaves(state, torch.Tensor))
        self.logged_bytes = self.logged_bytes + size if share is None else 0
        return lambda: _waited(self._value.load_state_dict(copy.deepcopy(state)))

    def settle(self) -> None:
        self._mark = self._read_mark()

    def edits(self) -> list[Action]:
        return [] if self._read_mark() == self._mark else [self.save()]


def _waited(result: Any) -> Any:
    return result.wait() if isinstance(result, Future) else result


class Surroundings(Keeper):
    """The default generators, and torch's settings."""

    phase = Phase.GENERATORS

    def save(self, share: Share | None = None) -> Action:
        generators, settings = Generators.read(set()), ambient.settings()

        def restore() -> None:
            generators.write()
            ambient.impose(settings)

        return restore

    def edits(self) -> list[Action]:
        return [self.save()]
