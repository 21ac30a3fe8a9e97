"""Random split models, each beside the same model in one process, over several forwards and steps.

A forward is written out from random lines, so that each has other calls that can travel together.

python -m tests.nn.split_programs --count 2000 [--first SEED]
"""

import argparse
import copy
import dataclasses
import functools
import linecache
import random
import warnings

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import aiorpc
from aiorpc.nn import split
from aiorpc.optim import DistributedOptimizer

LAYERS = 6
SCALE = 1.0
PENALTIES = []

same = functools.partial(torch.testing.assert_close, rtol=1e-6, atol=1e-8)


@dataclasses.dataclass
class Memory:
    offset: torch.Tensor
    seen: list = dataclasses.field(default_factory=list)
    count: int = 0


class Layer(nn.Module):
    """Most kinds do something rare only when `is_loud`, which begins in a later forward."""

    def __init__(self, kind):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.kind, self.gain, self.calls = kind, 1.0, 0

    def forward(self, x, memory, shift=0, *, is_loud=False, as_pair=False, report=None):
        y = self.compute(x, memory, is_loud, report) if self.kind != "view" else x[:, :]
        y = y + shift if shift else y
        return (y, y.cos()) if as_pair else y

    def compute(self, x, memory, is_loud, report):
        y = self.linear(x + memory.offset).tanh() * self.gain * SCALE
        match self.kind:
            case "dropout":
                y = nn.functional.dropout(y, 0.3, self.training)
            case "recomputed" if torch.is_grad_enabled():
                y = checkpoint(nn.functional.dropout, y, 0.3, use_reentrant=False)
            case "norm":
                y = self.norm(y)
            case "count" if is_loud:
                self.calls += 1
            case "remember" if is_loud:
                memory.count += 1
                memory.seen.append(y.detach())
            case "write" if is_loud:
                memory.offset += 0.25
            case "penalty" if is_loud:
                PENALTIES.append(y.square().mean())
            case "report" if report:
                report(y.sum().item())
        return y


KINDS = ["plain"] * 3 + ["view", "dropout", "recomputed", "norm"]
KINDS += ["count", "remember", "write", "penalty", "report"]
NORMALIZED = torch.jit.CompilationUnit("def f(x):\n    return x * x.size(0) / x.numel()\n").f


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, grad: -grad)


def through_dlpack(x):
    return torch.from_dlpack(torch.utils.dlpack.to_dlpack(x.detach()))


def through_data(x):
    kept = torch.zeros_like(x)
    kept.data = x
    return x + kept.sum() / 8


CALLS = [
    "{a} = {layer}({b}, memory, is_loud=loud)",
    "{a} = {layer}({a}, memory, is_loud=loud)",
    "{a} = {layer}({a}, memory, **options)",
    "{a}, {b} = {layer}({a}, memory, is_loud=loud, as_pair=True)",
    "{a} = {layer}({a}, memory, as_pair=True)[1]",
    "pair = {layer}({a}, memory, as_pair=True, is_loud=loud)\n{a} = pair[0]",
    "{a} = {other}({layer}({a}, memory, is_loud=loud), memory, is_loud=loud)",
    "{a} = {layer}({a}, memory, memory.count, is_loud=loud)",
    "{a} = {layer}({a}, memory, {other}.calls % 3, is_loud=loud)",
    "{a} = {layer}({a}, memory, len(PENALTIES), is_loud=loud)",
    "{a} = {layer}({a}, memory, len(reports), report=reports.append)",
    "{a} = {layer}({a}, memory, is_loud=loud) if {other}.calls % 2 else {b}",
    "{a} = {b} + {layer}({a}, memory)",
    "{layer}({a}, memory, is_loud=loud)",
]
AT_HOME = [
    "{a} = NORMALIZED({a})",
    "{a} = Reversed.apply({a})",
    "{a} = through_data({a})",
    "{a} = {a} + through_dlpack({b})",
    "{a} = {a} + nn.Parameter({b}.detach())",
    "{a} = nn.functional.dropout({a}, 0.2)",
    "{a} = checkpoint(self.first, {a}, use_reentrant=False)",
    "{a}, {b} = {b}, {a}",
    "{b} = {a}",
    "kept = kept + ({a},)",
    "offset += 0.5",
    "{other}.gain = -{other}.gain",
    "settings.SCALE = 1.5 - settings.SCALE",
]
BLOCKS = [
    "for layer in self.layers:",
    "for layer in self.layers[: self.depth]:",
    "for at, layer in enumerate(reversed(self.layers)):",
    "for at in range(1, self.depth):\n    layer = self.layers[at]",
    "for layer, _ in zip(self.layers, range(self.depth)):",
    "if loud:",
    "if memory.seen:",
    "with torch.enable_grad():",
]


def lines_of(rng, count, is_nested=False, layer=None):
    for _ in range(count):
        a, b = rng.sample("xy", 2) if rng.random() < 0.3 else "xy"
        any_layer, other = (f"self.layers[{rng.randrange(LAYERS)}]" for _ in range(2))
        if not is_nested and rng.random() < 0.4:
            yield from (block := rng.choice(BLOCKS)).splitlines()
            inner = lines_of(rng, rng.randint(1, 2), True, "layer" if block.startswith("for") else None)
            yield from (f"    {line}" for line in inner)
        else:
            line = rng.choice(CALLS if rng.random() < 0.75 else AT_HOME)
            yield from line.format(a=a, b=b, layer=layer or any_layer, other=other).splitlines()


class Model(nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.layers = nn.ModuleList(Layer(rng.choice(KINDS)) for _ in range(LAYERS))
        self.depth = LAYERS
        if rng.random() < 0.3:
            self.layers[-1].linear.weight = self.layers[0].linear.weight

    def first(self, x):
        return self.layers[1].linear(nn.functional.dropout(x, 0.1))


def forward_from(rng, name):
    body = [
        "y, kept, reports, offset, options = x.sin(), (), [], memory.offset, {'is_loud': loud}",
        *lines_of(rng, rng.randint(2, 6)),
        rng.choice(["return x, kept, reports", "return x + y, kept, reports"]),
    ]
    source = "def forward(self, x, memory, loud):\n" + "".join(f"    {line}\n" for line in body)
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    namespace = {**globals(), "settings": __import__(__name__, fromlist=["SCALE"])}
    exec(compile(source, name, "exec"), namespace)
    return namespace["forward"], source


def history_of(model, forward, optimizer, seed):
    """All that a user could see of some steps. The optimizer's calls are not waited for."""
    global SCALE
    rng, seen, SCALE = random.Random(seed), [], 1.0
    torch.manual_seed(seed)
    for step in range(4):
        model.depth, is_loud = rng.randint(2, LAYERS), step > 0 and rng.random() < 0.7
        model.train(rng.random() < 0.8)
        inputs = torch.randn(5, 4, dtype=torch.float64, requires_grad=True)
        memory = Memory(torch.zeros(4, dtype=torch.float64))
        PENALTIES.clear()
        optimizer.zero_grad()
        with torch.set_grad_enabled(is_training := rng.random() < 0.8):
            output, kept, reports = forward(model, inputs * 1, memory, is_loud)
        if is_training:
            sum(each.sin().mean() for each in (output, *kept, *PENALTIES)).backward()
            optimizer.step()
        seen += [output, kept, reports, inputs.grad, list(PENALTIES), SCALE, torch.rand(())]
        seen += [memory.offset, memory.count, [each.clone() for each in memory.seen]]
        seen += [[(each.calls, each.gain) for each in model.layers]]
    PENALTIES.clear()
    SCALE = 1.0
    return [*seen, model.state_dict()]


def check(workers, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    theirs = Model(rng).double()
    forward, source = forward_from(rng, f"<program {seed}>")
    first, last = sorted(rng.choices(range(LAYERS), k=2))
    placement = rng.choice(
        [
            {"layers": workers[0]},
            {"layers.[0-2]": workers[0], "layers.[3-5]": workers[1]},
            {f"layers.[{first}-{last}]": workers[0]},
            {f"layers.{at}": rng.choice(workers) for at in range(LAYERS)},
        ]
    )
    ours = split(copy.deepcopy(theirs), placement).wait()
    optimizer = DistributedOptimizer.create(torch.optim.SGD, [ours], lr=0.1, momentum=0.5).wait()
    local = torch.optim.SGD(theirs.parameters(), lr=0.1, momentum=0.5)
    try:
        same(history_of(ours, forward, optimizer, seed), history_of(theirs, forward, local, seed))
    except Exception as error:
        kinds = [each.kind for each in theirs.layers]
        raise AssertionError(f"seed {seed}: {kinds} {list(placement)}\n{source}") from error
    finally:
        del linecache.cache[f"<program {seed}>"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--first", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("error")
    with aiorpc.spawn(2) as workers:
        for seed in range(options.first, options.first + options.count):
            check(workers, seed)
    print(f"{options.count} programs agree")


if __name__ == "__main__":
    from tests.nn import split_programs  # So that the workers import the layers, as they do in the tests.

    split_programs.main()
