"""What a worker logs of its calls."""

from __future__ import annotations

import datetime
import json
import logging
from typing import Any

from aiorpc.utils.escaping import escape_record
from aiorpc.v1 import exchange_pb2 as pb

errors = logging.getLogger("aiorpc.calls")
errors.addHandler(
    logging.NullHandler()
)  # The caller has the error, so a program without logging stays quiet.
access = logging.getLogger("aiorpc.access")
for _name in ("aiorpc", "aiorpc.calls", "aiorpc.compat"):  # A logger's filter does not see its children's.
    logging.getLogger(_name).addFilter(escape_record)

OUTCOMES: dict[Any, str] = {
    **{kind: name.removeprefix("FAILURE_KIND_").lower() for name, kind in pb.FailureKind.items()},
    pb.FAILURE_KIND_UNSPECIFIED: "internal",
    pb.FAILURE_KIND_REMOTE: "error",
    None: "ok",
}
_OPERATIONS = {kind: name.removeprefix("OPERATION_").lower() for name, kind in pb.Operation.items() if kind}
_LONGEST_NAME = 256


def operation_of(fields: pb.Request) -> str:
    return _OPERATIONS.get(fields.operation, "remote" if fields.hold else "call")


def name_of(request: Any) -> str:
    """Empty for code that the caller has sent."""
    return request.function or request.fields.name[:_LONGEST_NAME]


def log_error(request: Any, failure: pb.Failure) -> None:
    """A warning, since the worker itself is well."""
    logger = errors if request.connection.endpoint.tracebacks else logging.getLogger("aiorpc")
    if logger.isEnabledFor(logging.WARNING):
        fields = {"request_id": request.request_id, "function": request.function, "caller": request.caller}
        lines = "\n".join(f"  {line}" for line in failure.traceback.splitlines())
        logger.warning("a handler raised: %s\n%s", _as_text(fields), lines, extra=fields)


class AccessLog:
    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json
        if access.level == logging.NOTSET:
            access.setLevel(logging.INFO)
        if not access.hasHandlers():
            access.addHandler(logging.StreamHandler())

    def __call__(self, request: Any, failure_kind: int | None, seconds: float) -> None:
        if not request.runs_code or not access.isEnabledFor(logging.INFO):
            return
        fields = {
            "time": datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="milliseconds"),
            "request_id": request.request_id,
            "caller": request.caller,
            "operation": operation_of(request.fields),
            "function": name_of(request) or None,
            "outcome": OUTCOMES.get(failure_kind, "internal"),
            "seconds": round(seconds, 6),
            "bytes": request.size,
        }
        access.info("%s", json.dumps(fields) if self._as_json else _as_text(fields), extra=fields)


def _as_text(fields: dict[str, Any]) -> str:
    return " ".join(f"{name}={_quoted(value)}" for name, value in fields.items() if value is not None)


def _quoted(value: object) -> str:
    text = str(value)
    is_bare = text.isascii() and text.isprintable() and text and not set(text) & set(' "=\\')
    return text if is_bare else json.dumps(text)
