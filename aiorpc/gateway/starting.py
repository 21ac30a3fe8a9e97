"""Answers health checks on a worker's port until the worker takes it over.

It is a server of its own, on threads, because loading a model usually blocks the loop.
"""

from __future__ import annotations

import concurrent.futures
import sys
from typing import Any

from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from aiorpc.config import ServeOptions
from aiorpc.config.addresses import Address
from aiorpc.gateway.health import LIVENESS, READINESS
from aiorpc.gateway.inference import SERVICE, while_starting
from aiorpc.transport import grpc_server
from aiorpc.transport.grpc_setup import STARTING, grpc

_THREADS = 4
_STOP_SECONDS = 0.2


class _Refusal(grpc.GenericRpcHandler):
    def service(self, details: Any) -> Any:
        return grpc.stream_stream_rpc_method_handler(
            lambda _, context: context.abort(grpc.StatusCode.UNAVAILABLE, STARTING)
        )


class Starting:
    def __init__(self, options: ServeOptions) -> None:
        self._threads = concurrent.futures.ThreadPoolExecutor(_THREADS, "aiorpc-starting")
        self._server, self.address = grpc_server.bind(
            Address.parse(options.listen), tls=options.tls, limits=options.limits, threads=self._threads
        )
        servicer = health.HealthServicer()
        servicer.set(LIVENESS, health_pb2.HealthCheckResponse.SERVING)
        for name in (*READINESS, *[SERVICE] * options.open_inference):
            servicer.set(name, health_pb2.HealthCheckResponse.NOT_SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(servicer, self._server)
        early = [while_starting()] if options.open_inference else []
        self._server.add_generic_rpc_handlers([*early, _Refusal()])
        self._server.start()

    def close(self) -> None:
        if not sys.is_finalizing():  # Stopping starts a thread, which would then never run.
            self._server.stop(_STOP_SECONDS).wait()
            self._threads.shutdown()
