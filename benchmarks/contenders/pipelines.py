"""A transformer on two stages: aiorpc|torch 1F1B|GPipe MICROBATCHES.

The row "step" is timed. The row "memory" is the first stage's peak in MiB, over what it had before any step.
"""

import socket
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import mse_loss

from benchmarks.harness import repetitions, requests

WIDTH, LENGTH, ROWS = 128, 64, 4


def stage(seed):
    torch.manual_seed(seed)
    layers = [
        nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.0, batch_first=True) for _ in range(2)
    ]
    return nn.Sequential(*layers)


def batch(microbatches):
    return torch.randn(2, ROWS * microbatches, LENGTH, WIDTH)


def mib(field):
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[field].split()[0]) / 1024


async def ours(schedule, microbatches):
    import aiorpc

    async with aiorpc.spawn(2, start_method="fork") as workers:
        stages = [await aiorpc.nn.RemoteModule.create(each, stage, (at,)) for at, each in enumerate(workers)]
        pipeline = aiorpc.nn.Pipeline(stages, microbatches=microbatches)
        optimizer = await aiorpc.optim.DistributedOptimizer.create(torch.optim.SGD, stages, lr=0.1)
        (inputs, target), before = batch(microbatches), await workers[0].call(mib, "VmRSS")
        for row, seconds, results in requests():
            if row == "memory":
                results.append(await workers[0].call(mib, "VmHWM") - before)
                continue
            for _ in repetitions(seconds, results):
                optimizer.zero_grad()
                if schedule == "1F1B":
                    await pipeline.forward_backward(inputs, target=target, loss_fn=mse_loss)
                else:
                    await aiorpc.backward(mse_loss(await pipeline(inputs), target))
                await optimizer.step()


def theirs(rank, port, schedule, microbatches):
    from torch.distributed import pipelining

    dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    module, (inputs, target) = stage(rank), batch(microbatches)
    own = pipelining.PipelineStage(module, rank, 2, torch.device("cpu"))
    pipeline = getattr(pipelining, f"Schedule{schedule}")(own, microbatches, loss_fn=mse_loss)
    optimizer, before = torch.optim.SGD(module.parameters(), lr=0.1), mib("VmRSS")

    def step(go=True):
        """The first stage says whether there is another."""
        dist.broadcast(flag := torch.tensor(int(go)), 0)
        if flag:
            optimizer.zero_grad()
            pipeline.step(target=target) if rank else pipeline.step(inputs)
            optimizer.step()
        return flag

    if rank:
        while step():
            pass
    else:
        for row, seconds, results in requests():
            if row == "memory":
                results.append(mib("VmHWM") - before)
                continue
            for _ in repetitions(seconds, results):
                step()
        step(False)
    dist.destroy_process_group()


if __name__ == "__main__":
    library, *settings = sys.argv[1], sys.argv[2], int(sys.argv[3])
    if library == "aiorpc":
        import aiorpc

        aiorpc.run(ours(*settings))
    else:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        last = torch.multiprocessing.get_context("fork").Process(target=theirs, args=(1, port, *settings))
        last.start()
        theirs(0, port, *settings)
        last.join()
