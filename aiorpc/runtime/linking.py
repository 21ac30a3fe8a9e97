"""Ties a call's arguments and results into the caller's autograd graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from aiorpc.autograd import deposits
from aiorpc.autograd.passes import Grads, Pass, Returned, empty
from aiorpc.autograd.tape import Tape, Token
from aiorpc.codec import Decoder
from aiorpc.future import Future
from aiorpc.refs import Hold, Passed
from aiorpc.runtime.message import Handle


class RemoteGraph(NamedTuple):
    """The graph that a call left at its callee."""

    hold: Hold
    inputs: int
    name: str

    def backward(self, pass_: Pass, grads: Grads) -> Future[Returned]:
        return self.hold.route.connection.backward(self, pass_, grads)


class RemoteParameters:
    """The parameters, at their owner, of the modules in a call's result."""

    def __init__(self, hold: Hold, name: str) -> None:
        self.hold = hold
        self.name = name
        self.are_gone = False
        self.unawaited: Callable[[], Any] = lambda: None  # The last request that a loop did not wait for.

    @property
    def are_out_of_reach(self) -> bool:
        connection = self.hold.route.connection
        return connection.closed or connection.home.forked

    def add(self, pass_: Pass, grads: Grads, after: list[Future[Any]]) -> Future[Returned]:
        return self.hold.route.connection.backward_to_parameters(self, pass_, grads, after)


def tokens_of(target: Token | None, handles: Sequence[Handle]) -> list[Token]:
    return [token for token in (target, *[handle._token for handle in handles]) if token]


def pass_tokens_on(tokens: Sequence[Token], items: Sequence[Any]) -> None:
    """A ref that a handler merely returned is still tied to the call that made it."""
    by_id = {token.ref_id: token for token in tokens}
    for item in items:
        if isinstance(item, Handle):
            item._token = by_id.get(item._use().id)


def attach_results(tape: Tape, decoder: Decoder, passed: Sequence[Passed], items: Sequence[Any]) -> None:
    """Makes the reply's tensors, and the tokens of its refs (`passed`, as `items`), outputs of `tape`."""
    tensors = decoder.table.tensors
    if tape.crossing.refusal is None:
        rows = decoder.differentiable_rows(module_parameters=False)
    else:
        rows = [row for row, tensor in enumerate(tensors) if deposits.is_inexact(tensor)]
        rows = [row for row in rows if not decoder.is_module_parameter(row)]
    tied = [item for item, row in zip(items, passed, strict=True) if row.token]
    if not rows and not tied:
        return
    outputs = tape.attach([tensors[row] for row in rows] + [empty() for _ in tied])
    for row, output in zip(rows, outputs, strict=False):
        tensors[row] = output
    for handle, output in zip(tied, outputs[len(rows) :], strict=True):
        if isinstance(handle, Handle):
            handle._token = Token(handle._use().id, tensor=output)
