"""The errors that a call can end with."""

from __future__ import annotations

from aiorpc.utils.escaping import escaped


class RpcError(RuntimeError):
    """The root of aiorpc's errors. `maybe_ran` says whether a retry could run the handler twice."""

    def __init__(self, message: str = "", *, maybe_ran: bool = False) -> None:
        super().__init__(message)
        self.maybe_ran = maybe_ran

    def __str__(self) -> str:
        return escaped(super().__str__())  # It may be the other side's text, and end up on a terminal.


class RemoteError(RpcError):
    """A handler raised. This is the `__cause__` of its exception, or stands in for one that cannot travel."""

    def __init__(
        self,
        message: str = "",
        *,
        worker: str = "",
        remote_type: str = "",
        remote_traceback: str = "",
        maybe_ran: bool = True,
    ) -> None:
        super().__init__(message, maybe_ran=maybe_ran)
        self.worker = worker
        self.remote_type = remote_type
        self.remote_traceback = remote_traceback

    def __str__(self) -> str:
        summary, traceback = super().__str__(), escaped(self.remote_traceback.rstrip())
        return f"{summary}\n\n{traceback}" if traceback else summary


STATUSES = (
    *("CANCELLED", "UNKNOWN", "INVALID_ARGUMENT", "DEADLINE_EXCEEDED", "NOT_FOUND", "ALREADY_EXISTS"),
    *("PERMISSION_DENIED", "RESOURCE_EXHAUSTED", "FAILED_PRECONDITION", "ABORTED", "OUT_OF_RANGE"),
    *("UNIMPLEMENTED", "INTERNAL", "UNAVAILABLE", "DATA_LOSS", "UNAUTHENTICATED"),
)

ALLOW_CODE = "allow_code=True would let the sender run any code there"
"""How an error mentions that option, so that nobody takes it for a harmless way out."""


class Rejected(RpcError):
    """Raise it in a handler or in middleware to refuse a call. `status` is the name of a gRPC status."""

    is_from_another_call = False  # Then a handler that lets it escape has failed, and has refused nothing.

    def __init__(
        self, message: str = "", *, status: str = "INVALID_ARGUMENT", maybe_ran: bool = False
    ) -> None:
        super().__init__(message, maybe_ran=maybe_ran)
        self.status = getattr(status, "name", status)  # Or a `grpc.StatusCode`.
        if self.status not in STATUSES:
            raise ValueError(f"status is one of {', '.join(STATUSES)}, not {status!r}")


class NotFound(RpcError):
    """The worker exposes no such name, or the object has no such method."""


class Unauthorized(RpcError):
    """The credentials were refused, or the request needs a permission that the other side withholds."""


class SerializationError(RpcError):
    """A value cannot be sent, or what arrived cannot be read."""


class LimitExceeded(RpcError):
    """The request is past one of the `Limits`, and would be again."""


class Overloaded(RpcError):
    """The other side has no room now; the same request may succeed later."""


class DeadlineExceeded(RpcError, TimeoutError):
    """The call's timeout passed."""


class Disconnected(RpcError):
    """The other side cannot be reached, or the connection ended before the reply."""


class RefLost(RpcError):
    """The value behind an `RRef` was released, or its owner cannot be reached any more."""


class ProtocolError(RpcError):
    """The other side broke the rules of the protocol."""


class UnsupportedTorch(RpcError):
    """The feature needs a patch that does not fit the installed torch."""


def without_frames(error: BaseException) -> BaseException:
    """Drops the tracebacks of `error` and its causes.

    Their frames hold a call's values and, often, whatever holds the error. Such a cycle keeps refs alive
    until the garbage collector runs, which in an idle process is never.
    """
    chain = [error]
    for link in chain:
        link.__traceback__ = None
        for earlier in (link.__cause__, link.__context__):
            if earlier is not None and not any(earlier is seen for seen in chain):
                chain.append(earlier)
    return error
