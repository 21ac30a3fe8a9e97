"""A pipeline's step against its ideal schedule, with stages that sleep as a host does beside its GPU."""

import argparse
import asyncio
import contextlib
import os
import socket
import statistics
import sys
import time

import torch
from torch import nn

import aiorpc
from benchmarks.harness import duration, print_table

FORWARD, BACKWARD, ONE_WAY = 0.01, 0.02, 0.02

service = aiorpc.Service()


class Sleep(torch.autograd.Function):
    forward = staticmethod(lambda _, x: time.sleep(FORWARD) or x.clone())
    backward = staticmethod(lambda _, grad: time.sleep(BACKWARD) or grad)


class Sleeping(nn.Linear):
    def forward(self, x):
        torch.set_num_threads(1)  # On this thread too, or eight processes would spin against each other.
        return Sleep.apply(super().forward(x))


async def timed(workers, microbatches, steps, *, is_split):
    """The median step, and the share of it for which the caller has used a processor."""
    layers = [Sleeping(64, 64) for _ in workers]
    if is_split:
        stages = await aiorpc.nn.split(nn.Sequential(*layers), workers)
    else:
        stages = [await aiorpc.nn.RemoteModule.create(*each) for each in zip(workers, layers, strict=True)]
    pipeline, x, times = aiorpc.nn.Pipeline(stages, microbatches=microbatches), torch.randn(256, 64), []
    for _ in range(steps + 2):
        start, used = time.perf_counter(), time.process_time()
        await pipeline.forward_backward(x, target=x, loss_fn=nn.functional.mse_loss)
        times.append((time.perf_counter() - start, time.process_time() - used))
    step, used = map(statistics.median, zip(*times[2:], strict=True))
    return step, used / step


async def pass_on(reader, writer, delay):
    loop = asyncio.get_running_loop()
    with contextlib.suppress(ConnectionError):
        while data := await reader.read(1 << 20):
            await asyncio.sleep(0.002)  # Timers that end in the same tick may run in any order.
            loop.call_later(delay - 0.002, lambda data=data: writer.is_closing() or writer.write(data))
    loop.call_later(delay, writer.close)


@contextlib.asynccontextmanager
async def far_workers():
    """Two daemons, which the caller and each other reach only over slow links."""

    def relay_to(port):
        async def relay(reader, writer):
            with contextlib.suppress(ConnectionError, asyncio.CancelledError):
                far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
                await asyncio.gather(
                    pass_on(reader, far_writer, ONE_WAY), pass_on(far_reader, writer, ONE_WAY)
                )

        return asyncio.start_server(relay, "127.0.0.1", 0)

    os.environ["AIORPC_TOKEN"] = os.urandom(16).hex()
    async with contextlib.AsyncExitStack() as stack:
        with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
            ports = [each.getsockname()[1] for each in (one, other)]
        relays = [await relay_to(port) for port in ports]
        addresses = [f"127.0.0.1:{each.sockets[0].getsockname()[1]}" for each in relays]
        for port, address, relay in zip(ports, addresses, relays, strict=True):
            options = f"--listen 127.0.0.1:{port} --advertise {address} --peers {','.join(addresses)}"
            command = f"-m aiorpc worker benchmarks.schedules:service --allow-code --lanes grpc {options}"
            process = await asyncio.create_subprocess_exec(
                sys.executable, *command.split(), stdout=asyncio.subprocess.PIPE
            )
            stack.callback(relay.close)
            stack.push_async_callback(process.wait)
            stack.callback(process.kill)
            await process.stdout.readline()
        connections = (aiorpc.connect(each, allow_code=True, lanes=("grpc",)) for each in addresses)
        yield [await stack.enter_async_context(each) for each in connections]


def row(name, stages, microbatches, trips, step, share=None):
    ideal = (microbatches + stages - 1) * (FORWARD + BACKWARD) + trips * ONE_WAY
    return (
        name,
        duration(step),
        duration(ideal),
        f"{step / ideal:.2f}x",
        "" if share is None else f"{share:.1%}",
    )


async def main(steps):
    async with aiorpc.spawn(8, start_method="fork") as workers:
        rows = [
            row(name, 8, 32, 0, *await timed(workers, 32, steps, is_split=is_split))
            for name, is_split in (("8 remote modules", False), ("a model split over 8", True))
        ]
        near, share = await timed(workers[:2], 16, steps, is_split=False)
    async with far_workers() as workers:
        far, _ = await timed(workers, 16, steps, is_split=False)
    rows += [row("2 remote modules", 2, 16, 0, near, share), row("the same, 40 ms apart", 2, 16, 4, far)]
    print_table(["", "step", "ideal", "over the ideal", "caller's processor"], rows)
    print(f"The far step takes {far / near:.2f}x the near one.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one step of each")
    torch.set_num_threads(1)
    aiorpc.run(main(1 if parser.parse_args().quick else 5))
