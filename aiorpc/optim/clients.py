"""How an optimizer calls its shards. Calls to one shard run in the order they were made."""

from __future__ import annotations

from typing import Any

import torch

from aiorpc import trees
from aiorpc.concurrency.future import Future, end_of, failed, finished, ignore_failure
from aiorpc.concurrency.gathering import all_done
from aiorpc.lowlevel import Ref, under_lock_of
from aiorpc.optim import guards
from aiorpc.optim.shard import Shard
from aiorpc.order import fence, operations
from aiorpc.rref import RRef, target_of


class ShardClient:
    """Calls a shard on a worker. With a `module`, under that one's lock and in order with its forward."""

    def __init__(self, shard: RRef[Shard], module: RRef[Any] | None = None) -> None:
        self._ref = (shard if module is None else under_lock_of(module, shard)).with_options(grad=False)
        self._has_module = module is not None

    def add_to(self, extent: operations.Extent) -> None:
        extent.add(target_of(self._ref))
        extent.is_locked &= self._has_module

    def local_parameters(self) -> list[torch.Tensor]:
        return []

    def call(self, method: str, *args: Any, **kwargs: Any) -> Future[Any]:
        return self._ref.call(method, *args, **kwargs)

    def keep(self, method: str, *args: Any) -> Any:
        """Like `call`, but returns the result in a form that other shards take as an argument."""
        return self._ref.remote(method, *args).by_value()


class LocalShardClient(ShardClient):
    """Calls a shard in this process: at once, as a plain optimizer would, unless it needs other shards."""

    def __init__(self, shard: Shard) -> None:
        super().__init__(RRef(shard))
        self._shard = shard
        self.queued: Future[Any] = finished(None)

    def add_to(self, extent: operations.Extent) -> None:
        extent.workers.add(guards.HERE)
        extent.values.update(map(id, self._shard.parameters))

    def local_parameters(self) -> list[torch.Tensor]:
        return self._shard.parameters

    def call(self, method: str, *args: Any, **kwargs: Any) -> Future[Any]:
        if self._has_to_wait(args):
            return self._queue(method, *args, **kwargs)
        try:
            with torch.inference_mode(False), torch.no_grad():
                return finished(getattr(self._shard, method)(*args, **kwargs))
        except Exception as error:
            return failed(error)

    def keep(self, method: str, *args: Any) -> Any:
        if not self._has_to_wait(args):
            return self.call(method, *args).value()
        kept = super().keep(method, *args)
        ignore_failure(self._queue("read_settings"))  # It runs after that one.
        return kept

    def _queue(self, method: str, *args: Any, **kwargs: Any) -> Future[Any]:
        self.queued = super().call(method, *args, **kwargs)
        guards.guard(self._shard.parameters, self.queued)
        return self.queued

    def _has_to_wait(self, args: tuple[Any, ...]) -> bool:
        if not self.queued.done() or fence.current_delay() is not None:
            return True
        return bool(trees.leaves(args, Ref))


def end_of_queues(shards: list[LocalShardClient]) -> Future[None]:
    return all_done([end_of(shard.queued) for shard in shards])
