"""Random programs over three workers, each beside the same program in one process.

python -m tests.autograd.programs --count 2000 [--first SEED] [--device sim]
"""

import argparse
import functools
import random

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import aiorpc
from aiorpc import RRef
from tests.autograd.masks import dropout
from tests.devices import standin

SHAPE = (2, 3)
STEPS = 12

same = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)


def mixed(a, b, drop):
    return (a * b).sin() + a


def first_only(a, b, drop):
    return a.tanh()


def identity(a, b, drop):
    return a


def detached(a, b, drop):
    return a.detach() * b.cos()


def constant(a, b, drop):
    return torch.ones(SHAPE, device=a.device)


def viewed(a, b, drop):
    return a.t()[:, :1].expand(SHAPE[::-1]).t()


def in_place(a, b, drop):
    result = a.sin() * 1
    result[0].mul_(b[1].cos())
    return result.add_(b).tanh_()


def dropped(a, b, drop):
    """Zero just where the mask is, which is how the other program learns it."""
    return drop((a + b).sin() + 2).tanh()


def recomputed(a, b, drop):
    return checkpoint(dropped, a, b, drop, use_reentrant=False)


def recomputed_twice(a, b, drop):
    return checkpoint(lambda a, b: recomputed(a, b, drop).sin(), a, b, use_reentrant=False)


def reentered(a, b, drop):
    if not torch.is_grad_enabled() or not (a.requires_grad or b.requires_grad):
        return dropped(a, b, drop)
    return checkpoint(dropped, a, b, drop, use_reentrant=True)


FUNCTIONS = [mixed, mixed, first_only, identity, detached, constant, viewed, in_place]
FUNCTIONS += [dropped, recomputed, recomputed_twice]


class Holder:
    """Not a container, so nothing tells aiorpc where its tensor is."""

    __slots__ = ("inner",)

    def __init__(self, tensor):
        self.inner = {"tensors": (tensor,)}

    def get(self):
        return self.inner["tensors"][0] * 1


def fetched(value):
    value = value.to_here().wait() if isinstance(value, RRef) else value
    return value.get() if isinstance(value, Holder) else value


def apply(function, device, inputs, drop=dropout):
    return function(fetched(inputs["a"]).to(device), fetched(inputs["b"][0]).to(device), drop)


def apply_twice(*task):
    result = apply(*task)
    return {"same": result, "more": [result.cos(), 3]}


def apply_and_share(*task):
    return RRef(apply(*task))


def apply_and_hold(*task):
    return Holder(apply(*task))


def apply_hold_and_share(*task):
    return RRef(Holder(apply(*task)))


def apply_to_own_copy(function, device, inputs):
    """An argument is the handler's to overwrite."""
    inputs["a"].mul_(2).div_(2)
    return apply(function, device, inputs)


async def apply_on(peer, function, device, inputs):
    return (await aiorpc.current().peers[peer].call(apply, function, device, inputs)).sin()


def apply_on_by_ref(peer, function, device, inputs):
    held = {"a": RRef(Holder(inputs["a"] * 1)), "b": (RRef(inputs["b"][0]).by_value(),)}
    return aiorpc.current().peers[peer].call(apply, function, device, held).wait().sin()


class Scale(nn.Module):
    def __init__(self, start, device):
        super().__init__()
        self.weight = nn.Parameter(torch.linspace(start, 2, SHAPE[1]).to(device) + 0.5)
        self.shelf = {}

    def forward(self, *task):
        return self.scale(apply(*task))

    def scale(self, tensor):
        return tensor * self.weight.to(tensor.device)

    def __getstate__(self):
        return super().__getstate__() | {"shelf": {}}

    def store(self, key, is_returned, *task):
        self.shelf[key] = self(*task)
        return self.shelf[key] * 1 if is_returned else None

    def store_as_it_is(self, key, value):
        self.shelf[key] = value

    def stored(self, key):
        return fetched(self.shelf[key]) * 1


def store_on(module, key, value):
    module.call("store_as_it_is", key, value).wait()


def gradient_of(module):
    return module.weight.grad


class Program:
    """Runs each random step twice: `ours` across the workers, and `theirs` here."""

    def __init__(self, workers, seed, devices):
        self.random = rng = random.Random(seed)
        self.workers, self.devices = workers, devices
        # torch allows the reentrant checkpoint only in a pass that fills every `.grad`.
        self.is_reentrant = rng.random() < 0.3
        self.keeps_state = not self.is_reentrant and rng.random() < 0.5
        self.functions = FUNCTIONS + [reentered] * 2 * self.is_reentrant
        generator = torch.Generator().manual_seed(seed)
        data = [torch.randn(SHAPE, generator=generator).to(rng.choice(devices)) for _ in range(4)]
        self.leaves = [(each.clone().requires_grad_(), each.clone().requires_grad_()) for each in data[:3]]
        self.values = [*self.leaves, (data[3], data[3])]
        recipes = [(index, rng.choice(devices)) for index in range(len(workers) + 1)]
        self.modules = [
            (w.remote(Scale, *each), Scale(*each)) for w, each in zip(workers, recipes, strict=False)
        ]
        self.own_module = Scale(*recipes[-1]), Scale(*recipes[-1])
        self.leaves.append(tuple(module.weight for module in self.own_module))

    def pick(self):
        return self.random.choice(self.values[-4:] if self.random.random() < 0.7 else self.values)

    def as_argument(self, value):
        return value.by_value() if isinstance(value, RRef) and self.random.random() < 0.5 else value

    def step(self):
        rng = self.random
        (a, their_a), (b, their_b) = self.pick(), self.pick()
        function, device = rng.choice(self.functions), rng.choice(self.devices)
        worker, peer = rng.sample(self.workers, 2)
        task = function, device, {"a": self.as_argument(a), "b": (self.as_argument(b),)}
        (module, their_module), key = rng.choice(self.modules), len(self.values)

        def task_here():
            return function, device, {"a": fetched(a), "b": (fetched(b),)}

        def finish(tensor):
            return tensor

        match rng.randrange(28 if self.keeps_state else 21):
            case 0:
                ours = apply(*task_here())
            case 1:
                ours = worker.call(apply, *task).wait()
            case 2 | 3:
                ours = worker.remote(apply, *task)
            case 4:
                both = worker.call(apply_twice, *task).wait()
                ours, finish = both["same"] * both["more"][0], lambda y: y * y.cos()
            case 5:
                ours, finish = worker.call(apply_on, peer.name, *task_here()).wait(), torch.sin
            case 6:
                ours, finish = worker.call(apply_on_by_ref, peer.name, *task_here()).wait(), torch.sin
            case 7:
                ours = worker.call(rng.choice([apply_and_share, apply_hold_and_share]), *task).wait()
            case 8:
                ours = RRef(rng.choice([apply, apply_and_hold])(*task_here()))
            case 9:
                ours, finish = worker.with_options(grad=False).call(apply, *task).wait(), torch.detach
            case 10:
                ours, finish = module.remote("forward", *task), their_module.scale
            case 11:
                ours, finish = module.call("forward", *task).wait(), their_module.scale
            case 12:
                ours, finish = worker.remote(Scale.forward, module.by_value(), *task), their_module.scale
            case 13:
                ours, finish = module.to_here().wait()(*task_here()), their_module.scale
            case 14:
                own, finish = self.own_module[0], self.own_module[1].scale
                sent = own if rng.random() < 0.5 else RRef(own).by_value()
                ours = worker.call(Scale.forward, sent, *task).wait()
            case 15:
                ref, finish = RRef(self.own_module[0]), self.own_module[1].scale
                ours = worker.call(
                    lambda ref, *task: ref.call("scale", apply(*task)).wait(), ref, *task
                ).wait()
            case 16:
                ours = worker.remote(apply_and_hold, *task)
            case 17:
                ours = worker.remote(apply_and_hold, *task).call("get").wait()
            case 18:
                ours = worker.call(
                    apply_to_own_copy, function, device, {"a": fetched(a) * 1, "b": task[2]["b"]}
                ).wait()
            case 21 | 22 | 23 as kind:
                module.call("store", key, kind > 21, *task).wait()
                ours = module.remote("stored", key) if kind == 23 else module.call("stored", key).wait()
                finish = their_module.scale
            case 24:
                returned = module.call("store", key, True, *task).wait()
                ours, finish = (returned + module.call("stored", key).wait()) / 2, their_module.scale
            case 25:
                module.call("store_as_it_is", key, worker.remote(apply, *task)).wait()
                ours = module.call("stored", key).wait()
            case 26:
                peer.call(store_on, module, key, worker.remote(apply, *task).by_value()).wait()
                ours = module.remote("stored", key)
            case 27:
                own, finish = self.own_module[0], self.own_module[1].scale
                holder = worker.remote(Scale, 0, device)
                holder.call(lambda it, own, *task: it.store_as_it_is(0, own(*task)), own, *task).wait()
                ours = holder.call("stored", 0).wait()
            case kind:
                ours = self.checkpoint_around(module, peer, kind == 19, *task_here())
                finish = lambda y: their_module.scale(y).sin()  # noqa: E731
        mask = fetched(ours).detach().ne(0).to(device)
        theirs = apply(function, device, {"a": their_a, "b": (their_b,)}, lambda tensor: tensor * mask * 2)
        self.values.append((ours, finish(theirs)))

    def checkpoint_around(self, module, peer, by_ref, function, device, inputs):
        def forward(a, b):
            task = function, device, {"a": a, "b": (b,)}
            if by_ref:
                held = peer.remote(apply_and_hold if holds else apply, *task).by_value()
                return module.remote(lambda it, held: it.scale(fetched(held)), held).to_here().wait().sin()
            return module.call("forward", *task).wait().sin()

        a, b, holds = inputs["a"], inputs["b"][0], self.random.random() < 0.5
        reentrant = self.is_reentrant and (a.requires_grad or b.requires_grad)
        return checkpoint(forward, a, b, use_reentrant=reentrant)

    def roots(self):
        pairs = [(fetched(ours), theirs) for ours, theirs in (self.pick() for _ in range(3))]
        for ours, theirs in pairs:
            same(ours, theirs, check_device=False)
        pairs = [pair for pair in pairs if pair[1].requires_grad]
        factors = [self.random.uniform(-2, 2) for _ in pairs]
        return [
            sum((pair[side] * by).sum().cpu() for pair, by in zip(pairs, factors, strict=True))
            for side in (0, 1)
        ]

    def compare(self, ours, theirs):
        for our, their in zip(ours, theirs, strict=True):
            # A reentrant checkpoint makes zeros of the None that an unused argument gets.
            if self.is_reentrant and (our is None) != (their is None):
                assert not (their if our is None else our).any()
            else:
                same(our, their)

    def penalized(self, roots):
        """Each root, plus a function of its gradients."""
        for side, root in enumerate(roots):
            leaves = [pair[side] for pair in self.leaves]
            slopes = torch.autograd.grad(root, leaves, create_graph=True, allow_unused=True)
            yield root + sum(each.tanh().sum().cpu() for each in slopes if each is not None)

    def check_pass(self, retain_graph):
        ours, theirs = self.roots()
        if not isinstance(theirs, torch.Tensor):
            return
        if not self.is_reentrant and self.random.random() < 0.3:
            ours, theirs = self.penalized([ours, theirs])
        our_leaves, their_leaves = zip(*self.leaves, strict=True)
        if not self.is_reentrant:
            options = {"retain_graph": True, "allow_unused": True}
            expected = torch.autograd.grad(theirs, their_leaves, **options)
            self.compare(aiorpc.grad(ours, our_leaves, **options).wait(), expected)
            self.compare(torch.autograd.grad(ours, our_leaves, **options), expected)
            with aiorpc.autograd.context() as context:
                aiorpc.backward(ours, retain_graph=True).wait()
                self.compare([context.gradients().get(leaf) for leaf in our_leaves], expected)
        if self.random.random() < 0.5:
            aiorpc.backward(ours, retain_graph=retain_graph).wait()
        else:
            ours.backward(retain_graph=retain_graph)
        theirs.backward(retain_graph=retain_graph)
        self.compare([leaf.grad for leaf in our_leaves], [leaf.grad for leaf in their_leaves])
        self.compare(
            [ref.call(gradient_of).wait() for ref, _ in self.modules],
            [None if each.weight.grad is None else each.weight.grad.cpu() for _, each in self.modules],
        )


def check(workers, seed, devices):
    program = Program(workers, seed, devices)
    for _ in range(STEPS):
        program.step()
    program.check_pass(retain_graph=True)
    program.check_pass(retain_graph=False)
    for module, _ in program.modules:
        module.call(lambda it: it.shelf.clear()).wait()  # Refs on each other's shelves would be a cycle.


def check_all(workers, seeds, devices=("cpu",)):
    for seed in seeds:
        try:
            check(list(workers), seed, list(devices))
        except Exception as error:
            raise AssertionError(f"the program with seed {seed} failed") from error


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--device", help="a device type to use beside the CPU, such as sim or cuda")
    options = parser.parse_args()
    torch.set_num_threads(1)
    service, devices, failed = None, ["cpu"], []
    if options.device == "sim":
        service = "tests.devices.with_standin:service"
        standin.load()
    if options.device:
        devices += [f"{options.device}:{index}" for index in range(torch.accelerator.device_count())]
    with aiorpc.spawn(3, service) as workers:
        for seed in range(options.first, options.first + options.count):
            try:
                check(list(workers), seed, devices)
            except Exception as error:
                failed.append(seed)
                print(f"seed {seed}: {type(error).__name__}: {error}", flush=True)
    print(f"{options.count - len(failed)} of {options.count} programs agree with one process")
    return bool(failed)


if __name__ == "__main__":
    from tests.autograd import programs  # So that the workers import its functions, as in the tests.

    raise SystemExit(programs.main())
