"""Lets a reply say whether its call has changed some state. A later question could find the worker dead."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, Protocol

from aiorpc.runtime import hooks
from aiorpc.runtime.hooks import CallHook, HandlerHook
from aiorpc.runtime.outgoing import Call

NAME_BYTES = 16


class Watcher(Protocol):
    def look(self, question: bytes) -> Callable[[], bool]:
        """Before a handler. Returns what tells, after it, whether the state differs."""


watchers: weakref.WeakValueDictionary[bytes, Watcher] = weakref.WeakValueDictionary()  # By a random name.


def ask(call: Call, name: bytes, question: bytes, hear: Callable[[bool], None]) -> None:
    """`hear` gets the answer before the call's future finishes."""
    call.scope["watch"] = name + question
    call.hooks = (*call.hooks, _Hearing(hear))


class _Hearing(CallHook):
    def __init__(self, hear: Callable[[bool], None]) -> None:
        self._hear = hear

    def on_reply(self, reply: Any, size: int) -> None:
        if reply.HasField("changed"):
            self._hear(reply.changed)


class _Looking(HandlerHook):
    def __init__(self, watcher: Watcher, question: bytes) -> None:
        self._watcher, self._question = watcher, question
        self._differs: Callable[[], bool] | None = None
        self._has_changed = True  # If the handler does not return.

    def on_start(self, request: Any, args: Any) -> None:
        self._differs = self._watcher.look(self._question)

    def on_return(self) -> None:
        self._has_changed = self._differs is not None and self._differs()

    def on_reply(self, reply: dict[str, Any]) -> None:
        if self._differs is not None:
            reply["changed"] = self._has_changed


def _on_scope(request: Any) -> None:
    if (watch := request.scope.watch) and (watcher := watchers.get(watch[:NAME_BYTES])) is not None:
        request.hooks = (*request.hooks, _Looking(watcher, watch[NAME_BYTES:]))


hooks.on_scope.append(_on_scope)
