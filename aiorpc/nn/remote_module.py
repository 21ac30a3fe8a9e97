"""A handle on a module that stays on a worker."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from aiorpc import _torch, trees
from aiorpc.client import Client, call_options_of
from aiorpc.concurrency.future import Future
from aiorpc.lowlevel import repoint, when_created
from aiorpc.nn import batches, origins
from aiorpc.nn.nesting import RemoteModel
from aiorpc.order import fence, operations
from aiorpc.rref import RRef

T = TypeVar("T")

Factory = Callable[..., torch.nn.Module] | str


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class RemoteModule(RemoteModel):
    """A `torch.nn.Module` on a worker. Methods start at once and run there in the order they were called.

    `RemoteModule(ref)` wraps a module that exists already.
    """

    def __init__(self, ref: RRef[Any]) -> None:
        if not isinstance(ref, RRef):
            raise TypeError(
                f"RemoteModule wraps an RRef, not a {type(ref).__name__}; RemoteModule.create() makes one"
            )
        self.ref = ref
        self._moves_inputs = False

    def __repr__(self) -> str:
        return f"<aiorpc.nn.RemoteModule: {self.ref!r}>"

    @classmethod
    def create(
        cls,
        client: Client,
        factory: Factory,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        device: torch.device | str | int | None = None,
    ) -> Future[RemoteModule]:
        """Builds `factory(*args, **kwargs)` on the worker. With a `device`, it and its inputs go there.

        `factory` may also be an exposed name, or a module to be copied.
        """
        if not isinstance(args, tuple | list):
            raise TypeError(f"args is a tuple or a list, not {type(args).__name__}")
        refuse_leaves(args, kwargs)
        client = client.with_options(grad=False)
        origin, given = origins.origin_of(factory, args, kwargs)
        if isinstance(factory, str):
            ref = client.remote(factory, *args, **(kwargs or {}))
        elif not callable(factory):
            raise TypeError(f"the factory has to be callable, not {type(factory).__name__}")
        elif isinstance(factory, torch.nn.Module) and (args or kwargs):
            raise TypeError("a module is copied as it is, so it takes no args or kwargs")
        else:
            ref = client.remote(_build, factory, args, dict(kwargs or {}), *given)
        ref = ref.with_options(timeout=call_options_of(client).timeout)
        origins.note(ref, origin)
        module = cls(ref)
        ready = when_created(ref) if device is None else module.to(device)
        return ready.then(lambda done: (done.value(), module)[1])

    def __call__(self, /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Runs forward, hooks included."""
        return self.ref.call(_FORWARD[self._moves_inputs], *args, **kwargs)

    def remote(self, /, *args: Any, **kwargs: Any) -> RRef[Any]:
        """Runs forward and leaves the output on the worker."""
        return self.ref.remote(_FORWARD[self._moves_inputs], *args, **kwargs)

    def parameter(self, name: str) -> RRef[torch.nn.Parameter]:
        """The parameter with a name such as `"layers.0.weight"`."""
        return self._adopt(self._without_grad.remote(torch.nn.Module.get_parameter, name), name)

    def named_parameters(self) -> Future[list[tuple[str, RRef[torch.nn.Parameter]]]]:
        listed = self._without_grad.call(_parameter_refs)
        return listed.then(lambda done: [(name, self._adopt(ref, name)) for name, ref in done.value()])

    def parameters(self) -> Future[list[RRef[torch.nn.Parameter]]]:
        return self.named_parameters().then(lambda done: [ref for _, ref in done.value()])

    def state_dict(self) -> Future[dict[str, Any]]:
        """A copy of the module's state, as torch makes it."""
        parts = self._without_grad.call(_state_dict)
        return parts.then(lambda done: _torch.join_state_dict(*done.value()))

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Future[IncompatibleKeys]:
        return in_order(operations.LOAD, [self], lambda: send_state_dict(self, state_dict, strict))

    def train(self, mode: bool = True) -> Future[None]:
        return in_order(operations.SWITCH, [self], lambda: send_mode(self, mode))

    def eval(self) -> Future[None]:
        return self.train(False)

    def to(self, *args: Any, **kwargs: Any) -> Future[None]:
        """`Module.to`. Once it has named a device, the inputs of forward are moved there."""
        self._moves_inputs = True
        return in_order(
            operations.LOAD, [self], lambda: self._without_grad.call(_change, "to", *args, **kwargs)
        )

    @property
    def _without_grad(self) -> RRef[Any]:
        return self.ref.with_options(grad=False)

    def _adopt(self, parameter: RRef[Any], name: str) -> RRef[Any]:
        vars(parameter)["_module"] = self.ref
        vars(self.ref).setdefault("_parameters", weakref.WeakKeyDictionary())[parameter] = name
        return parameter


def refuse_leaves(args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> None:
    """A factory gets copies of its arguments, and only a parameter's copy goes on requiring gradients."""
    for each in trees.leaves((args, kwargs), torch.Tensor):
        if type(each) is torch.Tensor and each.requires_grad and each.is_leaf:
            raise TypeError(
                "the factory gets a copy of this tensor, so no gradient would reach it. Pass it to each "
                "forward, make it an nn.Parameter to train the copy, or detach() it."
            )


def in_order(
    kind: operations.Kind, modules: Sequence[RemoteModule], send: Callable[[], Future[T]], **options: Any
) -> Future[T]:
    """Runs `send` as one operation on these modules, in program order."""
    return fence.start(kind, operations.Extent(each.ref for each in modules), send, **options)


def send_state_dict(
    module: RemoteModule, state_dict: Mapping[str, Any], strict: bool
) -> Future[IncompatibleKeys]:
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"a state dict is a mapping, not {type(state_dict).__name__}")
    keys = module._without_grad.call(_load_state_dict, *_torch.split_state_dict(state_dict), strict)
    return keys.then(lambda done: IncompatibleKeys(*done.value()))


def send_mode(module: RemoteModule, mode: bool) -> Future[None]:
    vars(module.ref)["_mode"] = [mode]
    return module._without_grad.call(_change, "train", mode)


def last_mode(module: RRef[Any]) -> list[bool] | None:
    """What `train` was last given, in a new list for each call."""
    return vars(module).get("_mode")


def timeout_of(ref: RRef[Any]) -> float | None:
    return ref.__handle__.options.timeout


def module_of(parameter: RRef[Any]) -> RRef[Any] | None:
    """The module that handed this ref out. An optimizer keeps its steps in order with that one's calls."""
    return vars(parameter).get("_module")


def repoint_parameters(module: RRef[Any]) -> None:
    """After a module has been rebuilt, the refs that it has handed out follow it."""
    for parameter, name in list(vars(module).get("_parameters", {}).items()):
        if parameter.__handle__.place is not None:
            repoint(parameter, module.with_options(grad=False).remote(torch.nn.Module.get_parameter, name))


# On the worker.


def forward_on_device(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    device = _torch.device_of_module(module)
    if device is None:
        return module(*args, **kwargs)
    args, kwargs = batches.map_tensors(lambda tensor: tensor.to(device), (args, kwargs))
    with _torch.computing_on(device):
        return module(*args, **kwargs)


# By name where possible, which a worker that allows no code accepts too.
_FORWARD: dict[bool, Any] = {False: "__call__", True: forward_on_device}


def _build(factory: Any, args: Sequence[Any], kwargs: dict[str, Any], *given: Any) -> torch.nn.Module:
    module = factory if isinstance(factory, torch.nn.Module) else factory(*args, **kwargs)
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"the factory returned a {type(module).__name__}, not a torch.nn.Module")
    if given:
        origins.note_names(module, given)
    return module


def _change(module: torch.nn.Module, method: str, /, *args: Any, **kwargs: Any) -> None:
    """These methods return the module, which has to stay here."""
    getattr(module, method)(*args, **kwargs)
    if method == "to" and (device := _torch.device_named_by_to(*args, **kwargs)) is not None:
        _torch.place_module_on(module, device)


def _parameter_refs(module: torch.nn.Module) -> list[tuple[str, RRef[Any]]]:
    return [(name, RRef(parameter)) for name, parameter in module.named_parameters()]


def _state_dict(module: torch.nn.Module) -> tuple[dict[str, Any], Any]:
    return _torch.split_state_dict(module.state_dict())


def _load_state_dict(
    module: torch.nn.Module, entries: dict[str, Any], versions: Any, strict: bool
) -> tuple[list[str], list[str]]:
    keys = module.load_state_dict(_torch.join_state_dict(entries, versions), strict)
    return keys.missing_keys, keys.unexpected_keys
