"""Gradient contexts."""

from __future__ import annotations

import contextlib
import contextvars
import secrets
from collections.abc import Iterator, Sequence

import torch

from aiorpc.autograd import context_guards, isolation, plain, roots
from aiorpc.autograd.gradients import FIRST_NATIVE_CONTEXT, Gradients, ambient_context, of_context
from aiorpc.concurrency.future import Future
from aiorpc.order import fence


class Context:
    """Keeps the gradients of its backward passes apart from `.grad`, here and on every worker, until it ends.

    Use it with `with` or `async with`. It belongs to the task that enters it.
    """

    def __init__(self) -> None:
        self.id = FIRST_NATIVE_CONTEXT + secrets.randbelow(FIRST_NATIVE_CONTEXT)
        self._gradients: Gradients | None = None
        self._entered: contextvars.Token[int] | None = None

    def __enter__(self) -> Context:
        if self._entered is not None:
            raise RuntimeError("a gradient context can be entered only once")
        plain.watch_contexts()
        self._gradients = of_context(self.id)
        roots.context_holds[self.id] = []
        self._entered = ambient_context.set(self.id)
        return self

    def __exit__(self, *_: object) -> None:
        assert self._entered is not None and self._gradients is not None
        context_guards.has_lost_pass.set(self._gradients.awaits_step and not self._gradients.was_read)
        self._gradients = None
        del roots.context_holds[self.id]
        ambient_context.reset(self._entered)

    async def __aenter__(self) -> Context:
        return self.__enter__()

    async def __aexit__(self, *_: object) -> None:
        self.__exit__()

    def backward(
        self, tensors: roots.Tensors, grad_tensors: roots.Seeds = None, retain_graph: bool | None = None
    ) -> Future[None]:
        """Like `aiorpc.backward`, into this context."""
        self._open_gradients()
        return roots.backward_pass(self.id, tensors, grad_tensors, retain_graph).start()

    def gradients(self) -> dict[torch.Tensor, torch.Tensor]:
        """The gradients of this process's leaves."""
        apart = self._open_gradients()
        fence.wait(lambda each: each.kind.is_pass and each.context_id == self.id)
        apart.was_read = True
        return apart.to_dict()

    def _open_gradients(self) -> Gradients:
        if self._gradients is None:
            raise RuntimeError("the gradient context is not open; use it inside its `with` block")
        return self._gradients


def id_of(context: Context | None) -> int:
    """Of an open context, for an optimizer or a pipeline.

    None stands for the one that this task is in, and 0 for none at all.
    """
    context_guards.has_lost_pass.set(False)
    if context is None:
        context_id = roots.own_context()
    elif isinstance(context, Context):
        context._open_gradients()
        context_id = context.id
    else:
        raise TypeError(f"expected a gradient context, not {type(context).__name__}")
    if context_id:
        of_context(context_id).awaits_step = False
    return context_id


def holds_of(context_id: int) -> object:
    """What keeps a context's gradients alive, here and on the workers."""
    return (of_context(context_id), roots.context_holds.get(context_id)) if context_id else None


def preserve(parameters: Sequence[torch.Tensor], context_id: int) -> None:
    """Before a step in that context, gives the graphs that await their backward the values of now."""
    others = [of_context(each) for each in list(roots.context_holds) if each != context_id]
    isolation.preserve(parameters, others)


def with_gradients_of(
    context_id: int, parameters: Sequence[torch.Tensor]
) -> contextlib.AbstractContextManager[None]:
    """For the block, which no backward pass interrupts, a context's gradients are in `.grad`."""
    return _swapping_in(context_id, parameters) if context_id else isolation.updating()


@contextlib.contextmanager
def _swapping_in(context_id: int, parameters: Sequence[torch.Tensor]) -> Iterator[None]:
    with isolation.updating():
        apart = of_context(context_id)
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


def context() -> Context:
    """A new gradient context."""
    return Context()
