import asyncio
import contextlib
import urllib.request

import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

import aiorpc
from aiorpc.metrics import serve_metrics

service = aiorpc.Service()
service.expose(lambda x: 1 / x, name="invert")


@service.expose
class Box:
    def peek(self):
        return 1


async def scrape(metrics):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with await asyncio.to_thread(opener.open, f"http://{metrics.address}/metrics") as response:
        text = response.read().decode()
    families = text_string_to_metric_families(text)
    return text, {(s.name, *sorted(s.labels.values())): s.value for f in families for s in f.samples}


@pytest.fixture
async def served():
    async with (
        aiorpc.serve(service, allow_code=True, token="t") as server,
        aiorpc.connect(server.address, token="t") as client,
    ):
        with contextlib.closing(serve_metrics(server, "127.0.0.1:0")) as metrics:
            yield server, client, metrics


async def test_calls_refs_and_bytes_are_counted(served):
    _, client, metrics = served
    await client.call("invert", torch.ones(100_000))
    with pytest.raises(ZeroDivisionError):
        await client.call("invert", 0)
    box = client.remote("Box")
    await box.call("peek")
    _, samples = await scrape(metrics)
    assert samples["aiorpc_calls_total", "call", "invert", "ok"] == 1
    assert samples["aiorpc_calls_total", "call", "error", "invert"] == 1
    assert samples["aiorpc_calls_total", "Box", "ok", "remote"] == 1
    assert samples["aiorpc_calls_total", "Box.peek", "call", "ok"] == 1
    assert samples["aiorpc_call_seconds_count", "call", "invert"] == 2
    assert samples["aiorpc_received_bytes_total", "shm"] == 400_000
    gauges = [samples[f"aiorpc_{name}",] for name in ("rrefs", "graphs", "connections", "calls_queued")]
    assert gauges == [1, 0, 1, 0]


async def test_names_that_a_caller_made_up_never_become_labels(served):
    _, client, metrics = served

    def made_up_function():
        pass

    box = client.remote("Box")
    calls = [client.call("made_up"), client.call(made_up_function), box.call("made_up_method")]
    await asyncio.gather(*calls, client.ref("made_up_object").to_here(), return_exceptions=True)
    text, samples = await scrape(metrics)
    assert "made_up" not in text
    assert samples["aiorpc_calls_total", "(other)", "call", "not_found"] == 2


async def test_a_port_in_use_is_a_clear_error(served):
    server, _, metrics = served
    with pytest.raises(OSError, match="cannot serve metrics on"):
        serve_metrics(server, metrics.address)
