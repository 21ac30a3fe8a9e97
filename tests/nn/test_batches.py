"""`Pipeline` and `DataParallel` split and join batches in one way."""

import collections
import functools

import numpy as np
import pytest
import torch
from torch import nn

import aiorpc
from aiorpc.nn import DataParallel, Pipeline, RemoteModule, batches
from tests.containers import CONTAINERS, Careless, Hiding, rows_of
from tests.nn.models import batch

same = torch.testing.assert_close
GLOBAL_MASK = torch.ones(4)


class Rewraps(nn.Linear):
    def forward(self, container, kind):
        return CONTAINERS[kind](super().forward(rows_of(container)))


async def both_models(workers, module):
    pipeline = Pipeline([await RemoteModule.create(workers[0], module)], microbatches=2)
    return pipeline, await DataParallel.create(workers[:2], module)


async def test_every_kind_of_container_goes_in_and_comes_out(workers):
    local = Rewraps(4, 2)
    for model in await both_models(workers, local):
        for kind, wrap in CONTAINERS.items():
            x = batch(0, 5).requires_grad_()
            given = wrap(x)
            output, expected = await model(given, kind), local(given, kind)
            assert type(output) is type(expected) and rows_of(given) is x
            same(rows_of(output), rows_of(expected))
            gradient = await aiorpc.grad(rows_of(output).square().sum(), x)
            same(gradient, torch.autograd.grad(rows_of(expected).square().sum(), x))


def test_the_containers_of_transformers_are_split_and_joined_and_its_cache_is_refused():
    from transformers import BatchEncoding, DynamicCache
    from transformers.modeling_outputs import CausalLMOutput

    ids, cache = torch.arange(12).view(4, 3), DynamicCache()
    parts = batches.split(BatchEncoding({"input_ids": ids}), 2, 0)
    same([part.input_ids for part in parts], [ids[:2], ids[2:]])
    joined = batches.join([CausalLMOutput(logits=part.input_ids) for part in parts], 0)
    same([joined.logits, joined["logits"], joined[0]], [ids] * 3)
    assert joined.loss is None
    cache.update(torch.ones(4, 2, 3, 5), torch.ones(4, 2, 3, 5), 0)
    with pytest.raises(TypeError, match="cannot split a DynamicCache"):
        batches.split((ids, cache), 2, 0)


def attributed(rows):
    mapping = collections.UserDict()
    mapping.mask = rows
    return mapping


@pytest.mark.parametrize(
    ("hidden", "name"),
    [
        (Hiding(torch.ones(4)), "Hiding"),
        ({"deep": (Hiding([Hiding(np.ones((8, 3)))]),)}, "Hiding"),
        (Hiding(torch.tensor([0, 2, 3, 7, 9])), "Hiding"),
        (Hiding([3, 1, 4, 1]), "Hiding"),
        (Careless(torch.ones(4)), "Careless"),
        (attributed(torch.ones(4)), "UserDict"),
        (functools.partial(torch.mul, torch.ones(4)), "partial"),
        ((lambda mask: lambda: mask)(torch.ones(4)), "function"),
        (nn.utils.rnn.PackedSequence(torch.ones(4), torch.ones(4, dtype=torch.int64)), "PackedSequence"),
        ([3, 1, 4, 1], "list of 4 values"),
        (("a", "b", "c", "d"), "tuple of 4 values"),
        (np.ones(4), "ndarray"),
        (lambda: GLOBAL_MASK, "function"),
    ],
)
def test_what_may_hide_rows_is_refused_by_name(hidden, name):
    with pytest.raises(TypeError, match=name):
        batches.split((torch.ones(4), hidden), 2, 0)
    assert batches.split((torch.ones(4), hidden), 1, 0)[0][1] is hidden


def test_a_ref_by_value_is_refused():
    with pytest.raises(TypeError, match=r"by_value\(\)"):
        batches.split((torch.ones(4), aiorpc.RRef(torch.ones(4)).by_value()), 2, 0)


@pytest.mark.parametrize(
    "whole", [Hiding(torch.ones(3)), Hiding("text"), nn.Linear(4, 4), (1, 2, 3, 4), [1, 2], torch.relu]
)
def test_what_has_no_rows_goes_to_every_part(whole):
    assert [part[1] is whole for part in batches.split((torch.ones(4), whole), 2, 0)] == [True, True]


def test_sparse_and_jagged_tensors_are_split_and_joined():
    dense, rows = batch(0, 5), [torch.full((length,), float(length)) for length in range(1, 6)]
    value = (
        dense,
        dense,
        dense.t().contiguous().t(),
        dense.to_sparse(),
        torch.nested.nested_tensor(rows, layout=torch.jagged),
    )
    parts = batches.split(value, 2, 0)
    assert [[each.shape[0] for each in part] for part in parts] == [[3] * 5, [2] * 5]
    assert parts[0][0] is parts[0][1]
    joined = batches.join(parts, 0)
    same(joined[:4], value[:4])
    same(joined[4].unbind(), rows)


def test_a_container_may_hold_itself():
    cyclic = {"rows": torch.ones(2)}
    cyclic["itself"] = cyclic
    assert batches.map_tensors(torch.neg, cyclic)["rows"].tolist() == [-1, -1]


def test_outputs_that_cannot_be_joined_are_refused():
    with pytest.raises(TypeError, match="cannot gather a Careless"):
        batches.join([Careless(torch.ones(2))] * 2, 0)
    with pytest.raises(ValueError, match="different keys"):
        batches.join([{"a": torch.ones(1)}, {"b": torch.ones(1)}], 0, as_lists=True)
