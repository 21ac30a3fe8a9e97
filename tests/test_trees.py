"""One definition of a container, for every feature that looks inside a value."""

import asyncio
import collections
import collections.abc
import copy
import dataclasses
import enum
import gc
import shelve
import weakref

import pytest
import torch

import aiorpc
from aiorpc import trees
from aiorpc.nn import RemoteModule
from aiorpc.optim import GradScaler
from tests.containers import CONTAINERS, Hiding, Registered, rows_of

ROWS = torch.ones(2)
each_container = pytest.mark.parametrize("wrap", CONTAINERS.values(), ids=CONTAINERS)


@each_container
def test_a_container_is_copied_with_its_type_and_the_original_stays(wrap):
    given = wrap(ROWS)
    assert [each is ROWS for each in trees.leaves(given, torch.Tensor)] == [True]
    result = trees.replace(given, torch.neg, torch.Tensor)
    assert type(result) is type(given) and rows_of(given) is ROWS
    assert rows_of(result).tolist() == [-1, -1]
    assert trees.replace(given, lambda leaf: leaf) is given
    assert trees.fingerprint(given) == trees.fingerprint(wrap(ROWS.clone())) != trees.fingerprint(result)


def test_leaves_come_depth_first_and_once_each():
    first, second, third = Hiding(1), torch.ones(1), torch.ones(2)
    value = [{"a": (first, 1, "text"), "b": second}, second, None, [third]]
    assert list(map(id, trees.leaves(value))) == [id(first), id(second), id(third)]
    visited = []
    trees.replace(value, visited.append, torch.Tensor)
    assert list(map(id, visited)) == [id(second), id(third)]


def test_only_the_way_to_a_replaced_leaf_is_copied_and_what_was_shared_still_is():
    shared, untouched = [ROWS], [Hiding(ROWS)]
    result = trees.replace((shared, shared, ROWS, untouched), torch.neg, torch.Tensor)
    assert result[0] is result[1] is not shared and result[0][0] is result[2] is not ROWS
    assert result[3] is untouched


def test_all_containers_can_be_copied():
    given = ({"counts": [1]}, Hiding(1))
    result = trees.replace(given, lambda leaf: leaf, copy_all=True)
    given[0]["counts"].append(2)
    assert result == ({"counts": [1]}, given[1])


def test_a_cycle_leads_to_the_copy():
    inner = {"rows": ROWS}
    outer = inner["outer"] = (inner, Registered([inner]))
    result = trees.replace(outer, torch.neg, torch.Tensor)
    assert result[0]["outer"] is result and result[1].rows[0] is result[0]
    assert result[0]["rows"].tolist() == [-1, -1] and inner["rows"] is ROWS


def test_deep_and_much_shared_values_cost_their_size():
    value = [ROWS]
    for _ in range(5000):
        value = [value, value]
    assert trees.leaves(trees.replace(value, torch.neg))[0].tolist() == [-1, -1]


def test_torchs_own_tuples_keep_their_fields():
    assert trees.replace(torch.arange(3.0).topk(1), torch.neg).values.tolist() == [-2]


def test_modules_enums_and_mappings_that_load_on_demand_are_leaves(tmp_path):
    loaded = []

    class Images(collections.abc.Mapping):
        def __getitem__(self, key):
            loaded.append(key)
            return torch.ones(1)

        def __iter__(self):
            return iter(range(100))

        def __len__(self):
            return 100

    @dataclasses.dataclass(eq=False)
    class Layer(torch.nn.Module):
        scale: torch.Tensor

    with shelve.open(str(tmp_path / "shelf")) as closed:
        closed["rows"] = [1]
    for leaf in Images(), Layer(ROWS), enum.Enum("Shape", {"ROUND": (1, 2)}, type=tuple).ROUND, closed, {1}:
        assert trees.children(leaf) is None
    assert len(loaded) <= 1


def test_replacing_leaves_no_garbage_that_holds_a_tensor():
    gc.disable()
    try:
        old = torch.ones(1)
        result = trees.replace({"a": [(old,)]}, torch.neg)
        watched = weakref.ref(old), weakref.ref(result["a"][0][0])
        del old, result
        assert [each() for each in watched] == [None, None]
    finally:
        gc.enable()


# The features agree. tests/nn/test_batches.py has the same for `Pipeline` and `DataParallel`.


def produce(kind, x):
    return CONTAINERS[kind](x.square())


def consume(ref, factor):
    return rows_of(ref.local_value()).sum() * factor


async def test_two_consumers_of_a_container_behind_a_ref_both_send_gradients(workers):
    for kind in CONTAINERS:
        x = torch.tensor([1.0, 2.0], requires_grad=True)
        ref = workers[0].remote(produce, kind, x)
        await aiorpc.backward(await workers[0].call(consume, ref, 1) + await workers[0].call(consume, ref, 2))
        assert x.grad.tolist() == [6, 12], kind


@each_container
def test_a_scaler_scales_the_tensors_in_a_container(wrap):
    assert rows_of(GradScaler(init_scale=4).scale(wrap(ROWS))).tolist() == [4, 4]


async def test_a_factory_refuses_a_leaf_in_any_container(workers):
    for wrap in CONTAINERS.values():
        with pytest.raises(TypeError, match="no gradient would reach it"):
            await RemoteModule.create(
                workers[0], torch.nn.Identity, args=[wrap(torch.ones(1).requires_grad_())]
            )


class Rewraps(torch.nn.Linear):
    def forward(self, container, kind):
        return CONTAINERS[kind](super().forward(rows_of(container)))


async def test_a_placed_module_takes_and_returns_any_container(workers):
    local = torch.nn.ModuleDict({"layer": Rewraps(2, 2)})
    model = await aiorpc.nn.split(copy.deepcopy(local), {"layer": workers[0]})
    for kind, wrap in CONTAINERS.items():
        x = torch.ones(2, requires_grad=True)
        output, expected = (
            await asyncio.to_thread(model["layer"], wrap(x), kind),
            local["layer"](wrap(x), kind),
        )
        assert type(output) is type(expected)
        gradient = await aiorpc.grad(rows_of(output).square().sum(), x)
        torch.testing.assert_close(gradient, torch.autograd.grad(rows_of(expected).square().sum(), x))
