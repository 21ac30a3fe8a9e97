import asyncio

import pytest
from opentelemetry.instrumentation.grpc import GrpcAioInstrumentorClient, GrpcAioInstrumentorServer
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import aiorpc
import aiorpc.telemetry
from tests.gateway.conftest import request
from tests.support import eventually


@pytest.fixture
def tracing():
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    aiorpc.telemetry.instrument(provider)
    yield provider.get_tracer("test"), exporter
    aiorpc.telemetry.uninstrument()


async def lineage(exporter, count):
    """The spans, which must be one chain, from the outermost on, and the parent of that."""
    await eventually(lambda: len(exporter.get_finished_spans()) == count)
    spans = sorted(exporter.get_finished_spans(), key=lambda span: span.start_time)
    exporter.clear()
    assert [span.parent.span_id for span in spans[1:]] == [span.context.span_id for span in spans[:-1]]
    return [f"{span.kind.name} {span.name} {span.status.status_code.name}" for span in spans], spans[0].parent


@pytest.mark.parametrize("batch", [None, aiorpc.Batch()])
async def test_spans_follow_nested_calls_from_any_caller(service, start, tracing, batch):
    tracer, exporter = tracing
    far = aiorpc.Service()
    far.expose(lambda: 1 / 0, name="inner")

    @service.expose(batch=batch)
    def outer(x=0):
        with pytest.raises(ZeroDivisionError):
            aiorpc.current().peers["far"].call("inner").wait()
        return x

    below = ["SERVER outer UNSET", "CLIENT inner ERROR", "SERVER inner ERROR"]
    async with aiorpc.serve(far) as peer:
        served = await start(peers={"far": peer.address})
        with tracer.start_as_current_span("request"):
            await served.client.call("outer")
        inner = next(each for each in exporter.get_finished_spans() if "server.port" in each.attributes)
        assert f"{inner.attributes['server.address']}:{inner.attributes['server.port']}" == peer.address
        assert await lineage(exporter, 5) == (["INTERNAL request UNSET", "CLIENT outer UNSET", *below], None)
        await served.stub.Call(request("outer"), metadata=[("traceparent", f"00-{7:032x}-{9:016x}-01")])
        names, parent = await lineage(exporter, 3)
        assert (names, parent.trace_id, parent.span_id) == (below, 7, 9)


async def test_grpcs_own_instrumentation_does_no_harm(service):
    service.expose(abs)
    instrumentors = GrpcAioInstrumentorClient(), GrpcAioInstrumentorServer()
    for each in instrumentors:
        each.instrument()
    try:
        async with aiorpc.serve(service) as server, aiorpc.connect(server.address) as client:
            assert await client.call("abs", -1) == 1
    finally:
        for each in instrumentors:
            each.uninstrument()


async def test_spans_have_the_attributes_of_the_conventions(service, tracing):
    service.expose(lambda x: 1 / x, name="inverse")
    async with (
        aiorpc.serve(service, allow_code=True, token="t") as server,
        aiorpc.connect(server.address, token="t") as client,
    ):
        for call in (("inverse", 1), ("inverse", 0), ("absent",), (abs, 1)):
            await asyncio.gather(client.call(*call), return_exceptions=True)
    keys = "rpc.method", "rpc.status_code", "error.type"
    spans = tracing[1].get_finished_spans()
    assert {(each.kind.name, each.name, *map(each.attributes.get, keys)) for each in spans} == {
        *((kind, "inverse", "inverse", "OK", None) for kind in ("CLIENT", "SERVER")),
        *((kind, "inverse", "inverse", "UNKNOWN", "ZeroDivisionError") for kind in ("CLIENT", "SERVER")),
        ("CLIENT", "absent", "absent", "NOT_FOUND", "NOT_FOUND"),
        ("CLIENT", "abs", "abs", "OK", None),
        ("SERVER", "aiorpc", "_OTHER", "OK", None),
    }
    assert {(each.attributes["rpc.system.name"], each.attributes["server.address"]) for each in spans} == {
        ("aiorpc", "127.0.0.1")
    }
