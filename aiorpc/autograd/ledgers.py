"""What the runs of one pass in one process share, and how a pass is stopped there."""

from __future__ import annotations

import threading
import weakref
from collections import OrderedDict, deque
from typing import Any

import torch

from aiorpc.autograd.gradients import Gradients
from aiorpc.concurrency.future import Future
from aiorpc.errors import RefLost

_ID_BYTES = 16
_REMEMBERED_STOPS = 1024

# Passes whose ledger went with gradients still in it. One that comes back has lost a connection on the way.
# This only gives the error its type: the root's balance catches any that have been forgotten here.
_dropped: deque[bytes] = deque(maxlen=256)


class Ledger:
    def __init__(self, pass_id: bytes) -> None:
        self._pass_id = pass_id
        self.lock = threading.Lock()
        self.deposits: dict[bytes, tuple[list[torch.Tensor | None], int]] = {}  # Ref id -> sums and count.
        self.wanted: list[torch.Tensor] = []  # What `grad()` asks for, which a callback may reach.
        self.found = Gradients()
        self.for_hooks: dict[torch.Tensor, torch.Tensor] = {}
        self.borrowed: set[int] = set()  # The ids of the leaves that stand for a caller's.
        self.of_calls: list[Any] = []  # The runs that are in a call's graph at the moment.
        self.started: list[dict[object, Future[Any]]] = []  # Of each run.
        self.is_stopped = pass_id in _stopped

    def __del__(self) -> None:
        if self.deposits:
            _dropped.append(self._pass_id)


live: weakref.WeakValueDictionary[bytes, Ledger] = weakref.WeakValueDictionary()
_lock = threading.Lock()
_stopped: OrderedDict[bytes, None] = OrderedDict()


def ledger_of(pass_id: bytes) -> Ledger:
    """It lasts while a run keeps it."""
    if pass_id in _dropped:
        raise RefLost("a connection was lost during backward, and gradients with it", maybe_ran=True)
    with _lock:
        return live.setdefault(pass_id, Ledger(pass_id))


def stop(pass_id: bytes) -> None:
    """From now on the pass adds no gradient in this process, even if it has yet to get here."""
    with _lock:
        _stopped[pass_id[:_ID_BYTES]] = None  # It comes from outside, and may have any length.
        if len(_stopped) > _REMEMBERED_STOPS:
            _stopped.popitem(last=False)
        ledger = live.get(pass_id)
    if ledger is not None:
        ledger.is_stopped = True
        for future in [each for started in ledger.started for each in started.copy().values()]:
            future.cancel()
