"""What surrounds a change of parameters, so that other trainers' passes go on unharmed."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch

from aiorpc.autograd import context_guards, exclusion, gradients, passes, saved_tensors


def preserve(parameters: Sequence[torch.Tensor], context_id: int) -> None:
    """Gives the graphs that await their backward the values of now."""
    # Another trainer in this process may have used the parameters in its own code, outside any call.
    saved_tensors.preserve(parameters, everywhere=bool(passes.context_holds.keys() - {context_id}))


def with_gradients_of(
    context_id: int, parameters: Sequence[torch.Tensor]
) -> contextlib.AbstractContextManager[None]:
    """For the block, which no backward pass interrupts, a context's gradients are in `.grad`."""
    return _swapping_in(context_id, parameters) if context_id else exclusion.updating()


@contextlib.contextmanager
def _swapping_in(context_id: int, parameters: Sequence[torch.Tensor]) -> Iterator[None]:
    with exclusion.updating():
        apart = gradients.of_context(context_id)
        context_guards.collect_from_grad(context_id, parameters)
        parameters = list(dict.fromkeys(parameters))
        before = [parameter.grad for parameter in parameters]
        try:
            for parameter in parameters:
                parameter.grad = apart.take(parameter)
            yield
        finally:
            for parameter, gradient in zip(parameters, before, strict=True):
                apart.set(parameter, parameter.grad)
                parameter.grad = gradient
