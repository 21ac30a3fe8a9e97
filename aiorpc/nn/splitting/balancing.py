"""Places a whole model on workers, so that each takes about as long and has room for its part."""

from __future__ import annotations

import dis
import inspect
import itertools
import math
import types
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from aiorpc._torch import transformers
from aiorpc.codec import bytecode
from aiorpc.nn.splitting.memory import Room

_STACKS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)
_LOOKUPS = (nn.Embedding, nn.EmbeddingBag)
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRAINING_COPIES = 3  # Besides a trained weight: its gradient, and Adam's two averages.
_FOR_ACTIVATIONS = 0.2  # Of the free memory.
# What a module costs besides its weights, as a share of the model's widest square matrix.
_MODULE_OVERHEAD = 0.15


class _Unit(NamedTuple):
    """A module that stays whole."""

    path: str
    module: nn.Module
    tensors: list[torch.Tensor]


def balance(model: nn.Module, rooms: Sequence[Room]) -> dict[str, int]:
    """The index among `rooms` for each path that is to be placed."""
    whole = {name for each in model.modules() for name in transformers.unsplittable_classes(each)}
    sharers = Counter(each.pool for each in rooms)
    free = [min(each.own, each.shared // sharers[each.pool]) for each in rooms]
    units = list(_units_of("", model, whole, _bytes_of(_tensors_of(model), 0) / len(rooms), min(free)))
    times = _times_of(units)
    # A model that cannot be trained there may still be meant for inference.
    for copies, share in (_TRAINING_COPIES, 1 - _FOR_ACTIVATIONS), (1, 1 - _FOR_ACTIVATIONS), (0, 0.95):
        if (cuts := _best_cuts(units, times, [each * share for each in free], copies)) is not None:
            spans = enumerate(itertools.pairwise(cuts))
            return {unit.path: worker for worker, (start, end) in spans for unit in units[start:end]}
    largest = max(units, key=lambda unit: _bytes_of(unit.tensors, 0))
    name = repr(largest.path) if largest.path else "one module"
    raise MemoryError(
        f"the model does not fit: its weights take {_size(_bytes_of(_tensors_of(model), 0))}, of which "
        f"{name} takes {_size(_bytes_of(largest.tensors, 0))} in one piece, and the "
        f"workers have {', '.join(map(_size, free))} free"
    )


def in_order_of_use(module: nn.Module) -> Iterator[nn.Module]:
    yield module
    for _, child in _children_in_order(module):
        yield from in_order_of_use(child)


def _children_in_order(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """As its forward first uses them. One that is not mentioned stays behind its predecessor."""
    children = list(module.named_children())
    if len(children) < 2 or isinstance(module, _STACKS):
        return children
    mentions = {name: at for at, name in enumerate(dict.fromkeys(_names_in(type(module), "forward", set())))}
    ranks, rank = {}, -1
    for name, _ in children:
        ranks[name] = rank = mentions.get(name, rank)
    return sorted(children, key=lambda child: ranks[child[0]])


def _names_in(kind: type, method: str, seen: set[str]) -> Iterator[str]:
    seen.add(method)
    code = getattr(inspect.unwrap(getattr(kind, method)), "__code__", None)
    for name in (
        (name for each in bytecode.with_nested(code) for name in _attributes_by_use(each)) if code else ()
    ):
        yield name
        if (
            name not in seen
            and inspect.isfunction(getattr(kind, name, None))
            and not hasattr(nn.Module, name)
        ):
            yield from _names_in(kind, name, seen)


def _attributes_by_use(code: types.CodeType) -> Iterator[str]:
    """In `self.b(self.a(x))`, `b` is loaded first and called last."""
    loaded: list[tuple[int, str]] = []  # Each with its place on the stack.
    depth = 0
    for step in dis.get_instructions(code):
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            loaded.append((depth, step.argval))
        depth += dis.stack_effect(step.opcode, step.arg, jump=False)
        if step.opname.startswith(("CALL", "STORE", "POP", "GET_ITER")):
            yield from (name for place, name in loaded if place >= depth)
            loaded = [each for each in loaded if each[0] < depth]
    yield from (name for _, name in loaded)


def _units_of(path: str, module: nn.Module, whole: set[str], share: float, room: int) -> Iterator[_Unit]:
    """Opens what holds a stack of layers, or is too large. Its own tensors then stay at the caller."""
    tensors = _tensors_of(module)
    children = _children_in_order(module)
    size = _bytes_of(tensors, 0)
    is_layer = path.rpartition(".")[2].isdecimal()
    has_stack = any(isinstance(each, _STACKS) and len(each) > 1 for each in module.modules())
    is_called = type(module).forward is not nn.Module.forward
    is_open = (
        not path
        or not is_called
        or (has_stack and size > share / 2)
        or (has_stack and not is_layer and size > share / 8)
    )
    is_open |= size * (1 + _TRAINING_COPIES) > room / 2
    has_weights_below = any(_tensors_of(child) for _, child in children)
    if (
        is_open
        and has_weights_below
        and type(module).__name__ not in whole
        and not _uses_weights_itself(module)
    ):
        for name, child in children:
            if isinstance(module, _STACKS) or next(child.parameters(), None) is not None:
                yield from _units_of(f"{path}.{name}".removeprefix("."), child, whole, share, room)
    else:
        yield _Unit(path, module, tensors)


def _uses_weights_itself(module: nn.Module) -> bool:
    """torch's attention and parametrized modules, and peft's layers, reach into their children."""
    is_torchs = isinstance(module, nn.MultiheadAttention | nn.TransformerEncoderLayer)
    return is_torchs or nn.utils.parametrize.is_parametrized(module) or hasattr(module, "base_layer")


def _times_of(units: Sequence[_Unit]) -> list[float]:
    """In multiplications for each token. A lookup has none, and a tied output head counts all the same."""
    every = [each for unit in units for each in unit.module.modules()]
    channels = max((_channels_of(each) for each in every if isinstance(each, _CONVOLUTIONS)), default=1)
    widths = (min(weight.shape) for each in every for weight in _torch_parameters(each) if weight.dim() == 2)
    overhead = _MODULE_OVERHEAD * max(widths, default=1) ** 2

    def time_of(module: nn.Module) -> float:
        weights = [] if isinstance(module, _LOOKUPS) else _torch_parameters(module)
        # A frozen weight needs two of the three products. A narrow convolution has more positions.
        work = sum(each.numel() * (1 if each.requires_grad else 2 / 3) for each in weights)
        if isinstance(module, _CONVOLUTIONS):
            work *= (channels / _channels_of(module)) ** 2
        return work + overhead

    return [sum(map(time_of, unit.module.modules())) for unit in units]


def _torch_parameters(module: nn.Module) -> list[nn.Parameter]:
    return list(module.parameters(recurse=False))


def _channels_of(convolution: Any) -> int:
    return max(convolution.in_channels, convolution.out_channels)


def _best_cuts(
    units: Sequence[_Unit], times: list[float], free: list[float], copies: int
) -> list[int] | None:
    """Where each worker's units start, and the last one's end. None if they do not fit."""
    until = [0.0, *itertools.accumulate(times)]
    # For each count of units placed: the idle workers, the slowest stage, the sum of squares, and the cuts.
    best: dict[int, tuple[int, float, float, list[int]]] = {0: (0, 0.0, 0.0, [0])}
    for room in free:
        following: dict[int, tuple[int, float, float, list[int]]] = {}
        for start, (idle, slowest, squares, cuts) in best.items():
            held: set[torch.Tensor] = set()
            needed = 0
            for end in range(start, len(units) + 1):
                new = [each for each in units[end - 1].tensors if each not in held] if end > start else []
                held.update(new)
                if (needed := needed + _bytes_of(new, copies)) > room:
                    break
                time = until[end] - until[start]
                option = idle + (not held), max(slowest, time), squares + time**2, [*cuts, end]
                following[end] = min(option, following.get(end, option))
        best = following
    return best[len(units)][3] if len(units) in best else None


def _tensors_of(module: nn.Module) -> list[torch.Tensor]:
    return [*module.parameters(), *module.buffers()]


def _bytes_of(tensors: Sequence[torch.Tensor], copies: int) -> int:
    return sum(each.numel() * each.element_size() * (1 + copies * each.requires_grad) for each in tensors)


def _size(count: float) -> str:
    return f"{count / (1 << 30):.1f} GiB" if count >= 1 << 30 else f"{math.ceil(count / (1 << 20))} MiB"
