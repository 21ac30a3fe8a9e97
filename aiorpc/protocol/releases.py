"""Exposed names, refs and streams work between releases. Code and training need the same at both ends."""

from __future__ import annotations

from aiorpc.errors import ProtocolError
from aiorpc.v1 import exchange_pb2 as pb

REVISION = 2  # See `Identity.revision`. Each release has its own.

_RUN_A_FUNCTION = (pb.OPERATION_UNSPECIFIED, pb.OPERATION_STREAM)


def check(request: pb.Request, revision: int, *, is_received: bool) -> None:
    """For a request to or from a peer of another revision. Clients in other languages are of revision 0."""
    has_code = request.kept or (request.operation in _RUN_A_FUNCTION and not request.name)
    trains = request.operation == pb.OPERATION_BACKWARD or request.scope.HasField("draws")
    if has_code or (trains and not (is_received and revision == 0)):
        raise ProtocolError(
            f"the two ends run different releases of aiorpc (revisions {REVISION} and {revision}), and "
            "code and training need the same. Upgrade both."
        )
