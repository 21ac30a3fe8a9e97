"""How the stages of a pipeline reach each other: straight if they are peers, or else through the caller."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from aiorpc.concurrency.executor import blocking
from aiorpc.concurrency.future import Future, add_listener, has_failed, ignore_failure
from aiorpc.lowlevel import Mailbox, Post
from aiorpc.rref import RRef, target_of


def connect(stages: Sequence[RRef[Any]]) -> list[RRef[Station]]:
    """Makes a station for each stage. They last for many steps."""
    mailboxes = [each.remote(_new_mailbox) for each in stages]
    return [each.remote(Station, index, mailboxes) for index, each in enumerate(stages)]


def _new_mailbox(_stage: object) -> Mailbox:
    return Mailbox()


class Station:
    """It is apart from its mailbox, since stations that held each other would never be freed."""

    def __init__(self, _stage: object, index: int, mailboxes: list[RRef[Mailbox]]) -> None:
        self.index, self.mailboxes = index, mailboxes
        self.mailbox = mailboxes[index].local_value()
        self.in_transit = 0  # How many microbatches it takes to cover the links' round trip.
        self.trusted: bytes | None = None  # The pickle of a `loss_fn` whose graph has proved to tell all.


class Channel:
    """One step's letters, at one stage."""

    def __init__(self, station: Station, name: str) -> None:
        self._station, self._name = station, name
        self._inbox = station.mailbox.inbox(name)
        self._targets = [
            None if index == station.index else target_of(each)
            for index, each in enumerate(station.mailboxes)
        ]
        self._latest: dict[int, Future[None]] = {}

    def send(self, stage: int, head: bytes, value: Any, *, is_last: bool = False) -> None:
        if (target := self._targets[stage]) is None:
            self._inbox.put(lambda: (head, value))
            return
        self._latest[stage] = posted = Post.to(target, self._name, head, value, is_awaited=is_last)
        ignore_failure(posted)
        add_listener(posted, functools.partial(_report_failure, self._inbox))

    def take(self, seconds: float = 0) -> Any:
        """The next head and value, or None. Raises if one of this stage's own has not arrived."""
        if seconds:
            with blocking():
                letter = self._inbox.take(seconds)
        else:
            letter = self._inbox.take()
        return None if letter is None else letter()

    def filled(self) -> Future[None]:
        return self._inbox.filled()

    def wait_for_delivery(self) -> None:
        """If a last letter were lost, its reader would wait for ever."""
        while self._latest:
            self._latest.popitem()[1].wait()
        self.take()

    def close(self) -> None:
        self._station.mailbox.close(self._name)


def _report_failure(inbox: Any, posted: Future[None]) -> None:
    if has_failed(posted):
        inbox.put(posted.value)
