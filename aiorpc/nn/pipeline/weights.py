"""Decides what each microbatch's loss counts for in the batch's.

A backward pass starts from a seed in proportion to the microbatch's weight, on a scale that is a guess at the
batch's total. The stages hold their gradients, and divide them by the sum of the shares in the end.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, NoReturn

import torch

from aiorpc.nn.pipeline.probe import COUPLED, Probe, Sample, Shares
from aiorpc.nn.pipeline.terms import MEAN, NONLINEAR, OPAQUE, PENALTY, SUM, Term

_CLOSE = 1e-4
_RESCALED = "it is scaled by a number that differs between microbatches"

MakeSample = Callable[[], Sample]


class Expected(NamedTuple):
    """What the caller knows of a batch."""

    rows: list[int]
    counts: list[int]  # Of each microbatch's targets that are not padding, or else of its rows.
    numbers: list[float]  # The batch's scalars.
    total: float | None  # The one that transformers divides a sum by.


class Weight(NamedTuple):
    seed: float
    share: float  # What it adds to the divisor.


class Weigher:
    """For one step, on the stage that gets the losses."""

    def __init__(self, expected: Expected, probe: Callable[[], Probe], *, is_trusted: bool) -> None:
        """A `loss_fn` that `is_trusted` is only probed if its graph leaves a doubt."""
        self._expected, self._probe, self._is_trusted = expected, probe, is_trusted
        self.was_as_read = True  # Whether each probe has agreed with the graph.
        self._seen = 0
        # Of the first microbatch that counts for anything.
        self._terms: list[Term] = []
        self._sample: Sample | None = None
        self._count = self._seed = 0.0
        self._is_sum = self._has_varied = self._was_probed = False

    def weigh(
        self,
        index: int,
        terms: list[Term],
        loss: torch.Tensor,
        sample: MakeSample | None,
        *,
        is_doubtful: bool,
    ) -> Weight:
        expected = self._expected
        self._seen += 1
        rows = expected.rows[index]
        may_be_clamped = any(each.divisor == 1 and (each.is_counted or rows > 1) for each in terms)
        may_be_clamped = may_be_clamped and not loss.detach()
        if may_be_clamped and sample is None:
            _refuse("a microbatch's is 0 over a count of 1, which may stand for a count of 0")
        terms = [self._resolved(each, rows) for each in terms if each.scale and loss.requires_grad]
        main = [each for each in terms if each.kind in (MEAN, SUM)]
        is_doubtful |= may_be_clamped or any(each.divisor is not None for each in main)
        problem = _problem_in(terms, main)
        if problem is not None and (sample is None or any(each.kind == NONLINEAR for each in terms)):
            _refuse(problem)
        is_sum = problem is None and bool(main) and main[0].kind == SUM
        count = 1.0 if is_sum else main[0].items if main and problem is None else float(rows)
        if not terms or not (count or any(each.items for each in main)):
            weight = Weight(0.0, 0.0)
        elif not self._seed:
            guess = expected.counts[index] / sum(expected.counts) if expected.counts[index] else 0
            self._terms, self._sample, self._count, self._is_sum = main, sample and sample(), count, is_sum
            self._seed = 1.0 if is_sum else guess or 1 / len(expected.rows)
            self._is_trusted &= not is_doubtful
            weight = Weight(self._seed, self._seed)
        else:
            weight = self._beside_the_first(count, problem or self._difference(main), sample, is_doubtful)
            if self._is_sum and any(each.kind == PENALTY for each in terms):
                _refuse("it adds a penalty on weights to a sum over rows")
        if self._seen == len(expected.rows) and not (self._has_varied or self._was_probed):
            self._check_divisors()
        return weight

    def _beside_the_first(
        self, count: float, problem: str | None, sample: MakeSample | None, is_doubtful: bool
    ) -> Weight:
        ratio = count / self._count if self._count else 1.0
        self._has_varied |= ratio != 1
        shares = None
        if self._sample and sample and (problem or is_doubtful or not self._is_trusted):
            shares = (probe := self._probe()).shares(self._sample, sample())
            problem = None if probe.is_random and problem == _RESCALED else problem
        if shares is not None and (shares.first or shares.second):
            first, second = self._completed(shares)
            if first < shares.tolerance / 100:  # It had nothing to count, so this one takes its place.
                self._sample, self._count = sample and sample(), count
                return Weight(self._seed, 0.0)
            # The graph's numbers are exact, and make the result the same with a probe and without.
            if not math.isclose(second / first, ratio, rel_tol=shares.tolerance):
                ratio, self.was_as_read = 1.0 if self._is_sum else second / first, False
        elif problem is not None:
            _refuse(problem)
        return Weight(self._seed * ratio, 0.0 if self._is_sum else self._seed * ratio)

    def _completed(self, shares: Shares) -> tuple[float, float]:
        """Learns whether the loss is a sum, and fills in the share of a microbatch without a gradient."""
        first, second, tolerance = shares
        known = [each for each in (first, second) if each is not None]
        is_sum = all(abs(each - 1) < tolerance for each in known)
        if len(known) == 2 or not is_sum:
            is_neither = len(known) == 2 and not is_sum and abs(sum(known) - 1) > tolerance / 10
            if is_neither or (self._was_probed and is_sum != self._is_sum):
                raise ValueError(COUPLED)
            self.was_as_read &= is_sum == self._is_sum
            self._is_sum, self._was_probed = is_sum, True
        other = 1.0 if self._is_sum else max(1 - known[0], 0.0)
        return other if first is None else first, other if second is None else second

    def _resolved(self, term: Term, rows: int) -> Term:
        """Takes a sum with a divisor for a mean. It keeps the divisor if that may be a constant after all."""
        if term.kind == MEAN and rows > 2 and _is_among(term.scale, (rows, term.items)):
            return term._replace(divisor=term.scale)
        if term.kind != SUM:
            return term
        counts = {rows, term.items, *itertools.accumulate(term.shape, operator.mul)}
        if (divisor := term.divisor) is None:
            is_count = _is_among(inverse := abs(1 / term.scale), counts - {1})
            return Term(MEAN, round(inverse), divisor=round(inverse)) if is_count else term
        if divisor == self._expected.total:
            return term._replace(divisor=None, scale=term.scale / divisor)
        is_count = term.is_counted or _is_among(divisor, counts)
        is_given = _is_among(divisor, self._expected.numbers) and not _is_among(divisor, counts)
        return Term(MEAN, divisor, term.scale, None if is_count and not is_given else divisor)

    def _difference(self, main: list[Term]) -> str | None:
        first = self._terms
        if [each.kind for each in main] != [each.kind for each in first]:
            return "its terms differ between microbatches"
        for own, other in zip(main, first, strict=True):
            if own.kind == MEAN and not math.isclose(
                own.items * first[0].items, other.items * main[0].items, rel_tol=_CLOSE
            ):
                return "it adds means over different things, such as padded tokens and rows"
            if not math.isclose(own.scale, other.scale, rel_tol=_CLOSE):
                return _RESCALED
        return None

    def _check_divisors(self) -> None:
        for term in self._terms:
            if term.kind == MEAN and term.divisor is not None:
                _refuse(
                    f"it is scaled by {term.divisor:g}, which may be a constant or a microbatch's count "
                    "(give a microbatch's as a tensor, and the batch's as num_items_in_batch)"
                )


def _problem_in(terms: Sequence[Term], main: Sequence[Term]) -> str | None:
    if unknown := [each.name for each in terms if each.kind in (OPAQUE, NONLINEAR)]:
        return f"it comes from {unknown[0]}"
    if len({each.kind for each in main}) > 1:
        return "it adds a sum to a mean"
    if not main and any(each.kind != PENALTY for each in terms):
        return "it is a statistic of all rows"
    return None


def _is_among(number: float, others: Collection[float]) -> bool:
    return any(math.isclose(number, each, rel_tol=1e-6) for each in others)


def _refuse(problem: str) -> NoReturn:
    raise ValueError(
        f"the loss cannot be put together from microbatches, because {problem}. No gradient has been added. "
        "Make it a mean over rows or targets, compute it in loss_fn, or apply it to pipeline(x)."
    )


def checked(loss: object, has_loss_fn: bool) -> torch.Tensor:
    source = "loss_fn" if has_loss_fn else "without a loss_fn, the last stage"
    if not isinstance(loss, torch.Tensor):
        raise TypeError(f"{source} has to return a tensor, not {type(loss).__name__}")
    if loss.numel() != 1:
        raise ValueError(
            f"{source} has to return one number, the mean loss, not a tensor of {list(loss.shape)}"
        )
    return loss
