"""aiorpc. The arguments, if any, are the lanes, after "tls" for that."""

import asyncio
import contextlib
import sys
import tempfile
from pathlib import Path

import torch
import trustme

import aiorpc
from benchmarks import workloads
from benchmarks.harness import requests
from benchmarks.workloads import repetitions

service = aiorpc.Service()
service.expose(workloads.echo)

# The harness freezes idle contenders, which must not look like a death.
LIMITS = aiorpc.Limits(peer_timeout=3600)


TABLE = torch.zeros(4 << 20)


def echo_in_script(value):
    return value


def echo_beside_table(value):
    return TABLE is not None and value


SCRIPTS = {
    "a module's function": lambda: workloads.echo,
    "a script's function": lambda: echo_in_script,
    "a new lambda for each call": lambda: lambda value: value,
    "a script's, with a 16 MiB global": lambda: echo_beside_table,
}


async def time_code(worker, row, seconds, times):
    kind, _, in_flight = row.partition("; ")
    function, value, calls = SCRIPTS[kind], workloads.payload("4 floats"), 100 if in_flight else 1
    for _ in repetitions(seconds, times, calls):
        futures = [worker.call(function(), value) for _ in range(calls)]
        result = [await future for future in futures][-1]
    workloads.check_echo(value, result)


async def time_calls(worker, row, seconds, times):
    function, args, kwargs = workloads.call_of(row)
    if not row.startswith(("pair", "importable")):
        function = "echo"
    if row.endswith("in flight"):
        for _ in repetitions(seconds, times, workloads.IN_FLIGHT):
            futures = [worker.call(function, *args, **kwargs) for _ in range(workloads.IN_FLIGHT)]
            result = [await future for future in futures][-1]
    else:
        for _ in repetitions(seconds, times):
            result = await worker.call(function, *args, **kwargs)
    workloads.check_result(args, result)


async def time_remote(worker, seconds, times):
    value = workloads.payload("4 floats")
    for _ in repetitions(seconds, times):
        result = await worker.remote("echo", value).to_here()
    workloads.check_echo(value, result)


async def time_training(workers, by_ref, seconds, times):
    first = await aiorpc.nn.RemoteModule.create(workers[0], workloads.first_stage)
    second = await aiorpc.nn.RemoteModule.create(workers[1], workloads.second_stage)
    optimizer = await aiorpc.optim.DistributedOptimizer.create(
        torch.optim.SGD, [first, second], lr=workloads.LEARNING_RATE
    )
    inputs, targets = workloads.batch()
    losses = []
    for _ in repetitions(seconds, times):
        optimizer.zero_grad()
        hidden = first.remote(inputs).by_value() if by_ref else await first(inputs)
        loss = torch.nn.functional.cross_entropy(await second(hidden), targets)
        await aiorpc.backward(loss)
        await optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0]


def time_plain(address, options, seconds, times):
    value = workloads.payload("4 floats")
    with aiorpc.connect(address, **options) as worker:
        for _ in repetitions(seconds, times):
            result = worker.call("echo", value).wait()
    workloads.check_echo(value, result)


def make_tls(folder):
    authority, files = trustme.CA(), {name: Path(folder, name) for name in ("ca", "cert", "key")}
    own = authority.issue_cert("127.0.0.1")
    for name, pem in {
        "ca": authority.cert_pem,
        "cert": own.cert_chain_pems[0],
        "key": own.private_key_pem,
    }.items():
        pem.write_to_path(files[name])
    return aiorpc.Tls(**files)


async def move_to_tcp(worker):
    for _ in range(1000):
        if (await worker.stats())["lanes"]["tcp"]["bytes_received"]:
            return
    raise SystemExit("the connection has stayed on gRPC")


async def main(words, folder):
    tls = make_tls(folder) if "tls" in words else None
    options = {
        "token": "benchmark",
        "lanes": [each for each in words if each != "tls"] or None,
        "limits": LIMITS,
        "tls": tls,
        "device_map": workloads.DEVICE_MAP,
    }
    # Forked, as torch's ranks are: processes that share their pages share the processor's caches too.
    async with aiorpc.spawn(2, service, start_method="fork", **options) as workers:
        for worker in workers if "tcp" in words else ():
            await move_to_tcp(worker)
        for row, seconds, times in requests():
            if row == "remote + to_here":
                await time_remote(workers[0], seconds, times)
            elif row.startswith("training step"):
                await time_training(workers, row.endswith("by ref"), seconds, times)
            elif row.partition("; ")[0] in SCRIPTS:
                await time_code(workers[0], row, seconds, times)
            elif row == "4 floats, plain":
                await asyncio.to_thread(time_plain, workers[0].address, options, seconds, times)
            else:
                async with aiorpc.profile() if row == "4 floats, profiled" else contextlib.nullcontext():
                    await time_calls(workers[0], row, seconds, times)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        aiorpc.run(main(sys.argv[1:], folder))
