"""Reads from a loss's autograd graph what it is a mean or a sum of, wherever it was computed."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch

from aiorpc._torch import nodes
from aiorpc._torch.nodes import operator_of, saved
from aiorpc.nn.pipeline import coupling
from aiorpc.nn.pipeline.coupling import (
    ADDITIONS,
    ELEMENTWISE,
    REDUCTIONS,
    SAME_VALUES,
    SCALINGS,
    is_of_weights,
)

MEAN = "mean"
SUM = "sum"
ROUTER = "router"  # A mixture's loss for balance, which is each microbatch's own.
PENALTY = "penalty"  # Of weights alone.
OPAQUE = "opaque"  # It may be a mean or a sum, but only running it can tell.
NONLINEAR = "nonlinear"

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
    loss: torch.Tensor, rows: int, earlier: Mapping[Edge, list[Term]], routers: Collection[Any] = ()
) -> list[Term]:
    """`earlier` has the terms of scalars that other stages computed. `routers` are their losses' nodes."""

    def read(node: Any, index: int) -> list[Term]:
        if node is None:
            return []
        if earlier and (node, index) in earlier:
            return earlier[node, index]
        if node in routers:
            return [Term(ROUTER)]
        name, edges = operator_of(node), node.next_functions
        if name and (reduction := saved(node, "reduction")):
            return unless_coupled(node, _term_of_criterion(node, reduction))
        if is_of_weights(node):
            return [Term(PENALTY)]
        if math.prod(nodes.shape_of_result(node, index)) == 1:
            if name in SAME_VALUES or name in ADDITIONS:
                return [term for edge in edges for term in read(*edge)]
            if name in SCALINGS:
                return scaled(node, name, [read(*edge) for edge in edges])
            if name in REDUCTIONS:
                return reduced(node, name == "Mean")
        return [Term(NONLINEAR if name else OPAQUE, name=node.name())]

    def reduced(node: Any, is_mean: bool) -> list[Term]:
        source, at = next(edge for edge in node.next_functions if edge[0] is not None)
        shape, name = tuple(nodes.shape_of_result(source, at)), operator_of(source)
        if name == "Stack" and math.prod(shape) == len(source.next_functions):
            return [term for edge in source.next_functions for term in read(*edge)]
        if not shape:
            return read(source, at)
        if name in ("Sum", "Mean") and coupling.is_along_rows(source):  # That one reduces the rows.
            return reduced(source, name == "Mean")
        if _is_of_a_router(source, _DEEPEST_STATISTIC):
            return [Term(ROUTER)]
        term = Term(MEAN if is_mean else SUM, math.prod(shape), shape=shape)
        # A number may as well scale each item as their sum.
        while operator_of(source) in SCALINGS and source.next_functions[0][0] is not None:
            if (number := coupling.constant_of(source)) is None or number.numel() > 1:
                break
            term, source = (
                _scaled(term, operator_of(source), saved(source, "other")),
                source.next_functions[0][0],
            )
        return unless_coupled(node, term)

    def unless_coupled(node: Any, term: Term) -> list[Term]:
        cause = coupling.coupling_under(node, rows, routers)
        return [term if cause is None else Term(OPAQUE, name=cause)]

    def scaled(node: Any, name: str, operands: list[list[Term]]) -> list[Term]:
        left, right = [*operands, []][:2]
        if not right or (name == "Mul" and not left):
            return [_scaled(term, name, saved(node, "other" if left else "self")) for term in left or right]
        if all(term.kind == PENALTY for term in right) and left:
            return left
        if name == "Mul" and all(term.kind == PENALTY for term in left):
            return right
        return [Term(NONLINEAR, name=node.name())]

    return [Term(PENALTY)] if loss.grad_fn is None else read(loss.grad_fn, loss.output_nr)


def _term_of_criterion(node: Any, reduction: int) -> Term:
    name = operator_of(node)
    if name.startswith("NllLoss"):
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
    is_counted = not nodes.was_a_number(operand)
    if term.kind != SUM or (term.divisor is not None and not is_counted):
        return term._replace(scale=term.scale / number if number else math.nan)
    divisor = number * (1 if term.divisor is None else term.divisor)
    return term._replace(divisor=divisor, is_counted=is_counted)


def _is_of_a_router(node: Any, depth: int, is_reduced: bool = False) -> bool:
    """Whether it is computed, element by element, from probabilities that were added up along the batch."""
    name = operator_of(node)
    if is_reduced and name in ("Softmax", "Sigmoid"):
        return True
    reduces = not is_reduced and name in ("Sum", "Mean") and coupling.is_along_rows(node)
    sources = (each for each, _ in node.next_functions if each is not None)
    return bool(depth and (reduces or name in ELEMENTWISE or name == "Cat")) and any(
        _is_of_a_router(each, depth - 1, is_reduced or reduces) for each in sources
    )
