"""The requests that are not calls of a handler."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from aiorpc import codec
from aiorpc.codec.failures import Failed
from aiorpc.errors import ProtocolError, RefLost, Unauthorized
from aiorpc.lazy import imported, torch
from aiorpc.protocol.owned import OwnedValue, owned
from aiorpc.runtime import ordering
from aiorpc.runtime.catalog import Exposed
from aiorpc.runtime.handlers import Bound, HandlerRequest
from aiorpc.runtime.incoming import IncomingRequest
from aiorpc.runtime.messages import IncomingMessage, to_message
from aiorpc.v1 import exchange_pb2 as pb

_COPIED_ON_THE_LOOP = 64 << 10
_DATA = (np.ndarray, Mapping, list, tuple, set, frozenset, str, bytes, int, float)


def _value_by_id(request: IncomingRequest) -> OwnedValue:
    request.connection.offered_service(while_draining=True)
    value = owned.find(request.fields.ref_id)
    if value is None:
        raise RefLost("the worker has no value with that id")
    return value


class Fetching(HandlerRequest):
    """Sends a value. It takes the object's lock, and so sees all earlier methods, and none half done."""

    awaits_result = False

    @property
    def function(self) -> str | None:
        return None if self.exposed is None else self.exposed.name

    def find_subject(self) -> None:
        number = self.fields.target
        self.target = self.connection.find_value(number) if number else _value_by_id(self)

    def check_access(self, target: OwnedValue) -> Exposed | None:
        exposed = self.connection.endpoint.service.policy_of(self.subject)
        if exposed is not None and not self.trusted and not isinstance(self.subject, (torch.Tensor, *_DATA)):
            raise Unauthorized(f"{exposed.name!r} is exposed for its methods; it cannot be fetched")
        if not target.grad:
            self.grad = 0
        return exposed

    def dispatch(self) -> None:
        value, self.is_guarded = (
            self.subject,
            self.exposed is not None,
        )  # A call's own result is the caller's.
        is_tensor = imported("torch") and type(value) is torch.Tensor
        if (
            is_tensor
            and not self.is_guarded
            and not self.connection.turns
            and value.is_cpu
            and value.numel() < _COPIED_ON_THE_LOOP // 8
            and not ordering.is_busy(value)
        ):
            self.finish(self.pack(value))
        else:
            super().dispatch()

    def decode(self) -> Bound:
        return lambda: self.subject, (), {}


class Lookup(IncomingRequest):
    def proceed(self) -> None:
        if self.result_ref is None:
            raise ProtocolError("a lookup needs a hold")
        exposed = self.connection.offered_service().find_object(self.fields.name)
        self.result_ref.grad = exposed.grad
        self.result_ref.resolve(exposed.target)
        self.succeed()


class Acquisition(IncomingRequest):
    def reserve_ref(self) -> None:
        self.connection.refs.keep_ref(self.fields.hold, _value_by_id(self))

    def proceed(self) -> None:
        if not self.fields.hold:
            raise ProtocolError("acquiring needs a hold")
        self.succeed()


class Confirmation(IncomingRequest):
    def prepare(self, message: IncomingMessage) -> Hashable:
        connection, number = self.connection, self.fields.target
        barrier = ordering.Barrier(connection, connection.find_value(number), self.scope.origin, self.tokens)
        for each in (barrier.passed, connection.refs.unconfirmed.get(number)):
            if each is not None and not each.done():
                message.wait_for(each)
        return None

    def proceed(self) -> None:
        self.succeed()


class Awaiting(IncomingRequest):
    def prepare(self, message: IncomingMessage) -> Hashable:
        self.target: OwnedValue | None = self.connection.find_value(self.fields.target)
        message.wait_for(self.target.settled)
        return None

    def proceed(self) -> None:
        assert self.target is not None
        if self.target.failure is not None:
            raise Failed(self.target.failure)
        self.succeed()

    def retire(self) -> None:
        self.target = None
        super().retire()


class Report(IncomingRequest):
    def proceed(self) -> None:
        connection = self.connection
        service = connection.offered_service(while_draining=True)
        if self.fields.operation == pb.OPERATION_DESCRIBE:
            report: Any = service.describe()
        else:
            report = connection.endpoint.stats()
            report["calls_in_flight"] -= 1  # This one.
        self.succeed(to_message(codec.encode(report, connection.sending)))


class Unknown(IncomingRequest):
    def proceed(self) -> None:
        raise ProtocolError(f"operation {self.fields.operation} is unknown here, or takes no hold")
