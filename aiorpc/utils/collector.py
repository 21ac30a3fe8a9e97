"""Making many containers sets off collections of the whole heap, which take longer than the making."""

from __future__ import annotations

import gc

from aiorpc.utils.forking import on_fork

_pausers: set[Pause] = set()


class Pause:
    """Holds the garbage collector back in a block. Of blocks that overlap, the first to begin decides."""

    def __enter__(self) -> None:
        if gc.isenabled():
            _pausers.add(self)
            gc.disable()

    def __exit__(self, *_: object) -> None:
        if self in _pausers:
            gc.enable()
            _pausers.discard(self)


def _after_fork() -> None:
    if _pausers:
        _pausers.clear()
        gc.enable()


on_fork(after_in_child=_after_fork)
