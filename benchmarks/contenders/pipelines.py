"""A model on two stages: aiorpc|torch MODEL 1F1B|GPipe MICROBATCHES.

The row "step" is timed. The row "memory" is the first stage's peak in MiB, over what it had before any step.
"""

import socket
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss, pad

from benchmarks.harness import repetitions, requests


class Transformer:
    optimizer, loss_fn, is_mean = torch.optim.SGD, staticmethod(mse_loss), True

    def __init__(self, microbatches):
        self.inputs, self.target = torch.randn(2, 4 * microbatches, 64, 128)

    @staticmethod
    def stage(_rank):
        return nn.Sequential(
            *(nn.TransformerEncoderLayer(128, 4, 512, 0.0, batch_first=True) for _ in range(2))
        )

    async def pipeline(self, workers, microbatches):
        """Also returns the keywords of `forward_backward`, and its other arguments."""
        from aiorpc.nn import Pipeline, RemoteModule

        stages = [await RemoteModule.create(each, self.stage, (at,)) for at, each in enumerate(workers)]
        keywords = {"target": self.target, "loss_fn": mse_loss}
        return Pipeline(stages, microbatches=microbatches), keywords


class Light(Transformer):
    def __init__(self, _microbatches):
        self.inputs, self.target = torch.randn(2, 32, 256)

    @staticmethod
    def stage(_rank):
        return nn.Sequential(nn.Linear(256, 256), nn.ReLU())


class Llama:
    """aiorpc gets it whole. For torch it is cut into halves by hand, with a loss that knows the batch."""

    optimizer, is_mean = torch.optim.AdamW, False

    def __init__(self, microbatches):
        from transformers import LlamaConfig, LlamaForCausalLM

        torch.manual_seed(0)
        sizes = {"vocab_size": 8192, "hidden_size": 192, "intermediate_size": 512, "num_hidden_layers": 8}
        self.model = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=6, num_key_value_heads=2))
        self.inputs = torch.randint(8192, (2 * microbatches, 128))
        self.target = self.inputs.masked_fill(
            torch.arange(128) > torch.randint(64, 128, (2 * microbatches, 1)), -100
        )
        self._tokens = (self.target[:, 1:] != -100).sum()

    def stage(self, rank):
        return Half(self.model, rank)

    def loss_fn(self, logits, labels):
        following = pad(labels[:, 1:], (0, 1), value=-100)
        return cross_entropy(logits.flatten(0, 1), following.flatten(), reduction="sum") / self._tokens

    async def pipeline(self, workers, microbatches):
        from aiorpc.nn import Pipeline, split

        return Pipeline(await split(self.model, workers), microbatches=microbatches), {"labels": self.target}


class Half(nn.Module):
    def __init__(self, whole, rank):
        super().__init__()
        body = whole.model
        self.rotary, self.layers = body.rotary_emb, body.layers[4 * rank : 4 * rank + 4]
        self.entry = nn.Identity() if rank else body.embed_tokens
        self.exit = nn.Sequential(body.norm, whole.lm_head) if rank else nn.Identity()

    def forward(self, x):
        angles = self.rotary(x := self.entry(x), torch.arange(x.shape[1])[None])
        for layer in self.layers:
            x = layer(x, position_embeddings=angles)
        return self.exit(x)


def mib(field):
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[field].split()[0]) / 1024


async def ours(kind, schedule, microbatches):
    import aiorpc

    async with aiorpc.spawn(2, start_method="fork") as workers:
        work = kind(microbatches)
        pipeline, keywords = await work.pipeline(workers, microbatches)
        optimizer = await aiorpc.optim.DistributedOptimizer.create(work.optimizer, pipeline, lr=1e-3)
        before = await workers[0].call(mib, "VmRSS")
        for row, seconds, results in requests():
            if row == "memory":
                results.append(await workers[0].call(mib, "VmHWM") - before)
                continue
            for _ in repetitions(seconds, results):
                optimizer.zero_grad()
                if schedule == "1F1B":
                    await pipeline.forward_backward(work.inputs, **keywords)
                else:
                    await aiorpc.backward(mse_loss(await pipeline(work.inputs), work.target))
                await optimizer.step()


def theirs(rank, port, kind, schedule, microbatches):
    from torch.distributed import pipelining

    dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    module = (work := kind(microbatches)).stage(rank)
    own = pipelining.PipelineStage(module, rank, 2, torch.device("cpu"))
    make = getattr(pipelining, f"Schedule{schedule if microbatches > 1 else 'GPipe'}")
    pipeline = make(own, microbatches, loss_fn=work.loss_fn, scale_grads=work.is_mean)
    optimizer, before = work.optimizer(module.parameters(), lr=1e-3), mib("VmRSS")

    def step(go=True):
        """The first stage says whether there is another."""
        dist.broadcast(flag := torch.tensor(int(go)), 0)
        if flag:
            optimizer.zero_grad()
            pipeline.step(target=work.target, return_outputs=False) if rank else pipeline.step(work.inputs)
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
    library, *settings = sys.argv[1], globals()[sys.argv[2]], sys.argv[3], int(sys.argv[4])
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
