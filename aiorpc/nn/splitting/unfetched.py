"""Large values that stay on their workers until they are used: a `state_dict()`'s, and activations."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from aiorpc import _torch, trees
from aiorpc._torch import modules as insides
from aiorpc.codec.definitions import Reduced
from aiorpc.concurrency.future import Future
from aiorpc.concurrency.jobs import in_thread
from aiorpc.errors import RpcError
from aiorpc.lowlevel import before_closing, connection_of
from aiorpc.nn.splitting import fetching, kept_values
from aiorpc.nn.splitting.stand_ins import StandIn, is_about_shape
from aiorpc.order import fence
from aiorpc.rref import RRef

Finish = Callable[[torch.Tensor], torch.Tensor]

_GROUP_BYTES = 32 << 20
_FETCHED_AT_ONCE_BYTES = 16 << 10
_WAITS_FROM_BYTES = 256 << 10  # A smaller result passes through the caller sooner than it is fetched.

_pending: weakref.WeakSet[Value] = weakref.WeakSet()
_views: weakref.WeakValueDictionary[int, StandIn] = weakref.WeakValueDictionary()  # By their ids.
_fetching = threading.RLock()  # Threads that write shards share a state dict.


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.open_groups: weakref.WeakValueDictionary[Any, _Group] = weakref.WeakValueDictionary()


_this_thread = _ThisThread()


class _Group:
    """Neighbours share a ref, and go to another worker in one request."""

    def __init__(self, store: RRef[Any]) -> None:
        self.store, self.size = store.with_options(grad=False), 0
        self.rows: list[int] = []
        self.small: list[tuple[int, weakref.ref[Unfetched]]] = []

    @functools.cached_property
    def ref(self) -> RRef[Any]:
        fence.wait()
        return self.store.remote(kept_values.keep_all, self.rows).with_options(grad=False)

    @functools.cached_property
    def by_value(self) -> Any:
        return self.ref.by_value()

    @property
    def is_open(self) -> bool:
        return "ref" not in vars(self) and self.size < _GROUP_BYTES

    def close(self) -> None:
        ref, small, self.small = self.ref, self.small, []
        if small:
            found = ref.call(kept_values.select, [index for index, _ in small]).wait()
            for (_, entry), values in zip(small, found, strict=True):
                if type(tensor := entry()) is Unfetched:
                    tensor.value.take(values)
                    tensor.value.fill_entries()


def value_of(tensor: StandIn, finish: Finish) -> Unfetched:
    """It has the values of the next `close_groups`. `finish` gets them when they are fetched."""
    store, _, row, _ = tensor.location
    kind = id(store), tensor.requires_grad  # An adapter travels without the frozen weights.
    with _fetching:  # Another thread may fetch what is held, which ends the group.
        if (group := _this_thread.open_groups.get(kind)) is None or not group.is_open:
            if group is not None:
                group.close()
            group = _this_thread.open_groups[kind] = _Group(store)
        entry = Unfetched.of(Value(group, len(group.rows), tensor.device, finish), tensor)
        if (size := tensor.numel() * tensor.element_size()) <= _FETCHED_AT_ONCE_BYTES:
            group.small.append((len(group.rows), weakref.ref(entry)))
        group.rows.append(row)
        group.size += size
    return entry


def close_groups() -> None:
    while _this_thread.open_groups:
        _this_thread.open_groups.popitem()[1].close()


class Value:
    """What a stand-in had at one moment. Tied entries share one."""

    def __init__(self, group: _Group, index: int, device: torch.device, finish: Finish) -> None:
        self.group: _Group | None = group  # Until it is fetched.
        self.index, self._device, self._finish = index, device, finish
        self.entries: list[weakref.ref[Unfetched]] = []
        _pending.add(self)

    def here(self) -> torch.Tensor:
        with _fetching:
            if (group := self.group) is not None:
                self.take(*group.ref.call(kept_values.select, [self.index]).wait())
        return self._here

    def fill_entries(self) -> None:
        """All at once, since `nn.Parameter` wants a tensor and its `detach()` to be of one class."""
        with _fetching:
            for entry in (each() for each in self.entries):
                if type(entry) is Unfetched:
                    insides.become(entry, self.here().detach())
                    del entry.value
            self.entries = []

    def take(self, values: torch.Tensor) -> None:
        with torch.inference_mode(False):
            self._here = self._finish(fetching.kept(values.to(self._device)))
        self.group = None


class Unfetched(torch.Tensor):
    lacks_data = True
    value: Value

    @staticmethod
    def of(value: Value, like: torch.Tensor) -> Unfetched:
        tensor = insides.without_data(Unfetched, like.shape, like.dtype, like.device, False)
        tensor.value = value
        value.entries = [*(each for each in value.entries if each() is not None), weakref.ref(tensor)]
        return tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = insides.name_of_operator(func), kwargs or {}
        if is_about_shape(name):
            with _torch.ignoring_subclasses():
                return func(*args, **kwargs)
        with _fetching:
            is_unfetched = bool(args) and type(args[0]) is Unfetched
            if is_unfetched and name == "untyped_storage" and args[0].value.group is not None:
                return _Storage(args[0])
            if is_unfetched and name == "detach":
                return Unfetched.of(args[0].value, args[0])
            make_plain(trees.leaves((args, kwargs), Unfetched))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = trees.replace((args, kwargs or {}), lambda each: each.value.here(), Unfetched)
        return func(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.value.here().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.value.here().__deepcopy__(memo)

    def __aiorpc_by_value__(self) -> Any:
        if (group := self.value.group) is None:
            return self.value.here()
        return Reduced(kept_values.received, group.by_value, self.value.index)


def make_plain(values: Iterable[Any]) -> None:
    for value in [each.value for each in values if type(each) is Unfetched]:
        value.fill_entries()


class Waiting(NamedTuple):
    """In a reply, a result that the next worker is to fetch."""

    ref: RRef[list[torch.Tensor]]
    shape: tuple[int, ...]
    dtype: torch.dtype

    def as_tensor(self, device: torch.device) -> Unfetched:
        group = _Group(self.ref)
        group.ref = group.store
        like = insides.without_data(Unfetched, self.shape, self.dtype, device, False)
        return Unfetched.of(Value(group, 0, device, lambda values: values), like)


def left_waiting(box: dict[int, Any]) -> Any:
    """The result in the box, or its `Waiting`. One that is held elsewhere has to keep its identity."""
    is_bare = type(box[0]) is torch.Tensor and not (box[0].requires_grad or box[0].is_nested or vars(box[0]))
    if (
        is_bare
        and box[0].layout is torch.strided
        and box[0].nbytes >= _WAITS_FROM_BYTES
        and box[0].is_contiguous()
        and not insides.references(box, 0)
        and _torch.is_unshared(box[0])
    ):
        return Waiting(RRef([box[0]]), tuple(box[0].shape), box[0].dtype)
    return box[0]


class _Storage:
    """Those that save a model first ask every tensor for this, only to find the tied ones."""

    def __init__(self, tensor: Unfetched) -> None:
        self._tensor, self._value, self.device = tensor, tensor.value, tensor.device

    def data_ptr(self) -> int:
        return id(self._value)

    def nbytes(self) -> int:
        return self._tensor.numel() * self._tensor.element_size()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._value.here().untyped_storage(), name)


def outliving(tensor: StandIn) -> StandIn:
    """Another stand-in for the same tensor, which is fetched if it is still held when its client closes."""
    view = StandIn.at(tensor.location, tensor.spec, tensor.device)
    _views[id(view)] = view
    return view


def _make_plain(view: StandIn) -> None:
    insides.become(view, view.fetched())
    del _views[id(view)], view.location, view.spec


def fetch_held(connections: list[Any]) -> Future[None] | None:
    """Lets the state dicts that are still held outlive these connections."""
    values = [each() for each in _pending.data.copy()]  # type: ignore[attr-defined]
    due: list[Callable[[], Any]] = [
        each.here
        for each in values
        if each and (group := each.group) and connection_of(group.store) in connections
    ]
    views = [each for each in list(_views.values()) if connection_of(each.location.store) in connections]
    due += [functools.partial(_make_plain, each) for each in views]

    def fetch_all() -> None:
        while due:
            try:
                due.pop()()
            except RpcError:  # Its use will say so.
                continue

    return in_thread(fetch_all) if due else None


before_closing.append(fetch_held)
