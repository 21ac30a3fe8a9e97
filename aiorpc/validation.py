"""Checks and converts a call's arguments by their annotations. Needs the `validate` extra."""

from __future__ import annotations

import functools
import inspect
import typing
from collections import abc
from typing import Any

try:
    import pydantic
    from pydantic.fields import FieldInfo
except ImportError as error:
    raise ImportError("validate=True needs pydantic; install aiorpc-torch[validate]") from error

from aiorpc.errors import Rejected
from aiorpc.runtime.inputs import Inflow

_CONFIG = pydantic.ConfigDict(arbitrary_types_allowed=True)  # A tensor is checked by its class.
_ITERATORS = (abc.Iterable, abc.Iterator, abc.AsyncIterable, abc.AsyncIterator)
_MOST_PROBLEMS = 5


class Validator:
    def __init__(self, name: str, signature: inspect.Signature) -> None:
        self._name, self._signature = name, signature
        self._checks: dict[str, Any] = {}
        self._item_checks: dict[str, Any] = {}
        for parameter in signature.parameters.values():
            annotation = Any if parameter.annotation is parameter.empty else parameter.annotation
            if isinstance(field := parameter.default, FieldInfo):
                annotation = typing.Annotated[annotation, field]
            if parameter.kind is parameter.VAR_POSITIONAL:
                annotation = tuple[annotation, ...]  # type: ignore[valid-type]
            elif parameter.kind is parameter.VAR_KEYWORD:
                annotation = dict[str, annotation]  # type: ignore[valid-type]
            elif (typing.get_origin(annotation) or annotation) in _ITERATORS:
                self._item_checks[parameter.name] = _check_of(next(iter(typing.get_args(annotation)), Any))
                annotation = abc.Iterable
            self._checks[parameter.name] = _check_of(annotation)

    def __reduce__(self) -> Any:
        return Validator, (self._name, self._signature)

    def __call__(self, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise Rejected(f"{self._name}(): {error!s:.200}") from None
        given = bound.arguments
        for name, parameter in self._signature.parameters.items():
            if name in given:
                given[name] = self._converted(name, given[name])
            elif isinstance(field := parameter.default, FieldInfo):
                if field.is_required():
                    raise Rejected(f"{self._name}(): missing a required argument: {name!r}")
                given[name] = field.get_default(call_default_factory=True)
        return bound.args, bound.kwargs

    def _converted(self, name: str, value: Any) -> Any:
        if (check := self._item_checks.get(name)) is None:
            return self._apply(self._checks[name], name, value)
        convert = functools.partial(self._apply, check, f"an item of {name}")
        if isinstance(value, Inflow):
            value.convert = convert
            return value
        return iter([convert(item) for item in self._apply(self._checks[name], name, value)])

    def _apply(self, check: Any, name: str, value: Any) -> Any:
        try:
            return check.validate_python((value,))[0]
        except pydantic.ValidationError as error:
            problems = error.errors(include_input=False, include_url=False)[:_MOST_PROBLEMS]
        # The values stay out of the message: they may be large, or private.
        places = (name + "".join(f"[{step!r:.80}]" for step in each["loc"][1:]) for each in problems)
        told = "; ".join(f"{place}: {each['msg']}" for place, each in zip(places, problems, strict=True))
        raise Rejected(f"{self._name}(): {told}")


def _check_of(annotation: Any) -> Any:
    """Inside a tuple, since pydantic takes no config for a model or a dataclass by itself."""
    return pydantic.TypeAdapter(tuple[annotation], config=_CONFIG)
