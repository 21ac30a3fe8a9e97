"""One value, copied to many workers."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from aiorpc.client import Client, call_options_of, dialer_of
from aiorpc.cluster.join import Group
from aiorpc.concurrency.future import Future
from aiorpc.concurrency.gathering import combine
from aiorpc.concurrency.modes import Modes
from aiorpc.rref import RRef, when_created
from aiorpc.runtime.creation import Creation

T = TypeVar("T")

_SENT_DIRECTLY_BYTES = 1 << 20  # So much leaves this process sooner than workers can pass it on.


class _FirstCopy(Creation):
    """Notes the script's code in the value, and what in it needs gradients."""

    definitions: Sequence[Any] = ()

    has_modules = has_inputs = False
    value_size = 0

    def start(self, timeout: float | None = None, inherited: Modes | None = None) -> Future[Any]:
        if (encoded := self.encoded) is not None:
            self.definitions, self.value_size = encoded.definitions, encoded.size
        if encoded is not None and self.grad:
            self.has_modules = bool(encoded.module_parameters)
            self.has_inputs = len(encoded.differentiable) > len(encoded.module_parameters)
        return super().start(timeout, inherited)


def broadcast(clients: Iterable[Client] | Group, value: T) -> Future[list[RRef[T]]]:
    """Leaves a copy of `value` on each worker, as `remote` would. The refs are in the order of the clients.

    Workers that are peers pass it on, so this process sends a large value once.

    It sends every copy itself if they come to under 1 MiB, or if passing it on would lose devices or
    gradients.
    """
    targets = [clients[name] for name in clients] if isinstance(clients, Group) else list(clients)
    if strangers := [each for each in targets if not isinstance(each, Client)]:
        raise TypeError(f"broadcast() takes clients, not a {type(strangers[0]).__name__}")
    refs = _start_copies(targets, value) if targets else []
    created = list(map(when_created, refs))
    return combine(created, lambda: refs)


def _start_copies(clients: list[Client], value: Any) -> list[RRef[Any]]:
    first = _FirstCopy(dialer_of(clients[0]).connection(), {})
    first.invoke(operator.getitem, ((value,), 0), {}, call_options_of(clients[0]))
    refs = [first.ref()]
    # Between workers, tensors would miss their devices, and a module's copy would feed its gradients to the
    # original. Without gradients it does not, but then neither do the other tensors.
    has_devices = any(dialer_of(each).connection().sending.device_map for each in clients)
    is_small = first.value_size * (len(clients) - 1) <= _SENT_DIRECTLY_BYTES
    is_direct = is_small or has_devices or (first.has_modules and first.has_inputs)
    for index, client in enumerate(clients[1:]):
        if first.has_modules and not is_direct:
            client = client.with_options(grad=False)
        # With the code, so that each worker has this process's variables for it.
        parts = (value,) if is_direct else (refs[index // 2].by_value(), *first.definitions)
        refs.append(client.remote(operator.getitem, parts, 0))
    return refs
