"""One-way messages to a handler that is already running.

A post is a request on a `Mailbox`'s ref, so it has the session's order, credits, relays and resuming. But it
runs no handler, and its reply leaves with the next frame.
"""

from __future__ import annotations

import functools
import queue
from collections.abc import Callable, Hashable
from typing import Any

from aiorpc import codec
from aiorpc.concurrency.future import Future, resolve
from aiorpc.errors import NotFound, Unauthorized
from aiorpc.protocol.refs import RemoteRef
from aiorpc.runtime.incoming import IncomingRequest
from aiorpc.runtime.messages import IncomingMessage, to_message
from aiorpc.runtime.outgoing import Call, Fetch
from aiorpc.runtime.resolving import ResolvedRefs
from aiorpc.v1 import exchange_pb2 as pb

Letter = Callable[[], Any]
"""Returns the head and the value, which is decoded on the reader's thread."""


class Inbox:
    """The letters for one reader, in each sender's order."""

    def __init__(self) -> None:
        self._letters: queue.SimpleQueue[Letter] = queue.SimpleQueue()
        self._watcher: Future[None] | None = None

    def put(self, letter: Letter) -> None:
        self._letters.put(letter)
        if (watcher := self._watcher) is not None:
            resolve(watcher)

    def take(self, seconds: float = 0) -> Letter | None:
        try:
            return self._letters.get(seconds > 0, seconds)
        except queue.Empty:
            return None

    def filled(self) -> Future[None]:
        watcher = self._watcher = Future()
        if not self._letters.empty():
            resolve(watcher)
        return watcher


class Mailbox:
    """An inbox for each name. A letter may come before its reader."""

    def __init__(self) -> None:
        self._inboxes: dict[str, Inbox] = {}

    def inbox(self, name: str) -> Inbox:
        return self._inboxes.get(name) or self._inboxes.setdefault(name, Inbox())

    def close(self, name: str) -> None:
        self._inboxes.pop(name, None)


class Post(Call):
    kind = "post"
    name = "post"

    @staticmethod
    def to(mailbox: RemoteRef, inbox: str, head: bytes, value: Any, *, is_awaited: bool) -> Future[None]:
        """Finishes once the letter is in the inbox. Unless that `is_awaited`, the news may take a moment."""
        fields = {"operation": pb.OPERATION_POST, "name": inbox, "head": head, "credit": int(is_awaited)}
        post = Post(mailbox.table.connection, fields, mailbox)
        post.message = to_message(codec.encode(value, post.sending))
        return post.start()


class Delivering(IncomingRequest):
    _refs: ResolvedRefs | None = None

    def prepare(self, message: IncomingMessage) -> Hashable:
        if not self.trusted:
            raise Unauthorized("the worker takes no posts; it does not allow code")
        self._target = target = self.connection.find_value(self.fields.target)
        if not target.is_settled:
            message.wait_for(target.settled)
        if message.refs:
            self._refs = ResolvedRefs(self.connection, message, Fetch, 0, None, ())
        return self.scope.origin, target

    def proceed(self) -> None:
        assert self.message is not None
        if type(mailbox := self._target.value) is not Mailbox:
            raise NotFound("the target of a post is no mailbox")
        letter = functools.partial(
            _read, self.fields.head, self.message, self.connection.receiving, self._refs
        )
        mailbox.inbox(self.fields.name).put(letter)
        self.succeed(lazily=not self.fields.credit)


def _read(head: bytes, message: IncomingMessage, options: codec.Options, refs: ResolvedRefs | None) -> Any:
    return head, message.decoder(options).value([] if refs is None else refs.items())
