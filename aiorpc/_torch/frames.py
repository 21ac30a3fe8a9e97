"""What a thread is doing in torch."""

from __future__ import annotations

import sys
import threading
import traceback
from types import FrameType

from aiorpc.utils import threads


def is_in_forward(thread_id: int) -> bool:
    """Whether the thread is inside a call of a module, and not waiting there for another thread."""
    with threads.stacks() as stacks:
        frames = stacks.get(thread_id)
        if not frames or frames[0].f_globals is vars(threading):
            return False
        return any(frame.f_code.co_name in ("_call_impl", "forward") for frame in frames)


def outermost_checkpoint() -> FrameType | None:
    """The frame of the outermost activation checkpoint that this thread is in."""
    stack = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    found = [each for each in stack if each.f_globals.get("__name__") == "torch.utils.checkpoint"]
    return found[-1] if found else None
