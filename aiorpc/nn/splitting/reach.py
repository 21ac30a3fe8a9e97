"""Finds the functions, classes and variables that some code may use, by the names that it mentions."""

from __future__ import annotations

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
from aiorpc.containers import everything_in
from aiorpc.nn.splitting.contents import ABSENT, OPERATIONS

Key = tuple[str, str]  # A module or a class as `pkgutil.resolve_name` takes it, and a name in that.
Origin = tuple[str, str, bytes]  # A package, a name and, for a script's function, its code.

_NEVER_FOLLOWED = sys.stdlib_module_names | {"aiorpc", "cloudpickle"}
_ENTRIES = ("forward", *OPERATIONS)
_GENERATOR_MODULES = ("random", "numpy.random")
_MAX_LOOKED_AT = 256  # In the value of a variable, for the classes and functions that it holds.


class Reach:
    def __init__(self) -> None:
        self.origins: dict[Key, Origin] = {}  # Of the functions and classes that a worker imports itself.
        self.variables: dict[Key, Any] = {}  # The data of the user's own modules, with its holder.
        self.script_classes: list[type] = []
        self.uses_other_generators = False
        self._roots: dict[Any, Any] = {}  # Classes, and code with its globals.
        self._classes: set[type] = set()
        self._codes: set[types.CodeType] = set()
        self._names = set(_ENTRIES)
        self._seen: dict[tuple[int, str], tuple[Any, ...]] = {}  # A table, a name and what was there.
        self._is_stale: Any = None

    def add(self, values: Iterable[Any]) -> None:
        """Takes classes and functions, and of any other value its class."""
        for value in values:
            each = (
                value if type(value) is types.FunctionType or issubclass(type(value), type) else type(value)
            )
            function = each if type(each) is types.FunctionType else None
            if (root := function.__code__ if function else each) not in self._roots:
                self._roots[root] = function and function.__globals__  # Its closure must not be kept.
                self._add_value(each, None)

    def up_to_date(self) -> Reach:
        if self._is_stale is None:
            tables, names, values = ([each[at] for each in self._seen.values()] for at in range(3))
            getters, absent = [table.get for table in tables], [ABSENT] * len(tables)
            self._is_stale = lambda: any(map(operator.is_not, map(_call, getters, names, absent), values))
        if not self._is_stale():
            return self
        fresh = Reach()
        fresh._roots = self._roots
        for root, namespace in self._roots.items():
            if namespace is None:
                fresh._add_value(root, None)
            elif _is_users(namespace.get("__name__")):
                fresh._add_code(root, namespace)
        return fresh

    def _add_value(self, value: Any, named_in: str | None) -> None:
        """A library's function is read only from its own file, or else all of torch would be."""
        value = _function_in(value)
        if isinstance(value, type):
            if named_in is None or _is_users(value.__module__):
                self._add_class(value, is_made=named_in is not None)
        elif type(value) in definitions.FUNCTIONS:
            for each in (value, inspect.unwrap(value)):
                module = getattr(each, "__globals__", {}).get("__name__")
                if module is not None and (module == named_in or _is_users(module)):
                    self._add_code(each.__code__, each.__globals__)
        elif type(value) is types.BuiltinMethodType or type(value) is types.MethodType:
            self.uses_other_generators |= definitions.reduce_special(value) is not None

    def _add_class(self, cls: type, *, is_made: bool) -> None:
        for base in cls.__mro__:
            is_followed = _package_of(base.__module__) not in _NEVER_FOLLOWED and base is not torch.nn.Module
            if is_followed and base not in self._classes and not issubclass(base, torch.Tensor):
                self._classes.add(base)
                if definitions.goes_by_value(base) and _is_users(base.__module__):
                    self.script_classes.append(base)
                for name in [*self._names, *(["__init__", "__post_init__", "backward"] if is_made else [])]:
                    self._add_member(base, name)

    def _add_code(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        if code in self._codes:
            return
        self._codes.add(code)
        names = {name for each in bytecode.with_nested(code) for name in each.co_names}
        home = sys.modules.get(module := namespace.get("__name__", ""))
        is_importable = home is not None and vars(home) is namespace and module != "__main__"
        pending = [(home if is_importable else None, namespace, name) for name in bytecode.global_names(code)]
        modules = set()
        for holder, table, name in pending:
            value = self._note(holder, table, name, module)
            if isinstance(value, types.ModuleType) and value not in modules:
                modules.add(value)
                self.uses_other_generators |= value.__name__ in _GENERATOR_MODULES
                is_named = value.__name__ != "__main__" and definitions.is_importable_module(value)
                pending += [
                    (value if is_named else None, vars(value), each) for each in names & vars(value).keys()
                ]
        new = names - self._names
        self._names |= new
        for cls in list(self._classes):
            for name in new:
                self._add_member(cls, name)

    def _add_member(self, cls: type, name: str) -> None:
        # An entry that is missing is watched too, since a patch may add it.
        if name in _ENTRIES or (name in vars(cls) and (name[:2] != "__" or callable(vars(cls)[name]))):
            self._note(
                None if definitions.goes_by_value(cls) else cls, vars(cls), name, cls.__module__, id(cls)
            )

    def _note(self, holder: Any, table: Mapping[str, Any], name: str, named_in: str, key: int = 0) -> Any:
        """`holder` is the module or class that `table` belongs to, if a worker imports that."""
        value = table.get(name, ABSENT)
        if (seen := (key or id(table), name)) in self._seen:
            return value
        self._seen[seen], self._is_stale = (table, name, value), None
        if value is ABSENT or isinstance(value, types.ModuleType):
            return value
        module = named_in if holder is None else holder.__module__ if key else holder.__name__
        is_code = _is_code(value)
        if holder is not None:
            path = f"{module}:{holder.__qualname__}" if key else module
            if _is_users(module) and not is_code and not hasattr(type(value), "__get__"):
                self.variables[path, name] = holder
            elif (origin := origin_of(value)) is not None:
                self.origins[path, name] = origin
        if is_code:
            self._add_value(value, named_in)
        elif _is_users(module):
            for each in everything_in(value, torch.Tensor, limit=_MAX_LOOKED_AT):
                self._add_value(each if _is_code(each) else type(each), "")
        return value


def origin_of(value: Any) -> Origin | None:
    """Tells something callable from a patch in its place."""
    if not callable(value := _function_in(value)):
        return None
    if type(value) is types.FunctionType:
        module = value.__globals__.get("__name__")
        code = value.__code__.co_code if module == "__main__" else b""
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
def _is_users(module: str | None) -> bool:
    """Whether it is neither part of Python nor installed."""
    if _package_of(module) in _NEVER_FOLLOWED or _package_of(module) == "torch":
        return False
    path = Path(getattr(sys.modules.get(module or ""), "__file__", None) or "")
    is_installed = bool({"site-packages", "dist-packages"} & set(path.parts))
    return module == "__main__" or not (is_installed or path.is_relative_to(sysconfig.get_path("stdlib")))
