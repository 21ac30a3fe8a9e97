"""Reads the frames of threads that are running."""

from __future__ import annotations

import contextlib
import gc
import sys
import threading
import traceback
from collections.abc import Iterator
from types import FrameType

from aiorpc.utils.forking import on_fork

_lock = threading.RLock()
on_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@contextlib.contextmanager
def stacks() -> Iterator[dict[int, list[FrameType]]]:
    """Each thread's frames by its id, innermost first. Read `f_locals` only inside the block.

    Python 3.11 may collect garbage in the middle of reading a frame. A finalizer then lets the frame's thread
    return, and freed memory is read. A `collector.Pause` would not do, since another thread's can end it.
    """
    with _lock:
        threshold, found = gc.get_threshold()[0], {}
        try:
            gc.set_threshold(0)
            found = {thread: _frames_from(top) for thread, top in sys._current_frames().items()}
            yield found
        finally:
            gc.set_threshold(threshold)
            for frames in found.values():
                frames.clear()  # A frame that held itself would keep its callers' variables.


def _frames_from(top: FrameType) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_stack(top)]
