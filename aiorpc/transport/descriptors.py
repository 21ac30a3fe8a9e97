"""Notices that a worker is out of file descriptors. gRPC then stops accepting, and says nothing."""

from __future__ import annotations

import errno
import logging
import os

logger = logging.getLogger("aiorpc")

OUT_OF_DESCRIPTORS = "the worker is out of file descriptors; raise its limit on open files (ulimit -n)"
_SPARE = 12  # A connection's lanes take some, and the next client needs one to be told.


class DescriptorWatch:
    def __init__(self) -> None:
        self._had_room = True

    def has_room(self) -> bool:
        """Whether another connection would fit. Logs it when that stops being so."""
        opened: list[int] = []
        has_room = True
        try:
            while len(opened) < _SPARE:
                opened.append(os.open(os.devnull, os.O_RDONLY))
        except OSError as error:
            has_room = error.errno not in (errno.EMFILE, errno.ENFILE)
        for each in opened:
            os.close(each)
        if self._had_room and not has_room:
            logger.warning(OUT_OF_DESCRIPTORS)
        self._had_room = has_room
        return has_room
