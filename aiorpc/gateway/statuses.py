"""Errors as gRPC statuses. worker.proto has the table."""

from __future__ import annotations

from typing import Any

from aiorpc import errors
from aiorpc.errors import RemoteError, RpcError
from aiorpc.transport.grpc_setup import grpc

_Code = grpc.StatusCode

# The status if the handler did not run, and if it may have.
_CODES: dict[type, tuple[Any, Any]] = {
    errors.RemoteError: (_Code.UNKNOWN, _Code.UNKNOWN),
    errors.NotFound: (_Code.NOT_FOUND, _Code.NOT_FOUND),
    errors.Unauthorized: (_Code.PERMISSION_DENIED, _Code.PERMISSION_DENIED),
    errors.SerializationError: (_Code.INVALID_ARGUMENT, _Code.FAILED_PRECONDITION),
    errors.LimitExceeded: (_Code.RESOURCE_EXHAUSTED, _Code.RESOURCE_EXHAUSTED),
    errors.Overloaded: (_Code.RESOURCE_EXHAUSTED, _Code.RESOURCE_EXHAUSTED),
    errors.DeadlineExceeded: (_Code.DEADLINE_EXCEEDED, _Code.DEADLINE_EXCEEDED),
    # Proxies retry on UNAVAILABLE.
    errors.Disconnected: (_Code.UNAVAILABLE, _Code.ABORTED),
    errors.RefLost: (_Code.FAILED_PRECONDITION, _Code.FAILED_PRECONDITION),
}

# Clients replace trailers of over 8 KiB with an error of their own, and escaping can triple the message.
_MESSAGE_BYTES = 1200
_TRACEBACK_BYTES = 2400


async def abort(context: Any, error: Exception) -> None:
    """`error` is an `RpcError`, or a handler's exception with a `RemoteError` as its cause."""
    cause = error if isinstance(error, RpcError) else error.__cause__
    if not isinstance(cause, RpcError):
        raise error
    name = cause.remote_type if isinstance(cause, RemoteError) else type(cause).__name__
    trailers: list[tuple[str, str | bytes]] = [
        ("aiorpc-error", name.encode("unicode_escape").decode()[:200]),
        ("aiorpc-maybe-ran", "true" if cause.maybe_ran else "false"),
    ]
    if isinstance(cause, RemoteError) and cause.remote_traceback:
        end = cause.remote_traceback.encode(errors="replace")[-_TRACEBACK_BYTES:]
        trailers.append(("aiorpc-traceback-bin", end.decode(errors="ignore").encode()))
    message = str(cause.args[0]).encode(errors="replace")[:_MESSAGE_BYTES].decode(errors="ignore")
    await context.abort(code_of(cause), message.replace("\0", " "), tuple(trailers))


def code_of(error: RpcError) -> Any:
    if isinstance(error, errors.Rejected):
        return _Code[error.status]
    return _CODES.get(type(error), (_Code.INTERNAL, _Code.INTERNAL))[error.maybe_ran]
