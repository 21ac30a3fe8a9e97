"""The request that runs a recorded call's backward."""

from __future__ import annotations

from typing import TYPE_CHECKING

from aiorpc import codec
from aiorpc.autograd import deposits
from aiorpc.autograd.graph import SPENT
from aiorpc.autograd.passes import Grads, Pass
from aiorpc.autograd.tape import Returned
from aiorpc.codec.failures import Failed
from aiorpc.errors import ProtocolError
from aiorpc.profiler.spans import active_recorder
from aiorpc.runtime.arrival import Arrival
from aiorpc.runtime.call import Call
from aiorpc.runtime.linking import RemoteGraph
from aiorpc.runtime.message import Message
from aiorpc.runtime.resolving import Resolved
from aiorpc.runtime.scope import running_invocation
from aiorpc.v1 import exchange_pb2 as pb

if TYPE_CHECKING:
    from aiorpc.runtime.connection import Connection


class Backward(Call):
    __slots__ = ("_inputs", "_only_tokens")

    kind = "backward"

    def __init__(self, connection: Connection, graph: RemoteGraph, pass_: Pass, grads: Grads) -> None:
        settings = {
            "pass_id": pass_.id,
            "accumulate": pass_.accumulate,
            "retain_graph": pass_.retain_graph,
            "context": pass_.context,
        }
        super().__init__(connection, {"operation": pb.OPERATION_BACKWARD, "backward": settings}, graph.hold)
        self.function, self._inputs = graph.name, graph.inputs
        self._only_tokens = not deposits.has_data(grads)
        self.trace(active_recorder.get())
        self.message = Message.of(codec.encode(list(grads), connection.sending, "gradients"))
        self.inherit(running_invocation.get())

    def result_of(self, arrival: Arrival, resolved: Resolved | None, refused: bool) -> Returned:
        match arrival.decoder(self.connection.receiving).value(()):
            case (list(grads), dict(balance)) if len(grads) in (0, self._inputs):
                return Returned(grads, balance, self.graph)
        raise ProtocolError("the result of a backward pass has the wrong shape")

    def fail(self, error: BaseException) -> None:
        if not (isinstance(error, Failed) and error.failure.kind == pb.FAILURE_KIND_NOT_FOUND):
            super().fail(error)
        elif self._only_tokens:
            # The ref may have had no gradient this time. If it had one, the pass's balance will show it.
            self.future._succeed(Returned((), {}, None))
        else:
            self.future._fail(RuntimeError(SPENT))
