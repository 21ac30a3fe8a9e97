"""Checks and converts a call's arguments by their annotations. Needs the `validate` extra."""

from __future__ import annotations

import functools
import inspect
import re
import typing
from collections import abc
from decimal import Decimal
from typing import Any

try:
    import pydantic
    from pydantic.fields import FieldInfo
except ImportError as error:
    raise ImportError("validate=True needs pydantic; install aiorpc-torch[validate]") from error

from aiorpc import trees
from aiorpc.codec import numbers
from aiorpc.errors import Rejected
from aiorpc.runtime.inputs import Inflow
from aiorpc.serving.signatures import bare

# A tensor is checked by its class.
_CONFIG = pydantic.ConfigDict(arbitrary_types_allowed=True, revalidate_instances="always")
_ITERATORS = (abc.Iterable, abc.Iterator, abc.AsyncIterable, abc.AsyncIterator)
_MOST_PROBLEMS = 5
_NUMBER = re.compile(r"[-+./_\d\seE]+")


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
            elif (kind := typing.get_origin(inner := bare(annotation)) or inner) in _ITERATORS:
                item = next(iter(typing.get_args(inner)), Any)
                self._item_checks[parameter.name] = kind, _Check(item)
                is_optional = type(None) in typing.get_args(annotation)
                annotation = list[item] | None if is_optional else list[item]  # type: ignore[valid-type]
            self._checks[parameter.name] = _Check(annotation)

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
        kind, item_check = self._item_checks.get(name, (None, None))
        if isinstance(value, Inflow):
            if kind is not None:
                value.convert = functools.partial(self._apply, item_check, f"an item of {name}", has_run=True)
            elif self._signature.parameters[name].annotation not in (inspect.Parameter.empty, Any, object):
                raise Rejected(f"{self._name}(): {name} cannot be streamed, since it is not an iterator")
            return value
        value = self._apply(self._checks[name], name, value)
        if value is None or kind in (None, abc.Iterable):
            return value
        return iter(value) if kind is abc.Iterator else _one_by_one(value)

    def _apply(self, check: Any, name: str, value: Any, *, has_run: bool = False) -> Any:
        try:
            return check(value)
        except OverflowError as error:
            raise Rejected(f"{self._name}(): {name}: {error}", maybe_ran=has_run) from None
        except pydantic.ValidationError as error:
            problems = error.errors(include_input=False, include_url=False)[:_MOST_PROBLEMS]
        # The values stay out of the message: they may be large, or private.
        places = (name + "".join(f"[{step!r:.80}]" for step in each["loc"][1:]) for each in problems)
        told = "; ".join(f"{place}: {each['msg']}" for place, each in zip(places, problems, strict=True))
        raise Rejected(f"{self._name}(): {told}", maybe_ran=has_run)


async def _one_by_one(items: list[Any]) -> abc.AsyncIterator[Any]:
    for item in items:
        yield item


class _Check:
    """Converts a value, unless that would stall the worker or give the handler a number that does."""

    def __init__(self, annotation: Any) -> None:
        # Inside a tuple, since pydantic takes no config for a model or a dataclass by itself.
        self._adapter = pydantic.TypeAdapter(tuple[annotation], config=_CONFIG)

    @functools.cached_property
    def _number_types(self) -> set[str]:
        """The slow ones in the schema, which names each by a string or by a function's name."""
        names = (getattr(each, "__name__", each) for each in _leaves(self._adapter.core_schema))
        words = {name.removesuffix("_validator") for name in names if isinstance(name, str)}
        return words & {"decimal", "fraction"}

    def __call__(self, value: Any) -> Any:
        if self._number_types:
            # Text becomes a `Decimal` quickly whatever its exponent, but not a `Fraction`.
            _check_numbers(value, int | str if "fraction" in self._number_types else int)
        value = self._adapter.validate_python((value,))[0]
        if self._number_types:
            _check_numbers(value, Decimal)
        return value


def _check_numbers(value: Any, kinds: Any) -> None:
    found = (each for each in _leaves(value) if isinstance(each, kinds))
    if numbers.are_too_long(each for each in found if type(each) is not str or _NUMBER.fullmatch(each)):
        raise OverflowError(f"its numbers are too long: {numbers.TOO_LONG}")


def _leaves(value: Any) -> abc.Iterator[Any]:
    """Yields every leaf. Unlike `trees.leaves`, that includes text, keys, and what sets and models hold."""
    pending, seen = [value], set()
    while pending:
        value = pending.pop()
        if isinstance(value, pydantic.BaseModel):
            parts: Any = (each for _, each in value)
        elif isinstance(value, abc.Mapping):
            parts = (*value, *value.values())
        elif isinstance(value, list | set | frozenset):
            parts = value
        elif (children := trees.children(value)) is not None:
            parts = children.values()
        else:
            yield value
            continue
        if id(value) not in seen:
            seen.add(id(value))
            pending += parts
