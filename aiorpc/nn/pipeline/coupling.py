"""Looks in a loss's graph, down to the last layers with weights, for what makes one row depend on others."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from typing import Any

import torch

from aiorpc import _torch
from aiorpc._torch import nodes
from aiorpc._torch.nodes import operator_of, saved

SAME_VALUES = {
    *("Alias", "Clone", "ToCopy", "Neg", "View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze"),
    *("T", "Transpose", "Permute"),
}
ADDITIONS = {"Add", "Sub", "Rsub"}
SCALINGS = {"Mul", "Div"}
REDUCTIONS = {"Sum", "Mean", "Nansum", "Dot"}
ELEMENTWISE = {*SAME_VALUES, *ADDITIONS, *SCALINGS, "Pow", "Abs", "Sqrt", "Exp", "Log", "Softplus"}

_OF_WEIGHTS = {*ELEMENTWISE, *REDUCTIONS, "LinalgVectorNorm", "Norm", "Cat", "Stack", "Select", "Slice"}
_LAYERS = {"Addmm", "Mm", "Linear", "Convolution", "Embedding", "NativeLayerNorm", "NativeBatchNorm"}
_ALONG_A_DIMENSION = {
    *("Sum", "Mean", "Nansum", "Var", "Std", "VarMean", "StdMean", "Max", "Min", "Amax", "Amin", "Median"),
    *("Topk", "Sort", "Softmax", "LogSoftmax", "Logsumexp", "LinalgVectorNorm", "Cumsum", "Roll", "Flip"),
}
_OF_PAIRS = {"Mm", "Bmm", "Cdist", "EuclideanDist", "Pdist"}
_PAIRS = "a comparison of each row with the others"
_MOST_NODES = 200


def is_of_weights(node: Any) -> bool:
    """Whether nothing but parameters and numbers has gone into it."""
    pending, seen = [node], set()
    while pending:
        if (node := pending.pop()) in seen or hasattr(node, "variable"):
            continue
        seen.add(node)
        if (name := operator_of(node)) not in _OF_WEIGHTS:
            return False
        sources = [source for source, _ in node.next_functions]
        if None in sources and math.prod(nodes.shape_of_result(node)) > 1:
            operand = constant_of(node) if name in SCALINGS else None
            if operand is None or operand.dim():
                return False
        pending += filter(None, sources)
    return True


def constant_of(node: Any) -> torch.Tensor | None:
    """The operand of a product or a quotient that needs no gradient, if there is one."""
    sources = [source for source, _ in node.next_functions]
    if len(sources) > 1 and None not in sources:
        return None
    value = saved(node, "self" if sources[0] is None else "tensor" if operator_of(node) == "Dot" else "other")
    return None if value is None else torch.as_tensor(value)


def is_along_rows(node: Any) -> bool:
    """Whether its operator works along dimension 0 of its input, unless that was just stacked there."""
    source, index = node.next_functions[0]
    if source is None or operator_of(source) == "Stack":
        return False
    dims = next((each for name in ("dim", "dims") if (each := saved(node, name)) is not None), ())
    shape = nodes.shape_of_result(source, index)
    if not shape or shape[0] == 1:
        return False
    dims = [dims] if isinstance(dims, int) else dims
    return not dims or any((each - (1 << 64) * (each >> 63 > 0)) % len(shape) == 0 for each in dims)


def coupling_under(top: Any, rows: int, stops: Collection[Any]) -> str | None:
    """Names what couples the rows of the items that the node `top` reduces."""
    for node in _nodes_under(top, stops):
        name = operator_of(node)
        if name in _ALONG_A_DIMENSION and node is not top and is_along_rows(node):
            return f"{name.lower()} along the batch"
        if name in ("Select", "Expand") and not is_of_weights(node):
            before, after = nodes.shape_of_result(*node.next_functions[0]), nodes.shape_of_result(node)
            if name == "Select" and before[0] == rows and is_along_rows(node):
                return "a single row"
            if name == "Expand" and rows > 1 and [*before[:2], *after[:2]] == [rows, 1, rows, rows]:
                return _PAIRS
        if (name in _OF_PAIRS or name in ELEMENTWISE) and _pairs_rows(node, name, rows):
            return _PAIRS
        if (weights := weights_of(node)) is not None and _is_normalized(weights):
            return "weights that are normalized over the batch"
    return None


def is_weighted(top: Any, stops: Collection[Any]) -> bool:
    return any(weights_of(node) is not None for node in _nodes_under(top, stops))


def weights_of(node: Any) -> torch.Tensor | None:
    """The floats that it multiplies the items by, if it does."""
    name = operator_of(node)
    weights = (
        constant_of(node) if name in ("Mul", "Dot") else saved(node, "weight") if "Binary" in name else None
    )
    return weights if weights is not None and weights.numel() > 1 and weights.is_floating_point() else None


def _nodes_under(top: Any, stops: Collection[Any]) -> Iterator[Any]:
    pending, seen = [top], {None, *stops}
    for node in pending:
        if node not in seen and len(seen) < _MOST_NODES:
            seen.add(node)
            sources = [source for source, _ in node.next_functions]
            if operator_of(node) not in _LAYERS or not _has_weights(node, sources):
                yield node
                pending += sources


def _has_weights(layer: Any, sources: list[Any]) -> bool:
    if any(each and is_of_weights(each) for each in sources):
        return True
    frozen = (saved(layer, name) for name in ("mat2", "weight") if None in sources)
    return any(each is not None and isinstance(_torch.view_base(each), torch.nn.Parameter) for each in frozen)


def _pairs_rows(node: Any, name: str, rows: int) -> bool:
    edges = [edge for edge in node.next_functions if edge[0] is not None]
    if name == "Pdist" or (name not in _OF_PAIRS and len(edges) < 2):
        return name == "Pdist"
    shape = list(nodes.shape_of_result(node))
    if name in _OF_PAIRS:
        is_one_square = len(shape) > 1 and math.prod(shape[:-2]) == 1 and shape[-1] == shape[-2]
        return is_one_square and rows > 1 and shape[-1] % rows == 0 and (len(edges) > 1 or shape[-1] == rows)
    if len(shape) < 2 or shape[0] < 2 or shape[0] != shape[1]:
        return False
    # One side is broadcast along the batch, and has its rows in the next dimension.
    return any(_is_broadcast(each, at, len(shape)) and not is_of_weights(each) for each, at in edges)


def _is_broadcast(node: Any, index: int, dims: int) -> bool:
    while operator_of(node) in ("Expand", "Div", "Clone") and node.next_functions[0][0] is not None:
        node, index = node.next_functions[0]
    shape = nodes.shape_of_result(node, index)
    return len(shape) == dims - 1 or (len(shape) == dims and shape[0] == 1)


def _is_normalized(weights: torch.Tensor) -> bool:
    """To a sum of 1, or a mean of 1 or 0. Whole numbers, as in a mask, have those by chance."""
    values = weights.detach().float()
    total, size, fractions = torch.stack(
        [values.sum(), values.abs().sum(), values.frac().abs().sum()]
    ).tolist()
    tolerance = 8 * torch.finfo(weights.dtype).eps * size
    is_uniform = bool(values.min() == values.max())
    goals = (1,) if is_uniform else (0, 1, values.numel())
    return fractions > 0 and any(abs(total - goal) <= min(tolerance, 1e-5 * size) for goal in goals)
