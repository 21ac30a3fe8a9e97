"""Where each of a worker's requests stands. It is read from the frames, so a call pays nothing for it."""

from __future__ import annotations

import gc
import threading
import traceback
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

from aiorpc.codec.failures import is_our_frame
from aiorpc.runtime import logs
from aiorpc.runtime.handlers import HandlerRequest
from aiorpc.utils import threads

_WRAPPERS = ("anext_awaitable", "async_generator_asend")  # They have no attribute for what they wrap.
# Reading a frame's variables copies them for as long as it lasts, so only these brief ones are read.
_ENTRIES = {HandlerRequest.call_handler.__code__, HandlerRequest.take_step.__code__}


def describe(requests: Sequence[Any], now: float, limit: int) -> list[dict[str, Any]]:
    """Call it on the loop. All that have a thread are listed, and the first `limit` of the others."""
    on_threads = _requests_on_threads()
    others = set([each for each in requests if each not in on_threads][:limit])
    return [
        _entry(each, on_threads.get(each), now) for each in requests if each in on_threads or each in others
    ]


def _entry(request: Any, on_thread: list[FrameType] | None, now: float) -> dict[str, Any]:
    task = getattr(request, "task", None)
    frames = on_thread or ([] if task is None else list(_awaited(task.get_coro())))
    first = next((at for at, each in enumerate(frames) if not is_our_frame(each)), None)
    if on_thread is None and not request.ran:
        state, frames = "queued" if request.ready else "waiting", []
    else:
        state = "running"
    frames = frames[first:]
    name = logs.name_of(request)
    if not name and frames and first is not None:
        name = frames[0].f_code.co_name
    return {
        "function": name or f"({logs.operation_of(request.fields)})",
        "caller": request.caller or request.connection.refs.peer.name or request.connection.label,
        "state": state,
        "seconds": now - request.began,
        "stack": "".join(traceback.StackSummary.extract((each, each.f_lineno) for each in frames).format()),
    }


def _requests_on_threads() -> dict[Any, list[FrameType]]:
    """Each with its thread's frames, from the outermost that acts for it."""
    found: dict[Any, list[FrameType]] = {}
    with threads.stacks() as stacks:
        del stacks[threading.get_ident()]
        for frames in stacks.values():
            frames.reverse()
            for at, frame in enumerate(frames):
                if frame.f_code in _ENTRIES and (request := frame.f_locals.get("self")) is not None:
                    found |= dict.fromkeys(request.members or [request], frames[at:])
                    break
    return found


def _awaited(awaitable: Any) -> Iterator[FrameType]:
    """The frames of a coroutine and of all that it awaits. A task shows only the first."""
    while awaitable is not None:
        while type(awaitable).__name__ in _WRAPPERS:
            awaitable = gc.get_referents(awaitable)[0]
        for kind, link in (("cr", "cr_await"), ("ag", "ag_await"), ("gi", "gi_yieldfrom")):
            if (frame := getattr(awaitable, f"{kind}_frame", None)) is not None:
                yield frame
                awaitable = getattr(awaitable, link)
                break
        else:
            return
