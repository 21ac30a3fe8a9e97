"""What splitting a model needs to know of the insides of modules and tensors."""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
import types
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch.utils.hooks import RemovableHandle

from aiorpc._torch.transformers import HAS_CAPTURES, is_capture

T = TypeVar("T", bound=torch.Tensor)

# The attributes of a module that hold its hooks, transformers' note of its own, and how it is compiled.
_REMADE = ("_compiled_call_impl", HAS_CAPTURES)
HOOK_ATTRIBUTES = frozenset({*_REMADE, *(n for n in vars(torch.nn.Module()) if "hook" in n)})

NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl

# A module's tables of the hooks that run when it is called.
_CALL_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
call_hooks = operator.attrgetter(*_CALL_HOOKS)
_global_call_hooks = operator.attrgetter(
    "_global_forward_pre_hooks",
    "_global_forward_hooks",
    "_global_backward_pre_hooks",
    "_global_backward_hooks",
)
_CALL_CODES = (torch.nn.Module._wrapped_call_impl.__code__, torch.nn.Module._call_impl.__code__)


def own_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor | None]:
    return {**module._parameters, **module._buffers}


def saved_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Those of `own_tensors` that a state dict has."""
    own = own_tensors(module).items()
    return {
        name: each
        for name, each in own
        if each is not None and name not in module._non_persistent_buffers_set
    }


def has_data(tensor: torch.Tensor) -> bool:
    """False for one on "meta", and for what `without_data` makes."""
    with torch._C.DisableTorchFunctionSubclass():
        return not getattr(type(tensor), "lacks_data", False) and not tensor.is_meta


def hooks_by_kind(tensor: torch.Tensor) -> dict[str, list[Any]]:
    """By the method that registers them."""
    tables = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    methods = "register_hook", "register_post_accumulate_grad_hook"
    return {method: list(table.values()) for method, table in zip(methods, tables, strict=True) if table}


def without_data(
    kind: type[T],
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    requires_grad: bool,
    is_parameter: bool = False,
) -> T:
    tensor: Any = torch.Tensor._make_wrapper_subclass(
        kind, shape, dtype=dtype, device=device, requires_grad=requires_grad
    )
    # Or C code that asks for its memory, such as `to_dlpack`, would get a null pointer.
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    if is_parameter:
        tensor._is_param = True
    return tensor


def become(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """Makes `tensor` what `other` was, for all who hold it. It keeps its attributes, and `other` is spent.

    Unlike `torch.utils.swap_tensors`, this does not mind weak references.
    """
    vars(tensor).update(vars(other))
    tensor.__class__, other.__class__ = type(other), type(tensor)
    torch._C._swap_tensor_impl(tensor, other)
    with torch._C.DisableTorchFunctionSubclass():  # The table of hooks belongs to the Python object.
        if tensor._backward_hooks is not None or other._backward_hooks is not None:
            tensor._backward_hooks = other._backward_hooks


def has_global_call_hooks() -> bool:
    return any(_global_call_hooks(torch.nn.modules.module))


def is_called_plainly(module: torch.nn.Module) -> bool:
    """Whether calling it only runs its class's `forward`."""
    own = vars(module)
    return not (
        any(call_hooks(module))
        or has_global_call_hooks()
        or "forward" in own
        or own.get("_compiled_call_impl") is not None
    )


def is_in_call(frame: types.FrameType) -> bool:
    """Whether the frame is one of `Module.__call__`."""
    return frame.f_code in _CALL_CODES


def is_saving(frame: Any) -> bool:
    """Whether the frame's caller is putting a module's own tensors into a state dict."""
    return frame.f_back.f_code is torch.nn.Module._save_to_state_dict.__code__


def is_inside_state_dict_with(hook: Any, frame: Any) -> bool:
    """For a `state_dict` hook's frame, whether the parent's `state_dict` will run that hook too."""
    outer = frame.f_back.f_back
    if outer is None or outer.f_code is not torch.nn.Module.state_dict.__code__:
        return False
    return hook in outer.f_locals["self"]._state_dict_hooks.values()


def name_of_operator(function: Any) -> str:
    """The name of what `__torch_function__` is given. A property's are "get name" and "set name"."""
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__", "__delete__"):
        return f"{'get' if name == '__get__' else 'set'} {getattr(function.__self__, '__name__', '')}"
    return name


def has_gradient_of_a_view(view: torch.Tensor, base: torch.Tensor) -> bool:
    """Whether only view operators lie between the two. A custom Function or a hook has its own gradient."""
    if not view.requires_grad or not torch.is_grad_enabled():
        return True
    node: Any = view.grad_fn
    while node is not base.grad_fn and getattr(node, "variable", None) is not base:
        is_custom = isinstance(node, torch.autograd.function.BackwardCFunction)
        if node is None or is_custom or len(node.next_functions) != 1:
            return False
        node = node.next_functions[0][0]
    return base.requires_grad and not view._backward_hooks and node is not None


def picklable(function: Any) -> Any:
    """The function, or for a member of `torch.ops` a stand-in that pickles."""
    if isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return functools.partial(_call_operator, str(function))
    return function


def _call_operator(name: str, /, *args: Any, **kwargs: Any) -> Any:
    return operator.attrgetter(name)(torch.ops)(*args, **kwargs)


def forward_hooks(module: torch.nn.Module) -> dict[int, Any]:
    return module._forward_hooks


def with_forward_hooks(state: dict[str, Any], more: dict[int, Any]) -> dict[str, Any]:
    return {**state, "_forward_hooks": OrderedDict(more | state["_forward_hooks"])} if more else state


def written_by(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that a dispatched operator writes to."""
    given = dict(zip((each.name for each in operator._schema.arguments), args, strict=False)) | kwargs
    return [
        given.get(each.name)
        for each in operator._schema.arguments
        if each.alias_info and each.alias_info.is_write
    ]


def has_side_effects(operator: Any) -> bool:
    return operator._schema.is_mutable or torch.Tag.nondeterministic_seeded in operator.tags


def state_to_run(state: dict[str, Any]) -> dict[str, Any]:
    """What a copy that is only called needs of a module's state. `Module.__init__` makes empty tables."""
    kept = {}
    for name, value in state.items():
        if name in _CALL_HOOKS:
            if value and (value := OrderedDict(item for item in value.items() if not is_capture(item[1]))):
                kept[name] = value
        elif name not in HOOK_ATTRIBUTES or (value and "state_dict" not in name and name not in _REMADE):
            kept[name] = value
    return kept


def wrap_call(module: torch.nn.Module, around: Callable[..., Any]) -> None:
    """Makes a call of the module `around(call, *args, **kwargs)`, where `call` runs its hooks and forward."""
    vars(module)["_compiled_call_impl"] = functools.partial(around, module._call_impl)


def unwrap_call(module: torch.nn.Module) -> None:
    vars(module).pop("_compiled_call_impl", None)


def avoid_ids_of_hooks(modules: Sequence[torch.nn.Module]) -> None:
    """A new hook would replace one that has come from another process with the same id."""
    ids = [key for each in modules for table in call_hooks(each) for key in table]
    RemovableHandle.next_id = max([RemovableHandle.next_id - 1, *ids]) + 1


@contextlib.contextmanager
def outside_mode(mode: Any) -> Iterator[None]:
    """Spares the block's operators a `TorchFunctionMode`, unless another lies above that."""
    if torch.overrides._get_current_function_mode() is mode:
        with torch.overrides._pop_mode_temporarily():
            yield
    else:
        yield


def references(table: dict[Any, Any], key: Any) -> int:
    """How many references Python has to a tensor, besides the table's."""
    return sys.getrefcount(table[key]) - _OWN_REFERENCES - (_IS_HELD_FOR_CPP and table[key]._use_count() > 1)


def _count_references() -> tuple[int, bool]:
    """A newer torch keeps a reference to a tensor's Python object while C++ has that tensor."""
    table = {0: torch.empty(0, device="cpu")}
    alone = sys.getrefcount(table[0])
    _view = table[0].view(0)
    return alone, sys.getrefcount(table[0]) > alone


with torch.inference_mode(False):
    _OWN_REFERENCES, _IS_HELD_FOR_CPP = _count_references()


def restore_parametrized_class(module: Any) -> None:
    """Gives a module that has `parametrizations` the class that torch derives for them."""
    torch.nn.utils.parametrize._inject_new_class(module)
    for name in module.parametrizations:
        torch.nn.utils.parametrize._inject_property(module, name)


def forget_gradient_shape(tensor: torch.Tensor, data: torch.Tensor) -> None:
    """Before `tensor.data = data`. A graph that is yet to be freed would hold new ones to the old shape."""
    if tensor.requires_grad and tensor.shape != data.shape and tensor.dtype is data.dtype:
        other = torch.float32 if tensor.dtype is torch.float64 else torch.float64
        tensor.data = torch.empty(0, dtype=other, device=tensor.device)
