"""Brings a spawned worker's log records to its parent's handlers, as lines of JSON on a pipe."""

from __future__ import annotations

import contextlib
import json
import logging
import os
from typing import Any, NamedTuple

from aiorpc.runtime.logs import access


class Setup(NamedTuple):
    """As much of a process's logging as decides which records are made."""

    levels: dict[str, int]
    disabled_up_to: int
    has_root_handlers: bool

    @staticmethod
    def here() -> Setup:
        root = logging.getLogger()
        loggers = [root, *root.manager.loggerDict.values()]
        levels = {each.name: each.level for each in loggers if isinstance(each, logging.Logger)}
        chosen = {name: level for name, level in levels.items() if level or name == root.name}
        return Setup(chosen, root.manager.disable, bool(root.handlers))


def forward(fd: int, worker: str, setup: Setup) -> None:
    """The worker's side."""
    for name, level in setup.levels.items():
        logging.getLogger(name).setLevel(level)
    logging.disable(setup.disabled_up_to)
    os.set_inheritable(fd, False)
    if setup.has_root_handlers:
        logging.getLogger().handlers = [_Forwarder(fd, worker)]
    else:  # So that `basicConfig` still takes effect on the worker, as it would in the parent.
        logging.lastResort = _Forwarder(fd, worker)


class _Forwarder(logging.Handler):
    def __init__(self, fd: int, worker: str) -> None:
        super().__init__()
        self._fd, self._worker = fd, worker

    def emit(self, record: logging.LogRecord) -> None:
        try:
            prefix = "" if record.name == access.name else f"[{self._worker}] "  # Its lines may be JSON.
            fields = vars(record) | {"msg": prefix + record.getMessage(), "args": None, "exc_info": None}
            if record.exc_info:
                fields["exc_text"] = logging.Formatter().formatException(record.exc_info)
            fields |= {"processName": self._worker, "worker": self._worker}
            line = json.dumps([_first_unserved(record.name), fields], default=repr, skipkeys=True)
            with contextlib.suppress(BrokenPipeError), open(self._fd, "w", closefd=False) as pipe:
                pipe.write(line + "\n")
        except Exception:
            self.handleError(record)


def _first_unserved(name: str) -> str:
    """A module that adds a handler on import has it in both processes, and would log everything twice."""
    logger = logging.getLogger(name)
    while logger.parent is not None:
        if any(not isinstance(each, logging.NullHandler) for each in logger.handlers):
            name = logger.parent.name
        logger = logger.parent
    return name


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
