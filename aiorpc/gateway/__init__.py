"""What a worker offers to gRPC clients that have only generated stubs."""

from aiorpc.gateway.calls import Gateway
from aiorpc.gateway.health import Health
from aiorpc.gateway.inference import SERVICE as INFERENCE_SERVICE
from aiorpc.gateway.inference import Inference
from aiorpc.gateway.reflection import add_reflection
from aiorpc.gateway.starting import Starting

__all__ = ["INFERENCE_SERVICE", "Gateway", "Health", "Inference", "Starting", "add_reflection"]
