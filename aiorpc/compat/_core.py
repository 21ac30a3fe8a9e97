"""All that compat needs from aiorpc beyond its public API."""

from __future__ import annotations

import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

import aiorpc
from aiorpc import modes
from aiorpc.autograd import gradients, roots
from aiorpc.autograd.gradients import ambient_context
from aiorpc.cluster.join import Group, join_at
from aiorpc.cluster.members import check_name
from aiorpc.cluster.store import Place
from aiorpc.executor import Executor, blocking
from aiorpc.refs import Entry, Hold
from aiorpc.runtime.endpoint import Endpoint
from aiorpc.runtime.message import Handle, owned
from aiorpc.runtime.scope import CallOptions, check_seconds, running_invocation

__all__ = ["Executor", "Group", "ambient_context", "blocking", "check_name", "check_seconds"]

_PLAIN_MODES = modes.Modes(grad=True)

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
    place = Place.parse(*where)
    if place.rank is None:
        raise ValueError("init_rpc() needs a rank: pass rank=, or set RANK with init_method='env://'")

    def prepare(endpoint: Endpoint) -> None:
        endpoint.handle_type = ref_type
        endpoint.shares_main = endpoint.keeps_strides = True

    return join_at(place, name, service, device_maps, options, prepare).wait()


def rank_of(group: Group, name: str) -> int | None:
    member = group._membership.members.get(name)
    return None if member is None else member.rank


def also_wait_for(group: Group, has_work: Callable[[], bool]) -> None:
    """Makes a graceful close wait for work that is not a call."""
    group._activity.has_other_work = has_work


# Calls.


def _options(timeout: float | None) -> CallOptions:
    """As in torch, a handler always has gradients on, and they cross a call only inside a context."""
    is_linked = ambient_context.get() != 0 and torch.is_grad_enabled()
    return CallOptions(timeout, grad=True, unlinked=not is_linked)


def with_torch_options(client: aiorpc.Client, timeout: float | None) -> aiorpc.Client:
    return aiorpc.Client(client._dialer, None, _options(timeout))


def detach_handler() -> None:
    """As in torch, a handler's own calls outlive its deadline, and autocast stays with its caller."""
    running_invocation.set(None)
    if modes.current_autocast():
        _PLAIN_MODES.impose()


def when_done(future: aiorpc.Future[Any], listener: Callable[[Any], object]) -> None:
    """`listener` runs on the thread that finishes the future, and must not block."""
    future._ignore_failure()
    future._listen(listener)


def wait(future: aiorpc.Future[Any], timeout: float | None) -> None:
    """Times out with a `RuntimeError`, as everything in torch RPC does."""
    if not future.done() and not future._block(timeout):
        raise aiorpc.DeadlineExceeded(f"the wait timed out after {timeout:g} s")
    future.result()


def pending_like(other: aiorpc.Future[Any]) -> aiorpc.Future[Any]:
    """A new future that, like `other`, refuses to block the loop that `other` needs."""
    return aiorpc.Future(other._home)


# Refs.


class Ref(Handle):
    """A handle that the runtime can send and make, with none of `aiorpc.RRef`'s methods."""

    def _own(self, value: Any) -> None:
        made = aiorpc.RRef(value)
        self._place, self._token, self._by_value = made._place, made._token, False
        vars(self).update(vars(made))

    def _native(self, timeout: float | None) -> aiorpc.RRef[Any]:
        view = aiorpc.RRef._at(self._use(), self._token)
        if "_uncut" in vars(self):
            view._uncut = vars(self)["_uncut"]
        view._options = _options(timeout)
        return view

    def _owner_name(self) -> str | None:
        """None stands for this process."""
        place = self._place
        return (place.owner or place.route.peer).name if isinstance(place, Hold) else None

    def _creation(self) -> aiorpc.Future[Any] | None:
        """The call that makes the value, if this process sent it."""
        return self._place.created if isinstance(self._place, Hold) else None

    def _value_on_owner(self, timeout: float | None) -> Any:
        place = self._place
        if isinstance(place, Entry):
            wait(place.settled, timeout)
            if place.failure is None:
                return vars(self).get("_uncut", place.value)
            return self._native(None).to_here().wait()
        assert place is not None
        # This process has called itself.
        self._use()
        wait(place.created or self._native(timeout)._created(), timeout)
        entry = owned.find(place.id)
        if entry is None or (self._token and not _options(None).unlinked):
            return self._native(timeout).to_here().wait()  # A copy, but tied to the call that made it.
        return aiorpc.RRef._at(entry).to_here().wait()


def unsent_error(outcome: aiorpc.Future[Any] | Ref) -> BaseException | None:
    """Why a call, or the creation of a ref, failed before it left this thread."""
    if isinstance(outcome, Ref):
        return outcome._native(None).to_here().exception() if isinstance(outcome._place, Entry) else None
    if not outcome._has_failed() or outcome.cancelled():
        return None
    error = outcome.exception()
    return error if isinstance(error, aiorpc.SerializationError) and not error.maybe_ran else None


# Gradient contexts.


def new_context(context_id: int) -> aiorpc.autograd.Context:
    context = aiorpc.autograd.context()
    context.id = context_id
    return context


def is_open_here(context_id: int) -> bool:
    return context_id in roots.context_holds


def gradients_of(context_id: int) -> dict[torch.Tensor, torch.Tensor]:
    return gradients.of_context(context_id).to_dict()


def keep_until_closed(context_id: int, kept: object) -> None:
    roots.context_holds.get(context_id, []).append(kept)


def backward(context_id: int, tensors: list[torch.Tensor], retain_graph: bool) -> None:
    run_pass = roots.backward_pass(context_id, tensors, None, retain_graph)
    try:
        with _plain_modes():
            run_pass()
    except RuntimeError:
        raise
    except Exception as error:  # torch reports every failure of a pass as a RuntimeError.
        raise RuntimeError(f"the backward pass raised {type(error).__name__}: {error}") from error


@contextlib.contextmanager
def _plain_modes() -> Iterator[None]:
    with torch.inference_mode(False):
        outer = _PLAIN_MODES.install()
        try:
            yield
        finally:
            outer.impose()


@contextlib.contextmanager
def visiting(context_id: int) -> Iterator[list[object]]:
    """For a pass that starts here, in another process's context. Yields what keeps its gradients alive."""
    with _visitors_lock:
        _visitors[context_id] += 1
        kept = roots.context_holds.setdefault(context_id, [gradients.of_context(context_id)])
    try:
        yield kept
    finally:
        with _visitors_lock:
            _visitors[context_id] -= 1
            if not _visitors[context_id]:
                del _visitors[context_id], roots.context_holds[context_id]


@contextlib.contextmanager
def gradients_in_place(context_id: int, parameters: Sequence[torch.Tensor]) -> Iterator[None]:
    """Puts a context's gradients in `.grad` for the length of the block, keeping other contexts out."""
    found = gradients_of(context_id)
    with gradients.diverted(parameters):
        for parameter in parameters:
            parameter.grad = found.get(parameter)
        yield
