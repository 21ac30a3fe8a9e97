"""How much memory a value keeps alive. None of the value's own code runs, since a handler may be using it."""

from __future__ import annotations

import contextlib
import gc
import sys
import types
from collections.abc import Sequence
from typing import Any

import numpy as np

from aiorpc.lazy import imported, module, torch, torch_private

graphs = module("aiorpc.autograd.graphs")
isolation = module("aiorpc.autograd.isolation")
saved = module("aiorpc._torch.saved")

_MAX_OBJECTS = 1_000_000  # For one report. After that, each value is looked at only as far as `_MIN_OBJECTS`.
_MIN_OBJECTS = 100
# These lead to everything else in the process.
_SHARED_TYPES = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, types.FrameType)
_SHARED_MODULES = (
    *("aiorpc.client", "aiorpc.concurrency", "aiorpc.protocol", "aiorpc.rref", "aiorpc.runtime"),
    *("aiorpc.server", "asyncio", "_asyncio", "logging", "threading"),
)


class Scales:
    def __init__(self) -> None:
        self._left = _MAX_OBJECTS

    def of(self, value: object) -> int:
        """Tensors count with their whole storages, and what is shared counts once.

        Gradients are left out: torch crashes if one is read while another thread drops it.
        """
        pending, seen, total = [value], {id(value)}, 0
        storages: dict[Any, int] = {}
        for count, each in enumerate(pending):
            if count > max(self._left, _MIN_OBJECTS):
                break
            kind = type(each)
            if imported("torch") and issubclass(kind, torch.Tensor):
                inside = _look_into(each, storages)
            elif imported("torch") and kind is torch.UntypedStorage:
                _count(each, storages)
                continue
            elif kind is np.ndarray:
                inside = [] if (array := np.asarray(each)).base is None else [array.base]
                total += 0 if inside else array.nbytes
            elif issubclass(kind, _SHARED_TYPES) or str(kind.__module__).startswith(_SHARED_MODULES):
                continue
            else:
                is_builtin = kind.__module__ in ("builtins", "collections")
                total += sys.getsizeof(each) if is_builtin else object.__sizeof__(each)
                inside = gc.get_referents(each)
            for found in inside:
                if id(found) not in seen:
                    seen.add(id(found))
                    pending.append(found)
        self._left -= count
        return total + sum(storages.values())


def of_graphs(each_ones_roots: Sequence[Sequence[Any]]) -> list[tuple[str, int | None]]:
    """Each one's last operator, and its size. That is unknown while a long backward pass or step runs."""
    sizes: list[int | None] = [None] * len(each_ones_roots)
    if each_ones_roots:
        with contextlib.suppress(TimeoutError), isolation.between_passes():
            sizes = list(map(_saved_bytes, each_ones_roots))
    return list(zip(map(_last_operator, each_ones_roots), sizes, strict=True))


def _last_operator(roots: Sequence[Any]) -> str:
    nodes = filter(None, map(graphs.node_of, reversed(roots)))
    last = next((node.next_functions[0][0] for node in nodes if node.next_functions), None)
    return "a leaf" if last is None else last.name()


def _saved_bytes(roots: Sequence[Any]) -> int:
    """Without parameters."""
    storages: dict[Any, int] = {}
    nodes = graphs.nodes_under(roots)
    for tensor in (isolation.unboxed(each.held) for node in nodes for each in saved.saved_tensors(node)):
        if type(tensor) is torch.Tensor:
            _look_into(tensor, storages)
    weights: dict[Any, int] = {}
    for leaf in (getattr(node, "variable", None) for node in nodes):
        if type(leaf) is torch.nn.Parameter:
            _look_into(leaf, weights)
    return sum(size for key, size in storages.items() if key not in weights)


def _look_into(tensor: Any, storages: dict[Any, int]) -> list[Any]:
    """Counts its storage, and returns what else it holds. Some have none to be seen, as under `vmap`."""
    inside = list(vars(tensor).values())
    with contextlib.suppress(RuntimeError), torch_private.ignoring_subclasses():
        if tensor.layout is torch.strided:
            _count(tensor.untyped_storage(), storages)
        else:
            inside += torch_private.parts_of_sparse(tensor)
    return inside


def _count(storage: Any, storages: dict[Any, int]) -> None:
    if storage.device.type != "meta" and storage.data_ptr():
        storages[storage.device, storage.data_ptr()] = storage.nbytes()
