"""Exceptions to and from `Failure` messages."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import os
import sys
import traceback
from types import TracebackType
from typing import Any

from aiorpc import errors
from aiorpc.codec.decoder import Decoder
from aiorpc.codec.encoder import encode
from aiorpc.codec.types import Options
from aiorpc.errors import RemoteError, RpcError
from aiorpc.limits import Limits
from aiorpc.v1 import exchange_pb2 as pb
from aiorpc.v1 import payload_pb2

_ERROR_OF_KIND: dict[int, type[RpcError]] = {
    pb.FAILURE_KIND_NOT_FOUND: errors.NotFound,
    pb.FAILURE_KIND_UNAUTHORIZED: errors.Unauthorized,
    pb.FAILURE_KIND_SERIALIZATION: errors.SerializationError,
    pb.FAILURE_KIND_LIMIT_EXCEEDED: errors.LimitExceeded,
    pb.FAILURE_KIND_OVERLOADED: errors.Overloaded,
    pb.FAILURE_KIND_DEADLINE_EXCEEDED: errors.DeadlineExceeded,
    pb.FAILURE_KIND_DISCONNECTED: errors.Disconnected,
    pb.FAILURE_KIND_REF_LOST: errors.RefLost,
    pb.FAILURE_KIND_PROTOCOL: errors.ProtocolError,
}
_KIND_OF_ERROR = {error: kind for kind, error in _ERROR_OF_KIND.items()}

# A failure rides in its envelope, so it has to stay well below the size of a frame.
_MAX_TEXT = 32 << 10
_MAX_DATA = 256 << 10
_PLAIN = Options(limits=Limits(max_message_bytes=_MAX_DATA), large=sys.maxsize)
_WITH_CODE = dataclasses.replace(_PLAIN, allow_code=True)

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Failed(Exception):
    """Carries a failure that is to be passed on exactly as it is."""

    def __init__(self, failure: pb.Failure) -> None:
        self.failure = failure


def of_runtime(error: BaseException, *, maybe_ran: bool = False) -> pb.Failure:
    """Describes an error that aiorpc itself raised."""
    if isinstance(error, Failed):
        return error.failure
    kind: Any = _KIND_OF_ERROR.get(type(error), pb.FAILURE_KIND_UNSPECIFIED)  # type: ignore[arg-type]
    if isinstance(error, asyncio.CancelledError):
        kind = pb.FAILURE_KIND_CANCELLED
    text = _text(error) if isinstance(error, RpcError) else f"{type(error).__name__}: {_text(error)}"
    return pb.Failure(kind=kind, message=text, maybe_ran=maybe_ran or getattr(error, "maybe_ran", False))


def of_handler(
    error: BaseException, worker: str, *, with_pickle: bool, shares_main: bool = False
) -> pb.Failure:
    """Describes what a handler raised."""
    kind = type(error)
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename.startswith(_PACKAGE):
        frames = frames.tb_next
    failure = pb.Failure(
        kind=pb.FAILURE_KIND_REMOTE,
        message=_text(error.args[0] if isinstance(error, RemoteError) and error.args else error),
        maybe_ran=True,
        worker=worker,
        type_module=_text(kind.__module__),
        type_name=_text(kind.__qualname__),
        traceback=_text(_formatted(error, frames)),
    )
    if not _keeps_its_type(kind):
        return failure
    if _is_standard(failure.type_module):
        with contextlib.suppress(Exception):
            failure.arguments = _packed(tuple(error.__reduce__()[1]), _PLAIN)
    if with_pickle:
        with contextlib.suppress(Exception):
            options = dataclasses.replace(_WITH_CODE, shares_main=shares_main)
            failure.pickle = _packed((error, error.args), options)
    return failure


def to_error(failure: pb.Failure, *, allow_code: bool) -> BaseException:
    if failure.kind != pb.FAILURE_KIND_REMOTE:
        return _ERROR_OF_KIND.get(failure.kind, RpcError)(failure.message, maybe_ran=failure.maybe_ran)
    module = "" if failure.type_module == "builtins" else f"{failure.type_module}."
    remote = RemoteError(
        f"{module}{failure.type_name} on worker {failure.worker}: {failure.message}",
        worker=failure.worker,
        remote_type=module + failure.type_name,
        remote_traceback=failure.traceback,
    )
    error = _unpickled(failure) if allow_code and failure.pickle else None
    error = _rebuilt(failure) if error is None else error
    if error is None or not _keeps_its_type(type(error)):
        return remote
    BaseException.__setattr__(error, "__cause__", remote)  # The class may be frozen.
    return error


def _keeps_its_type(kind: type) -> bool:
    """The others would be taken for the caller's own exit, end of iteration, or failed call."""
    return issubclass(kind, Exception) and not issubclass(kind, StopIteration | StopAsyncIteration | RpcError)


def _is_standard(module: str) -> bool:
    return module in ("builtins", "torch") or module.startswith("torch.")


def _unpickled(failure: pb.Failure) -> BaseException | None:
    try:
        error, args = Decoder(failure.pickle, (), _WITH_CODE).value(())
        # Unpickling hands the finished message to a constructor that may well format it again.
        BaseException.__setattr__(error, "args", args)
    except Exception:
        return None
    return error if isinstance(error, Exception) else None


def _rebuilt(failure: pb.Failure) -> BaseException | None:
    # Only modules that are already imported, and only exception classes, so this runs no foreign code.
    module = sys.modules.get(failure.type_module) if _is_standard(failure.type_module) else None
    kind = vars(module).get(failure.type_name) if module is not None else None
    if not (isinstance(kind, type) and issubclass(kind, Exception) and _is_standard(kind.__module__)):
        return None
    try:
        # A constructor may iterate over an argument, and a tensor of a few bytes can have any length.
        if not failure.arguments or payload_pb2.Payload.FromString(failure.arguments).tensors:
            return kind(failure.message)
        return kind(*Decoder(failure.arguments, (), _PLAIN).value(()))
    except Exception:
        return None


def _packed(value: Any, options: Options) -> bytes:
    """Empty if the value does not fit in a small payload alone."""
    encoded = encode(value, options)
    return b"" if encoded.buffers or encoded.refs or encoded.size > _MAX_DATA else encoded.payload


def _formatted(error: BaseException, frames: TracebackType | None) -> str:
    try:
        return "".join(traceback.format_exception(type(error), error, frames))
    except Exception:  # It reads the error's attributes, and so runs the error's code.
        return "".join(traceback.format_tb(frames))


def _text(value: object) -> str:
    try:
        text = str(value)
    except Exception:
        text = f"<a {type(value).__name__} that cannot be printed>"
    if len(text) > _MAX_TEXT:
        text = f"{text[: _MAX_TEXT // 2]} [...] {text[-_MAX_TEXT // 2 :]}"
    return text.encode("utf-8", "backslashreplace").decode()
