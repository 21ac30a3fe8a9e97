"""What another thread is doing in torch."""

from __future__ import annotations

import sys
import threading
import traceback

import torch

_CALL_OF_MODULE = torch.nn.Module._call_impl.__code__


def is_in_forward(thread_id: int) -> bool:
    """Whether the thread is inside a call of a module, and not waiting there for another thread."""
    top = sys._current_frames().get(thread_id)
    if top is None or top.f_globals is vars(threading):
        return False
    return any(
        frame.f_code is _CALL_OF_MODULE or frame.f_code.co_name == "forward"
        for frame, _ in traceback.walk_stack(top)
    )
