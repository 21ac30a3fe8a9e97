"""A request that makes a ref."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from aiorpc import refs
from aiorpc.autograd.passes import Grads, Pass
from aiorpc.autograd.tape import Tape, Token
from aiorpc.codec import failures
from aiorpc.errors import Disconnected, RefLost
from aiorpc.future import Future
from aiorpc.refs import Hold
from aiorpc.runtime.arrival import Arrival
from aiorpc.runtime.call import Call
from aiorpc.runtime.message import owned
from aiorpc.v1 import exchange_pb2 as pb

if TYPE_CHECKING:
    from aiorpc.runtime.connection import Connection


class _LostGraph(NamedTuple):
    reason: str

    def backward(self, pass_: Pass, grads: Grads) -> NoReturn:
        raise RefLost(f"backward cannot reach the call that made a ref: {self.reason}", maybe_ran=True)


class Creation(Call):
    """A call whose result stays where it is made."""

    __slots__ = ("_was_started", "token")

    kind = "remote"

    def __init__(self, connection: Connection, request: dict[str, Any], target: Hold | None = None) -> None:
        super().__init__(connection, request, target)
        self.token: Token | None = None
        self._was_started = False
        self.hold = connection.route.new_hold(refs.new_id(), None if target is None else target.owner)
        self.hold.created = self.future
        request["hold"], request["ref_id"] = self.hold.number, self.hold.id

    def start(self) -> Future[Any]:
        self._was_started = True
        if self.grad == pb.GRAD_MODE_RECORD:
            assert self.hold is not None
            self.tape = self.tape or Tape((), ())
            self.tape.crossing.graph._home = self.connection.home
            self.token = Token(self.hold.id, tape=self.tape)
        return super().start()

    def handle(self) -> Any:
        """The ref. Call it once the creation has been started, or has failed to be."""
        place: Any = self.hold
        if not self._was_started:
            # Nothing was sent. The failure lives here instead, and so still reaches every holder.
            place = owned.create(refs.new_id())
            place.fail(failures.of_runtime(self.future._outcome))
            place.created = self.future
        return self.connection.endpoint.handle_type._at(place, self.token)

    def start_timer(self) -> None:
        """The owner keeps the time, so that all holders see the same outcome."""

    def receive(self, arrival: Arrival, reply: pb.Reply) -> None:
        arrival.abandon()
        self.future._succeed(None)

    def _on_done(self, future: Future[Any]) -> None:
        if self.tape is not None and self.token is not None:
            error = future._outcome
            # Only the reply may be lost, while other workers have the value and send gradients to it.
            is_lost = isinstance(error, Disconnected | RefLost) and error.maybe_ran
            graph = _LostGraph(str(error)) if is_lost else self.remote_graph(self.tape)
            self.tape.crossing.graph._succeed(graph)
            if graph is None:
                self.token.clear()
        super()._on_done(future)
