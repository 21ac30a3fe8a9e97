"""Text files, as editors save them, and files that are replaced while they are in use."""

from __future__ import annotations

import io
import json
import logging
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Generic, TypeVar

T = TypeVar("T")

logger = logging.getLogger("aiorpc")


def decode_text(data: bytes, source: object) -> str:
    """Decodes UTF-8, or the UTF-16 that Windows PowerShell writes. Line ends become `\\n`."""
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        raise ValueError(f"{source} is not UTF-8 text ({error.reason}); save it as UTF-8") from None


class Reloaded(Generic[T]):
    """What `load` makes of some files. If they change into something that it refuses, the last one stays."""

    def __init__(self, paths: Iterable[str | os.PathLike[str] | None], load: Callable[[], T]) -> None:
        self._paths, self._load = [Path(each) for each in paths if each is not None], load
        self._seen = self._look()
        self._value = load()

    def _look(self) -> object:
        try:
            return [(it.st_ino, it.st_size, it.st_ctime_ns) for it in map(Path.stat, self._paths)]
        except OSError:
            return None

    def get(self) -> T:
        if (now := self._look()) != self._seen:
            self._seen = now
            try:
                self._value = self._load()
            except (OSError, ValueError) as error:
                logger.warning("keeping the credentials that were read before: %s", error)
        return self._value
