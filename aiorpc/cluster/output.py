"""Brings a spawned worker's log records to its parent, and in a notebook its prints too."""

from __future__ import annotations

import codecs
import contextlib
import contextvars
import multiprocessing.connection
import os
import sys
import threading
from typing import Any

from aiorpc.runtime import hooks

_PIECE_BYTES = 64 << 10

_relays: set[Relay] = set()


def needs_relay() -> bool:
    """Whether `sys.stdout` is not this process's file, which a worker would write to."""
    try:
        return sys.stdout is not None and not os.path.sameopenfile(sys.stdout.fileno(), 1)
    except (AttributeError, OSError, ValueError):
        return True


def write_promptly() -> None:
    """Makes a worker's output line-buffered. A larger buffer would be late, and be lost in a kill."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with contextlib.suppress(AttributeError):  # Someone has replaced it.
            stream.reconfigure(line_buffering=True)  # type: ignore[union-attr]


class Relay(hooks.CallHook):
    """Shows a worker's output here. As a hook it does so before a call ends, so in the cell that waits."""

    def __init__(self, name: str, into: Any = None) -> None:
        """With `into`, it has one pipe for that, and no call waits for it: the user's code may be slow."""
        self.worker, self._into = name, into
        self.context = contextvars.copy_context()  # Jupyter keeps the current cell in a context variable.
        self._lock = threading.Lock()
        self._pipes: dict[int, tuple[str, codecs.IncrementalDecoder]] = {}
        self.childs_ends: list[int] = []
        for stream in ("stdout", "stderr") if into is None else ("",):
            ours, theirs = os.pipe()
            os.set_blocking(ours, False)
            self._pipes[ours] = stream, codecs.getincrementaldecoder("utf-8")("replace")
            self.childs_ends.append(theirs)

    def start(self) -> None:
        if self._into is None:
            _relays.add(self)
        threading.Thread(target=self._follow, name=f"aiorpc-{self.worker}-output", daemon=True).start()

    def _follow(self) -> None:
        while pipes := list(self._pipes):
            multiprocessing.connection.wait(pipes)
            for ended in self.drain():
                with self._lock:
                    del self._pipes[ended]
                    os.close(ended)
        _relays.discard(self)

    def drain(self) -> list[int]:
        """Returns the pipes that have ended."""
        ended = []
        with self._lock:
            for pipe, (stream, decoder) in self._pipes.items():
                with contextlib.suppress(BlockingIOError):
                    if not (data := os.read(pipe, _PIECE_BYTES)):
                        ended.append(pipe)
                    into = getattr(sys, stream) if stream else self._into
                    self.context.copy().run(_show, into, decoder.decode(data))
        return ended

    def on_reply(self, reply: Any, size: int) -> None:
        self.drain()

    def on_item(self, size: int) -> None:
        self.drain()


def _show(stream: Any, text: str) -> None:
    if text:
        with contextlib.suppress(Exception):  # The pipe has to be emptied, or the worker would block.
            stream.write(text)


def _attach(call: Any) -> None:
    for relay in list(_relays):
        if relay.worker == call.connection.refs.peer.name:
            relay.context = contextvars.copy_context()
            call.hooks = (*call.hooks, relay)


hooks.on_call.append((_relays.__len__, _attach))
