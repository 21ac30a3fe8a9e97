"""A request and its reply, between which the arguments behave as if they had not been copied.

The reply carries what the worker changed in them, and names by path whatever the caller has already. A tensor
that the worker puts into an object, such as a key-value cache, stays in a store: a list behind an `RRef`.
"""

from __future__ import annotations

import marshal
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch.utils.weak import WeakIdKeyDictionary

from aiorpc import _torch, trees
from aiorpc._torch import modules as insides
from aiorpc.concurrency.future import Future
from aiorpc.nn import packets
from aiorpc.nn.packets import Packer, Packet
from aiorpc.nn.splitting import aliases, ambient
from aiorpc.nn.splitting.snapshots import Change, Snapshot, follow
from aiorpc.rref import RRef

Request = tuple[Packet, aliases.Strides]
Reply = tuple[Packet, RRef[Any] | None]  # And the store of the tensors that stay.

MODULES, ARGUMENTS, VARIABLES = range(3)  # What a path starts from.
_IN_STORE, _NEW, _FETCHED, _VIEW, _OUTSIDE, _NOTHING = range(3, 9)

_BUILT_IN = frozenset({tuple, list, dict, set, bytearray})

in_stores = WeakIdKeyDictionary()  # This process's tensors for which others have stand-ins.


class Location(NamedTuple):
    store: RRef[Any]
    part_id: bytes  # The same for stores whose tensors can meet in one operator.
    row: int
    is_locked: bool = False  # The store is a part's own, so its calls keep order with the optimizer's.


class RemoteTensor(torch.Tensor):
    """Stands for a tensor in another process."""

    lacks_data = True
    location: Location
    spec: bytes

    @classmethod
    def at(cls, location: Location, spec: bytes, device: torch.device) -> Any:
        """Makes one for a location. It claims to be on `device`, which is where its values arrive."""
        shape, dtype, requires_grad, is_parameter = marshal.loads(spec)
        tensor = insides.without_data(cls, shape, _torch.DTYPES[dtype], device, requires_grad, is_parameter)
        tensor.location, tensor.spec = location, spec
        if requires_grad:
            with _torch.ignoring_subclasses():
                tensor.register_hook(_refuse_gradient)
        return tensor


def _refuse_gradient(_grad: torch.Tensor) -> NoReturn:
    raise RuntimeError(
        "a custom autograd Function was given a tensor that stays on a worker. Place the module that calls "
        "it on that worker too, or pass it tensor.clone()."
    )


def spec_of(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> bytes:
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    spec = tuple(tensor.shape), _torch.DTYPE_NAMES[dtype or tensor.dtype], tensor.requires_grad, is_parameter
    return marshal.dumps(spec, 2)  # Later versions depend on reference counts.


def is_in_a_store(value: Any) -> bool:
    return issubclass(type(value), RemoteTensor) or value in in_stores


class Outside:
    """Stands on a worker for a module that was not placed there, and raises if it is used."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(
            f"a placed module uses a {self.name} that is not on its worker; place it there too"
        )

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self()


class Keeping(NamedTuple):
    """A mark in a reply. New tensors after it that pass the test stay on the worker."""

    test: Callable[[torch.Tensor], bool] | None


class Writer(Packer):
    def __init__(
        self,
        part_id: bytes,
        known: Mapping[int, Snapshot] | None = None,
        *,
        fetches: Callable[[Location], bool] | None = None,
        leaves_out: Callable[[torch.nn.Module], bool] | None = None,
        arguments: aliases.Arguments | None = None,
    ) -> None:
        """The other side has what is `known`. It gets the values of the tensors that this `fetches`."""
        super().__init__()
        self._part_id, self._fetches = part_id, fetches
        self._known = [(root, snapshot.ids(), snapshot) for root, snapshot in (known or {}).items()]
        self._leaves_out, self._arguments = leaves_out, arguments
        self.code: list[Any] = []  # The classes and functions in the value.
        self._keeps: Callable[[torch.Tensor], bool] | None = None
        self._kept: list[torch.Tensor] = []

    def request(self, value: Any) -> Request:
        packet = self.pack(value)
        return packet, aliases.unusual_strides(packet[1])

    def name_of(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is types.FunctionType or issubclass(kind, type | types.ModuleType):
            self.code.append(obj)
        for root, ids, snapshot in self._known:
            if id(obj) in ids:
                return root, *snapshot.path_of(obj)  # type: ignore[misc]
        if issubclass(kind, torch.Tensor):
            return self._name_of_tensor(obj)
        if kind is Keeping:
            self._keeps = obj.test
            return (_NOTHING,)
        if self._leaves_out is not None and issubclass(kind, torch.nn.Module) and self._leaves_out(obj):
            return _OUTSIDE, kind.__name__
        return None

    def _name_of_tensor(self, tensor: Any) -> Any:
        if issubclass(type(tensor), RemoteTensor):
            store, part_id, row, _ = location = tensor.location
            if part_id != self._part_id and self._fetches is not None and self._fetches(location):
                return _FETCHED, tensor.clone()
            return _IN_STORE, store, part_id, row, tensor.spec
        if self._keeps is None and self._arguments and (view := self._arguments.as_view(tensor)):
            return _VIEW, *view
        can_stay = self._keeps is not None and tensor.layout is torch.strided and not tensor.is_nested
        if can_stay and self._keeps(tensor):  # type: ignore[misc]
            self._kept.append(tensor)
            return _NEW, len(self._kept) - 1, spec_of(tensor)
        return None


class ChangeWriter(Writer):
    """A `Writer` that also names the lists, dicts and sets which the other side has. That takes longer."""

    def persistent_id(self, obj: Any) -> Any:
        return self.name_of(obj) if type(obj) in _BUILT_IN else None

    def reply(self, value: Any) -> Reply:
        packet = self.pack(value)
        if any(isinstance(each, torch.Tensor) and each.retains_grad for each in packet[1]):
            raise RuntimeError(
                "a placed module called retain_grad() on a tensor that goes to the caller, whose copy would "
                "not get that gradient. Keep the gradient with tensor.register_hook() instead."
            )
        store = RRef(self._kept) if self._kept else None
        in_stores.update(dict.fromkeys(self._kept))
        return packet, store


class Reader:
    def __init__(
        self, part_id: bytes, device: torch.device, stand_in: type[RemoteTensor], roots: dict[int, Any]
    ) -> None:
        self._part_id, self._device, self._stand_in, self._roots = part_id, device, stand_in, roots
        self._made: dict[tuple[int, int], torch.Tensor] = {}
        self._new_store: Any = None
        self._is_on_worker = False
        self.named: list[Any] = []  # What was here already.

    def request(self, packet: Packet, strides: aliases.Strides | None = None) -> Any:
        self._is_on_worker = True
        leaves = aliases.with_strides(packets.on_device(packet[1], self._device), strides or {})
        self.arguments = aliases.Arguments(leaves)
        return packets.unpack((packet[0], leaves), self._named)

    def reply(self, reply: Reply) -> Any:
        (data, leaves), self._new_store = reply
        return packets.unpack((data, packets.on_device(leaves, self._device)), self._named)

    def _named(self, name: tuple[Any, ...]) -> Any:
        kind = name[0]
        if kind == _IN_STORE:
            return self._tensor_at(*name[1:])
        if kind == _NEW:
            return self._tensor_at(self._new_store, self._part_id, *name[1:])
        if kind == _VIEW:
            return aliases.rebuild(*name[1:])
        if kind in (MODULES, ARGUMENTS, VARIABLES):
            self.named.append(follow(self._roots[kind], name[1:]))
            return self.named[-1]
        return name[1] if kind == _FETCHED else Outside(name[1]) if kind == _OUTSIDE else None

    def _tensor_at(self, store: RRef[Any], part_id: bytes, row: int, spec: bytes) -> torch.Tensor:
        key = id(store), row
        if key not in self._made:
            if self._is_on_worker and part_id == self._part_id:
                self._made[key] = store.local_value()[row]
                in_stores[self._made[key]] = None  # With a history, it is not the one that was put there.
            else:
                self._made[key] = self._stand_in.at(Location(store, part_id, row), spec, self._device)
        return self._made[key]


def ask(
    subject: RRef[Any],
    function: Callable[..., Any],
    *args: Any,
    device_type: str,
    may_draw: bool,
    all_generators: bool = False,
) -> tuple[Reply, bool]:
    """Calls `function` on a worker with the caller's `Ambient`. It must return what `ambient.run_in` does."""
    return ambient.lend(
        lambda caller: wait_for(subject.call(function, caller, *args)),
        device_type,
        all_generators=all_generators,
        may_draw=may_draw,
    )


def nodes_of(reply: Reply) -> set[Any]:
    """The nodes at which a backward pass enters the graph behind a reply."""
    return {each.grad_fn for each in reply[0][1] if isinstance(each, torch.Tensor)} - {None}


def wait_for(call: Future[Any]) -> Any:
    try:
        return call.wait()
    finally:
        call.cancel()  # After an interrupt.
        del call


def exempting(modules: Callable[[Any], bool]) -> Callable[[Any], bool]:
    """A `Snapshot`'s test that exempts these modules, and the tensors in stores."""
    return lambda each: (is_in_a_store if isinstance(each, torch.Tensor) else modules)(each)


def changes_to_send(arguments: Snapshot, is_left_out: Callable[[int], bool] = lambda _: False) -> list[Any]:
    """The changes in the arguments, with marks for which of their tensors stay on the worker.

    A tensor in a plain list or dict travels, as a single number does. `checked` removes the marks.
    """
    plain: list[Change] = []
    in_objects: list[Change] = []
    for change in (each for each in arguments.changes() if not is_left_out(id(each.target))):
        is_in_object = change.fields or str in map(type, arguments.path_of(change.target) or ())
        (in_objects if is_in_object and not is_overwrite(change) else plain).append(change)
    return [Keeping(None), *plain, Keeping(lambda tensor: tensor.dim() > 0), *in_objects]


def is_overwrite(change: Change) -> bool:
    return isinstance(change.target, torch.Tensor)


def checked(*lists: Sequence[Change | None]) -> list[list[Change]]:
    """The changes, less what is left of the marks between them."""
    real = [[change for change in each if change is not None] for each in lists]
    changed: set[int] = set()
    for change in (change for each in real for change in each if change.content is not None):
        if id(change.target) in changed:
            refuse_two_routes(change.target)
        changed.add(id(change.target))
    return real


def refuse_two_routes(target: Any) -> NoReturn:
    raise RuntimeError(
        f"a placed module changed a {type(target).__name__} that it reaches by two routes, and its worker "
        "has a copy for each. Reach it only as an argument, or only as a global."
    )


def device_of(arguments: Any, otherwise: torch.device) -> torch.device:
    """The device for a call's results. A scalar tensor may be on the CPU wherever the others are."""
    tensors = trees.leaves(arguments, torch.Tensor)
    return next(
        (each.device for each in tensors if not isinstance(each, RemoteTensor) and each.dim()), otherwise
    )
