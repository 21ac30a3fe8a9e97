"""Neighbouring placed modules share a round trip wherever the forward could not tell, and nowhere else."""

import contextlib
import os
import signal
import sys
import threading
import time

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from aiorpc.nn import split
from aiorpc.nn.splitting.part import Part
from tests.nn import split_programs
from tests.nn.models import assert_trains_alike, batch, stack, twins
from tests.nn.test_pipeline import traffic
from tests.support import needs_use_counts


@pytest.fixture
def trips(monkeypatch):
    """For each request, how many modules it asked for."""
    sizes, run = [], Part.run

    def counted(part, steps, *args, **kwargs):
        sizes.append(len(steps))
        return run(part, steps, *args, **kwargs)

    monkeypatch.setattr(Part, "run", counted)
    return sizes


def test_neighbours_cost_one_trip_from_the_first_forward_on(plain_workers, trips):
    ours, _ = twins(stack(6), {"[0-3]": plain_workers[0], "[45]": plain_workers[1]})
    ours(batch(0))
    assert trips == [4, 2]


class Forwards(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.layers, self.name, self.depth = stack(), name, 3

    def forward(self, x):
        return getattr(self, self.name)(x)

    def nested(self, x):
        a, b, c, _ = self.layers
        return c(b(a(x))).relu()

    def named(self, x):
        first = self.layers[0](x)
        second = self.layers[1](first)
        return self.layers[2](second)

    def counted(self, x):
        for at in range(len(self.layers)):
            if at != 1 and self.training:
                x = self.layers[at](x)
        return x

    def sliced(self, x):
        for _, layer in enumerate(self.layers[: self.depth]):
            x = layer(x)
        return x

    def skipping(self, x):
        early = self.layers[1](self.layers[0](x))
        return self.layers[3](self.layers[2](early)) + early

    def collecting(self, x):
        every = []
        for layer in self.layers:
            x = layer(x)
            every.append(x)
        return sum(every)

    def guarded(self, x):
        try:
            x = self.layers[0](x)
            x = self.layers[1](x)
        except ValueError:
            return x
        return x

    def computed(self, x):
        for layer in self.layers[:2]:
            x = layer(x if self.coin else x)  # noqa: RUF034
        return x

    @property
    def coin(self):
        return bool(torch.rand(()) < 0.5)


@pytest.mark.parametrize(
    ("name", "expected"),
    {
        "nested": [3],
        "named": [3],
        "counted": [3],
        "sliced": [3],
        "skipping": [2, 2],
        "collecting": [1] * 4,
        "guarded": [1, 1],
        "computed": [1, 1],
    }.items(),
)
def test_calls_travel_together_only_if_nothing_looks_in_between(plain_workers, trips, name, expected):
    assert_trains_alike(*twins(Forwards(name), {"layers": plain_workers[0]}), rounds=1)
    if sys.version_info < (3, 11) and name in (
        "nested",
        "skipping",
    ):  # It cannot tell one line's calls apart.
        expected = [1] * sum(expected)
    assert trips == expected


def test_a_forward_whose_file_has_changed_is_not_read(plain_workers, trips, tmp_path):
    (file := tmp_path / "edited.py").write_text("def forward(m, x):\n    return m[1](m[0](x))\n")
    exec(compile("def forward(m, x):\n    return m[2](m[0](x))\n", file, "exec"), script := {})
    assert_close(*(script["forward"](each, batch(0)) for each in twins(stack(), {"": plain_workers[0]})))
    assert trips == [1, 1]


class Alarm(nn.Module):
    has_rung = False

    def forward(self, x, has_heard=False):
        if x.max() > 50:
            self.has_rung = True
        return x + 1 + 10 * has_heard


class Alarmed(nn.Sequential):
    def forward(self, x):
        for layer in self:
            x = layer(x, self[1].has_rung)
        return x


def test_a_module_that_begins_to_change_itself_is_seen_at_once(plain_workers, trips):
    ours, theirs = twins(Alarmed(Alarm(), Alarm(), Alarm(), Alarm()), {"*": plain_workers[0]})
    for value in (1.0, 100.0, 1.0, 1.0):
        trips.clear()
        assert_close(ours(torch.tensor(value)), theirs(torch.tensor(value)))
    assert trips == [4]


class Noting(nn.Linear):
    def forward(self, x):
        self.last = [(y := super().forward(x)).sum().item()]
        return y


def test_modules_that_change_themselves_are_sent_a_bounded_number_of_times(plain_workers, trips):
    ours, theirs = twins(nn.Sequential(*[Noting(4, 4) for _ in range(20)]), {"*": plain_workers[0]})
    assert_trains_alike(ours, theirs, rounds=2)
    assert sum(trips) < 3 * 20
    assert [each.last for each in ours] == [each.last for each in theirs]


class Slow(nn.Module):
    calls = 0

    def forward(self, x, seconds=0.0):
        self.calls += 1
        time.sleep(seconds)
        return x + self.calls


def test_an_interrupt_leaves_both_sides_as_they_were(plain_workers):
    model = split(nn.Sequential(Slow(), Slow()), {"*": plain_workers[0]}).wait()
    model(torch.zeros(()))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            model[0](torch.zeros(()), seconds=0.8)
            time.sleep(30)
    finally:
        signal.signal(signal.SIGINT, previous)
    calls = model[0].calls
    assert type(result := model[0](torch.zeros(()))) is torch.Tensor
    assert result == model[0].calls == calls + 1


def test_threads_lose_no_change(plain_workers):
    model = split(nn.Sequential(Slow(), Slow()), {"*": plain_workers[0]}).wait()
    threads = [threading.Thread(target=lambda: [model(torch.ones(1)) for _ in range(10)]) for _ in range(3)]
    [each.start() for each in threads], [each.join() for each in threads]
    assert [each.calls for each in model] == [30, 30]


def test_random_models_agree_with_one_process(plain_workers):
    for seed in range(20):
        split_programs.check(plain_workers[:2], seed)


class Logging(nn.Module):
    calls = 0

    def forward(self, x, log):
        self.calls += 1
        log.append(torch.rand(()))
        if x > 1:
            raise ValueError("too large")
        return x + 1


class Catching(nn.Sequential):
    def forward(self, x, log, catches):
        if not catches:
            return self[2](self[1](self[0](x, log), log), log)
        with contextlib.suppress(ValueError):
            for layer in self:
                x = layer(x, log)
        return x


def test_what_changed_before_an_error_stays_changed(plain_workers):
    found = []
    for model in twins(Catching(Logging(), Logging(), Logging()), {"*": plain_workers[0]}):
        torch.manual_seed(0)
        with pytest.raises(ValueError, match="too large"):
            model(1, log := [], catches=False)
        found.append([model(0, log, catches=True), log, [each.calls for each in model], torch.rand(())])
    assert_close(*found)


class Growing(nn.Sequential):
    def forward(self, x):
        kept = [x]
        for at in range(len(kept)):
            kept.append(x)
            x = self[at](x)
        return x


def test_a_loop_is_not_taken_to_be_longer_than_it_is(plain_workers):
    assert_trains_alike(*twins(Growing(*stack()), {"*": plain_workers[0]}), rounds=1)


class Remembering(nn.Module):
    def forward(self, x):
        self.last = x + 1
        return self.last


class Doubling(nn.Module):
    def forward(self, x):
        return x.mul_(2)


class Replacing(nn.Module):
    def forward(self, x):
        x.data = x.data * 2
        return x


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@needs_use_counts
def test_large_activations_go_from_worker_to_worker(plain_workers, mode):
    placement = {str(at): worker for at, worker in enumerate(plain_workers)}
    (ours, theirs), x = twins(stack(3), placement), batch(0, 1 << 16)
    with mode():
        before = sum(map(traffic, plain_workers))
        assert_close(ours(x), theirs(x))
    assert 2 * x.nbytes < sum(map(traffic, plain_workers)) - before < 2.1 * x.nbytes


@pytest.mark.parametrize("first", [Remembering, nn.Tanh, nn.Identity])
@pytest.mark.parametrize("second", [Remembering, Doubling, Replacing, nn.Identity])
def test_an_activation_that_is_passed_on_is_as_in_one_process(plain_workers, first, second):
    ours, theirs = twins(nn.Sequential(first(), second()), {"0": plain_workers[0], "1": plain_workers[1]})
    with torch.no_grad():
        found, expected = ([model(x), x] for model in (ours, theirs) for x in [batch(0, 1 << 16)])
        assert type(found[0]) is torch.Tensor
        assert_close(found, expected)
        for our, their in zip(ours, theirs, strict=True):
            if isinstance(their, Remembering):
                assert_close(our.last.clone(), their.last)
