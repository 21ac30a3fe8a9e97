"""`split` with a list of workers."""

import copy
import resource

import pytest
import torch
from torch import nn

import aiorpc
from aiorpc.nn import placement, split
from aiorpc.nn.splitting.balancing import balance
from aiorpc.nn.splitting.memory import Room, room_on
from tests.nn.models import assert_trains_alike, stack

MIB = 1 << 20


class Language(nn.Module):
    """Its children are not made in the order of their use."""

    def __init__(self, words=512, depth=8):
        super().__init__()
        self.head, self.embed = nn.Linear(512, words, bias=False), nn.Embedding(words, 512)
        self.layers = nn.ModuleList(nn.Linear(512, 512, bias=False) for _ in range(depth))  # Of 1 MiB.

    def forward(self, ids):
        h = self.embed(ids)
        for layer in self.layers:
            h = layer(h)
        return self.head(h)


def counts(model, *mebibytes):
    rooms = [Room(str(at), int(each * MIB), 1 << 60) for at, each in enumerate(mebibytes)]
    chosen = balance(model, rooms)
    assert list(chosen.values()) == sorted(chosen.values())
    return [
        sum(at == worker and "layers" in path for path, at in chosen.items()) for worker in range(len(rooms))
    ]


def test_the_head_counts_and_the_embedding_does_not():
    assert counts(Language(words=2048), 1000, 1000) == [6, 2]


def test_a_worker_with_little_memory_gets_less():
    assert counts(Language(), 16, 1000) == [2, 6]
    assert counts(Language().requires_grad_(False), 16, 1000)[0] >= 4


def test_a_model_that_cannot_be_trained_there_is_placed_for_inference():
    assert sum(counts(Language(), 6, 6)) == 8


def test_a_model_that_does_not_fit_raises_with_the_figures():
    with pytest.raises(MemoryError, match=r"weights take 10 MiB.*have 4 MiB, 5 MiB free"):
        counts(Language(), 4, 5)


def test_workers_on_one_host_share_its_memory():
    with pytest.raises(MemoryError, match="4 MiB, 4 MiB"):
        balance(Language(), [Room("host", 8 * MIB, 1 << 60)] * 2)


def test_no_split_modules_stay_whole():
    class Block(nn.Sequential):
        pass

    model, rooms = nn.Sequential(Block(*stack(6)), nn.Linear(4, 4)), [Room("", 1 << 40, 1 << 40)] * 2
    assert "0.5" in balance(model, rooms)
    model._no_split_modules = ["Block"]
    assert balance(model, rooms) == {"0": 0, "1": 1}


def limit_memory(more):
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()  # noqa: SIM115
    resource.setrlimit(resource.RLIMIT_AS, (used + more, resource.RLIM_INFINITY))


def test_a_workers_own_limit_counts():
    with aiorpc.spawn(1) as (worker,):
        worker.call(limit_memory, 300 * MIB).wait()
        assert 100 * MIB < Room(*worker.call(room_on, None).wait()).own <= 310 * MIB


def test_the_placement_can_be_seen_and_given_back(plain_workers):
    local = stack(6)
    model = split(
        copy.deepcopy(local), [plain_workers[0], (plain_workers[1], "cpu"), plain_workers[2]]
    ).wait()
    assert placement(model) == {str(at): plain_workers[at // 2] for at in range(6)}
    assert f"(2): [on {plain_workers[1].name}, cpu] Sequential(" in repr(model)
    assert placement(split(stack(6), placement(model)).wait()) == placement(model)
    assert placement(local) == placement(copy.deepcopy(model)) == {}
    assert_trains_alike(model, local)


def test_a_single_layer_is_placed_whole(plain_workers):
    model = split(nn.Linear(4, 4), plain_workers).wait()
    assert list(placement(model)) == [""] and model(torch.ones(4)).shape == (4,)


@pytest.mark.parametrize(("workers", "error"), [([], ValueError), (["worker0"], TypeError), (3, TypeError)])
def test_bad_workers_are_refused(workers, error):
    with pytest.raises(error):
        split(stack(), workers)
