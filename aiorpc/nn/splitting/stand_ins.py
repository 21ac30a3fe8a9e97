"""Tensors that stay on a worker: a placed module's parameters and buffers, and what it puts into a cache.

An operator that is given one runs on that worker. So reads see the current values, writes change them, and
gradients reach them. A result that shares a stand-in's memory is a stand-in too.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from aiorpc import _torch, autograd, trees
from aiorpc._torch import modules as insides
from aiorpc._torch import patches
from aiorpc.codec.definitions import Reduced
from aiorpc.concurrency.gathering import gather
from aiorpc.nn.splitting import ambient, exchange, fetching, kept_values, seeds
from aiorpc.nn.splitting.contents import overwrite
from aiorpc.nn.splitting.exchange import (
    ARGUMENTS,
    ChangeWriter,
    Keeping,
    Location,
    Reader,
    RemoteTensor,
    Reply,
    Request,
    Writer,
)
from aiorpc.nn.splitting.snapshots import Snapshot
from aiorpc.order import fence

# These are answered here. The others among the properties have a tensor's values, or depend on them.
_ABOUT_SHAPE = {
    *("size", "dim", "ndimension", "numel", "nelement", "element_size", "__len__", "__hash__", "__dir__"),
    *("is_floating_point", "is_complex", "is_signed", "get_device", "is_inference"),
}
_PROPERTIES_THERE = {"data", "grad", "_grad", "_version", "T", "mT", "H", "mH", "real", "imag"}
_MOVES = {"to", "cpu", "cuda", "xpu", "type_as", "pin_memory"}
_ON_GRADIENTS = {"get grad", "get _grad", "set grad"}
_READS = {"clone", "detach", "get grad"}
_FOR_EVERY_COPY = {"requires_grad_", "set requires_grad", "set grad"}
_REFUSED = {
    **dict.fromkeys(
        ("data_ptr", "untyped_storage", "storage", "_typed_storage", "__dlpack__", "share_memory_"),
        "its memory is there; use tensor.clone(), or the model's state_dict()",
    ),
    **dict.fromkeys(
        ("register_hook", "register_post_accumulate_grad_hook", "retain_grad", "backward", "grad"),
        "its gradient is computed there; call backward() on the loss, and read .grad",
    ),
}


after_writes: list[Callable[[], None]] = []  # On the worker. A write through `.data` counts in no version.


class _Address(NamedTuple):
    part_id: bytes
    row: int


class StandIn(RemoteTensor):
    copies: Sequence[Location] = ()  # Of a tensor that is tied across parts, all of them. This is the first.
    viewed: StandIn | None = None  # The tied one whose memory it shares.
    gradient_of: StandIn | None = None  # The tied one whose `.grad` it is, or is a view of.
    last_key = ""  # Under which a state dict has had its values.
    last_value: Any = None  # A weak reference to those.

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = insides.name_of_operator(func), kwargs or {}
        if is_about_shape(name):
            with _torch.ignoring_subclasses():
                return func(*args, **kwargs)
        if name == "detach" and insides.is_saving(inspect.currentframe()):  # A hook will replace it.
            return StandIn.at(args[0].location, args[0].spec, args[0].device)
        if name == "data_ptr" and args[0].location.is_locked:  # It tells ties, and no kernel takes it.
            return _Address(args[0].location.part_id, args[0].location.row)
        if name in _REFUSED:
            raise TypeError(f"{name}() cannot take a tensor that stays on a worker: {_REFUSED[name]}")
        if name in _MOVES:
            return _moved(func, args, kwargs)
        first = args[0] if args and type(args[0]) is StandIn else None
        if first is not None and name == "get grad":
            first.collect_gradient()
        result = _run_there(func, name, args, kwargs)
        if first is not None and first.copies and name == "get grad" and type(result) is StandIn:
            result.gradient_of = first
        for other in first.copies[1:] if first is not None and name in _FOR_EVERY_COPY else ():
            value = (None,) if name == "set grad" else args[1:]
            _run_there(func, name, (StandIn.at(other, first.spec, first.device), *value), kwargs)  # type: ignore[union-attr]
        if isinstance(result, np.ndarray):
            result.flags.writeable = False  # It is a copy, where torch would give a view.
        return result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _run_there(func, "", args, kwargs or {})

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        fetched = self.fetched()
        vars(fetched).update(copy.deepcopy(own_attributes(self), memo))
        return fetched

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.fetched().__reduce_ex__(protocol)

    def __aiorpc_by_value__(self) -> Any:
        """What the codec sends in its place. The receiver fetches it from the worker."""
        fence.wait()
        store, _, row, _ = self.location
        kept = store.with_options(grad=False).remote(kept_values.keep, row)
        return Reduced(kept_values.received, kept.by_value())

    def fetched(self) -> torch.Tensor:
        """An ordinary tensor or parameter with its values."""
        with torch.no_grad():
            values = fetching.kept(self.clone())
        if isinstance(self, torch.nn.Parameter):
            return torch.nn.Parameter(values, self.requires_grad)
        return values.requires_grad_(self.requires_grad)

    def collect_gradient(self) -> None:
        """Moves what the tied copies have got to the first."""
        if self.copies:
            fence.wait()
        for other in self.copies[1:]:
            taken = other.store.with_options(grad=False).remote(_take_gradient, other.row).by_value()
            self.location.store.call(_add_gradient, self.location.row, taken).wait()

    def spread_from(self, part_id: bytes) -> None:
        """Gives the tied copies the values of the one in that part."""
        source = next(each for each in self.copies if each.part_id == part_id)
        values = source.store.with_options(grad=False).remote(_read, source.row).by_value()
        gather(
            [each.store.call(_write, each.row, values) for each in self.copies if each is not source]
        ).wait()


def locations_of(tensor: StandIn) -> Sequence[Location]:
    return tensor.copies or [tensor.location]


def watch_torch() -> None:
    patches.replace_function_inputs(StandIn, _leading_to_worker)
    patches.refuse_data_that_is_elsewhere()


def _leading_to_worker(tensor: StandIn) -> torch.Tensor:
    """A custom Function's gradient for the result reaches the tensor on its worker."""
    return _ViaClone.apply(tensor.clone(), [tensor]) if tensor.requires_grad and tensor.is_leaf else tensor


class _ViaClone(torch.autograd.Function):
    @staticmethod
    def forward(_context: Any, _clone: torch.Tensor, boxed: list[StandIn]) -> torch.Tensor:
        (tensor,) = boxed
        same = insides.without_data(StandIn, tensor.shape, tensor.dtype, tensor.device, False)
        vars(same).update(vars(tensor))
        return same

    @staticmethod
    def backward(_context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None


def is_about_shape(operator: str) -> bool:
    return operator in _ABOUT_SHAPE or (operator.startswith("get ") and operator[4:] not in _PROPERTIES_THERE)


def own_attributes(tensor: torch.Tensor) -> dict[str, Any]:
    ours = ("location", "spec", "copies", "viewed", "gradient_of", "last_key", "last_value", "_is_param")
    return {name: value for name, value in vars(tensor).items() if name not in ours}


def _moved(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> torch.Tensor:
    """Runs `to`, `cpu` and the like here, since the devices that they name are this process's."""
    tensor, *others = args
    others = [_empty_like(each) if type(each) is StandIn else each for each in others]
    if type(tensor) is not StandIn:
        return func(tensor, *others, **kwargs)
    empty = _empty_like(tensor)
    return tensor if func(empty, *others, **kwargs) is empty else func(tensor.clone(), *others, **kwargs)


def _empty_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty([0] * tensor.dim(), dtype=tensor.dtype, device=tensor.device)


def _run_there(func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if torch.compiler.is_compiling():
        return torch.compiler.disable(_run_there)(func, name, args, kwargs)
    fence.wait()
    stand_ins = trees.leaves((args, kwargs), StandIn)
    store, part_id, *_ = stand_ins[0].location
    local = [each for each in stand_ins if each.location.part_id == part_id]
    kwargs = dict(kwargs)
    device = torch.device(kwargs.pop("device", None) or exchange.device_of((args, kwargs), local[0].device))
    for each in stand_ins:
        if each.gradient_of is not None:  # A later backward may have added to the other copies.
            each.gradient_of.collect_gradient()
    arguments = [(tuple(args), kwargs)]
    request = Writer(part_id, fetches=lambda _: True).request((insides.picklable(func), local, arguments))
    reply, _ = exchange.ask(
        store,
        _run_operator,
        *(request, part_id, local[0].location.row, name),
        device_type=device.type,
        may_draw=name not in _READS,
    )
    _, result, views, changes, written = Reader(part_id, device, StandIn, {ARGUMENTS: arguments}).reply(reply)
    for change in exchange.checked(changes)[0]:
        change.apply()
    for view, index in views:
        if type(view) is StandIn and view is not local[index]:
            view.viewed = local[index] if local[index].copies else local[index].viewed
            view.gradient_of = local[index].gradient_of
    for index, spec, has_new_values in written:
        tensor = local[index]
        if spec != tensor.spec or (name == "set data" and device != tensor.device):
            insides.become(tensor, StandIn.at(tensor.location, spec, device))
        if has_new_values and (tied := tensor if tensor.copies else tensor.viewed) is not None:
            tied.spread_from(part_id)
    return result


# On the worker.


def _run_operator(
    store: Any, caller: ambient.Ambient, request: Request, part_id: bytes, row: int, name: str
) -> tuple[Reply, ambient.Generators]:
    device, is_on_gradient = store[row].device, name in _ON_GRADIENTS
    function, local, arguments = Reader(part_id, device, StandIn, {}).request(*request)
    snapshot, before = Snapshot(arguments, exchange.exempting(lambda _: False)), list(map(_state_of, local))
    if name not in _READS:
        kept_values.before_writing(local)
    if name == "set data":
        insides.forget_gradient_shape(*arguments[0][0])
    operator = functools.partial(function, *arguments[0][0], **arguments[0][1])
    with _in_context(local) if is_on_gradient and autograd.native_id() else contextlib.nullcontext():
        result, drawn = ambient.run_in(caller, device, lambda: seeds.run_on(device, operator))
    memory = {_memory_of(tensor): index for index, tensor in enumerate(local)}
    results = trees.leaves(result, torch.Tensor)
    views = [(each, memory[_memory_of(each)]) for each in results if _memory_of(each) in memory]
    unversioned = set(map(id, _written_without_a_version(function, arguments[0][0])))
    written = []
    for index, (tensor, old) in enumerate(zip(local, before, strict=True)):
        now = _state_of(tensor)
        has_new_values = now[1:] != old[1:] or id(tensor) in unversioned
        if has_new_values or now[0] != old[0]:
            written.append((index, now[0], has_new_values))
    for tell in after_writes if any(has_new_values for _, _, has_new_values in written) else ():
        tell()
    keeping = Keeping(lambda tensor: is_on_gradient or _memory_of(tensor) in memory)
    value = keeping, result, views, exchange.changes_to_send(snapshot), written
    return ChangeWriter(part_id, {ARGUMENTS: snapshot}).reply(value), drawn


def _in_context(tensors: Sequence[torch.Tensor]) -> contextlib.AbstractContextManager[None]:
    """In the caller's gradient context, if it has one, `.grad` is the context's."""
    return autograd.updating(tensors, autograd.native_id())


def _written_without_a_version(function: Any, args: Sequence[Any]) -> list[Any]:
    """Kernels that write to a list of tensors, as fused optimizers do, may not count that as a write."""
    is_in_place = getattr(function, "__name__", "").partition(".")[0].endswith("_")
    return list(args[0]) if is_in_place and args and isinstance(args[0], list | tuple) else []


def _memory_of(tensor: torch.Tensor) -> int:
    return _torch.storage_id(tensor) if tensor.layout is torch.strided else id(tensor)


def _state_of(tensor: torch.Tensor) -> tuple[bytes, int, int]:
    return exchange.spec_of(tensor), _torch.version(tensor), _memory_of(tensor)


def _read(store: Any, row: int) -> torch.Tensor:
    return store[row].detach().clone()


def _write(store: Any, row: int, values: torch.Tensor) -> None:
    kept_values.before_writing([store[row]])
    overwrite(store[row], values)


def _take_gradient(store: Any, row: int) -> torch.Tensor | None:
    with _in_context([store[row]]):
        gradient, store[row].grad = store[row].grad, None
    return gradient


def _add_gradient(store: Any, row: int, gradient: torch.Tensor | None) -> None:
    if gradient is None:
        return
    with _in_context([store[row]]):
        tensor = store[row]
        gradient, total = gradient.to(tensor), tensor.grad
        if total is None or total.is_sparse or total.requires_grad or gradient.requires_grad:
            tensor.grad = autograd.add_to_leaf(tensor, total, gradient)
        else:
            total.add_(gradient)  # In place, as backward does, for those who hold it.
