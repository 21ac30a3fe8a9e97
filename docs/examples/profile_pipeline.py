"""Profiles one training step of a two-stage pipeline: python profile_pipeline.py TRACE.json"""

import sys

import torch

import aiorpc

WIDTH = 1024


def stage():
    torch.set_num_threads(1)  # The two workers share this machine's cores.
    return torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH), torch.nn.GELU(), torch.nn.Linear(WIDTH, WIDTH))


async def main(path):
    # With one thread, a stage takes its microbatches in turn.
    async with aiorpc.spawn(2, threads=1) as workers:
        stages = [await aiorpc.nn.RemoteModule.create(worker, stage) for worker in workers]
        pipeline = aiorpc.nn.Pipeline(stages, microbatches=4)
        optimizer = await aiorpc.optim.DistributedOptimizer.create(torch.optim.SGD, stages, lr=0.01)
        batch = torch.randn(512, WIDTH)

        for _ in range(3):  # The last step counts; the first ones warm up.
            async with aiorpc.profile(operators=True) as prof:
                optimizer.zero_grad()
                await aiorpc.backward((await pipeline(batch)).square().mean())
                await optimizer.step()

    print(prof.table())
    prof.export_chrome_trace(path)


if __name__ == "__main__":
    aiorpc.run(main(sys.argv[1]))
