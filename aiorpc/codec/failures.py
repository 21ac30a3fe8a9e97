"""Exceptions to and from `Failure` messages."""

from __future__ import annotations

import asyncio
import builtins
import contextlib
import dataclasses
import os
import sys
import traceback
from types import FrameType, TracebackType
from typing import Any

from aiorpc import errors
from aiorpc.codec.decoder import Decoder
from aiorpc.codec.encoder import encode
from aiorpc.codec.types import Options
from aiorpc.errors import Rejected, RemoteError, RpcError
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
    pb.FAILURE_KIND_UNSUPPORTED_TORCH: errors.UnsupportedTorch,
}
_KIND_OF_ERROR = {error: kind for kind, error in _ERROR_OF_KIND.items()}

# A failure rides in its envelope, so it has to stay well below the size of a frame.
_MAX_TEXT = 32 << 10
_MAX_DATA = 256 << 10
_MAX_RELATED = 1 << 20
_MAX_DEPTH = 32
_GROUPS: Any = getattr(builtins, "BaseExceptionGroup", ())  # Python 3.10 has none.
_PLAIN = Options(limits=Limits(max_message_bytes=_MAX_DATA), large=sys.maxsize)
_WITH_CODE = dataclasses.replace(_PLAIN, allow_code=True)

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Failed(Exception):
    """Carries a failure that is to be passed on exactly as it is."""

    def __init__(self, failure: pb.Failure) -> None:
        self.failure = failure


def is_our_frame(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_PACKAGE)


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
    if isinstance(error, Rejected) and not error.is_from_another_call:
        return pb.Failure(
            kind=pb.FAILURE_KIND_REJECTED,
            message=_text(error),
            status=error.status,
            maybe_ran=error.maybe_ran,
        )
    frames = error.__traceback__
    while frames and frames.tb_next and is_our_frame(frames.tb_frame):
        frames = frames.tb_next
    options = dataclasses.replace(_WITH_CODE, shares_main=shares_main) if with_pickle else None
    failure = _Writer(worker, options).describe(error, ())
    failure.traceback = _text(_formatted(error, frames))
    return failure


class _Writer:
    """Describes an exception and those that it holds, as far as there is room."""

    def __init__(self, worker: str, pickling: Options | None) -> None:
        self._worker, self._pickling = worker, pickling
        self._room = _MAX_RELATED

    def describe(self, error: BaseException, above: tuple[int, ...]) -> pb.Failure:
        failure, above = self._alone(error), (*above, id(error))
        self._room -= failure.ByteSize() if len(above) > 1 else 0
        if len(above) == _MAX_DEPTH:
            return failure
        if isinstance(error, _GROUPS):
            members = [self.describe(each, above) for each in error.exceptions if self._room > 0]
            if len(members) == len(error.exceptions):
                failure.members.extend(members)
        cause, context = error.__cause__, None if error.__suppress_context__ else error.__context__
        earlier, field = (context, failure.context) if cause is None else (cause, failure.cause)
        if earlier is not None and id(earlier) not in above and self._room > 0:
            field.CopyFrom(self.describe(earlier, above))
        return failure

    def _alone(self, error: BaseException) -> pb.Failure:
        kind = type(error)
        failure = pb.Failure(
            kind=pb.FAILURE_KIND_REMOTE,
            message=_text(error.args[0] if isinstance(error, RemoteError) and error.args else error),
            maybe_ran=True,
            worker=self._worker,
            type_module=_text(kind.__module__),
            type_name=_text(kind.__qualname__),
        )
        with contextlib.suppress(Exception):
            notes = [_text(note) for note in getattr(error, "__notes__", ())]
            failure.notes.extend(notes if sum(map(len, notes)) <= _MAX_TEXT else [_text("\n".join(notes))])
        if not _keeps_its_type(kind):
            return failure
        if _is_standard(failure.type_module):
            with contextlib.suppress(Exception):
                arguments = [error.message] if isinstance(error, _GROUPS) else error.__reduce__()[1]
                failure.arguments = _packed(tuple(arguments), _PLAIN)
        if self._pickling is not None:
            with contextlib.suppress(Exception):
                failure.pickle = _packed((error, error.args), self._pickling)
        return failure


def without_traceback(failure: pb.Failure) -> pb.Failure:
    """Nor the exceptions that led to it, which a traceback shows."""
    bare = pb.Failure()
    bare.CopyFrom(failure)
    pending = [bare]
    for each in pending:
        each.ClearField("traceback")
        each.ClearField("earlier")
        pending += each.members
    return bare


def to_error(failure: pb.Failure, *, allow_code: bool) -> BaseException:
    """The exception to raise for a failure.

    The cause of a handler's exception is a `RemoteError`, whose own is the one it had on the worker.
    """
    if failure.kind == pb.FAILURE_KIND_REJECTED:
        status = failure.status if failure.status in errors.STATUSES else "UNKNOWN"
        rejected = Rejected(failure.message, status=status, maybe_ran=failure.maybe_ran)
        rejected.is_from_another_call = True
        return rejected
    if failure.kind != pb.FAILURE_KIND_REMOTE:
        return _ERROR_OF_KIND.get(failure.kind, RpcError)(failure.message, maybe_ran=failure.maybe_ran)
    error, remote = _read(failure, allow_code), _stand_in(failure)
    _link_to_earlier(remote, failure, allow_code)
    if error is None:
        return _with_notes(remote, failure)
    BaseException.__setattr__(error, "__cause__", remote)  # The class may be frozen.
    return error


def _read(failure: pb.Failure, allow_code: bool) -> BaseException | None:
    """Rebuilds a handler's exception, with its notes and members."""
    error: Any = _unpickled(failure) if allow_code and failure.pickle else None
    if error is None:
        error = _rebuilt(failure, [_read_inner(each, allow_code) for each in failure.members])
    elif isinstance(error, _GROUPS):
        for member, described in zip(error.exceptions, failure.members, strict=False):
            _link_to_earlier(member, described, allow_code)
    return _with_notes(error, failure) if error is not None and _keeps_its_type(type(error)) else None


def _read_inner(failure: pb.Failure, allow_code: bool) -> BaseException:
    error = _read(failure, allow_code)
    error = _with_notes(_stand_in(failure), failure) if error is None else error
    _link_to_earlier(error, failure, allow_code)
    return error


def _link_to_earlier(error: BaseException, failure: pb.Failure, allow_code: bool) -> None:
    if field := failure.WhichOneof("earlier"):
        BaseException.__setattr__(error, f"__{field}__", _read_inner(getattr(failure, field), allow_code))


def _with_notes(error: BaseException, failure: pb.Failure) -> BaseException:
    if failure.notes:
        vars(error)["__notes__"] = list(failure.notes)
    return error


def _stand_in(failure: pb.Failure) -> RemoteError:
    module = "" if failure.type_module == "builtins" else f"{failure.type_module}."
    return RemoteError(
        f"{module}{failure.type_name} on worker {failure.worker}: {failure.message}",
        worker=failure.worker,
        remote_type=module + failure.type_name,
        remote_traceback=failure.traceback,
    )


def _keeps_its_type(kind: type) -> bool:
    """Whether an exception is raised as itself. Others would pass for the caller's own exit or failure."""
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


def _rebuilt(failure: pb.Failure, members: list[BaseException]) -> BaseException | None:
    # Only modules that are already imported, and only exception classes, so this runs no foreign code.
    module = sys.modules.get(failure.type_module) if _is_standard(failure.type_module) else None
    kind = vars(module).get(failure.type_name) if module is not None else None
    if not (isinstance(kind, type) and issubclass(kind, Exception) and _is_standard(kind.__module__)):
        return None
    try:
        # A constructor may iterate over an argument, and a tensor of a few bytes can have any length.
        if not failure.arguments or payload_pb2.Payload.FromString(failure.arguments).tensors:
            return kind(failure.message)
        arguments = Decoder(failure.arguments, (), _PLAIN).value(())
        return kind(*arguments, members) if members else kind(*arguments)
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
