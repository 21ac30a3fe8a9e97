"""What a request, a reply or an item carries, on its way out."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from aiorpc.codec import Buffer
from aiorpc.concurrency.future import Future
from aiorpc.protocol.handoff import RefRow


@dataclasses.dataclass(slots=True, eq=False)
class Message:
    payload: bytes = b""
    buffers: Sequence[Buffer] = ()
    refs: Sequence[RefRow] = ()
    size: int = 0  # Of the payload and the buffers.
    filled: Future[None] | None = None  # If set, the message is not complete until it is done.
    kept: Sequence[object] = ()  # The versions that it names, whose release must not overtake it.
    bundles: Sequence[Any] = ()  # Those of them that may not have left yet.


NOTHING = Message()
