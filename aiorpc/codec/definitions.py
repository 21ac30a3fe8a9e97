"""Functions, classes and modules: which go by name, and how those travel that cloudpickle cannot send."""

from __future__ import annotations

import functools
import marshal
import operator
import pkgutil
import sys
import types
from collections.abc import Callable
from typing import Any, cast

import cloudpickle

from aiorpc import lazy
from aiorpc.lazy import imported

CACHED = type(functools.lru_cache(len))
FUNCTIONS = (types.FunctionType, CACHED)

_DISPATCHER = cast(Any, functools.singledispatch(len)).__code__
_METHODS = (types.MethodType, types.BuiltinMethodType)
_BUILTIN_TYPES = frozenset(kind for kind in vars(types).values() if type(kind) is type)
_transformers = lazy.module("aiorpc._torch.transformers")
_compiled = lazy.module("aiorpc._torch.compiled")

# It is source, so that it runs on every Python and every release of aiorpc.
_VERSION_CHECK = """\
import sys
if sys.version_info[:2] != ({0}, {1}):
    raise RuntimeError(
        "the code was compiled by Python {0}.{1}, and its receiver runs Python %d.%d. Use one version, or "
        "move the code to a module that both can import" % sys.version_info[:2]
    )
"""


def goes_by_value(obj: Any) -> bool:
    """Whether it is a function or a class that the receiver cannot import."""
    if type(obj) not in FUNCTIONS and (not issubclass(type(obj), type) or obj in _BUILTIN_TYPES):
        return False
    module = getattr(obj, "__module__", None)
    if module == "__main__" or not isinstance(module, str) or _is_registered(module):
        return True
    found: Any = imported(module)
    for name in getattr(obj, "__qualname__", "").split("."):
        found = getattr(found, name, None)
    return found is not obj


def _is_registered(module: str) -> bool:
    if module.startswith("transformers_modules.") and (own := imported(module)):
        cloudpickle.register_pickle_by_value(own)  # A model's own code, which no other process has loaded.
    registered = cloudpickle.list_registry_pickle_by_value()
    return bool(registered) and any(f"{module}.".startswith(f"{each}.") for each in registered)


def is_importable_module(module: types.ModuleType) -> bool:
    name = getattr(module, "__name__", "")
    package, _, last = name.rpartition(".")
    return (imported(name) or getattr(imported(package), last, None)) is module and not _is_registered(name)


def reduce_special(obj: Any) -> Any:
    """Reduces the wrappers, modules and methods that cloudpickle would get wrong. None for anything else."""
    kind = type(obj)
    if kind in FUNCTIONS:
        return _reduce_wrapper(obj) if is_wrapper(obj) and goes_by_value(obj) else None
    if kind is functools.cached_property:
        return kind, (obj.func,), {"attrname": obj.attrname}
    if kind is functools.singledispatchmethod:
        return kind, (obj.func,), {"dispatcher": obj.dispatcher}
    if kind is not types.ModuleType and issubclass(kind, types.ModuleType) and is_importable_module(obj):
        return pkgutil.resolve_name, (obj.__name__,)  # Such as `torch.backends.cudnn` or `torch.ops.aten`.
    if kind in _METHODS:
        # These are methods of a hidden generator, and a copy of that would draw the sender's numbers.
        for module in map(imported, ("random", "numpy.random")):
            if getattr(module, name := getattr(obj, "__name__", ""), None) is obj:
                return getattr, (module, name)
    return None


def is_wrapper(function: Any) -> bool:
    """Whether its insides belong to this process, so that the receiver has to wrap the function anew."""
    if type(function) is CACHED or function.__code__ is _DISPATCHER:
        return True
    return bool(vars(function) and imported("torch._dynamo") and _compiled.recipe(function))


def _reduce_wrapper(function: Any) -> Any:
    if type(function) is CACHED:
        wrap = functools.partial(_cached, **function.cache_parameters())
        attributes = {name: value for name, value in vars(function).items() if name != "cache_parameters"}
        return wrap, (function.__wrapped__,), attributes
    if function.__code__ is _DISPATCHER:
        registry = dict(function.registry)
        return functools.singledispatch, (function.__wrapped__,), registry, None, None, _register
    wrap, inner = _compiled.recipe(function)
    return wrap, (inner,)


def _cached(function: Callable[..., Any], **parameters: Any) -> Any:
    return functools.lru_cache(**parameters)(function)


def _register(dispatcher: Any, registry: dict[type, Any]) -> None:
    for kind, function in registry.items():
        dispatcher.register(kind, function)


class Reduced:
    """Stands in a pickle for the result of a call that the receiver makes."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self._call = function, args

    def __reduce__(self) -> Any:
        return self._call


class CodePickler(cloudpickle.Pickler):
    def __init__(self, file: Any) -> None:
        super().__init__(file, protocol=5)
        self._version_check: Reduced | None = None

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is types.CodeType:
            return self.reduce_code(obj)
        if imported("transformers.modeling_utils"):
            if type(obj) is types.FunctionType and _transformers.is_capture(obj):
                return functools.partial, (_transformers.no_capture,)
            if _transformers.is_model(obj):
                return _transformers.reduce_model(obj)
        return reduce_special(obj) or super().reducer_override(obj)

    def reduce_code(self, code: types.CodeType) -> Any:
        """Reduces code, behind a check of the receiver's Python: another's bytecode would crash it."""
        if self._version_check is None:
            self._version_check = Reduced(exec, _VERSION_CHECK.format(*sys.version_info), {})
        return marshal.loads, (Reduced(operator.getitem, (self._version_check, marshal.dumps(code)), 1),)
