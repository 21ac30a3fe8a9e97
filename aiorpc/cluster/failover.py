"""A pool's call, which goes on to another replica if one turns it away."""

from __future__ import annotations

import dataclasses
from typing import Any

from aiorpc.cluster.balancer import Balancer
from aiorpc.cluster.replica import Replica
from aiorpc.codec.failures import Failed
from aiorpc.concurrency.future import Future, add_listener, copy_outcome, has_failed, reject
from aiorpc.concurrency.modes import Modes
from aiorpc.errors import Disconnected, Overloaded, RpcError, without_frames
from aiorpc.protocol.message import NOTHING
from aiorpc.runtime.connection import Connection
from aiorpc.runtime.messages import IncomingMessage
from aiorpc.runtime.outgoing import Call
from aiorpc.runtime.stream import StreamCall
from aiorpc.scripting.bundles import CodeSnapshot
from aiorpc.scripting.sending import send_code
from aiorpc.v1 import exchange_pb2 as pb


class FailoverCall(Call):
    """Keeps its snapshot until it ends. It has one future, deadline and autograd node wherever it goes."""

    reply_size = 0
    _has_columns = False
    may_start_afresh = True  # Each replica has its own state, so no call can count on that of another.

    def __init__(self, balancer: Balancer, retries: int = 0, may_renew: bool = False) -> None:
        """A map's call runs again up to `retries` times if its connection is lost.

        With `may_renew`, it moves even if the script's variables have changed, and takes their new values.
        """
        self._retries, self._may_renew = retries, may_renew
        self._balancer = balancer
        self._replica = balancer.choose_any()
        self._snapshot = NOTHING
        self._code_snapshot: CodeSnapshot | None = None
        self._turned_away: RpcError | None = None
        self._tried: list[Connection] = []
        self._search: Future[Replica] | None = None
        assert self._replica.connection is not None
        super().__init__(self._replica.connection, {})
        # A block of shared memory would become the first replica's.
        self.sending = dataclasses.replace(self.sending, allocate=self.connection.link.chunks.allocate)

    # On the calling thread.

    def on_code_sent(self, code_snapshot: CodeSnapshot, own_size: int) -> None:
        self._code_snapshot, self._own_size = code_snapshot, own_size

    def start(self, timeout: float | None = None, inherited: Modes | None = None) -> Future[Any]:
        self._has_columns = self.encoded is not None and self.encoded.has_columns
        return super().start(timeout, inherited)

    def send(self) -> Future[Any]:
        if self._balancer.endpoint.closed:  # A borrowed connection would still take it.
            reject(self.future, Disconnected("the pool is closed"))
            return self.future
        self._snapshot = self.message
        for buffer in self.message.buffers:
            buffer.borrowed = True
        self._replica.calls.add(self.future)
        add_listener(self.future, self._on_end)
        return super().send()

    # On any thread.

    def _on_end(self, future: Future[Any]) -> None:
        self._replica.note_outcome(future, self.fields.get("name"))
        self._replica.forget(future)
        self._snapshot, self._code_snapshot = NOTHING, None
        if self._search is not None:
            self.connection.loop.post(self._search.cancel)

    # On the loop.

    def receive(self, message: IncomingMessage, reply: pb.Reply) -> None:
        self.reply_size = message.size
        super().receive(message, reply)

    def fail(self, error: BaseException) -> None:
        if isinstance(error, Failed):
            error = self.error_for(error.failure)
        was_turned_away = isinstance(error, Disconnected | Overloaded) or self.connection.closed
        if was_turned_away and isinstance(error, RpcError) and self._may_run_again(error):
            self.answered, self.is_queued, self.is_sent = True, False, False
            self._tried.append(self.connection)
            # Later, because the connection still has the call in its table, under its present number.
            self.connection.loop.post_later(self._look_further, error)
        else:
            super().fail(error)

    def _may_run_again(self, error: RpcError) -> bool:
        if not error.maybe_ran:
            return True
        self._retries -= 1
        return self._retries >= 0 and isinstance(error, Disconnected)

    def _look_further(self, error: RpcError) -> None:
        self._replica.forget(self.future)
        self._turned_away = error
        if self.future.done():
            return
        if isinstance(error, Overloaded) and self._balancer.choose(self._tried) is None:
            super().fail(error)
            return
        self._search = self._balancer.find(self._tried)
        add_listener(self._search, self._move)

    def _move(self, found: Future[Replica]) -> None:
        self._search = None
        if has_failed(found):
            copy_outcome(found, self.future)
            return
        replica = self._replica = found.value()
        connection, self.message = replica.connection, self._snapshot
        assert connection is not None
        lacks_code = self._code_snapshot is not None and not connection.keeps_code
        reads_less = (
            not connection.sending.reads_columns or self.sending.allow_code > connection.sending.allow_code
        )
        if lacks_code or (self._has_columns and reads_less):
            assert self._turned_away is not None
            self._tried.append(connection)
            self._look_further(self._turned_away)
            return
        if self._code_snapshot is not None and not self._send_code_again(self._code_snapshot, connection):
            return
        replica.calls.add(self.future)
        if self.future.done():  # Checked last, since another thread may cancel at any moment.
            replica.forget(self.future)
            return
        self.connection, self.number, self.answered = connection, connection.refs.next_number(), False
        connection.sent.add(self)
        if self.message.filled is not None:
            add_listener(
                self.message.filled, lambda _: connection.loop.post_later(connection.sent.send_backlog)
            )

    def _send_code_again(self, code_snapshot: CodeSnapshot, connection: Connection) -> bool:
        """Bundles the call's code for another replica. Returns False if the call cannot go there.

        If the code has changed in place since the call was made, there is no snapshot to send.
        """
        assert self._turned_away is not None
        try:
            if not code_snapshot.graph.is_unchanged():
                code_snapshot = self._renewed(code_snapshot, self._turned_away)
            self.message = dataclasses.replace(self.message, size=self._own_size)
            send_code(connection, code_snapshot, self.message)
        except Exception as error:
            super().fail(without_frames(error))
            return False
        return True

    def _renewed(self, old: CodeSnapshot, error: RpcError) -> CodeSnapshot:
        """A map's items are called at no particular moment, so one may take the variables as they are now."""
        new = CodeSnapshot(old.graph.roots) if self._may_renew else None
        if new is None or list(map(id, new.differentiable)) != list(map(id, old.differentiable)):
            raise error
        self.fields.update(new.fields)
        self._code_snapshot = new
        return new


class FailoverStream(FailoverCall, StreamCall):
    pass
