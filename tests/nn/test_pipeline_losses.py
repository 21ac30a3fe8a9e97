"""A pipeline's loss is the whole batch's, or it is refused before a gradient is added."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from tests.nn.models import assert_same_gradients, layer
from tests.nn.test_pipeline import pipeline_of

INPUTS = torch.randn(11, 5, 4, generator=torch.Generator().manual_seed(0))
CLASSES = torch.arange(55).reshape(11, 5) % 4
LENGTHS = {
    "uneven": [1, 1, 2, 5, 5, 5, 3, 1, 4, 2, 5],
    "first is padding": [0, 0, 0, 5, 5, 5, 3, 1, 4, 2, 5],
    "second is padding": [1, 2, 3, 0, 0, 0, 3, 1, 4, 2, 5],
    "full": [5] * 11,
}


def labels(kind="uneven"):
    return CLASSES.masked_fill(torch.arange(5) >= torch.tensor(LENGTHS[kind])[:, None], -100)


def entropy(output, target, **options):
    return F.cross_entropy(output.transpose(1, 2), target, **options)


def each(output, target):
    return entropy(output, target, reduction="none")


class Fused(torch.autograd.Function):
    """A kernel whose graph says nothing."""

    @staticmethod
    def forward(ctx, output, target):
        with torch.enable_grad():
            loss = entropy(leaf := output.detach().requires_grad_(), target)
        (ctx.grad,) = torch.autograd.grad(loss, leaf)
        return loss.detach()

    @staticmethod
    def backward(ctx, grad):
        return ctx.grad * grad, None


def fused(output, target):
    return Fused.apply(output, target)


def contrastive(output, _target):
    rows = output.flatten(1)
    return F.cross_entropy(rows @ rows.flip(1).T, torch.arange(len(rows)))


EVERYWHERE = {
    "padded": entropy,
    "flattened": lambda output, target: F.cross_entropy(output.flatten(0, 1), target.flatten()),
    "weighted": lambda *pair: entropy(*pair, weight=torch.tensor([1, 5, 0.2, 2]), label_smoothing=0.1),
    "scaled": lambda *pair: entropy(*pair) * 1024 / 3,
    "sum": lambda *pair: entropy(*pair, reduction="sum"),
    "by a count": lambda output, target: each(output, target).sum() / (target >= 0).sum(),
    "selected": lambda output, target: each(output, target)[target >= 0].mean(),
    "by rows": lambda output, target: each(output, target).sum() / len(target),
    "divided first": lambda output, target: (each(output, target) / (target >= 0).sum()).sum(),
    "rows first": lambda output, _: output.square().mean(0).mean(),
    "guarded": lambda output, target: entropy(output, target) if (target >= 0).any() else output.sum() * 0,
    "guarded by 0": lambda output, target: (
        entropy(output, target) if (target >= 0).any() else torch.zeros(())
    ),
    "two means": lambda output, _: output.square().mean() - 0.1 * output.flatten(1).norm(dim=1).mean(),
    "stacked": lambda output, target: torch.stack([entropy(output, target), entropy(-output, target)]).mean(),
}
ONLY_IN_LOSS_FN = {
    "by a constant": lambda *pair: entropy(*pair, reduction="sum") / 7,
    "by a constant tensor": lambda *pair: entropy(*pair, reduction="sum") / torch.tensor(7),
    "times rows": lambda output, _: output.square().mean() * len(output),
    "normalized weights": lambda output, target: (output.sum(2) * (w := (target + 101.0)) / w.mean()).mean(),
    "fused": fused,
}
REFUSED = {
    "root": lambda output, _: output.square().mean().sqrt(),
    "largest": lambda output, _: output.max(),
    "ratio": lambda output, _: output.square().sum() / output.abs().sum(),
    "statistic": lambda output, _: output.mean(0).square().mean(),
    "tokens and rows": lambda output, target: entropy(output, target) + output.square().mean(),
    "sum and mean": lambda output, _: output.abs().sum() + output.square().mean(),
    "contrastive": contrastive,
    "similarities": lambda output, _: F.cosine_similarity(output[:, None, 0], output[None, :, 1], 2).mean(),
    "distances": lambda output, _: torch.cdist(output[:, 0], output[:, 1]).mean(),
    "with a variance": lambda output, _: output.square().mean() + output.var(0).sum(),
    "hardest": lambda output, _: output.square().mean((1, 2)).topk(2).values.mean(),
}


class First(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = layer(0)

    def forward(self, inputs, target):
        return self.layer(inputs), target


class Last(nn.Module):
    def __init__(self, loss_fn):
        super().__init__()
        self.layer, self.loss_fn = layer(1), loss_fn

    def forward(self, inputs, target):
        return self.loss_fn(self.layer(inputs), target)


async def trainer(workers, loss_fn, place):
    """Returns a step of the pipeline, the loss in one process, and a comparison of their gradients."""
    local = [layer(0), layer(1)] if place == "loss_fn" else [First(), Last(loss_fn)]
    pipeline = await pipeline_of(workers, local, 4)

    async def compare():
        for pair in zip(pipeline.stages, local, strict=True):
            await assert_same_gradients(*pair)

    if place == "loss_fn":
        return (
            lambda target: pipeline.forward_backward(INPUTS, target=target, loss_fn=loss_fn),
            lambda target: loss_fn(local[1](local[0](INPUTS)), target),
            compare,
        )
    return (
        lambda target: pipeline.forward_backward(INPUTS, target),
        lambda target: local[1](*local[0](INPUTS, target)),
        compare,
    )


def relative_to_one(loss_fn, scale):
    return lambda *pair: loss_fn(*pair) * scale


@pytest.mark.parametrize(
    ("name", "place"),
    [
        *((name, "loss_fn") for name in EVERYWHERE | ONLY_IN_LOSS_FN),
        *((name, "stage") for name in EVERYWHERE),
    ],
)
async def test_the_loss_is_the_whole_batchs(workers, name, place):
    loss_fn = relative_to_one((EVERYWHERE | ONLY_IN_LOSS_FN)[name], 1e-4 if name == "scaled" else 0.03)
    step, in_one_process, compare = await trainer(workers, loss_fn, place)
    # The first batch shows nothing of how the loss counts.
    for kind in "full", "uneven", "second is padding", "first is padding":
        if "padding" not in kind or name != "fused":
            (expected := in_one_process(labels(kind))).backward()
            assert_close(
                await step(labels(kind)), expected.detach(), msg=lambda text, at=kind: f"{at}: {text}"
            )
    await compare()


@pytest.mark.parametrize(
    ("name", "place"),
    [
        *((name, place) for name in REFUSED for place in ("loss_fn", "stage")),
        *((name, "stage") for name in ("by a constant", "times rows", "fused", "normalized weights")),
    ],
)
async def test_any_other_loss_is_refused_and_adds_nothing(workers, name, place):
    step, _, compare = await trainer(workers, (REFUSED | ONLY_IN_LOSS_FN)[name], place)
    with pytest.raises(ValueError, match="microbatches"):
        await step(labels())
    await compare()


async def test_a_count_that_is_clamped_is_measured(workers):
    def clamped(output, target):
        return each(output, target).sum() / (target >= 0).sum().clamp(min=1)

    step, in_one_process, compare = await trainer(workers, clamped, "loss_fn")
    for kind in LENGTHS:
        (expected := in_one_process(labels(kind))).backward()
        assert_close(await step(labels(kind)), expected.detach())
    await compare()


async def test_a_batch_of_padding_alone_gives_what_torch_does(workers):
    step, in_one_process, compare = await trainer(workers, entropy, "loss_fn")
    in_one_process(nothing := torch.full_like(CLASSES, -100)).backward()
    assert (await step(nothing)).isnan()
    await compare()
