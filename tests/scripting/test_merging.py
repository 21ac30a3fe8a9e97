"""Changes at home and on a worker give what one process would, or an error that spoils nothing."""

import asyncio
import contextlib

import pytest
import torch

import aiorpc
from tests.scripting.conftest import Notebook
from tests.support import TOKEN, stat_reaches

IMPORTS = "import collections, dataclasses, functools, random, types, torch, numpy as np"
LINEAR = "x = torch.nn.Linear(2, 1); torch.nn.init.ones_(x.weight); torch.nn.init.ones_(x.bias)"
OF_LINEAR = "x.weight.tolist(), x.bias.tolist(), x.weight.requires_grad, x.training"

# The setup, what the worker does, what is done at home, and what is compared.
MERGED = {
    "dict": ("x = {'n': 0, 'a': 1}", "x['n'] += 1", "x['a'] += 1", "x"),
    "new and deleted entries": ("x = {0: 0}", "x[len(x) + 9] = 0", "x.pop(0, 0); x['a'] = 1", "x"),
    "nested": ("x = {'n': 0, 'a': [1]}", "x['n'] += 1", "x['a'] = [x['a'][0] + 1]", "x"),
    "large dict": ("x = dict.fromkeys(range(600), 0)", "x[1] += 1", "x[2] += 1", "x"),
    "records": ("x = [{'n': 0} for _ in range(600)]", "x[1]['n'] += 1", "x[2]['n'] += 1", "x"),
    "growing": ("x = [{'n': 0} for _ in range(511)]", "x[1]['n'] += 1", "x.append({'n': 0})", "x"),
    "list": ("x = [0, 0]", "x[0] += 1", "x[1] += 2", "x"),
    "appended": ("x = []", "x.append('there')", "x.append('here')", "x"),
    "deque": ("x = collections.deque([0], 4)", "x.append(1)", "x.append(2)", "list(x)"),
    "set": ("x = {0}", "x.add(max(x, key=abs) + 1)", "x.discard(0); x.add(-1)", "sorted(x)"),
    "defaultdict": ("x = collections.defaultdict(list)", "x[0].append(0)", "x[1].append(1)", "dict(x)"),
    "counter": ("x = collections.Counter()", "x[0] += 1", "x[1] += 1", "dict(x)"),
    "namespace": ("x = types.SimpleNamespace(n=0, a=0)", "x.n += 1", "x.a += 2", "vars(x)"),
    "slots": ("class S: __slots__ = 'n', 'a'\nx = S(); x.n = x.a = 0", "x.n += 1", "x.a += 2", "x.n, x.a"),
    "cycle": ("class B: n = a = 0\nx = B(); x.me = x", "x.me.n += 1", "x.a += 2", "x.n, x.me.a, x.me is x"),
    "function": ("def x(): pass\nx.n = x.a = 0", "x.n += 1", "x.a += 2", "x.n, x.a"),
    "same flag": ("x = {'a': True, 'n': 0}", "x['a'] = False; x['n'] += 1", "x['a'] = False", "x"),
    "frozen": (LINEAR, "x.weight.data += 1", "x.requires_grad_(not x.weight.requires_grad)", OF_LINEAR),
    "mode": (LINEAR, "x.steps = getattr(x, 'steps', 0) + 1", "x.eval()", "x.steps, x.training"),
    "other parameter": (LINEAR, "x.weight.data += 1", "x.bias.data *= 2", OF_LINEAR),
    "loaded": (
        LINEAR,
        "x.weight.data += 1; x.bias.data += 1",
        "x.load_state_dict({'weight': torch.ones(1, 2)}, strict=False)",
        OF_LINEAR,
    ),
    "tensor's attribute": ("x = torch.zeros(1); x.a = 0", "x.add_(1)", "x.a += 1", "x.item(), x.a"),
    "reseeded": ("x = random.Random(0); s = 0", "x.random()", "x.seed(s := s + 1)", "x.random()"),
    "reseeded torch": (
        "x = torch.Generator().manual_seed(0); s = 0",
        "torch.rand(1, generator=x)",
        "x.manual_seed(s := s + 1)",
        "torch.rand(1, generator=x).item()",
    ),
    "reseeded numpy": ("x = np.random.RandomState(0); s = 0", "x.rand()", "x.seed(s := s + 1)", "x.rand()"),
    "assigned": ("x = s = 0", "global x; x += 1", "x = s = s + 10", "x"),
    "replaced": ("x = {'n': 0}", "x['n'] += 1", "x = None; x = {'n': 0}", "x"),
    "alias of a dict": ("x = {'a': 0}; y = []", "y.append(x)", "x['a'] += 1", "y"),
    "alias of a tensor": ("x = torch.ones(2); y = []", "y.append(x[1])", "x += 1", "[e.item() for e in y]"),
    "alias of an array": ("x = np.ones(2); y = []", "y.append(x[1:])", "x += 1", "[e.item() for e in y]"),
    "wrapped": ("x = y = {'a': 0}", "global x; x = [x]", "y['a'] += 1", "x"),
}


def script_of(setup, there, seen):
    return Notebook()(IMPORTS)(setup)(f"def write():\n {there}\ndef read(): return {seen}")


@pytest.mark.parametrize(("setup", "there", "here", "seen"), MERGED.values(), ids=MERGED)
async def test_changes_on_both_sides_add_up(worker, setup, there, here, seen):
    spread, alone = script_of(setup, there, seen), script_of(setup, there, seen)
    if seen == "y":
        spread("def read(): return x, y"), alone("def read(): return x, y")
    elif " y]" in seen:
        spread(f"def read(): return len(x), {seen}"), alone(f"def read(): return len(x), {seen}")
    for _ in range(2):
        await worker.call(spread.write)
        alone.write()
        spread(here), alone(here)
        assert await worker.call(spread.read) == alone.read()


CONFLICTS = {
    "entry": ("x = {'n': 0}", "x['n'] += 1", "x['n'] += 5", "x['n']"),
    "deleted entry": ("x = {'n': 0}", "x['n'] += 1", "del x['n']", "x['n']"),
    "cleared": ("x = {0: 0}", "x['n'] = 1", "x.clear()", "x['n']"),
    "record": ("x = [{'n': 0} for _ in range(600)]", "x[1]['n'] += 1", "x[1]['n'] += 5", "x[1]['n']"),
    "shrunk": ("x = [{'n': 0} for _ in range(512)]", "x[1]['n'] += 1", "x.pop(0)", "x[1]['n']"),
    "inserted": ("x = [0]", "x.append(1)", "x.insert(0, 5)", "x[1]"),
    "tensor": ("x = torch.zeros(1)", "x.add_(1)", "x.data += 5", "x.item()"),
    "tensor that seems unchanged": ("x = torch.zeros(1)", "x.add_(1)", "x.mul_(2)", "x.item()"),
    "array": ("x = np.zeros(1)", "x[0] += 1", "x += 5", "x.item()"),
    "iterator": ("x = iter(range(9))", "next(x)", "next(x); next(x)", "next(x)"),
    "generator": ("x = np.random.default_rng(0)", "x.random()", "x.random(2)", "1"),
    "rebound": ("x = torch.zeros(1)", "global x; x = x + 1", "x.requires_grad_()", "x.item()"),
    "class attribute": ("class x: a = [0]", "x.a = [1]", "x.a.append(5)", "x.a[0]"),
}


@pytest.mark.parametrize(("setup", "there", "here", "seen"), CONFLICTS.values(), ids=CONFLICTS)
async def test_a_conflict_raises_and_spoils_nothing(worker, setup, there, here, seen):
    run = script_of(setup, there, seen)(f"def rescue(): return eval({seen!r}, globals())")
    await worker.call(run.write)
    run(here)
    for _ in range(2):
        with pytest.raises(aiorpc.SerializationError, match="conflict"):
            await worker.call(run.write)
    assert await worker.call(run.rescue) == 1
    await worker.call(run(setup).write)
    assert await worker.call(run.read) == 1


@pytest.mark.parametrize(("setup", "name"), [("n = 0", "n"), ("class Box: n = 0", "Box.n")])
async def test_counting_on_both_sides_is_a_conflict_and_a_reset_is_not(run, worker, tmp_path, setup, name):
    source = (
        f"{setup}\ndef step():\n global n; {name} += 1; return {name}\ndef reset():\n global n; {name} = 50\n"
    )
    (path := tmp_path / "script.py").write_text(source)
    run.__file__ = str(path)
    assert await worker.call(run(source).step) == run.step() == 1
    with pytest.raises(aiorpc.SerializationError, match="conflict"):
        await worker.call(run.step)
    run.reset()
    assert await worker.call(run.step) == 51


async def test_weights_that_were_fetched_and_loaded_agree(run, worker):
    run(LINEAR)("def train():\n x.weight.data += 1; return x.state_dict()")
    for _ in range(3):
        run.x.load_state_dict(await worker.call(run.train))
    assert run.x.weight.tolist() == [[4, 4]]


async def test_federated_averaging_through_one_global_model(run, workers):
    run(LINEAR)("def train(state, n): x.load_state_dict(state); x.weight.data += n; return x.weight.detach()")
    for _ in range(3):
        trained = [await each.call(run.train, run.x.state_dict(), n) for n, each in enumerate(workers[:2])]
        run.x.load_state_dict({**run.x.state_dict(), "weight": sum(trained) / 2})
    assert run.x.weight.tolist() == [[2.5, 2.5]]


async def test_loading_a_models_own_tensors_does_not_undo_training(run, worker):
    await worker.call(run(LINEAR)("def train(): x.weight.data += 1").train)
    run.x.load_state_dict(run.x.state_dict())
    with pytest.raises(aiorpc.SerializationError, match="conflict"):
        await worker.call(run.train)


async def test_an_optimizer_on_the_worker_follows_a_model_that_is_unfrozen_at_home(run, worker):
    source = f"""
        {LINEAR}; x.bias.requires_grad_(False); optimizer = None
        def train():
            global optimizer
            optimizer = optimizer or torch.optim.SGD(x.parameters(), lr=0.1, momentum=0.9)
            optimizer.zero_grad(); x(torch.ones(2)).square().backward(); optimizer.step()
            return {OF_LINEAR}
    """
    spread, alone = run(source), Notebook()(IMPORTS)(source)
    for change in ("", "x.requires_grad_()", "x.eval()", "x.weight.requires_grad_(False)"):
        assert await worker.call(spread(change).train) == alone(change).train()


UNDER_WAY = """
    x, gate = {"slow": 0, "quick": 0, "a": 1}, []
    async def slow(key):
        gate.append(asyncio.Event())
        await gate[0].wait()
        x[key] += x["a"]
    def quick(): x["quick"] += x["a"]
    async def open_gate():
        while not gate:
            await asyncio.sleep(0.01)
        gate[0].set()
    def read(): return x
"""


@pytest.mark.parametrize("key", ["slow", "quick"])
async def test_what_a_call_under_way_writes_to_its_older_copy_is_not_lost(run, worker, key):
    slow = worker.call(run(UNDER_WAY).slow, key)
    await worker.call(run("x['a'] = 10").quick)
    await worker.call(run.open_gate)
    if key == "slow":
        await slow
        assert await worker.call(run.read) == {"slow": 1, "quick": 10, "a": 10}
    else:
        with pytest.raises(aiorpc.SerializationError, match="conflict"):
            await slow


async def test_each_call_of_a_sweep_sees_the_class_attributes_of_its_own_moment(run, worker):
    run("""
        class Config:
            rate, sizes, arrived = 0, [], []
        class Special(Config): pass
        async def train():
            Config.arrived.append(0)
            while len(Config.arrived) < 5:
                await asyncio.sleep(0.01)
            return Config.rate, Special().rate, len(Special.sizes)
        def plain(): return vars(Config)["rate"] == 4
    """)
    calls = []
    for n in range(5):
        run.Config.rate = n
        calls.append(worker.call(run.train))
        run.Config.sizes.append(n)
    assert await asyncio.gather(*calls) == [(n, n, n) for n in range(5)]
    assert await worker.call(run.plain)


async def test_queued_methods_see_their_own_moment_and_count_together(run, worker):
    run("""
        x = {"n": 0, "a": 0}
        class Actor:
            def __init__(self): self.x = x
            def step(self):
                self.x["n"] += 1
                return self.x["n"], x["a"], plain
        plain = 0
    """)
    actor, calls = worker.remote(run.Actor), []
    for n in range(1, 30):
        run.x["a"] = run.plain = n
        calls.append(actor.call("step"))
    assert await asyncio.gather(*calls) == [(n, n, n) for n in range(1, 30)]


async def test_successive_lambdas_share_what_they_capture(worker, monkeypatch):
    monkeypatch.setattr("aiorpc.scripting.versions._IDLE_BYTES", 1 << 12)
    seen, total = [], torch.zeros(1 << 12)
    for count in range(1, 4):
        assert await worker.call(lambda: seen.append(0) or len(seen)) == count
        assert await worker.call(lambda: total.add_(1)[0].item()) == count
        for other in torch.ones(3, 1 << 12):
            await worker.call(lambda other=other: len(other))


async def test_a_ref_in_a_container_is_freed_with_the_senders(run, workers):
    run.x = {"refs": [workers[0].remote(int, "7")], "seen": []}
    run(
        "def get(): x['seen'].append(0); return [each.to_here().wait() for each in x['refs']], len(x['seen'])"
    )
    assert await workers[1].call(run.get) == ([7], 1)
    run.x["refs"].clear()
    await stat_reaches(workers[0], "rrefs", 0)
    assert await workers[1].call(run.get) == ([], 2)


LOSABLE = {
    "global": "n = 0\ndef step():\n global n; n += 1; return n",
    "class attribute": "class Box: n = 0\ndef step(): Box.n += 1; return Box.n",
    "list": "seen = []\ndef step(): seen.append(0); return len(seen)",
    "large tensor": "t = torch.zeros(1 << 16)\ndef step(): t.data[0] += 1; return int(t[0])",
}


@pytest.mark.parametrize("source", LOSABLE.values(), ids=LOSABLE)
async def test_state_that_went_with_a_connection_is_reported_once(run, worker, source):
    run(source)("table = {'a': torch.ones(1)}\ndef look(): return table['a'].item()")
    async with aiorpc.connect(worker.address, token=TOKEN, allow_code=True) as client:
        assert [await client.call(each) for each in (run.step, run.step, run.look)] == [1, 2, 1]
        client._dialer.latest.close(aiorpc.Disconnected("cut"))
        assert await client.call(run.look) == 1
        with pytest.raises(aiorpc.RefLost, match="starts afresh"):
            await client.call(run.step)
        assert await client.call(run.step) == 1


@contextlib.asynccontextmanager
async def relayed_ref(workers):
    async with aiorpc.connect(workers[0].address, token=TOKEN, allow_code=True) as client:
        yield await client.call(lambda: aiorpc.current().peers["worker1"].remote(int, 7))


@pytest.mark.parametrize("source", LOSABLE.values(), ids=LOSABLE)
async def test_code_that_cannot_be_kept_may_read_its_variables_but_not_write_them(run, workers, source):
    run.value = workers[1].remote(int, 7).by_value()
    run(source)("scale = [2]\ndef read(n): return n * scale[0]\ndef write(_): step()")
    async with relayed_ref(workers) as ref:
        assert await ref.call(run.read) == 14
        with pytest.raises(RuntimeError, match="relayed"):
            await ref.call(run.write)
    assert await workers[0].call(run("f = lambda: read(value)").f) == 14
    with pytest.raises(RuntimeError, match="by_value"):
        await workers[0].call(run("f = lambda: write(value)").f)
    del run.value
