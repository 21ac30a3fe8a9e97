"""What a worker offers to gRPC clients that have only generated stubs: calls, health and reflection."""

from aiorpc.gateway.calls import Gateway
from aiorpc.gateway.health import Health
from aiorpc.gateway.reflection import add_reflection

__all__ = ["Gateway", "Health", "add_reflection"]
