"""All that compat needs from aiorpc beyond its public API."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

import aiorpc
from aiorpc import autograd
from aiorpc._torch import optimizers
from aiorpc.autograd import passes
from aiorpc.autograd.passes import ambient_context
from aiorpc.cluster.join import Group, also_wait_for, join_at, rank_of
from aiorpc.cluster.membership import MAX_OPEN_BARRIERS as MAX_OPEN_BARRIERS
from aiorpc.cluster.store import Place
from aiorpc.cluster.trust import check_name
from aiorpc.concurrency import modes
from aiorpc.concurrency.executor import Executor, blocking
from aiorpc.concurrency.future import add_listener, block_on, has_failed, ignore_failure, loop_of
from aiorpc.config import check_seconds
from aiorpc.lowlevel import (
    NO_ORIGINAL,
    CallOptions,
    Endpoint,
    Handle,
    OwnedValue,
    Ref,
    RemoteRef,
    current_request,
    make_ref,
    owned,
    when_created,
    with_call_options,
)

__all__ = [
    "Executor",
    "Group",
    "Ref",
    "also_wait_for",
    "ambient_context",
    "blocking",
    "check_name",
    "check_seconds",
    "rank_of",
]

_visitors: Counter[int] = Counter()
_visitors_lock = threading.Lock()


# Groups.


def join(
    name: str,
    service: aiorpc.Service,
    where: tuple[str, int | None, int | None],
    ref_type: type[Ref],
    device_maps: Mapping[str, Mapping[torch.device, torch.device]],
    **options: Any,
) -> Group:
    """`where` is the init method, rank and world size. Refs arrive as `ref_type`."""
    place = dataclasses.replace(Place.parse(*where), interface=os.environ.get("TP_SOCKET_IFNAME", "").strip())
    if place.rank is None:
        raise ValueError("init_rpc() needs a rank: pass rank=, or set RANK with init_method='env://'")

    def prepare(endpoint: Endpoint) -> None:
        endpoint.ref_type = ref_type
        endpoint.shares_main = endpoint.keeps_strides = True

    return join_at(place, name, service, device_maps, options, prepare).wait()


# Calls.


def _options(timeout: float | None) -> CallOptions:
    """As in torch, a handler always has gradients on, and they cross a call only inside a context."""
    is_linked = ambient_context.get() != 0 and torch.is_grad_enabled()
    return CallOptions(timeout, grad=True, unlinked=not is_linked)


def with_torch_options(client: aiorpc.Client, timeout: float | None) -> aiorpc.Client:
    return with_call_options(client, _options(timeout))


def detach_handler() -> None:
    """As in torch, a handler's own calls outlive its deadline, and autocast stays with its caller."""
    current_request.set(None)
    if modes.current().autocast:
        modes.GRAD.impose()


def when_done(future: aiorpc.Future[Any], listener: Callable[[Any], object]) -> None:
    """`listener` runs on the thread that finishes the future, and must not block."""
    ignore_failure(future)
    add_listener(future, listener)


def wait(future: aiorpc.Future[Any], timeout: float | None) -> None:
    """Times out with a `RuntimeError`, as everything in torch RPC does."""
    if not future.done() and not block_on(future, timeout):
        raise aiorpc.DeadlineExceeded(f"the wait timed out after {timeout:g} s")
    future.result()


def pending_like(other: aiorpc.Future[Any]) -> aiorpc.Future[Any]:
    """A new future that, like `other`, refuses to block the loop that `other` needs."""
    return aiorpc.Future(loop_of(other))


# Refs.


def as_native(ref: Ref, timeout: float | None) -> aiorpc.RRef[Any]:
    handle = ref.__handle__
    return make_ref(
        aiorpc.RRef, Handle(handle.use(), handle.token, False, _options(timeout), handle.original)
    )


def owner_name(ref: Ref) -> str | None:
    """None stands for this process."""
    place = ref.__handle__.place
    return (place.owner or place.table.peer).name if isinstance(place, RemoteRef) else None


def creation_of(ref: Ref) -> aiorpc.Future[Any] | None:
    """The call that makes the value, if this process sent it."""
    place = ref.__handle__.place
    return place.created if isinstance(place, RemoteRef) else None


def created(ref: Ref, timeout: float | None = None) -> aiorpc.Future[Any]:
    return creation_of(ref) or when_created(as_native(ref, timeout))


def value_on_owner(ref: Ref, timeout: float | None) -> Any:
    handle = ref.__handle__
    place = handle.use()
    if isinstance(place, OwnedValue):
        wait(place.settled, timeout)
        if place.failure is None:
            return place.value if handle.original is NO_ORIGINAL else handle.original
        return as_native(ref, None).to_here().wait()
    wait(created(ref, timeout), timeout)  # This process has called itself.
    own = owned.find(place.id)
    if own is None or (handle.token and not _options(None).unlinked):
        return as_native(ref, timeout).to_here().wait()  # A copy, but tied to the call that made it.
    return make_ref(aiorpc.RRef, Handle(own)).to_here().wait()


def unsent_error(outcome: aiorpc.Future[Any] | Ref) -> BaseException | None:
    """Why a call, or the creation of a ref, failed before it left this thread."""
    if isinstance(outcome, Ref):
        return as_native(outcome, None).to_here().exception() if owner_name(outcome) is None else None
    if not has_failed(outcome) or outcome.cancelled():
        return None
    error = outcome.exception()
    return error if isinstance(error, aiorpc.SerializationError) and not error.maybe_ran else None


# Gradient contexts.


def new_context(context_id: int) -> aiorpc.autograd.Context:
    context = aiorpc.autograd.context()
    context.id = context_id
    return context


def is_open_here(context_id: int) -> bool:
    return context_id in passes.context_holds


def gradients_of(context_id: int) -> dict[torch.Tensor, torch.Tensor]:
    return passes.gradients_of(context_id).to_dict()


def keep_until_closed(context_id: int, kept: object) -> None:
    passes.context_holds.get(context_id, []).append(kept)


def backward(context_id: int, tensors: list[torch.Tensor], retain_graph: bool) -> None:
    pass_ = autograd.BackwardPass(tensors, None, retain_graph, context_id=context_id)
    try:
        with _plain_modes():
            pass_.run()
    except RuntimeError:
        raise
    except Exception as error:  # torch reports every failure of a pass as a RuntimeError.
        raise RuntimeError(f"the backward pass raised {type(error).__name__}: {error}") from error


@contextlib.contextmanager
def _plain_modes() -> Iterator[None]:
    with torch.inference_mode(False):
        outer = modes.GRAD.install()
        try:
            yield
        finally:
            outer.impose()


@contextlib.contextmanager
def visiting(context_id: int) -> Iterator[list[object]]:
    """For a pass that starts here, in another process's context. Yields what keeps its gradients alive."""
    with _visitors_lock:
        _visitors[context_id] += 1
        kept = passes.context_holds.setdefault(context_id, [passes.gradients_of(context_id)])
    try:
        yield kept
    finally:
        with _visitors_lock:
            _visitors[context_id] -= 1
            if not _visitors[context_id]:
                del _visitors[context_id], passes.context_holds[context_id]


def expect_other_trainers(optimizer: object) -> None:
    """From now on a step may come in the middle of a forward here. Being ready for that slows handlers."""
    autograd.add_updater(optimizer, None)


def has_several_open() -> bool:
    return len(passes.context_holds) > 1


def step(optimizer: torch.optim.Optimizer, context_id: int) -> None:
    parameters = list(dict.fromkeys(each for group in optimizer.param_groups for each in group["params"]))
    with autograd.updating(parameters, context_id):
        autograd.preserve([each for each in parameters if each.grad is not None], context_id)
        optimizers.step(optimizer)
