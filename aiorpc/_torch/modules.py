"""What splitting a model needs to know of the insides of modules and tensors."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any, TypeVar

import torch

T = TypeVar("T", bound=torch.Tensor)

# The attributes of a module that hold its hooks, and how it has been compiled.
HOOK_ATTRIBUTES = frozenset({"_compiled_call_impl", *(n for n in vars(torch.nn.Module()) if "hook" in n)})

# A module's tables of the hooks that run when it is called.
call_hooks = operator.attrgetter(
    "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
)


def own_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor | None]:
    return {**module._parameters, **module._buffers}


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


def is_in_custom_forward() -> bool:
    """Of a `torch.autograd.Function`, which takes its arguments without asking their class."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def picklable(function: Any) -> Any:
    """Members of `torch.ops` are not."""
    if isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return functools.partial(_call_operator, str(function))
    return function


def _call_operator(name: str, /, *args: Any, **kwargs: Any) -> Any:
    return operator.attrgetter(name)(torch.ops)(*args, **kwargs)


def restore_parametrized_class(module: Any) -> None:
    """For a module that has its `parametrizations`, but is of the class that it had before them."""
    torch.nn.utils.parametrize._inject_new_class(module)
    for name in module.parametrizations:
        torch.nn.utils.parametrize._inject_property(module, name)
