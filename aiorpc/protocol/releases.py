"""Exposed names, refs and streams work between releases. Code and training need the same at both ends."""

from __future__ import annotations

from aiorpc.errors import ProtocolError
from aiorpc.v1 import exchange_pb2 as pb

REVISION = 2  # See `Identity.revision`. Each release has its own.
COLUMNS_FROM = 2

_RUN_A_FUNCTION = (pb.OPERATION_UNSPECIFIED, pb.OPERATION_STREAM)


def check_outgoing(request: pb.Request, revision: int) -> None:
    if _has_code(request) or _trains(request):
        raise _mismatch(revision)


def check_incoming(request: pb.Request, revision: int, *, allows_code: bool) -> None:
    """Clients in other languages are of revision 0. No upgrade helps where code is refused anyway."""
    if (allows_code and _has_code(request)) or (revision and _trains(request)):
        raise _mismatch(revision)


def _has_code(request: pb.Request) -> bool:
    return bool(request.kept or (request.operation in _RUN_A_FUNCTION and not request.name))


def _trains(request: pb.Request) -> bool:
    return request.operation == pb.OPERATION_BACKWARD or request.scope.HasField("draws")


def _mismatch(revision: int) -> ProtocolError:
    return ProtocolError(
        f"the two ends run different releases of aiorpc (revisions {REVISION} and {revision}), and "
        "code and training need the same. Upgrade both."
    )
