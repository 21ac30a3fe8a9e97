"""The caller's side of a call: `handler` is one of the names in `handlers`."""

from __future__ import annotations

from typing import Any

import aiorpc
from aiorpc.compat import _core, agent
from aiorpc.compat.agent import Destination


def start(to: Destination, timeout: float, handler: str, /, *args: Any, **kwargs: Any) -> aiorpc.Future[Any]:
    current = agent.current()
    future = current.client(current.worker(to), timeout).call(handler, *args, **kwargs)
    if error := _core.unsent_error(future):
        raise error
    return future
