"""MiniLM under 64 callers: a worker with a token, middleware and metrics, beside plain `grpc.aio`."""

import argparse
import asyncio
import contextlib
import itertools
import os
import statistics
import subprocess
import sys
import time

import grpc

import aiorpc
from aiorpc.v1 import call_pb2
from benchmarks.harness import duration, print_table
from docs.examples.embed_client import SENTENCES

CALLERS = 64
TOKEN = "benchmark"
WORKER = ["aiorpc", "worker", "docs.examples.embed_app:service", "--listen", ":0", "--metrics", ":0"]


@contextlib.contextmanager
def server(*command):
    environment = {**os.environ, "AIORPC_TOKEN": TOKEN}
    with subprocess.Popen(
        [sys.executable, "-m", *command], stdout=subprocess.PIPE, text=True, env=environment
    ) as process:
        try:
            yield process.stdout.readline().split()[-1]
        finally:
            process.terminate()


async def measure(embed, seconds):
    """Each caller has one call in flight. Returns the latencies, and how long they took in all."""
    sentences, latencies, start = itertools.cycle(SENTENCES), [], time.perf_counter()

    async def caller():
        while (asked := time.perf_counter()) < start + seconds:
            await embed(next(sentences))
            latencies.append(time.perf_counter() - asked)

    await asyncio.gather(*(caller() for _ in range(CALLERS)))
    return latencies, time.perf_counter() - start


async def main(rounds, seconds):
    async with contextlib.AsyncExitStack() as stack:

        async def method(address, path):
            channel = grpc.aio.insecure_channel(address, [("grpc.enable_http_proxy", 0)])
            return (await stack.enter_async_context(channel)).unary_unary(path)

        contenders = {}
        for threads in (1, 16):
            plain = await method(
                stack.enter_context(server("benchmarks.contenders.plain_server", str(threads))),
                "/plain/Embed",
            )
            contenders[f"grpc.aio, {threads} at a time"] = lambda text, plain=plain: plain(text.encode())
        address = stack.enter_context(server(*WORKER))
        client = await stack.enter_async_context(aiorpc.connect(address, token=TOKEN))
        client, stock = (
            client.with_options(metadata={"tenant": "a"}),
            await method(address, "/aiorpc.v1.Worker/Call"),
        )
        metadata = [("authorization", f"Bearer {TOKEN}"), ("tenant", "a")]
        contenders["aiorpc, its client"] = lambda text: client.call("embed", text)
        contenders["aiorpc, stock gRPC"] = lambda text: stock(
            call_pb2.CallRequest(name="embed", args=[{"text": text}]).SerializeToString(), metadata=metadata
        )
        samples = {name: [] for name in contenders}
        for _ in range(rounds + 1):
            for name, embed in contenders.items():
                samples[name].append(await measure(embed, seconds))
    rates, rows = {}, []
    for name, (_warm_up, *timed) in samples.items():
        latencies = [each for found, _ in timed for each in found]
        rates[name] = len(latencies) / sum(took for _, took in timed)
        rows.append([name, f"{rates[name]:.0f}", duration(statistics.quantiles(latencies, n=100)[98])])
    best = max(rate for name, rate in rates.items() if name.startswith("grpc.aio"))
    print_table(
        ["", "sentences/s", "p99", "over the best plain"],
        [[*row, f"{rates[row[0]] / best:.2f}x"] for row in rows],
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a smoke run, too short to trust")
    aiorpc.run(main(1, 0.5) if parser.parse_args().quick else main(3, 4.0))
