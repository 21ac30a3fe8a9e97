"""A request that makes a ref."""

from __future__ import annotations

from typing import Any

from aiorpc.codec import failures
from aiorpc.concurrency.future import Future, failure_of, resolve
from aiorpc.errors import RefLost
from aiorpc.protocol.owned import new_id, owned
from aiorpc.protocol.refs import RemoteRef
from aiorpc.runtime.connection import Connection
from aiorpc.runtime.handles import Handle, make_ref
from aiorpc.runtime.messages import IncomingMessage
from aiorpc.runtime.outgoing import Call
from aiorpc.runtime.scope import CallOptions
from aiorpc.v1 import exchange_pb2 as pb


class Creation(Call):
    """A call whose result stays where it is made."""

    kind = "remote"
    has_history = True
    new_ref: RemoteRef

    def __init__(
        self, connection: Connection, fields: dict[str, Any], target: RemoteRef | None = None
    ) -> None:
        super().__init__(connection, fields, target)
        self.new_ref = RemoteRef(
            connection.refs, connection.refs.next_number(), new_id(), target.owner if target else None
        )
        self.new_ref.created = self.future
        self.result = Handle(None)
        fields["hold"], fields["ref_id"] = self.new_ref.number, self.new_ref.id

    def attach_metadata(self, options: CallOptions) -> None:
        super().attach_metadata(options)
        self.result.options = options.for_refs()

    def send(self) -> Future[Any]:
        self.result.place, self.new_ref.code = self.new_ref, self.code
        # Not what it has only inherited: a stage's output must not take the stage's code to the next worker.
        self.new_ref.code_of_copies = self.own_code and self.own_code.classes()
        return super().send()

    def ref(self) -> Any:
        """Call it once the creation has been started, or has failed to be."""
        handle, self.result = self.result, Handle(None)
        if handle.place is None:
            # Nothing was sent. The failure lives here instead, and so still reaches every holder.
            handle.place = owned.create(new_id())
            handle.place.fail(failures.of_runtime(failure_of(self.future) or RefLost()))
            handle.place.created = self.future
        return make_ref(self.connection.endpoint.ref_type, handle)

    def start_timer(self) -> None:
        """The owner keeps the time, so that all holders see the same outcome."""

    def receive(self, message: IncomingMessage, reply: pb.Reply) -> None:
        message.abandon()
        resolve(self.future)
