"""The parts of a value that only pickle can carry. Tensors, arrays and refs inside them go to the tables."""

from __future__ import annotations

import copyreg
import functools
import io
import pickle
import sys
import types
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NoReturn

import cloudpickle
import numpy as np

from aiorpc.codec import arrays, arrow, classes, definitions, hooks, jagged, torchscript
from aiorpc.codec.table_reader import TableReader
from aiorpc.codec.table_writer import TableWriter
from aiorpc.codec.types import Borrowed, Options, Reference
from aiorpc.lazy import has_torch, imported, torch, torch_private

_NAMED_TYPES = (types.FunctionType, types.BuiltinFunctionType, type)
_MAX_REMEMBERED = 4096
_LONGEST_NAME = 256
_MANY_NUMBERS, _SHORTEST_ROW = 4096, 32

# Calls name the same importable functions again and again, and setting up a pickler is most of their cost.
_pickle_of: dict[object, bytes] = {}
_named_by: dict[bytes, Any] = {}

FIRST_KEPT = b"(P0\nl."
"""The pickle of a list with just the first of the objects that the receiver keeps."""

_NEW = copyreg.__newobj__  # type: ignore[attr-defined]
_IS_WRITTEN_IN_PYTHON = 1 << 9
_PICKLE_METHODS = frozenset(
    {
        "__reduce__",
        "__reduce_ex__",
        "__getstate__",
        "__getnewargs__",
        "__getnewargs_ex__",
        "__slots__",
        "__getattr__",
        "__getattribute__",
    }
)
_CLASS_MAKERS = ("_make_skeleton_class", "_make_skeleton_enum")

MakePickler = Callable[[io.BytesIO, TableWriter, Callable[[Reference], int]], "Pickler"]


def dumps(
    objects: list[Any],
    table: TableWriter,
    add_ref: Callable[[Reference], int],
    make: MakePickler,
) -> tuple[bytes, Any]:
    """The pickle, and the pickler's memo."""
    file = _BoundedFile(table)
    pickler = make(file, table, add_ref)
    pickler.dump(objects)
    return file.getvalue(), pickler.memo


def pickler_for(options: Options, kept: list[Any] | None) -> MakePickler:
    """Chooses a pickler. With `kept`, a script's functions and classes go there, and travel as numbers."""
    if options.shares_main:
        return _SameScriptPickler
    if kept is not None:
        return functools.partial(_NamingPickler, kept)
    return Pickler if options.has_class is None else functools.partial(_AnsweringPickler, options.has_class)


def by_name(named: Any, shares_main: bool) -> bytes:
    """The pickle of a list with just this function or class, or nothing if it is more than a name."""
    if not _is_importable(named):
        return pickle.dumps([named], protocol=5) if shares_main and _is_named_in_main(named) else b""
    data = _pickle_of.get(named)
    if data is None:
        data, _ = dumps([named], TableWriter(Options()), id, Pickler)
        if len(_pickle_of) < _MAX_REMEMBERED:
            _pickle_of[named] = data
    return data


def of_numbers(value: Any, depth: int, reserve: Callable[[int], None]) -> bytes:
    """The pickle of a long list of ints, or of a list of long ones, or else nothing. No column is as quick.

    Pickle remembers all but numbers and constants. So if it remembers only the lists, nothing lies deeper.
    """
    first: Any = next(iter(value), None) if type(value) is list else None
    rows = [value]
    if type(first) is list and len(first) >= _SHORTEST_ROW and depth > 1:
        rows = value = value.copy()
        first = next(iter(first), None) if set(map(type, rows)) == {list} else None
    if type(first) is not int or _ends_otherwise(rows[-1]) or (count := sum(map(len, rows))) < _MANY_NUMBERS:
        return b""
    reserve(count)
    pickler = _NumbersPickler(file := io.BytesIO(), 5)
    try:
        pickler.dump(value)
    except (pickle.PicklingError, RecursionError):
        return b""
    lists = set(map(id, rows))
    return (
        file.getvalue()
        if len(lists) == len(rows) and pickler.memo.copy().keys() == lists | {id(value)}
        else b""
    )


def _ends_otherwise(row: list[Any]) -> bool:
    return type(next(reversed(row), 0)) is not int


class _NumbersPickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> NoReturn:
        raise pickle.PicklingError


def loads(data: bytes, table: TableReader, ref: Callable[[int], Any], kept: Sequence[Any]) -> list[Any]:
    if data == FIRST_KEPT:
        return [kept[0]]
    is_short = len(data) <= _LONGEST_NAME
    if is_short and (named := _named_by.get(data)) is not None and _is_importable(named):
        return [named]
    unpickler = _Unpickler(io.BytesIO(data))
    unpickler.lookups = {"tensor_at": table.tensor, "bytes_at": table.raw, "ref_at": ref}
    unpickler.lookups["kept_at"] = kept.__getitem__
    objects = unpickler.load()
    is_one = is_short and type(objects) is list and len(objects) == 1 and len(_named_by) < _MAX_REMEMBERED
    # Only if the pickle is no more than the name: any other may do something else next time.
    if is_one and data == by_name(objects[0], False):
        _named_by[data] = objects[0]
    return objects


def _is_importable(named: Any) -> bool:
    module = getattr(named, "__module__", None) if type(named) in _NAMED_TYPES else None
    return (
        module not in (None, "__main__")
        and getattr(sys.modules.get(module or ""), named.__name__, None) is named
        and not cloudpickle.list_registry_pickle_by_value()
    )


# The unpickler replaces these four with lookups in the message's tables.


def tensor_at(row: int) -> None:
    raise pickle.UnpicklingError("this pickle is part of an aiorpc message")


def bytes_at(row: int) -> None:
    tensor_at(row)


def ref_at(index: int) -> None:
    tensor_at(index)


def kept_at(index: int) -> None:
    tensor_at(index)


def _same(value: Any) -> Any:
    return value


def _array(lookup: Callable[[int], np.ndarray], row: int, description: Any, shape: Any) -> np.ndarray:
    return arrays.rebuild(lookup(row), description, shape)


def _subclass(lookup: Callable[[int], torch.Tensor], row: int, cls: type[torch.Tensor]) -> torch.Tensor:
    # Unlike `as_subclass`, this keeps the tensor's place in the autograd graph.
    tensor = lookup(row)
    tensor.__class__ = cls
    return tensor


def set_tensor_attributes(tensor: torch.Tensor, attributes: dict[str, Any]) -> None:
    if not isinstance(tensor, np.ndarray):  # As it is in a process without torch.
        vars(tensor).update(attributes)


def _set_class_state(setter: Callable[[type, Any], Any], cls: type, state: Any) -> None:
    """cloudpickle would give a class that comes back new methods, cut off from their module's globals."""
    if not classes.is_original.setdefault(cls, False) and cls not in classes.keepers:
        setter(cls, state)


def _hook_table(next_id: int) -> OrderedDict[int, Any]:
    """An empty table for hooks that arrive. Each process counts from 0, so new ones must skip their keys."""
    torch.utils.hooks.RemovableHandle.next_id = max(torch.utils.hooks.RemovableHandle.next_id, next_id)
    return OrderedDict()


class _BoundedFile(io.BytesIO):
    def __init__(self, table: TableWriter) -> None:
        self._table = table

    def write(self, data: Any) -> int:
        self._table.check_room(self.tell() + memoryview(data).nbytes)
        return super().write(data)


class _Unpickler(pickle.Unpickler):
    lookups: dict[str, Callable[[int], Any]]

    def persistent_load(self, index: Any) -> Any:
        return self.lookups["kept_at"](int(index))

    def find_class(self, module: str, name: str) -> Any:
        if module == __name__ and name in self.lookups:
            return self.lookups[name]
        found = super().find_class(module, name)
        if name in _CLASS_MAKERS and module.startswith("cloudpickle"):
            return functools.partial(classes.find_or_make, found)
        return jagged.rebuild if (module, name) == ("torch.nested", "nested_tensor_from_jagged") else found


class Pickler(definitions.CodePickler):
    is_for_keeping = False  # Then any parameter takes its hooks along, and tensors come from nowhere else.

    def __init__(self, file: io.BytesIO, table: TableWriter, add_ref: Callable[[Reference], int]) -> None:
        super().__init__(file)
        self._table = table
        self._add_ref = add_ref
        # The classes whose instances are pickle's own business, with the arguments of `_NEW` if that will do.
        self._ordinary: dict[type, tuple[type, ...]] = {}
        self._hook_tables: dict[int, set[int]] = {}  # By id, the keys that travel.
        self._module_parameters: set[int] = set()
        self._without_hooks: set[int] = set()  # The parameters that have come before any module of theirs.

    def reducer_override(self, obj: Any) -> Any:
        if (arguments := self._ordinary.get(type(obj))) is not None:
            is_plain = arguments and _PICKLE_METHODS.isdisjoint(state := obj.__dict__)
            return (_NEW, arguments, state or None) if is_plain else obj.__reduce_ex__(5)
        reduced = self.reduce(obj)
        if reduced is NotImplemented and _is_ordinary(kind := type(obj)) and kind not in self.dispatch_table:
            self._ordinary[kind] = (kind,) if _is_only_attributes(kind) else ()
        return reduced

    def reduce(self, obj: Any) -> Any:
        kind = type(obj)
        if issubclass(kind, Reference):
            return ref_at, (self._add_ref(obj),)
        if kind is Borrowed:
            self._table.borrow(obj.tensor)
            return _same, (obj.tensor,)
        if kind is np.ndarray and not has_torch() and arrays.has_tensor_dtype(obj):
            return tensor_at, (self._table.add_array(obj, as_tensor=True),)
        if kind is np.ndarray and arrays.is_plain(obj.dtype):
            return _array, (bytes_at, self._table.add_array(obj), arrays.describe(obj.dtype), obj.shape)
        if issubclass(kind, type):
            return self._reduce_class(obj)
        if imported("pyarrow") and (reduced := arrow.reduce(obj)) is not None:
            return reduced
        return (imported("torch") and self._reduce_torch_type(obj, kind)) or super().reducer_override(obj)

    def _reduce_torch_type(self, obj: Any, kind: type) -> Any:
        handle_type = torch.utils.hooks.RemovableHandle
        if issubclass(kind, torch.Tensor):
            return self._reduce_tensor(obj)
        if issubclass(kind, torch.nn.parallel.DistributedDataParallel):
            return _same, (obj.module,)  # The wrapper is hooks and a process group, which stay behind.
        if issubclass(kind, torch.nn.Module):
            self._note_module(obj)
            return self._with_late_hooks(obj) if self._without_hooks else None
        elif kind is handle_type:
            self._note_hooks(table() or {} for table in (obj.hooks_dict_ref, *obj.extra_dict_ref))
        elif issubclass(kind, OrderedDict) and id(obj) in self._hook_tables:
            keys = self._hook_tables[id(obj)]
            kept = [(key, hooks.to_send(hook)) for key, hook in obj.items() if key in keys]
            return _hook_table, (handle_type.next_id,), None, None, iter(kept)
        return None

    def _reduce_class(self, cls: type) -> Any:
        reduced = super().reducer_override(cls)
        if reduced is NotImplemented or len(reduced) < 6:
            return reduced
        make, args, state, _, _, set_state = reduced
        set_state = functools.partial(_set_class_state, set_state)
        return make, classes.on_leaving(cls, args), state, None, None, set_state

    def is_elsewhere(self, obj: Any) -> bool:
        """Whether the receiver has it already."""
        return False

    def _note_hooks(self, tables: Iterable[dict[int, Any]]) -> None:
        """Notes the keys of the hooks that travel. Some tables hold their options, under the same keys."""
        tables = [table for table in tables if table]
        entries = [item for table in tables for item in table.items() if callable(item[1])]
        kept = {key for key, hook in entries if not hooks.stays_behind(hook)}
        self._hook_tables.update((id(table), kept) for table in tables)

    def _note_module(self, module: torch.nn.Module) -> None:
        if tables := [table for table in torch_private.module_hook_tables(module) if table]:
            self._note_hooks(tables)
            hooks.warn_of_copies(
                module, (each for table in tables for each in table.values() if callable(each))
            )
        for parameter in torch_private.own_parameters(module):
            if self.is_elsewhere(parameter):
                continue
            if holds_own_data(parameter):
                with torch_private.ignoring_subclasses():
                    self._table.add_parameter(parameter, of_module=True)
            self._module_parameters.add(id(parameter))

    def _with_late_hooks(self, module: torch.nn.Module) -> Any:
        late = [each for each in torch_private.own_parameters(module) if id(each) in self._without_hooks]
        if not late or isinstance(reduced := module.__reduce_ex__(5), str) or len(reduced) != 5:
            return None
        self._without_hooks.difference_update(map(id, late))
        tables = [(each, hooks.tables_to_send(each)) for each in late]
        self._note_hooks(table for _, own in tables for table in own)
        return *reduced[:2], (reduced[2], tables), *reduced[3:], hooks.set_state_and_late_hooks

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        kind = type(tensor)
        if not holds_own_data(tensor):
            if tensor.layout is torch.jagged and not isinstance(tensor, torch.nn.Parameter):
                return jagged.reduce(tensor)
            exempt = id(tensor) in self._module_parameters or torch.nn.parameter.is_lazy(tensor)
            if not exempt and tensor.requires_grad and torch.is_grad_enabled():
                raise TypeError(f"gradients cannot flow through a {kind.__name__}; detach it first")
            find = None if self.is_for_keeping else getattr(tensor, "__aiorpc_by_value__", None)
            if find is None:
                return None
            if isinstance(tensor, torch.nn.Parameter):
                return torch.nn.Parameter, (find(), tensor.requires_grad)
            return _same, (find(),)
        self._table.has_subclasses = True
        with torch_private.ignoring_subclasses():
            is_parameter = issubclass(kind, torch.nn.Parameter)
            row = self._table.add_parameter(tensor) if is_parameter else self._table.add(tensor)
        plain = kind is torch.Tensor or kind is torch.nn.Parameter
        build = (tensor_at, (row,)) if plain else (_subclass, (tensor_at, row, kind))
        state = (
            tensor.__getstate__() if not plain and _overrides(kind, "__getstate__") else vars(tensor) or None
        )
        setter = None if not plain and _overrides(kind, "__setstate__") else set_tensor_attributes
        if is_parameter and not (self.is_for_keeping or id(tensor) in self._module_parameters):
            self._without_hooks.update([id(tensor)] if hooks.has_any(tensor) else ())
        elif is_parameter and (tables := hooks.tables_to_send(tensor)):
            self._note_hooks(tables)
            return (*build, (state, setter, tables), None, None, hooks.set_state_and_hooks)
        return (*build, state, None, None, setter)


class _NamingPickler(Pickler):
    def __init__(self, kept: list[Any], *rest: Any) -> None:
        super().__init__(*rest)
        self._kept = kept

    def reduce(self, obj: Any) -> Any:
        if not definitions.goes_by_value(obj):
            return super().reduce(obj)
        self._kept.append(obj)
        return kept_at, (len(self._kept) - 1,)


class SharingPickler(_NamingPickler):
    """A pickler that names the objects with these ids, as it does a script's code."""

    def __init__(self, ids: Collection[int], *rest: Any) -> None:
        super().__init__(*rest)
        self._ids = ids

    def persistent_id(self, obj: Any) -> int | None:
        if id(obj) not in self._ids:
            return None
        self._kept.append(obj)
        return len(self._kept) - 1

    def is_elsewhere(self, obj: Any) -> bool:
        return id(obj) in self._ids


class _AnsweringPickler(Pickler):
    """A class that goes back to where it was defined takes none of its state along."""

    def __init__(self, has_class: Callable[[type], bool], *rest: Any) -> None:
        super().__init__(*rest)
        self._has_class = has_class

    def _reduce_class(self, cls: type) -> Any:
        reduced = super()._reduce_class(cls)
        is_there = reduced is not NotImplemented and self._has_class(cls)
        return (classes.find, (classes.key_in(reduced[1]),)) if is_there else reduced


class _SameScriptPickler(Pickler):
    def reduce(self, obj: Any) -> Any:
        if _is_named_in_main(obj):
            return NotImplemented
        return torchscript.reduce(obj) or super().reduce(obj)


def _is_ordinary(kind: type) -> bool:
    """Whether what `reduce` says of one instance holds for all."""
    special: tuple[type, ...] = (type, types.ModuleType, OrderedDict, np.ndarray, *definitions.FUNCTIONS)
    if imported("torch"):
        special += (torch.Tensor, torch.nn.Module, torch.utils.hooks.RemovableHandle)
    if (pyarrow := imported("pyarrow")) is not None:
        special += (pyarrow.Array, pyarrow.Buffer)
    return kind.__module__ != "builtins" and not issubclass(kind, special)


def _is_only_attributes(kind: type) -> bool:
    """Whether its instances have a `__dict__` and nothing else, and leave their pickle to Python."""
    return (
        kind.__basicsize__ == _Attributes.__basicsize__
        and bool(kind.__dictoffset__)
        and all(
            base.__flags__ & _IS_WRITTEN_IN_PYTHON and _PICKLE_METHODS.isdisjoint(vars(base))
            for base in kind.__mro__[:-1]
        )
    )


class _Attributes:
    pass


def _is_named_in_main(obj: Any) -> bool:
    if not isinstance(obj, (types.FunctionType, type)) or obj.__module__ != "__main__":
        return False
    found: Any = sys.modules["__main__"]
    for name in obj.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is obj


def holds_own_data(tensor: torch.Tensor) -> bool:
    """Subclasses that only wrap other tensors, or have no data yet, know best how to pickle themselves."""
    kind = type(tensor)
    has_slots = kind.__basicsize__ != torch.Tensor.__basicsize__  # So a plain tensor cannot become one.
    return not (_overrides(kind, "__torch_dispatch__") or has_slots or torch.nn.parameter.is_lazy(tensor))


def _overrides(kind: type, method: str) -> bool:
    return getattr(kind, method, None) is not getattr(torch.Tensor, method, None)
