"""A handler whose collective has timed out must not answer with what that has left in its tensors."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from aiorpc._torch import distributed as torch_distributed
from aiorpc._torch import nccl
from aiorpc.concurrency.executor import is_on_its_thread
from aiorpc.concurrency.jobs import in_thread
from aiorpc.lowlevel import HandlerHook
from aiorpc.nn.collectives import abortable


class CheckingCollectives(HandlerHook):
    def __init__(self) -> None:
        self._lock, self._steps = threading.Lock(), 0  # A step on the loop may overlap one on a thread.
        self._counts: dict[dist.ProcessGroup, int] = {}
        self._unchecked: Callable[[], None] | None = None

    def on_start(self, request: Any, args: Any) -> Any:
        return self._step()

    def around_steps(self, request: Any) -> Any:
        return self._step

    def on_yield(self, request: Any, item: Any) -> Any:
        try:
            self._check_if_on_thread()
        except RuntimeError as error:
            raise request.handler_failure(error) from None
        return item

    def before_sending(self) -> Any:
        return (check := self._take_check()) and in_thread(check)

    @contextlib.contextmanager
    def _step(self) -> Iterator[None]:
        """Other handlers' collectives, between its steps, are not its concern."""
        with self._lock:
            if not self._steps:
                self._counts = _operations_started()
            self._steps += 1
        try:
            yield
        finally:
            with self._lock:
                self._note_collectives()
                self._steps -= 1
        self._check_if_on_thread()

    def _note_collectives(self) -> None:
        before, self._counts = self._counts, _operations_started()
        if used := [each for each, count in self._counts.items() if count != before.get(each, 0)]:
            stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None
            self._unchecked = functools.partial(abortable.wait_for_nccl, used, stream)

    def _take_check(self) -> Callable[[], None] | None:
        with self._lock:
            if self._steps:
                self._note_collectives()
            check, self._unchecked = self._unchecked, None
        return check

    def _check_if_on_thread(self) -> None:
        if is_on_its_thread() and (check := self._take_check()) is not None:
            check()


def _operations_started() -> dict[dist.ProcessGroup, int]:
    groups = filter(nccl.backend_of, torch_distributed.registered_groups())
    return {group: torch_distributed.operations_started(group) for group in groups}
