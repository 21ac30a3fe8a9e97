"""Every private torch name that aiorpc uses, so that a new torch breaks one package and its test."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.utils.checkpoint
from torch.autograd import forward_ad
from torch.autograd.graph import GradientEdge, Node
from torch.utils import _pytree
from torch.utils.weak import WeakIdKeyDictionary

from aiorpc._torch.saved import saved_tensors
from aiorpc._torch.storages import resizable

__all__ = ["resizable", "saved_tensors"]

CPU = torch.device("cpu")

warned_hooks = WeakIdKeyDictionary()  # For a tensor or a module, the ids of its hooks that were reported.

DTYPE_NAMES = {
    each: str(each).removeprefix("torch.") for each in vars(torch).values() if type(each) is torch.dtype
}
DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}
QUANTIZED_DTYPES = {torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4}

is_any_autocast_enabled: Callable[[], bool] = torch._C._is_any_autocast_enabled
forward_mode_level: Callable[[], int] = functools.partial(getattr, forward_ad, "_current_level")  # Or -1.
ignoring_subclasses: Callable[[], Any] = torch._C.DisableTorchFunctionSubclass
backward_pass_id: Callable[[], int] = torch._C._current_graph_task_id
backward_pass_keeps_graph: Callable[[], bool] = torch._C._autograd._get_current_graph_task_keep_graph
next_priority: Callable[[], int] = torch.autograd._get_sequence_nr
backward_pass_will_run: Callable[[Node], bool] = torch._C._will_engine_execute_node
# Whether it fills every `.grad`, unlike `grad` and a `backward` with `inputs`.
backward_pass_is_whole: Callable[[], bool] = torch.autograd._is_checkpoint_valid


def _autocast_devices() -> list[str]:
    """The device types with autocast. torch takes "privateuseone" for a custom backend of any name."""
    if not hasattr(torch._C, "_autocast_supported_devices"):
        return ["cpu", "cuda", "mps", "xpu", "ipu", "hpu", "xla", "privateuseone"]
    custom = torch._C._get_privateuse1_backend_name()
    return ["privateuseone" if kind == custom else kind for kind in torch._C._autocast_supported_devices()]


_DEFAULT_AUTOCAST = {
    kind: torch.bfloat16 if kind in ("cpu", "hpu", "maia", "xla") else torch.float16
    for kind in _autocast_devices()
}
# `is_any_autocast_enabled` leaves these out.
UNCHECKED_AUTOCAST = tuple(kind for kind in ("mps", "maia") if kind in _DEFAULT_AUTOCAST)


def autocast_dtypes() -> dict[str, str]:
    """The autocast dtype of each device type that has autocast on."""
    enabled = filter(torch.is_autocast_enabled, _DEFAULT_AUTOCAST)
    return {kind: str(torch.get_autocast_dtype(kind)).removeprefix("torch.") for kind in enabled}


def set_modes(
    grad: bool, autocast: Mapping[str, str] | None, caches_casts: bool, *, was_casting: bool
) -> None:
    """Sets this thread's grad mode and autocast, ignoring device types and dtypes that torch lacks."""
    torch._C._set_grad_enabled(grad)
    torch.set_autocast_cache_enabled(caches_casts)
    if autocast or was_casting:
        for kind, default in _DEFAULT_AUTOCAST.items():
            dtype = DTYPES.get(autocast.get(kind, "")) if autocast else None
            torch.set_autocast_enabled(kind, dtype is not None)
            # Even where it is off: a later `torch.autocast(kind)` takes its dtype from here.
            torch.set_autocast_dtype(kind, dtype or default)
        torch.clear_autocast_cache()  # Cached casts would outlive the next optimizer step.


_MODE_FLAGS: list[Callable[[], int]] = [
    torch.is_grad_enabled,
    torch.is_inference_mode_enabled,
    torch.autocast_increment_nesting,  # Only these two tell how many `autocast` blocks the thread is in.
    torch.autocast_decrement_nesting,
    torch.is_autocast_cache_enabled,
    is_any_autocast_enabled,
    *(functools.partial(torch.is_autocast_enabled, kind) for kind in UNCHECKED_AUTOCAST),
    *[bool] * (2 - len(UNCHECKED_AUTOCAST)),
]
# Every step of every task asks, so this calls them all without running any Python.
read_mode_flags: Callable[[], tuple[int, ...]] = zip(
    *(iter(flag, None) for flag in _MODE_FLAGS), strict=False
).__next__


def set_autocast_depth(depth: int) -> None:
    torch.autocast_increment_nesting()
    missing = depth - torch.autocast_decrement_nesting()
    for _ in range(abs(missing)):
        (torch.autocast_increment_nesting if missing > 0 else torch.autocast_decrement_nesting)()
    torch.clear_autocast_cache()


def set_inference_mode(enabled: bool) -> None:
    """Sets the mode by two guards, for lack of a setter: the second one's exit restores the first's mode."""
    first, second = torch.inference_mode(enabled), torch.inference_mode(enabled)
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    second.__exit__(None, None, None)


def run_engine(roots: Any, seeds: Any, retain_graph: bool, create_graph: bool, wanted: Any = None) -> Any:
    """`torch.autograd.backward`, or `grad` if something is `wanted`, without their checks of the seeds."""
    return torch.autograd.Variable._execution_engine.run_backward(
        tuple(roots), tuple(seeds), retain_graph, create_graph, tuple(wanted or ()), True, wanted is None
    )


def after_backward_pass(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def accelerator() -> torch.device | None:
    """The type of accelerator that torch was built for."""
    try:
        return torch.accelerator.current_accelerator()
    except RuntimeError:  # torch 2.6, without one.
        return None


@contextlib.contextmanager
def on_device(index: int | None) -> Iterator[None]:
    """Makes `index` the accelerator's current device. None changes nothing."""
    if index is None:
        yield
    elif hasattr(torch.accelerator, "device_index"):
        with torch.accelerator.device_index(index):
            yield
    else:
        outer = torch.accelerator.current_device_index()
        torch.accelerator.set_device_index(index)
        try:
            yield
        finally:
            torch.accelerator.set_device_index(outer)


def current_device_if_started() -> torch.device | None:
    """The accelerator's current device. Asking an unused accelerator would start it, and take memory."""
    kind = accelerator()
    if kind is None or not getattr(torch.get_device_module(kind), "is_initialized", bool)():
        return None
    return torch.device(kind.type, torch.accelerator.current_device_index())


def index_on_accelerator(device: torch.device | None) -> int | None:
    kind = accelerator()
    return device.index if device is not None and kind is not None and device.type == kind.type else None


def started_gpus() -> list[int]:
    return list(filter(vars(torch._C)["_cuda_hasPrimaryContext"], range(torch.cuda.device_count())))


def device_of_module(module: torch.nn.Module) -> torch.device | None:
    """The one that it was placed on."""
    return vars(module).get("_aiorpc_device")


def place_module_on(module: torch.nn.Module, device: torch.device) -> None:
    """A device without an index is the one that is current now, where the module's tensors have gone."""
    if device.index is None and (now := current_device_if_started()) is not None and now.type == device.type:
        device = now
    vars(module)["_aiorpc_device"] = device


@contextlib.contextmanager
def computing_on(device: torch.device, callers_type: str = "cpu") -> Iterator[None]:
    """Makes the device current. A caller's autocast is for the type of device that it computes on itself."""
    is_lent = torch.is_autocast_enabled(callers_type) and not torch.is_autocast_enabled(device.type)
    casting = (
        torch.autocast(device.type, torch.get_autocast_dtype(callers_type))
        if is_lent
        else contextlib.nullcontext()
    )
    with on_device(index_on_accelerator(device)), casting:
        yield


def has_one_user(storage: torch.UntypedStorage) -> bool:
    """Whether one tensor alone is known to use the storage. An older torch counts only with CUDA."""
    count = getattr(torch._C, "_storage_Use_Count", None)
    return count is not None and count(storage._cdata) == 2  # `storage` itself is the other.


def parts_of_sparse(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Its values, and its indices if it has the usual layout. It need not be coalesced."""
    return [tensor._values(), tensor._indices()] if tensor.is_sparse else [tensor.detach().values()]


def private_edge(tensor: torch.Tensor) -> GradientEdge:
    """An edge to a new node above the tensor, which keeps its history alive and not its data."""
    with ignoring_subclasses():
        node: Any = tensor[...].grad_fn
    return GradientEdge(node, 0)


def zeros_for(edge: GradientEdge) -> torch.Tensor:
    """A gradient that the edge takes, without the memory."""
    like = edge.node._input_metadata[edge.output_nr]
    return torch.zeros((), dtype=like.dtype, device=like.device).expand(like.shape)


def save_script(module: Any, file: Any) -> None:
    torch.jit._serialization.save(module, file)  # A newer torch has it by this name alone.


def load_script(file: Any) -> Any:
    return torch.jit._serialization.load(file)


def storage_id(tensor: torch.Tensor) -> int:
    """A number that is unique among live storages. Raises `RuntimeError` for a tensor without one."""
    return tensor.untyped_storage()._cdata


def storage_of(tensor: torch.Tensor | None) -> int | None:
    """The `storage_id`, or None for a tensor without one, such as a sparse one."""
    try:
        return None if tensor is None else tensor.untyped_storage()._cdata
    except RuntimeError:
        return None


def is_traced(tensor: torch.Tensor) -> bool:
    """Whether it belongs to a compiler or a transform of `torch.func`, and has no values outside that."""
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return is_wrapped or torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)


def is_lazy_zero(tensor: torch.Tensor) -> bool:
    return tensor._is_zerotensor()


def sharing_version(other: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """`tensor`, but counting its in-place changes together with those of `other`, as views of one base do."""
    alias = other.detach()
    alias.data = tensor
    return alias


def jagged_layout(tensor: Any) -> tuple[int, int | None, int | None]:
    """The ragged dimension, and the shortest and longest length if they are known."""
    return tensor._ragged_idx, tensor._maybe_min_seqlen, tensor._maybe_max_seqlen


def make_jagged(*parts: Any) -> torch.Tensor:
    """`torch.nested.nested_tensor_from_jagged`, which would log a warning about `torch.fx`."""
    from torch.nested._internal.nested_tensor import nested_view_from_values_offsets_lengths

    return nested_view_from_values_offsets_lengths(*parts)


def any_has_tangent(*groups: Iterable[object]) -> bool:
    """Whether any of the values is a tensor with a forward-mode gradient."""
    return any(
        isinstance(each, torch.Tensor)
        and each.layout is torch.strided
        and forward_ad.unpack_dual(each).tangent is not None
        for group in groups
        for each in group
    )


def pin_accumulators(tensors: Iterable[object]) -> list[torch.Tensor]:
    """Keeps the leaves' accumulators alive, while `tensors` are given to `Function.apply` or the engine.

    Those take a leaf's mutex while they hold the GIL. An operator on another thread takes the GIL while it
    holds that mutex, unless C++ already refers to the leaf's accumulator node, and the process deadlocks.
    """
    pins = []
    for leaf in tensors:
        if isinstance(leaf, torch.Tensor) and leaf.requires_grad and leaf.is_leaf:
            with torch.inference_mode(False), torch.enable_grad(), ignoring_subclasses():
                pins.append(
                    leaf.view_as(leaf)
                    if leaf.layout is torch.strided and not leaf.is_nested
                    else leaf.clone()
                )
    return pins


def keep_alive(node: Any, state: object) -> None:
    """Ties a custom function's state to its node. State with a finalizer or a weak reference needs this.

    torch shows the collector a node through a tensor that is its only user. An operator can become a second
    user in the middle of a collection, since it runs without the GIL, and the node then looks unreachable.
    The collector never sees the metadata, so `state` must not lead back to the node's outputs.
    """
    node.metadata[keep_alive] = state


priority_of: Callable[[Any], int] = operator.methodcaller("_sequence_nr")


def running_node() -> Any:
    """The node whose backward this thread is in, or None."""
    return torch._C._current_autograd_node()


def set_priority(node: Any, priority: int) -> None:
    """Sets a node's priority. Among the nodes that are ready, the engine runs the highest first."""
    node._set_sequence_nr(priority)


def node_hooks(node: Any) -> tuple[list[Any], list[Any]]:
    """The Python hooks that run before a node, and after. Only a handle leads to their tables."""
    tables = node.metadata.get(node_hooks)
    if tables is None:
        tables = node.metadata[node_hooks] = []
        for handle in node.register_prehook(len), node.register_hook(len):
            tables.append(handle.hooks_dict_ref())
            handle.remove()
    return list(tables[0].values()), list(tables[1].values())


def tensor_hooks(tensor: torch.Tensor) -> list[Callable[..., Any]]:
    before, after = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    if not before and not after:
        return []
    return [*(before or {}).values(), *(after or {}).values()]


def run_post_accumulate_hooks(tensor: torch.Tensor) -> None:
    with torch.no_grad():
        for hook in list((tensor._post_accumulate_grad_hooks or {}).values()):
            hook(tensor)


def is_marked_unserializable(hook: object) -> bool:
    return hasattr(hook, "__torch_unserializable__")


def module_hook_tables(module: torch.nn.Module) -> Iterator[dict[int, Any]]:
    for name, table in vars(module).items():
        if name.startswith("_") and "_hooks" in name and isinstance(table, dict):
            yield table


def own_parameters(module: torch.nn.Module) -> Iterator[torch.Tensor]:
    """A module's direct parameters. Unlike `parameters()`, this works on a half-built module."""
    return (parameter for parameter in vars(module).get("_parameters", {}).values() if parameter is not None)


def unwrap_hook(hook: Any) -> Any:
    return hook.hook if isinstance(hook, torch.nn.modules.module._WrappedHook) else hook


def coo_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Indices and values, without coalescing them."""
    return [tensor._indices(), tensor._values()]


def make_quantized(
    data: torch.Tensor, scales: torch.Tensor, zero_points: torch.Tensor, axis: int | None, **like: Any
) -> torch.Tensor:
    """A quantized tensor of `size` and `dtype`, whose storage is the bytes `data`."""
    if axis is None:
        tensor = torch._empty_affine_quantized(scale=float(scales), zero_point=int(zero_points), **like)
    else:
        tensor = torch._empty_per_channel_affine_quantized(
            scales=scales, zero_points=zero_points, axis=axis, **like
        )
    storage_bytes(tensor).copy_(data)
    return tensor


def storage_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def take_apart(value: Any) -> tuple[list[Any], Any, Callable[[list[Any]], Any]] | None:
    """A pytree node's children, its context, and a function that rebuilds it. None for any other value."""
    node = _pytree.SUPPORTED_NODES.get(type(value))
    if node is None:
        return None
    children, context = node.flatten_fn(value)
    return list(children), context, lambda others: node.unflatten_fn(others, context)


def device_named_by_to(*args: Any, **kwargs: Any) -> torch.device | None:
    return torch._C._nn._parse_to(*args, **kwargs)[0]


def split_state_dict(state: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """The entries and the modules' format versions, as plain dicts that travel without pickle."""
    versions = getattr(state, "_metadata", None)
    return dict(state), None if versions is None else dict(versions)


def join_state_dict(entries: dict[str, Any], versions: dict[str, Any] | None) -> dict[str, Any]:
    state: Any = OrderedDict(entries)
    if versions is not None:
        state._metadata = OrderedDict(versions)
    return state


def optimizer_hooks(optimizer: torch.optim.Optimizer, kind: str) -> list[Callable[..., Any]]:
    """An optimizer's hooks of one `kind`: "state_dict_pre", "load_state_dict_post" and so on."""
    return list(getattr(optimizer, f"_optimizer_{kind}_hooks").values())


def version(tensor: torch.Tensor) -> int:
    return tensor._version


def set_versions(versions: Mapping[torch.Tensor, int]) -> None:
    """For tensors that have the values of those versions again."""
    for tensor, old in versions.items():
        if version(tensor) != old:
            arguments: Any = (tensor, old) if torch.__version__ < "2.7" else ((tensor,), (old,))
            torch._C._autograd._unsafe_set_version_counter(*arguments)


def drop_gradient(tensor: torch.Tensor) -> None:
    """torch frees the old one without the GIL, before it clears the field. A reader then would crash."""
    _held, tensor.grad = tensor.grad, None


def is_unshared(tensor: Any) -> bool:
    """Whether no graph refers to it, and no other tensor to its memory."""
    return tensor._use_count() == 1 and (
        tensor.layout is not torch.strided or has_one_user(tensor.untyped_storage())
    )


def view_base(tensor: torch.Tensor) -> torch.Tensor:
    base = tensor._base
    return tensor if base is None else base


def is_reentrant_checkpoint(node: Any) -> bool:
    return getattr(node, "_forward_cls", None) is torch.utils.checkpoint.CheckpointFunction


def skip_recomputing_for_none(checkpoint: Any) -> None:
    """Keeps a reentrant checkpoint that gets no gradients from giving its parameters zeros."""
    function, outputs, is_unused = checkpoint.run_function, checkpoint._input_metadata, False
    likes = [(each.shape, each.dtype.is_floating_point) for each in outputs]

    def note(grads: Any) -> None:
        nonlocal is_unused
        is_unused = all(each is None for each in grads)

    def recompute(*args: Any) -> Any:
        if is_unused:
            device = next((each.device for each in args if isinstance(each, torch.Tensor)), CPU)
            return tuple(torch.zeros(shape, device=device, requires_grad=needs) for shape, needs in likes)
        return function(*args)

    checkpoint.run_function = recompute
    checkpoint.register_prehook(note)
