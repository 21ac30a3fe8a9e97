"""Brings a spawned worker's log records to its parent's handlers, as lines of JSON on a pipe."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from aiorpc.runtime.logs import access


class Setup(NamedTuple):
    """As much of a process's logging as decides which records are made."""

    levels: dict[str, int]
    disabled_up_to: int
    heard: list[str]  # The topmost loggers that have handlers.

    @staticmethod
    def here() -> Setup:
        root = logging.getLogger()
        loggers = [
            each for each in (root, *root.manager.loggerDict.values()) if isinstance(each, logging.Logger)
        ]
        levels = {each.name: each.level for each in loggers if each.level or each is root}
        heard = [each.name for each in loggers if [*filter(_is_served, _upward(each))][-1:] == [each]]
        return Setup(levels, root.manager.disable, heard)


def _upward(logger: logging.Logger | None) -> Iterator[logging.Logger]:
    while logger is not None:
        yield logger
        logger = logger.parent


def _is_served(logger: logging.Logger) -> bool:
    return any(not isinstance(each, logging.NullHandler | _Forwarder) for each in logger.handlers)


def forward(fd: int, worker: str, setup: Setup) -> None:
    """The worker's side. `basicConfig` takes effect here only if it would have in the parent."""
    for name, level in setup.levels.items():
        logging.getLogger(name).setLevel(level)
    logging.disable(setup.disabled_up_to)
    os.set_inheritable(fd, False)
    root, lock = logging.getLogger(), threading.RLock()
    root.handlers = []  # A forked worker has copies of the parent's.
    for logger in map(logging.getLogger, setup.heard):
        logger.addHandler(_Forwarder(fd, worker, logger, lock))
    logging.lastResort = _Forwarder(fd, worker, root, lock)


class _Forwarder(logging.Handler):
    def __init__(self, fd: int, worker: str, top: logging.Logger, lock: Any) -> None:
        super().__init__()
        self._fd, self._worker, self._top, self.lock = fd, worker, top, lock

    def emit(self, record: logging.LogRecord) -> None:
        try:
            if (logger := self._first_unserved(record.name)) is None:
                return
            prefix = "" if record.name == access.name else f"[{self._worker}] "  # Its lines may be JSON.
            fields = vars(record) | {"msg": prefix + record.getMessage(), "args": None, "exc_info": None}
            if record.exc_info:
                fields["exc_text"] = logging.Formatter().formatException(record.exc_info)
            fields |= {"processName": self._worker, "worker": self._worker}
            line = json.dumps([logger, {name: _as_json(value) for name, value in fields.items()}])
            with contextlib.suppress(BrokenPipeError), open(self._fd, "w", closefd=False) as pipe:
                pipe.write(line + "\n")
        except Exception:
            self.handleError(record)

    def _first_unserved(self, name: str) -> str | None:
        """A module that adds a handler on import has it in both processes, and would log everything twice."""
        for logger in _upward(logging.getLogger(name)):
            if _is_served(logger) and logger.parent is not None:
                if logger is self._top:
                    return None
                name = logger.parent.name
            if logger is self._top:
                break
        return name


def _as_json(value: Any) -> Any:
    """NumPy's and torch's numbers stay numbers, for formats such as `%(loss).2f`."""
    with contextlib.suppress(Exception):
        plain = value.item() if getattr(value, "ndim", None) == 0 else value
        json.dumps(plain)
        return plain
    return repr(value)


class Receiver:
    """The parent's side. It is written to as a text stream is."""

    def __init__(self) -> None:
        self._begun: list[str] = []

    def write(self, text: str) -> None:
        *lines, rest = text.split("\n")
        for line in lines:
            whole, self._begun = "".join([*self._begun, line]), []
            # Long lines of a worker's own children may be mixed up, and a handler may fail.
            with contextlib.suppress(Exception):
                _handle(*json.loads(whole))
        self._begun.append(rest)


def _handle(logger: str, fields: dict[str, Any]) -> None:
    logging.getLogger(logger).handle(logging.makeLogRecord(fields))
