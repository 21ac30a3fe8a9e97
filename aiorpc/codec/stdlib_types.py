"""Values of the standard library that travel without pickle, each as a name and a plain value."""

from __future__ import annotations

import datetime
import decimal
import pathlib
import uuid
import zoneinfo
from collections.abc import Callable
from typing import Any

_PATHS = {"path": pathlib.Path, "posix_path": pathlib.PurePosixPath, "windows_path": pathlib.PureWindowsPath}


def _write_clock(value: datetime.datetime | datetime.time) -> tuple[str, int, str | None]:
    """A zone that has no name in the time zone database leaves only its offset."""
    zone = value.tzinfo.key if isinstance(value.tzinfo, zoneinfo.ZoneInfo) else None
    return value.isoformat(), value.fold, zone


def _read_clock(kind: Any) -> Callable[[Any], Any]:
    def read(parts: Any) -> Any:
        text, fold, zone = parts
        value = kind.fromisoformat(text).replace(fold=fold)
        return value if zone is None else value.replace(tzinfo=zoneinfo.ZoneInfo(zone))

    return read


def _from(plain: type, make: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """The constructors take other things too, such as the size of a `bytearray`."""

    def read(value: Any) -> Any:
        if type(value) is not plain:
            raise ValueError(f"expected {plain.__name__}, not {type(value).__name__}")
        return make(value)

    return read


WRITERS: dict[type, tuple[bytes, Callable[[Any], Any]]] = {
    bytearray: (b"bytearray", bytes),
    uuid.UUID: (b"uuid", str),
    decimal.Decimal: (b"decimal", str),
    datetime.datetime: (b"datetime", _write_clock),
    datetime.time: (b"time", _write_clock),
    datetime.date: (b"date", datetime.date.isoformat),
    datetime.timedelta: (b"timedelta", lambda span: (span.days, span.seconds, span.microseconds)),
    type(pathlib.Path()): (b"path", str),
    pathlib.PurePosixPath: (b"posix_path", str),
    pathlib.PureWindowsPath: (b"windows_path", str),
}
READERS: dict[str, Callable[[Any], Any]] = {
    "bytearray": _from(bytes, bytearray),
    "uuid": _from(str, uuid.UUID),
    "decimal": _from(str, decimal.Decimal),
    "datetime": _from(tuple, _read_clock(datetime.datetime)),
    "time": _from(tuple, _read_clock(datetime.time)),
    "date": _from(str, datetime.date.fromisoformat),
    "timedelta": _from(tuple, lambda parts: datetime.timedelta(*parts)),
    **{name: _from(str, kind) for name, kind in _PATHS.items()},
}


def simplest(value: Any) -> str | float | bytes:
    """The value as text, a number or bytes, for a caller that has none of these types."""
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    return bytes(value) if isinstance(value, bytearray) else str(value)
