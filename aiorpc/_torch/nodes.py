"""What the nodes of an autograd graph have saved of their operators."""

from __future__ import annotations

import functools
import re
from typing import Any

import torch

NO_REDUCTION, MEAN, SUM = range(3)

_SUFFIX = re.compile(r"Backward\d*$")


def operator_of(node: Any) -> str:
    """Such as "Mul" for `MulBackward0`. It is empty for a custom Function, whatever that is called."""
    kind: Any = type(node)
    return _operator_of(kind)


@functools.lru_cache(1024)
def _operator_of(kind: type) -> str:
    is_custom = issubclass(kind, torch.autograd.function.BackwardCFunction)
    return "" if is_custom else _SUFFIX.sub("", kind.__name__)


def saved(node: Any, name: str) -> Any:
    """The operator's argument of that name, or None."""
    return getattr(node, f"_saved_{name}", None)


def shape_of_result(node: Any, index: int = 0) -> list[int]:
    return node._input_metadata[index].shape


def was_a_number(value: Any) -> bool:
    """Whether a saved operand was a Python number. Only type promotion tells its tensor from others."""
    if not isinstance(value, torch.Tensor):
        return True
    narrow = torch.empty((), dtype=torch.float16 if value.is_floating_point() else torch.uint8)
    return value.dtype in (torch.float64, torch.int64) and torch.result_type(value, narrow) is narrow.dtype
