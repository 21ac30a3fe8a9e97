"""torch's own clipping and `zero_grad` for a split model, with one request for each worker."""

from __future__ import annotations

import functools
from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from aiorpc import _torch, autograd
from aiorpc._torch import patches
from aiorpc.concurrency.gathering import gather
from aiorpc.nn.splitting.stand_ins import StandIn
from aiorpc.order import fence


def watch_torch() -> None:
    patches.divert_zero_grad(_zero_grad)
    patches.divert_clipping(_clip_norm, _clip_value)


def by_worker(
    tensors: Iterable[Any], *, with_copies: bool = False
) -> tuple[list[Any], list[tuple[Any, bytes]]]:
    """Returns the tensors that are here, and each store with the rows of the others."""
    here: list[Any] = []
    stores: dict[int, tuple[Any, array[int]]] = {}
    for each in tensors:
        if type(each) is not StandIn:
            here.append(each)
            continue
        for store, _, row, _ in (with_copies and each.copies) or (each.location,):
            if id(store) not in stores:
                stores[id(store)] = store.with_options(grad=False), array("q")
            stores[id(store)][1].append(row)
    return here, [(store, rows.tobytes()) for store, rows in stores.values()]


def collect_tied(tensors: Iterable[Any]) -> list[StandIn]:
    """After this task's passes, moves the tied ones' gradients to their first copies. Returns those."""
    fence.wait()
    tied = [each for each in tensors if type(each) is StandIn and each.copies]
    for each in tied:
        each.collect_gradient()
    return tied


def _ask_all(stores: Sequence[tuple[Any, bytes]], work: Callable[..., Any], *args: Any) -> list[Any]:
    return gather([store.call(_with_parameters, rows, work, *args) for store, rows in stores]).wait()


def _zero_grad(parameters: Iterable[Any], set_to_none: bool) -> bool:
    here, stores = by_worker(parameters, with_copies=True)
    if stores:
        fence.wait()
        _ask_all(stores, _clear, set_to_none)
        _clear(here, set_to_none)
    return bool(stores)


def _clip_norm(
    original: Any,
    parameters: Any,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: Any = None,
) -> torch.Tensor:
    parameters = _listed(parameters)
    here, stores = by_worker(parameters)
    if not stores:
        return original(parameters, max_norm, norm_type, error_if_nonfinite, foreach)
    collect_tied(parameters)
    norms = [*_ask_all(stores, _norms, float(norm_type)), _norms(here, float(norm_type))]
    each = [part for part in norms if part is not None]
    total = torch.linalg.vector_norm(torch.cat(each), float(norm_type)) if each else torch.tensor(0.0)
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(f"The total norm of order {norm_type} is non-finite, so it cannot be clipped.")
    if not (float(max_norm) / (total + 1e-6)) >= 1:
        _ask_all(stores, torch.nn.utils.clip_grads_with_norm_, float(max_norm), total)
        torch.nn.utils.clip_grads_with_norm_(here, max_norm, total, foreach)
    return total.to(parameters[0].device)


def _clip_value(original: Any, parameters: Any, clip_value: float, foreach: Any = None) -> None:
    parameters = _listed(parameters)
    here, stores = by_worker(parameters)
    if stores:
        collect_tied(parameters)
        _ask_all(stores, _clamp, float(clip_value))
    if not stores or any(each.grad is not None for each in here):
        original(here, clip_value, foreach)


def _listed(parameters: Any) -> list[Any]:
    return [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)


# These run where the parameters are.


def _with_parameters(store: Any, rows: bytes, work: Callable[..., Any], *args: Any) -> Any:
    parameters = list(map(store.__getitem__, array("q", rows)))
    with autograd.updating(parameters, autograd.native_id()):
        return work(parameters, *args)


def _clear(parameters: Sequence[torch.Tensor], set_to_none: bool) -> None:
    for each in parameters:
        if set_to_none:
            _torch.drop_gradient(each)
        elif each.grad is not None:
            each.grad = each.grad.detach().zero_()


def _norms(parameters: Sequence[torch.Tensor], norm_type: float) -> torch.Tensor | None:
    norm = functools.partial(torch.linalg.vector_norm, ord=norm_type)
    norms = [norm(grad) for each in parameters if (grad := each.grad) is not None]
    return torch.stack([each.to(norms[0].device) for each in norms]).cpu() if norms else None


def _clamp(parameters: Sequence[torch.Tensor], limit: float) -> None:
    for each in parameters:
        if each.grad is not None:
            each.grad.clamp_(-limit, limit)
