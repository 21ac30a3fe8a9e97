"""What one caller passes to a handler."""

from __future__ import annotations

import functools
import inspect
import types
import typing
from collections import abc
from typing import Any

from aiorpc.lazy import imported, torch

_UNIONS = (typing.Union, types.UnionType)
_COLUMNS = (list, tuple, abc.Sequence, abc.Collection, abc.Iterable)


def callers_signature(handler: Any, *, is_batched: bool = False) -> inspect.Signature:
    """The signature that callers see, with its annotations evaluated. A batched function's describe lists."""
    if imported("torch") and isinstance(handler, torch.nn.Module):
        handler = handler.forward
    fixed = handler.keywords if isinstance(handler, functools.partial) else {}
    signature = inspect.signature(handler, eval_str=True)
    parameters = [each for each in signature.parameters.values() if each.name not in fixed]
    if not is_batched:
        return signature.replace(parameters=parameters)
    parameters = [each.replace(annotation=_item_of(each.annotation)) for each in parameters]
    return inspect.Signature(parameters, return_annotation=_item_of(signature.return_annotation))


def bare(annotation: Any) -> Any:
    """An annotation without `Annotated` and `| None`."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    others = [each for each in arguments if each is not type(None)]
    if origin is typing.Annotated or (origin in _UNIONS and len(others) == 1):
        return bare(others[0])
    return annotation


def _item_of(annotation: Any) -> Any:
    column = bare(annotation)
    if typing.get_origin(column) not in _COLUMNS or not typing.get_args(column):
        return inspect.Parameter.empty
    item = typing.get_args(column)[0]
    return typing.Optional[item] if type(None) in typing.get_args(annotation) else item  # noqa: UP045
