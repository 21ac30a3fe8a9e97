"""Carries `torch.autograd.detect_anomaly` to workers. torch has one switch for a whole process."""

from __future__ import annotations

import threading
from typing import Any

import torch

from aiorpc.runtime.hooks import HandlerHook
from aiorpc.runtime.scope import current_request
from aiorpc.v1 import exchange_pb2 as pb

_lock = threading.Lock()
_detecting: set[_Detecting] = set()


def on_call(call: Any) -> None:
    """A mode that is on for another caller is not handed on, or busy workers would keep it up for good."""
    parent = current_request.get()
    if not _detecting or (parent is not None and not _detecting.isdisjoint(parent.hooks)):
        checks_nan = torch.is_anomaly_check_nan_enabled()
        call.scope["anomalies"] = pb.ANOMALIES_NAN if checks_nan else pb.ANOMALIES_TRACED


def on_scope(request: Any) -> None:
    """It slows every other handler, so it takes a caller who may run code."""
    if request.scope.anomalies and request.trusted and request.runs_code:
        with _lock:
            if _detecting or not torch.is_anomaly_enabled():  # Otherwise the program itself has it on.
                _detecting.add(hook := _Detecting(request.scope.anomalies == pb.ANOMALIES_NAN))
                request.hooks = (*request.hooks, hook)
                _switch()


class _Detecting(HandlerHook):
    def __init__(self, checks_nan: bool) -> None:
        self.checks_nan = checks_nan

    def close(self) -> None:
        with _lock:
            if self in _detecting:
                _detecting.remove(self)
                _switch()


def _switch() -> None:
    torch.set_anomaly_enabled(bool(_detecting), not _detecting or any(each.checks_nan for each in _detecting))
