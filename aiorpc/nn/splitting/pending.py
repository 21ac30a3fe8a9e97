"""Results of calls that have been put off, and how to find out which calls can be."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn, Protocol

import torch

from aiorpc import _torch
from aiorpc._torch import modules as insides


class Deferred(Protocol):
    def run(self) -> None: ...


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.deferred: Deferred | None = None
        self.probes: list[tuple[weakref.ref[torch.Tensor], Callable[[], None]]] = []


this_thread = _ThisThread()


def flush() -> None:
    """Makes the calls that this thread has put off."""
    deferred, this_thread.deferred = this_thread.deferred, None
    if deferred is not None:
        deferred.run()


class Output(NamedTuple):
    """Of one call among several that travel together."""

    step: int
    position: int | None  # In a tuple.

    def within(self, result: Any) -> Any:
        return result if self.position is None else result[self.position]


class Pending(torch.Tensor):
    """Any look at it makes the calls, after which this very object is the ordinary tensor that one gave."""

    origin: tuple[Deferred, Output]

    @staticmethod
    def of(deferred: Deferred, output: Output) -> Pending:
        has_grad = torch.is_grad_enabled()
        pending = insides.without_data(Pending, (), torch.float32, _torch.CPU, has_grad)
        pending.origin = deferred, output
        if has_grad:
            with _torch.ignoring_subclasses():
                pending.register_hook(_refuse_gradient)
        return pending

    def fulfil(self, value: torch.Tensor) -> None:
        del self.origin
        insides.become(self, value)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for each in _torch.leaves_of((args, kwargs)):
            if type(each) is Pending:
                each.origin[0].run()
        flush()
        return func(*args, **(kwargs or {}))

    __torch_dispatch__ = __torch_function__  # type: ignore[assignment]


def _refuse_gradient(_grad: torch.Tensor) -> NoReturn:
    raise RuntimeError(
        "the output of a module on a worker went straight into a custom autograd Function, as it had not in "
        "the first forward. Pass it output.clone() instead."
    )


class Probe(torch.Tensor):
    """An ordinary tensor, which reports a use that a `Pending` in its place would not survive."""

    @staticmethod
    def attach(tensor: torch.Tensor, report: Callable[[], None]) -> None:
        this_thread.probes.append((weakref.ref(tensor), report))
        tensor.__class__ = Probe

    @staticmethod
    def detach_all() -> None:
        _set_class_of_probes(torch.Tensor)
        this_thread.probes = []

    @staticmethod
    @contextlib.contextmanager
    def lifted() -> Iterator[None]:
        _set_class_of_probes(torch.Tensor)
        probes, this_thread.probes = this_thread.probes, []
        try:
            yield
        finally:
            this_thread.probes += [probe for probe in probes if probe[0]() is not None]
            _set_class_of_probes(Probe)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        used = {id(each) for each in _torch.leaves_of((args, kwargs))}
        reports = [report for tensor, report in this_thread.probes if id(tensor()) in used]
        for report in reports if insides.is_in_custom_forward() else ():
            report()
        # Without any, they are another thread's.
        with Probe.lifted() if reports else _torch.ignoring_subclasses():
            return func(*args, **(kwargs or {}))


def _set_class_of_probes(kind: type[torch.Tensor]) -> None:
    for reference, _ in this_thread.probes:
        if (tensor := reference()) is not None:
            tensor.__class__ = kind
