"""Tells which numbers would stall a process.

Converting between an `int` and a `Decimal` takes time in the square of the digits, and holds the GIL. Ten
characters, such as 1e10000000, stand for enough digits to take hours.
"""

from __future__ import annotations

from collections.abc import Iterable
from decimal import Decimal

MAX_DIGITS = 50_000
TOO_LONG = f"written out, they are as slow to convert as a number of over {MAX_DIGITS} digits"

_FREE_DIGITS = 4300  # What Python itself converts from text.
_FREE_EXPONENT = 400  # Every float's.


def are_too_long(numbers: Iterable[int | str | Decimal]) -> bool:
    """Whether they take longer to convert, together, than one number of `MAX_DIGITS`."""
    return sum(_digits(each) ** 2 for each in numbers) > MAX_DIGITS**2


def _digits(number: int | str | Decimal) -> float:
    """Counts the digits that it has when written out, or returns 0 for an everyday number."""
    if isinstance(number, int):
        length, exponent = number.bit_length() * 3 // 10, 0.0
    else:
        length, exponent = len(text := str(number)), _exponent_of(text)
    return length + exponent if length > _FREE_DIGITS or exponent > _FREE_EXPONENT else 0


def _exponent_of(text: str) -> float:
    try:  # Unlike `int`, `float` reads any number of digits.
        exponent = abs(float(text.lower().partition("e")[2].replace("_", "").strip() or 0))
    except ValueError:
        return 0
    return exponent if exponent <= MAX_DIGITS else MAX_DIGITS  # Also for NaN.
