"""A worker's counters for Prometheus. Needs the `metrics` extra."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from aiorpc.server import endpoint_of

try:
    import prometheus_client
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
except ImportError as error:
    raise ImportError("metrics need prometheus-client; install aiorpc-torch[metrics]") from error

from aiorpc.config.addresses import Address
from aiorpc.runtime import logs
from aiorpc.runtime.endpoint import Endpoint
from aiorpc.runtime.incoming import IncomingRequest
from aiorpc.server import Server
from aiorpc.v1 import exchange_pb2 as pb

__all__ = ["Metrics", "serve_metrics"]

_BUCKETS = (0.0001, 0.00025, 0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1, 2.5, 10, 25, 100)
_GAUGES = {
    "calls_in_flight": "Requests that are waiting or running.",
    "calls_queued": "Requests that wait for a thread.",
    "threads": "Handler threads.",
    "rrefs": "Values that the worker owns.",
    "graphs": "Autograd graphs that wait for a backward pass.",
    "connections": "Connected clients.",
    "draining": "1 while the worker shuts down.",
}


class Metrics:
    """Serves `/metrics` over HTTP, on a thread of its own."""

    def __init__(self, endpoint: Endpoint, address: Address) -> None:
        self._endpoint = endpoint
        registry = prometheus_client.CollectorRegistry()
        self._calls = prometheus_client.Counter(
            "aiorpc_calls", "Requests answered.", ["operation", "function", "outcome"], registry=registry
        )
        self._seconds = prometheus_client.Histogram(
            "aiorpc_call_seconds",
            "From a request's arrival to its reply.",
            ["operation", "function"],
            buckets=_BUCKETS,
            registry=registry,
        )
        registry.register(self)
        prometheus_client.ProcessCollector(registry=registry)
        try:
            self._http, self._thread = prometheus_client.start_http_server(
                address.port, address.host, registry
            )
        except OSError as error:
            raise OSError(error.errno, f"cannot serve metrics on {address}: {error.strerror}") from None
        self.address = str(Address(address.host, self._http.server_port))
        endpoint.on_answered = [*endpoint.on_answered, self._count]

    def close(self) -> None:
        self._endpoint.on_answered = [each for each in self._endpoint.on_answered if each != self._count]
        self._http.shutdown()
        self._http.server_close()
        self._thread.join()

    def _count(self, request: IncomingRequest, failure_kind: int | None, seconds: float) -> None:
        operation, function = logs.operation_of(request.fields), _function_label(request)
        self._calls.labels(operation, function, logs.OUTCOMES.get(failure_kind, "internal")).inc()
        self._seconds.labels(operation, function).observe(seconds)

    def collect(self) -> Iterator[Any]:
        stats = self._endpoint.stats()
        for name, meaning in _GAUGES.items():
            yield GaugeMetricFamily(f"aiorpc_{name}", meaning, float(stats[name]))
        for direction in ("received", "sent"):
            family = CounterMetricFamily(f"aiorpc_{direction}_bytes", f"Bytes {direction}.", labels=["lane"])
            for lane, counters in stats["lanes"].items():
                family.add_metric([lane], counters[f"bytes_{direction}"])
            yield family


def _function_label(request: IncomingRequest) -> str:
    """A call's label. Only the service's names count, or any caller could make endless series."""
    if request.fields.operation not in (pb.OPERATION_UNSPECIFIED, pb.OPERATION_STREAM):
        return ""
    return request.function or "(other)"


def serve_metrics(server: Server, address: str) -> Metrics:
    """Starts serving `server`'s metrics at `address`. They are not authenticated."""
    parsed = Address.parse(address)
    if parsed.path:
        raise ValueError(f"metrics need HOST:PORT, not {address!r}")
    return Metrics(endpoint_of(server), parsed)
