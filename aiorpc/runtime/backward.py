"""The request that runs a recorded call's backward."""

from __future__ import annotations

import functools
import weakref
from typing import TYPE_CHECKING, Any

from aiorpc import codec
from aiorpc.autograd import deposits, gradients, passes
from aiorpc.autograd.graph import SPENT
from aiorpc.autograd.passes import Grads, Pass, Returned
from aiorpc.codec.failures import Failed
from aiorpc.errors import ProtocolError
from aiorpc.future import Future, finished
from aiorpc.gathering import all_done
from aiorpc.jobs import off_the_loop
from aiorpc.profiler.spans import active_recorder
from aiorpc.runtime.arrival import Arrival
from aiorpc.runtime.call import Call
from aiorpc.runtime.linking import RemoteGraph, RemoteParameters
from aiorpc.runtime.message import Message
from aiorpc.runtime.resolving import Resolved
from aiorpc.runtime.scope import running_invocation
from aiorpc.transport.outbox import Parcel
from aiorpc.v1 import exchange_pb2 as pb

if TYPE_CHECKING:
    from aiorpc.runtime.connection import Connection

_NO_GRADIENTS = Returned((), {}, None)

# Those of this process's connections that it dialled.
dialled: set[Connection] = set()


def _announce_stop(pass_id: bytes) -> None:
    """To every worker, since one that the pass reaches only through another could hear of it too late."""
    for connection in dialled.copy():
        connection.home.post(connection.outbox.put, Parcel({"cancel": {"pass_id": pass_id}}))


passes.stop_listeners.append(_announce_stop)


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
        self.take(grads)
        self.inherit(running_invocation.get())

    def take(self, grads: Grads) -> None:
        self.message = Message.of(codec.encode(list(grads), self.connection.sending, "gradients"))

    def result_of(self, arrival: Arrival, resolved: Resolved | None, reply: pb.Reply | None) -> Returned:
        match arrival.decoder(self.connection.receiving).value(()):
            case (list(grads), dict(balance)) if len(grads) in (0, self._inputs):
                return Returned(grads, balance, self.graph)
        raise ProtocolError("the result of a backward pass has the wrong shape")

    def fail(self, error: BaseException) -> None:
        if not (isinstance(error, Failed) and error.failure.kind == pb.FAILURE_KIND_NOT_FOUND):
            super().fail(error)
        elif self._only_tokens:
            # The ref may have had no gradient this time. If it had one, the pass's balance will show it.
            self.future._succeed(_NO_GRADIENTS)
        else:
            self.future._fail(RuntimeError(SPENT))


class BackwardToParameters(Backward):
    __slots__ = ("_originals",)

    def __init__(
        self, connection: Connection, originals: RemoteParameters, pass_: Pass, grads: Grads
    ) -> None:
        super().__init__(connection, RemoteGraph(originals.hold, 0, originals.name), pass_, grads)
        self.request["backward"]["parameters"] = True
        self._originals = originals

    def fail(self, error: BaseException) -> None:
        if isinstance(error, Failed) and error.failure.kind == pb.FAILURE_KIND_NOT_FOUND:
            self._originals.are_gone = True
            self.future._succeed(_NO_GRADIENTS)
        else:
            super().fail(error)


class UnawaitedBackward(BackwardToParameters):
    """Lets plain `backward()` train a fetched module on the loop, where it cannot wait.

    Later requests wait in its place. Until the loop gets to run, further passes add to its gradients.
    """

    __slots__ = ("__weakref__", "_grads", "_last_number", "_queued")

    is_barrier = True

    def take(self, grads: Grads) -> None:
        self._grads: Grads | None = grads
        self._last_number = self.number
        self.message = Message(b"", (), (), 0)
        self._queued: Future[None] = Future()
        self.message.filled = self._queued

    def start_after(self, ahead: list[Future[Any]]) -> Future[Returned]:
        earlier, home = self._originals.unawaited(), self.connection.home
        # The numbers show whether another request has been made in between.
        if earlier is not None and earlier._grads is not None and earlier._last_number + 2 == self.number:
            earlier._grads = list(map(gradients.add, earlier._grads, self._grads or ()))
            earlier._last_number = self.number
        else:
            self._originals.unawaited = weakref.ref(self)
            self.start()
            all_done([each._ended() for each in ahead])._listen(lambda _: home.post_later(self._encode_later))
        return finished(_NO_GRADIENTS)

    def _encode_later(self) -> None:
        grads, self._grads = self._grads, None
        off_the_loop(functools.partial(Backward.take, self, grads or ()))._listen(
            lambda done: done._copy_to(self._queued)
        )

    def fail(self, error: BaseException) -> None:
        if self.connection.closed:
            self.future._ignore_failure()
        super().fail(error)
