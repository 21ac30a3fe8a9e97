"""Looking inside lists, tuples, mappings and dataclasses, and copying them with other contents."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Mapping, MutableMapping
from typing import Any


def children_of(value: Any, mappings: type[Any] = dict) -> dict[Any, Any] | None:
    """By key, index or field name. None if `value` is no container; `mappings` are those that count."""
    if isinstance(value, mappings):
        return dict(value.items())
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return None


def with_children(container: Any, changes: Mapping[Any, Any]) -> Any:
    """A shallow copy of the same type, in which some children are replaced."""
    if isinstance(container, tuple):
        items = [changes.get(index, item) for index, item in enumerate(container)]
        return getattr(type(container), "_make", type(container))(items)
    result = copy.copy(container)
    for key, item in changes.items():
        if isinstance(result, MutableMapping | list):
            result[key] = item
        else:
            object.__setattr__(result, key, item)
    return result
