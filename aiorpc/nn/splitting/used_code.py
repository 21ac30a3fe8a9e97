"""Finds the functions, classes and variables that some code may use, by the names that it mentions."""

from __future__ import annotations

import dis
import enum
import functools
import inspect
import operator
import sys
import sysconfig
import types
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from aiorpc.codec import bytecode, definitions
from aiorpc.nn.splitting.contents import OPERATIONS, is_split
from aiorpc.utils.objects import ABSENT, ATOMS, attributes_of, everything_in

Key = tuple[str, str]  # A module or a class as `pkgutil.resolve_name` takes it, and a name in that.
CodeOrigin = tuple[str, str, bytes]  # A package, a name, and what tells functions of one name apart.

_NEVER_FOLLOWED = sys.stdlib_module_names | {"aiorpc", "cloudpickle"}
_ENTRIES = ("forward", *OPERATIONS)
_GENERATOR_MODULES = ("random", "numpy.random")
_ONLY_FOR_BUILDING = ("__init__", "__post_init__", "__new__", "__init_subclass__")
_ADD_HOOKS = frozenset({"register_hook", "register_prehook", "register_multi_grad_hook"})
DEFAULTS = ("__defaults__", "__kwdefaults__")
_MAX_LOOKED_AT = 256  # In the value of a variable, for the classes and functions that it holds.


class UsedCode:
    def __init__(self, placed: Iterable[type]) -> None:
        """A placed class that a worker cannot import counts as a script's."""
        self._copied = {base for each in placed for base in each.__mro__ if definitions.goes_by_value(base)}
        self.origins: dict[Key, CodeOrigin] = {}  # Of the functions and classes that a worker imports itself.
        self.variables: dict[Key, Any] = {}  # The data of the user's own modules, with its holder.
        self.script_classes: list[type] = []
        self.uses_other_generators = False
        self.runs_in_backward = False  # It adds hooks, or has a custom Function of the user's.
        self.uses_a_split_model = False  # Through a variable of the script.
        self._roots: dict[Any, Any] = {}  # Classes, and code with its globals.
        self._classes: set[type] = set()
        self._functions: set[Any] = set()
        self._codes: set[types.CodeType] = set()
        self._modules: set[types.ModuleType] = set()  # Those of which everything counts.
        self._names = set(_ENTRIES)
        self._seen: dict[tuple[int, str], tuple[Any, ...]] = {}  # A table, a name and what was there.
        self._is_stale: Any = None
        self._is_fresh_look_needed = False  # Something may have grown before a root was added.

    def add(self, values: Iterable[Any]) -> None:
        """Takes modules, classes and functions, and of any other value its class."""
        for value in values:
            each = value if _is_code(value) or isinstance(value, types.ModuleType) else type(value)
            is_copy = type(each) is types.FunctionType and definitions.goes_by_value(each)
            if not _is_bound(each) and (root := each.__code__ if is_copy else each) not in self._roots:
                self._roots[root] = each.__globals__ if is_copy else None  # Its closure must not be kept.
                self._add_root(root, self._roots[root])

    def up_to_date(self) -> UsedCode:
        if self._is_stale is None:
            tables, names, values = ([each[at] for each in self._seen.values()] for at in range(3))
            getters, absent = [table.get for table in tables], [ABSENT] * len(tables)
            growing = [vars(each) for each in (*self._classes, *self._modules) if is_users(_home_of(each))]
            sizes = list(map(len, growing))
            self._is_stale = lambda: (
                any(map(operator.is_not, map(_call, getters, names, absent), values))
                or list(map(len, growing)) != sizes
            )
            if self._is_fresh_look_needed:
                return self._again()
        return self._again() if self._is_stale() else self

    def _again(self) -> UsedCode:
        fresh = UsedCode(self._copied)
        fresh._roots = self._roots
        for root, namespace in self._roots.items():
            fresh._add_root(root, namespace)
        fresh._is_fresh_look_needed = False
        return fresh.up_to_date()

    def _add_root(self, root: Any, namespace: dict[str, Any] | None) -> None:
        self._is_stale, self._is_fresh_look_needed = None, True
        if namespace is None:
            self._add_value(root, None)
        elif is_users(namespace.get("__name__")):
            self._add_code(root, namespace)

    def _add_value(self, value: Any, named_in: str | None) -> None:
        """Follows a class, module or function. In a library it keeps to one file, to spare all of torch."""
        value = _function_in(value)
        if isinstance(value, type):
            if named_in is None or is_users(value.__module__):
                self._add_class(value, is_made=named_in is not None)
        elif isinstance(value, types.ModuleType):
            self._add_whole_module(value)
        elif type(value) in definitions.FUNCTIONS:
            for each in (value, inspect.unwrap(value)):
                module = getattr(each, "__globals__", {}).get("__name__")
                if module is not None and (module in (named_in, "torch.nn.functional") or is_users(module)):
                    self._add_function(each, module)
        elif type(value) is types.BuiltinMethodType or type(value) is types.MethodType:
            self.uses_other_generators |= definitions.reduce_special(value) is not None

    def _add_function(self, function: Any, module: str) -> None:
        if function in self._functions:
            return
        self._functions.add(function)
        self._add_code(function.__code__, function.__globals__)
        if not is_users(module):
            return
        for cell in function.__closure__ or ():  # What a decorator wraps.
            self._add_data(attributes_of(cell).get("cell_contents"))
        for name in DEFAULTS:
            held = everything_in(getattr(function, name), torch.Tensor, limit=_MAX_LOOKED_AT)[1:]
            if held and not definitions.goes_by_value(function):
                self.variables[f"{function.__module__}:{function.__qualname__}", name] = function
            self._add_data(getattr(function, name))

    def _add_class(self, cls: type, *, is_made: bool) -> None:
        """Adds a class's members. For the user's classes that is all, as their code may make up names."""
        for base in cls.__mro__:
            is_followed = _package_of(base.__module__) not in _NEVER_FOLLOWED and base is not torch.nn.Module
            if is_followed and base not in self._classes and not issubclass(base, torch.Tensor):
                self._classes.add(base)
                if base.__module__ == "__main__" or base in self._copied:
                    self.script_classes.append(base)
                names = list(self._names)
                if is_users(base.__module__):
                    self.runs_in_backward |= issubclass(base, torch.autograd.Function)
                    names += [name for name in vars(base) if is_made or name not in _ONLY_FOR_BUILDING]
                for name in names:
                    self._add_member(base, name)

    def _add_whole_module(self, module: types.ModuleType) -> None:
        if is_users(module.__name__) and _holder_for(module) and module not in self._modules:
            self._modules.add(module)
            for name, value in list(vars(module).items()):
                if name[:2] != "__" and not _is_code(value):
                    self._note(module, vars(module), name, module.__name__)

    def _add_code(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        if code in self._codes:
            return
        self._codes.add(code)
        names = {name for each in bytecode.with_nested(code) for name in each.co_names}
        self.runs_in_backward |= bool(names & _ADD_HOOKS)
        home = sys.modules.get(module := namespace.get("__name__", ""))
        holder = _holder_for(home) if home is not None and vars(home) is namespace else None
        values = [self._note(holder, namespace, name, module) for name in bytecode.global_names(code)]
        if is_users(module):
            values += _imported_by(code, namespace)
        modules = set()
        for value in values:
            if isinstance(value, types.ModuleType) and value not in modules:
                modules.add(value)
                self.uses_other_generators |= value.__name__ in _GENERATOR_MODULES
                table = vars(value)
                values += [
                    self._note(_holder_for(value), table, each, module) for each in names & table.keys()
                ]
                if names & {"getattr", "vars"}:
                    self._add_whole_module(value)
        new = names - self._names
        self._names |= new
        for cls in list(self._classes):
            for name in new - set(_ONLY_FOR_BUILDING):
                self._add_member(cls, name)

    def _add_member(self, cls: type, name: str) -> None:
        # An entry that is missing is watched too, since a patch may add it.
        if name in _ENTRIES or (name in vars(cls) and (name[:2] != "__" or callable(vars(cls)[name]))):
            is_own = definitions.goes_by_value(cls) or issubclass(cls, enum.Enum) or name == "_abc_impl"
            self._note(None if is_own else cls, vars(cls), name, cls.__module__, id(cls))

    def _note(self, holder: Any, table: Mapping[str, Any], name: str, named_in: str, key: int = 0) -> Any:
        """Records and follows one name. `holder` is `table`'s module or class, if a worker imports that."""
        value = table.get(name, ABSENT)
        if (seen := (key or id(table), name)) in self._seen:
            return value
        self._seen[seen] = table, name, value
        if value is ABSENT or isinstance(value, types.ModuleType):
            return value
        module = named_in if holder is None else _home_of(holder)
        is_code = _is_code(value) and not _is_bound(value)
        if holder is not None:
            path = f"{module}:{holder.__qualname__}" if key else module
            if is_users(module) and not is_code and not hasattr(type(value), "__get__"):
                self.variables[path, name] = holder
            elif (origin := origin_of(value)) is not None:
                self.origins[path, name] = origin
        if is_users(module):
            self._add_data(value, is_in_script=module == "__main__")
        if _is_code(value):
            self._add_value(value, named_in)
        return value

    def _add_data(self, value: Any, *, is_in_script: bool = False) -> None:
        for each in everything_in(value, (torch.Tensor, *definitions.FUNCTIONS), limit=_MAX_LOOKED_AT):
            if is_in_script and isinstance(each, torch.nn.Module) and is_split(each):
                self.uses_a_split_model = True
                return
            self._add_value(each if _is_code(each) or isinstance(each, types.ModuleType) else type(each), "")


def _imported_by(code: types.CodeType, namespace: dict[str, Any]) -> list[Any]:
    """The modules that it imports as it runs, if this process has them."""
    steps = (step for each in bytecode.with_nested(code) for step in dis.get_instructions(each))
    names = [step.argval for step in steps if step.opname == "IMPORT_NAME"]
    names += [f"{namespace.get('__package__')}.{name}".rstrip(".") for name in names]
    return [sys.modules.get(each) for name in names for each in (name, _package_of(name))]


def _holder_for(module: types.ModuleType) -> types.ModuleType | None:
    return module if module.__name__ != "__main__" and definitions.is_importable_module(module) else None


def _home_of(holder: Any) -> str:
    return holder.__module__ if isinstance(holder, type) else holder.__name__


def _is_bound(value: Any) -> bool:
    """Whether it is a method such as `log.append`, which is data as its object is."""
    owner = value.__self__ if type(value) is types.BuiltinMethodType else None
    return not isinstance(owner, types.ModuleType | type | None) and not definitions.reduce_special(value)


def origin_of(value: Any) -> CodeOrigin | None:
    """Tells something callable from a patch in its place."""
    if not callable(value := _function_in(value)):
        return None
    if type(value) is types.FunctionType:
        module = value.__globals__.get("__name__")
        code = value.__code__.co_code if module == "__main__" else b""
        if is_users(module):
            captured = (attributes_of(cell).get("cell_contents") for cell in value.__closure__ or ())
            code += repr([each for each in captured if type(each) in ATOMS]).encode()
        return _package_of(module), value.__qualname__, code
    named = value if _is_code(value) else type(value)
    return _package_of(getattr(named, "__module__", "")), getattr(named, "__qualname__", ""), b""


def _is_code(value: Any) -> bool:
    return issubclass(type(_function_in(value)), (type, types.BuiltinFunctionType, *definitions.FUNCTIONS))


def _function_in(value: Any) -> Any:
    if type(value) in (staticmethod, classmethod):
        return value.__func__
    return value.fget if type(value) is property else value


_call = getattr(operator, "call", lambda function, *args: function(*args))


def _package_of(module: Any) -> str:
    return str(module).partition(".")[0]


@functools.lru_cache(maxsize=1024)
def is_users(module: str | None) -> bool:
    """Whether it is neither part of Python nor installed."""
    if _package_of(module) in _NEVER_FOLLOWED or _package_of(module) == "torch":
        return False
    path = Path(getattr(sys.modules.get(module or ""), "__file__", None) or "")
    is_installed = bool({"site-packages", "dist-packages"} & set(path.parts))
    return module == "__main__" or not (is_installed or path.is_relative_to(sysconfig.get_path("stdlib")))
