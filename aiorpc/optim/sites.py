"""How an optimizer reaches its shards. Calls to one shard run in the order they were made."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from aiorpc.autograd.deposits import parts_of
from aiorpc.concurrency.future import Future, end_of, failed, finished, ignore_failure
from aiorpc.concurrency.gathering import all_done
from aiorpc.lowlevel import Ref, RepeatedCall
from aiorpc.optim import guards, shard
from aiorpc.order import fence, operations
from aiorpc.rref import RRef, target_of


class Site:
    """A shard on a worker. With a `module`, it runs under that one's lock, in order with its forward."""

    def __init__(self, ref: RRef[shard.Shard], module: RRef[Any] | None = None) -> None:
        self._subject = (module or ref).with_options(grad=False)
        self._shard = ref.by_value()
        self._has_module = module is not None
        self._repeated: dict[object, tuple[object, RepeatedCall]] = {}

    def add_to(self, extent: operations.Extent) -> None:
        extent.add(target_of(self._subject))
        extent.is_locked &= self._has_module

    def call(self, method: Callable[..., Any], *args: Any) -> Future[Any]:
        return self._subject.call(method, self._shard, *args)

    def repeat(self, method: Callable[..., Any], *args: Any) -> Future[Any]:
        """Like `call`, for small plain arguments that are likely to be the same next time."""
        last = self._repeated.get(method)
        if last is None or last[0] != args:
            last = self._repeated[method] = args, RepeatedCall(self._subject, method, self._shard, *args)
        return last[1].start()

    def keep(self, method: Callable[..., Any], *args: Any) -> Any:
        """Like `call`, but returns the result in a form that other sites take as an argument."""
        return self._subject.remote(method, self._shard, *args).by_value()


class LocalSite(Site):
    """A shard in this process. It runs at once, as a plain optimizer would, unless it needs other sites."""

    def __init__(self, local: shard.Shard) -> None:
        super().__init__(RRef(local))
        self._local, self._shard = local, None
        self.queued: Future[Any] = finished(None)

    def add_to(self, extent: operations.Extent) -> None:
        extent.workers.add(guards.HERE)
        extent.values.update(map(id, self._local.parameters))

    def call(self, method: Callable[..., Any], *args: Any) -> Future[Any]:
        if self._has_to_wait(args):
            return self._queue(method, *args)
        try:
            with torch.inference_mode(False), torch.no_grad():
                return finished(method(None, self._local, *args))
        except Exception as error:
            return failed(error)

    repeat = call

    def keep(self, method: Callable[..., Any], *args: Any) -> Any:
        if not self._has_to_wait(args):
            return self.call(method, *args).value()
        kept = super().keep(method, *args)
        ignore_failure(self._queue(shard.read_settings))  # It runs after that one.
        return kept

    def _queue(self, method: Callable[..., Any], *args: Any) -> Future[Any]:
        self.queued = super().call(method, *args)
        guards.guard(self._local.parameters, self.queued)
        return self.queued

    def _has_to_wait(self, args: tuple[Any, ...]) -> bool:
        if not self.queued.done() or fence.current_delay() is not None:
            return True
        return any(isinstance(each, Ref) for each in parts_of(args))


def end_of_queues(sites: list[LocalSite]) -> Future[None]:
    return all_done([end_of(site.queued) for site in sites])
