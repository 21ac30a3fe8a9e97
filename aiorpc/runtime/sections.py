"""Named stretches of a handler's work, for its errors and its caller's profile."""

from __future__ import annotations

import contextlib
import contextvars
from time import monotonic_ns

# While a handler is profiled: the name, row, start and end of each of its sections.
timed: contextvars.ContextVar[list[tuple[str, str, int, int]] | None] = contextvars.ContextVar(
    "aiorpc.sections", default=None
)
_MAX_TIMED = 10_000


def add_note(error: BaseException, note: str) -> None:
    """Python 3.10 has no method for it."""
    with contextlib.suppress(Exception):
        if note not in (notes := vars(error).setdefault("__notes__", [])):
            notes.append(note)


class Section:
    """Sections of one `row` share a track in a trace."""

    __slots__ = ("_began", "_name", "_row")

    def __init__(self, name: str, row: str) -> None:
        self._name, self._row = name, row

    def __enter__(self) -> None:
        self._began = monotonic_ns()

    def __exit__(self, *_: object) -> None:
        if (into := timed.get()) is not None and len(into) < _MAX_TIMED:
            into.append((self._name, self._row, self._began, monotonic_ns()))
