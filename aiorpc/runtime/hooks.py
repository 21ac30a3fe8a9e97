"""Where autograd, the profiler and scripts attach. The runtime knows none of them.

A layer adds functions to the lists below. Such a function looks at one request and, if the layer has a part
in it, gives it a `CallHook` or a `HandlerHook`. A request without any pays for none. Hooks are handed their
request, and must not keep it: the cycle would keep its refs alive.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from aiorpc.lazy import has_torch

on_call: list[tuple[Callable[[], object], Callable[[Any], None]]] = []
"""A `Call` is about to be sent. The first of a pair takes a quick look at the calling thread, such as at a
context variable, and the second gets the call only if that finds something."""
on_history: list[Callable[[Any], None]] = []
"""A `Call` is about to be sent that may be part of an autograd graph. On the calling thread."""
on_recorded: list[Callable[[Any], None]] = []
"""The reply to a `Call`, or an item, says that the callee has recorded it, or has refused to."""
on_request: list[Callable[[Any], None]] = []
"""An `IncomingRequest` has come. On the loop."""
on_scope: list[Callable[[Any], None]] = []
"""Like `on_request`, and before it, but only for a request that has a scope."""
around_steps: list[Callable[[Any], Any]] = []
"""Like `HandlerHook.around_steps`, for every request. It costs a plain function's call nothing."""
on_share: list[Callable[[Any, Any], Any]] = []
"""`RRef(value)` is being made. It gets the `Handle` and the value, and returns what others are to see."""
on_notice: list[Callable[[Any], None]] = []
"""A `Cancel` has come that is not of one request."""
before_closing: list[Callable[[Any], Any]] = []
"""These connections are about to be closed on purpose. It may return a future for that to wait for."""
middleware: list[Callable[..., Any]] = []
"""As a service's, for every endpoint, and outside those."""
operations: dict[int, Any] = {}
"""The `IncomingRequest` class of each operation that a layer adds."""
counters: dict[str, Callable[[], int]] = {"graphs": lambda: 0}
"""For `stats()`."""

# `scripting` sets these. Only a request that has a script's code, or a ref that holds some, gets to them.
send_code: Callable[..., Any]
follow_code: Callable[..., None]
guard_relayed_code: Callable[[Any], Any]
make_code_cache: Callable[[Any, bytes], Any]

pending: dict[str, bool] = {}
"""The modules of the layers, each with whether it needs torch. One attaches itself as it is imported."""


def load() -> None:
    """Attaches the layers. That imports torch, if it is installed.

    It cannot wait for the first tensor. The import would then race with the user's own and count against a
    call's deadline, and a checkpoint might have begun.
    """
    for name, needs_torch in list(pending.items()):
        if has_torch() or not needs_torch:
            importlib.import_module(name)
    pending.clear()


async def prepare_to_close(connections: Any) -> None:
    for prepare in before_closing:
        if (done := prepare(connections)) is not None:
            await done


def step_guards(request: Any) -> list[Callable[[], AbstractContextManager[Any]]]:
    sources = [*(hook.around_steps for hook in request.hooks), *around_steps]
    return [guard for source in sources if (guard := source(request)) is not None]


class CallHook:
    def enter(self) -> None:
        """Sets the context variables for requests that are made on the call's behalf."""

    def on_reply(self, reply: Any, size: int) -> None: ...

    def on_item(self, size: int) -> None: ...

    def ahead_of_item(self) -> list[Any]:
        """The futures that have to end before a generator goes on from an item with a history."""
        return []

    def on_complete(self) -> None:
        """The reply's large buffers, which follow it, are there too."""

    def read(self, call: Any, message: Any, refs: list[Any], reply: Any) -> Any:
        """May decode the result in the runtime's place. `reply` is None for an item of a stream."""
        return NotImplemented


class HandlerHook:
    """In the order in which they are called."""

    def enter(self) -> None:
        """Sets the context variables of the handler, and of requests that are made on its behalf."""

    def around_steps(self, request: Any) -> Callable[[], AbstractContextManager[Any]] | None:
        """What each step of a coroutine or a generator is to run inside."""
        return None

    def on_arguments(self, request: Any, decoder: Any, refs: list[Any]) -> None:
        """Their tensors are there, and the value is yet to be built from them."""

    def on_start(self, request: Any, args: Any) -> AbstractContextManager[Any] | None:
        """Returns what the handler is to run inside."""
        return None

    def on_return(self) -> None: ...

    def on_yield(self, request: Any, item: Any) -> Any:
        """Returns the item of a stream that is to be sent."""
        return item

    def on_encoded_item(self, request: Any, encoded: Any, message: Any) -> None:
        """May add refs to the message."""

    def on_outcome(self, request: Any, outcome: Any, encoded: Any) -> None:
        """May change the `Outcome`. `encoded` is None if no result is sent."""

    def before_sending(self) -> Any:
        """May return a future that a coroutine's result or item has to wait for, and fails with."""
        return None

    def on_reply(self, reply: dict[str, Any]) -> None:
        """May add fields to the reply, which may be a failure."""

    def close(self) -> None: ...
