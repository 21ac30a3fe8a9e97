"""How an optimizer reaches its shards. Calls to one shard run in the order they were made."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from aiorpc.autograd.deposits import parts_of
from aiorpc.autograd.tape import Linked
from aiorpc.future import Future, failed, finished
from aiorpc.optim import shard
from aiorpc.refs import Hold
from aiorpc.rref import RRef
from aiorpc.runtime.endpoint import REVISION


class Site:
    """A shard on a worker. With a `module`, it runs in that one's turn, and so in order with its forward."""

    def __init__(self, ref: RRef[shard.Shard], module: RRef[Any] | None = None) -> None:
        self._turn = (module or ref).with_options(grad=False)
        self._shard = ref.by_value()

    @property
    def revision(self) -> int:
        """The worker's, which says what its shards can do."""
        place = self._turn._peek()
        return (place.owner or place.route.peer).revision if isinstance(place, Hold) else REVISION

    def call(self, method: Callable[..., Any], *args: Any) -> Future[Any]:
        return self._turn.call(method, self._shard, *args)

    def keep(self, method: Callable[..., Any], *args: Any) -> Any:
        """Like `call`, but returns the result in a form that other sites take as an argument."""
        return self._turn.remote(method, self._shard, *args).by_value()


class LocalSite(Site):
    """A shard in this process. It runs at once, as a plain optimizer would, unless it needs other sites."""

    def __init__(self, local: shard.Shard) -> None:
        super().__init__(RRef(local))
        self._local = local
        self._queued: Future[Any] = finished(None)

    def call(self, method: Callable[..., Any], *args: Any) -> Future[Any]:
        if self._has_to_wait(args):
            self._queued = super().call(method, *args)
            return self._queued
        try:
            with torch.inference_mode(False), torch.no_grad():
                return finished(method(None, self._local, *args))
        except Exception as error:
            return failed(error)

    def keep(self, method: Callable[..., Any], *args: Any) -> Any:
        if not self._has_to_wait(args):
            return self.call(method, *args).value()
        kept = super().keep(method, *args)
        self._queued = super().call(shard.read_settings)  # Its turn comes after that one's.
        self._queued._ignore_failure()
        return kept

    def _has_to_wait(self, args: tuple[Any, ...]) -> bool:
        return not self._queued.done() or any(isinstance(each, Linked) for each in parts_of(args))
