"""Every private torch name that aiorpc uses, so that a new torch breaks one file and its test."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.autograd.graph import Node

set_grad_enabled: Callable[[bool], None] = torch._C._set_grad_enabled
is_any_autocast_enabled: Callable[[], bool] = torch._C._is_any_autocast_enabled
ignoring_subclasses: Callable[[], Any] = torch._C.DisableTorchFunctionSubclass
backward_pass_id: Callable[[], int] = torch._C._current_graph_task_id
backward_pass_keeps_graph: Callable[[], bool] = torch._C._autograd._get_current_graph_task_keep_graph
backward_pass_will_run: Callable[[Node], bool] = torch._C._will_engine_execute_node


def after_backward_pass(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def set_priority(node: Any, priority: int) -> None:
    """Among the nodes that are ready, the engine runs the highest first."""
    node._set_sequence_nr(priority)


def tensor_hooks(tensor: torch.Tensor) -> list[Callable[..., Any]]:
    before, after = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    if not before and not after:
        return []
    return [*(before or {}).values(), *(after or {}).values()]


def is_marked_unserializable(hook: object) -> bool:
    return hasattr(hook, "__torch_unserializable__")


def module_hook_tables(module: torch.nn.Module) -> Iterator[dict[int, Any]]:
    for name, table in vars(module).items():
        if name.startswith("_") and "_hooks" in name and isinstance(table, dict):
            yield table


def own_parameters(module: torch.nn.Module) -> Iterator[torch.Tensor]:
    """Works on a half-built module too, unlike `parameters()`."""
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
