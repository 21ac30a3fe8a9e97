"""Reads from a loss's autograd graph what it is a mean or a sum of, wherever it was computed."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch

from aiorpc._torch import nodes
from aiorpc._torch.nodes import operator_of, saved

MEAN = "mean"
SUM = "sum"
STATISTIC = "statistic"  # Of the microbatch as a whole, such as a router's balance.
PENALTY = "penalty"  # Of weights alone.
OPAQUE = "opaque"  # The result of a custom Function.
NONLINEAR = "nonlinear"

_SAME_VALUES = {
    *("Alias", "Clone", "ToCopy", "Neg", "View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze"),
    *("T", "Transpose", "Permute"),
}
_ADDITIONS = {"Add", "Sub", "Rsub"}
_SCALINGS = {"Mul", "Div"}
_REDUCTIONS = {"Sum", "Mean", "Nansum", "Dot"}
_ELEMENTWISE = {*_SAME_VALUES, *_ADDITIONS, *_SCALINGS, "Pow", "Abs", "Sqrt", "Exp", "Log", "Softplus"}
_OF_WEIGHTS = {*_ELEMENTWISE, *_REDUCTIONS, "LinalgVectorNorm", "Norm", "Cat", "Stack", "Select", "Slice"}
_DEEPEST_STATISTIC = 8

Edge = tuple[Any, int]


class Term(NamedTuple):
    """One of the summands of a loss."""

    kind: str
    items: float = 0.0  # What a mean has divided by, or what a sum has added up.
    scale: float = 1.0  # The product of the constants that it has been multiplied or divided by.
    divisor: float | None = None  # The part of that which a sum has been divided by.
    is_counted: bool = False  # Whether that divisor is a tensor.
    shape: tuple[int, ...] = ()  # Of what a sum has added up.
    name: str = ""  # Of the operator, if that is neither a mean nor a sum.


def terms_of(
    loss: torch.Tensor, earlier: Mapping[Edge, list[Term]], statistics: Collection[Any] = ()
) -> list[Term]:
    """`earlier` has the terms of scalars that other stages computed. `statistics` are nodes."""

    def read(node: Any, index: int) -> list[Term]:
        if node is None:
            return []
        if earlier and (node, index) in earlier:
            return earlier[node, index]
        if node in statistics:
            return [Term(STATISTIC)]
        name, edges = operator_of(node), node.next_functions
        if name and (reduction := saved(node, "reduction")):
            return [_term_of_criterion(node, reduction)]
        if _is_of_weights(node):
            return [Term(PENALTY)]
        if math.prod(nodes.shape_of_result(node, index)) > 1:
            return [Term(NONLINEAR if name else OPAQUE, name=node.name())]
        if name in _SAME_VALUES or name in _ADDITIONS:
            return [term for edge in edges for term in read(*edge)]
        if name in _SCALINGS:
            return scaled(node, name, [read(*edge) for edge in edges])
        if name not in _REDUCTIONS:
            return [Term(NONLINEAR if name else OPAQUE, name=node.name())]
        source, at = next(edge for edge in edges if edge[0] is not None)
        shape = tuple(nodes.shape_of_result(source, at))
        if operator_of(source) == "Stack" and math.prod(shape) == len(source.next_functions):
            return [term for edge in source.next_functions for term in read(*edge)]
        if not shape:
            return read(source, at)
        if _is_statistic(source, _DEEPEST_STATISTIC):
            return [Term(STATISTIC)]
        return [Term(MEAN if name == "Mean" else SUM, math.prod(shape), shape=shape)]

    def scaled(node: Any, name: str, operands: list[list[Term]]) -> list[Term]:
        left, right = [*operands, []][:2]
        if not right or not left:
            if name == "Div" and right:
                return [Term(NONLINEAR if name else OPAQUE, name=node.name())]
            return [_scaled(term, name, saved(node, "other" if left else "self")) for term in left or right]
        if all(term.kind == PENALTY for term in right):
            return left
        if name == "Mul" and all(term.kind == PENALTY for term in left):
            return right
        return [Term(NONLINEAR if name else OPAQUE, name=node.name())]

    return [Term(PENALTY)] if loss.grad_fn is None else read(loss.grad_fn, loss.output_nr)


def _term_of_criterion(node: Any, reduction: int) -> Term:
    name = operator_of(node)
    if name.startswith("NllLoss"):
        if _compares_rows(node):
            return Term(NONLINEAR, name="a cross entropy whose classes are the rows")
        items = float(saved(node, "total_weight"))
        shape = tuple(saved(node, "target").shape) if reduction == nodes.SUM else ()
    else:
        shape = tuple(nodes.shape_of_result(*next(edge for edge in node.next_functions if edge[0])))
        items = math.prod(shape[:-1] if name.startswith("Multi") else shape)
    return Term(MEAN if reduction == nodes.MEAN else SUM, items, shape=shape)


def _scaled(term: Term, name: str, operand: Any) -> Term:
    number = float(operand)
    if name == "Mul":
        return term._replace(scale=term.scale * number)
    if term.kind != SUM:
        return term._replace(scale=term.scale / number if number else math.nan)
    is_counted = term.is_counted or not nodes.was_a_number(operand)
    if term.divisor is not None and nodes.was_a_number(operand):
        return term._replace(scale=term.scale / number if number else math.nan)
    return term._replace(
        divisor=number * (1 if term.divisor is None else term.divisor), is_counted=is_counted
    )


def _is_of_weights(node: Any) -> bool:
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
            operand = saved(node, "self" if sources[0] is None else "other") if name in _SCALINGS else None
            if operand is None or operand.dim():
                return False
        pending += filter(None, sources)
    return True


def _is_statistic(node: Any, depth: int) -> bool:
    """Whether it is computed, element by element, from a sum or a mean along the batch's dimension."""
    name, sources = operator_of(node), [source for source, _ in node.next_functions if source is not None]
    if name in ("Sum", "Mean", "Var", "Std") and 0 in (saved(node, "dim") or ()):
        return operator_of(sources[0]) != "Stack"
    return name in _ELEMENTWISE and depth > 0 and any(_is_statistic(each, depth - 1) for each in sources)


def _compares_rows(criterion: Any) -> bool:
    """Whether it is a contrastive loss, whose classes are the rows."""
    node, index = criterion.next_functions[0]
    shape = nodes.shape_of_result(node, index)
    if len(shape) != 2 or shape[0] != shape[1]:
        return False
    while operator_of(node) in (*_SAME_VALUES, *_SCALINGS, *_ADDITIONS, "LogSoftmax"):
        sources = [each for each, _ in node.next_functions if each is not None and not _is_of_weights(each)]
        if len(sources) != 1:
            return False
        (node,) = sources
    factors = [each for each, _ in node.next_functions]
    return operator_of(node) == "Mm" and not any(each and _is_of_weights(each) for each in factors)


def is_weighted(loss: torch.Tensor, outputs: Collection[Any]) -> bool:
    """Whether a tensor scales the items above the nodes `outputs`. It may have been normalized."""
    pending, seen = [loss.grad_fn], {None, *outputs}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            sources = [source for source, _ in node.next_functions]  # type: ignore[union-attr]
            name = operator_of(node)
            if name in ("Mul", "Div", "Dot") and None in sources:
                operand = saved(
                    node, "self" if sources[0] is None else "other" if name != "Dot" else "tensor"
                )
                is_many = math.prod(nodes.shape_of_result(node)) > 1 or name == "Dot"
                if is_many and isinstance(operand, torch.Tensor) and operand.dtype is not torch.bool:
                    return True
            pending += sources
    return False
