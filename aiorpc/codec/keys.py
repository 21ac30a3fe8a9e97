"""Keys with equal hashes are easy to make, and filling a dict or a set with them takes quadratic time."""

from __future__ import annotations

import operator
from collections import Counter
from typing import Any

MAX_COLLISIONS = 1024
_COMPARISONS_FOR_A_KEY = 64


def as_keys(keys: list[Any]) -> list[Any]:
    """Small groups are ordinary, since -1 and -2 have the same hash. Nobody can foresee those of strings."""
    if len(keys) > MAX_COLLISIONS and set(map(type, keys)) != {str}:
        counts = Counter(map(hash, keys)).values()
        comparisons = sum(map(operator.mul, counts, counts)) - len(keys)
        if comparisons > MAX_COLLISIONS**2 + _COMPARISONS_FOR_A_KEY * len(keys):
            raise ValueError("too many keys of a dict or set share their hashes")
    return keys
