"""What one caller passes to a handler."""

from __future__ import annotations

import functools
import inspect
import typing
from collections.abc import Sequence
from typing import Any

from aiorpc.lazy import imported, torch


def callers_signature(handler: Any, *, is_batched: bool = False) -> inspect.Signature:
    """With its annotations evaluated. Those of a batched function describe lists of what callers pass."""
    if imported("torch") and isinstance(handler, torch.nn.Module):
        handler = handler.forward
    fixed = handler.keywords if isinstance(handler, functools.partial) else {}
    signature = inspect.signature(handler, eval_str=True)
    parameters = [each for each in signature.parameters.values() if each.name not in fixed]
    if not is_batched:
        return signature.replace(parameters=parameters)
    parameters = [each.replace(annotation=_item_of(each.annotation)) for each in parameters]
    return inspect.Signature(parameters, return_annotation=_item_of(signature.return_annotation))


def _item_of(annotation: Any) -> Any:
    is_list = typing.get_origin(annotation) in (list, Sequence) and typing.get_args(annotation)
    return typing.get_args(annotation)[0] if is_list else inspect.Parameter.empty
