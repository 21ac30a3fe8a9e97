"""A script's code keeps its state on a worker, and follows what the sender changes."""

import asyncio
import gc
import weakref

import pytest
import torch

import aiorpc
from tests.scripting.conftest import Notebook
from tests.support import TOKEN, eventually, stat_reaches

STATE = {
    "global": "n = 0\ndef step():\n global n; n += 1; return n",
    "global that only the worker has": "def step():\n global n; n = globals().get('n', 0) + 1; return n",
    "list": "seen = []\ndef step(): seen.append(0); return len(seen)",
    "large dict": "seen = dict.fromkeys(range(1000), 0)\ndef step(): seen[7] += 1; return seen[7]",
    "tensor": "t = torch.zeros(())\ndef step(): return int(t.add_(1))",
    "array": "a = np.zeros(1)\ndef step(): a[0] += 1; return int(a[0])",
    "object": "class Box: pass\nbox = Box(); box.n = 0\ndef step(): box.n += 1; return box.n",
    "class attribute": "class Box: n = 0\ndef step(): Box.n += 1; return Box.n",
    "classmethod": "class B:\n n = 0\n @classmethod\n def step(c): c.n += 1; return c.n\nstep = B.step",
    "closure": "def make(n):\n def step():\n  nonlocal n; n += 1; return n\n return step\nstep = make(0)",
    "default": "def step(seen=[]): seen.append(0); return len(seen)",
    "function attribute": "def step(): step.n += 1; return step.n\nstep.n = 0",
    "iterator": "numbers = iter(range(1, 9))\ndef step(): return next(numbers)",
    "lru_cache": "@functools.lru_cache\ndef f(): pass\ndef step(): f(); return sum(f.cache_info()[:2])",
    "cached_property": """
        class Box:
            @functools.cached_property
            def seen(self): return []
        box = Box()
        def step(): box.seen.append(0); return len(box.seen)
    """,
    "decorated": "n = 0\n@torch.no_grad()\ndef step():\n global n; n += 1; return n",
    "async": "n = 0\nasync def step():\n global n; n += 1; return n",
    "partial": "n = 0\ndef add(k):\n global n; n += k; return n\nstep = functools.partial(add, 1)",
    "batch norm": """
        norm = torch.nn.BatchNorm1d(2)
        def step(): norm(torch.rand(3, 2)); return int(norm.num_batches_tracked)
    """,
}


@pytest.mark.parametrize("source", STATE.values(), ids=STATE)
async def test_state_lasts_from_call_to_call(run, worker, source):
    step = run(source).step
    assert [await worker.call(step) for _ in range(3)] == [1, 2, 3]


CHANGES = {
    "rebound": ("x = 1", "x", "x = 2"),
    "to an equal value of another type": ("x = 1", "repr(x)", "x = 1.0"),
    "to minus zero": ("x = 0.0", "repr(x)", "x = -0.0"),
    "dict": ("x = {'a': [1]}", "x['a'][0]", "x['a'][0] = 2"),
    "long list": ("x = list(range(5000))", "x[9]", "x[9] = -1"),
    "long list of objects": (
        "@dataclasses.dataclass\nclass P: a: int\nx = [P(i) for i in range(600)]",
        "x[9].a + isinstance(x[9], P)",
        "x[9].a = -1",
    ),
    "long list of tensors": ("x = list(torch.zeros(600))", "x[9].item()", "x[9].data += 1"),
    "set": ("x = {1}", "sorted(x)", "x.add(2)"),
    "tuple's part": ("x = (1, [2])", "x[1][0]", "x[1][0] = 3"),
    "tensor": ("x = torch.zeros(3)", "x.tolist()", "x[1] = 5"),
    "tensor's data": ("x = torch.zeros(1 << 16)", "x[77].item()", "x.data[77] = 5"),
    "tensor's alias": ("x = torch.zeros(3); a = x.numpy()", "x.tolist()", "a[1] = 5"),
    "strided tensor": ("x = torch.zeros(4, 4)[:, ::2].t()", "x.tolist()", "x.data[1, 2] = 5"),
    "sparse tensor": ("x = torch.eye(2).to_sparse()", "x.to_dense().tolist()", "x.values().data.mul_(2)"),
    "tensor's shape": ("x = torch.zeros(4)", "tuple(x.shape)", "x.data = x.data.view(2, 2)"),
    "array": ("x = np.arange(6).reshape(2, 3).T", "x.tolist()", "x[0, 1] = 9"),
    "bytearray": ("x = bytearray(2)", "bytes(x)", "x[0] = 1"),
    "slots": ("class S: __slots__ = ('a',)\nx = S(); x.a = 1", "x.a", "x.a = 2"),
    "module's mode": ("x = torch.nn.Sequential(torch.nn.Dropout())", "x[0].training", "x.eval()"),
    "module's layer": ("x = torch.nn.Sequential(torch.nn.ReLU())", "len(x)", "x.append(torch.nn.ReLU())"),
    "running mean": ("x = torch.nn.BatchNorm1d(1)", "x.running_mean.item()", "x(torch.ones(2, 1))"),
    "generator": ("x = torch.Generator().manual_seed(1)", "x.initial_seed()", "x.manual_seed(2)"),
    "class attribute": ("class C: a = 1", "C.a", "C.a = 2"),
    "new class attribute": ("class C: pass", "hasattr(C, 'a')", "C.a = 2"),
    "deleted class attribute": ("class C: a = 1", "hasattr(C, 'a')", "del C.a"),
    "base's method": ("class A:\n def f(s): return 1\nclass B(A): pass", "B().f()", "A.f = lambda s: 2"),
    "global of a method": ("x = 1\nclass C:\n def f(s): return x", "C().f()", "x = 2"),
    "helper": ("def g(): return 1", "g()", "def g(): return 2"),
    "helper's default": ("def g(a=1): return a", "g()", "g.__defaults__ = (2,)"),
    "helper's closure": ("g = (lambda a: lambda: a)(1)", "g()", "g.__closure__[0].cell_contents = 2"),
    "shadowed builtin": ("", "abs(-1)", "abs = str"),
    "builtin again": ("abs = str", "abs(-1)", "del abs"),
    "registered overload": (
        "g = functools.singledispatch(lambda a: 1)",
        "g(0)",
        "g.register(int, lambda a: 2)",
    ),
}


@pytest.mark.parametrize(("setup", "expression", "change"), CHANGES.values(), ids=CHANGES)
async def test_what_the_sender_changes_is_sent_again(run, worker, setup, expression, change):
    read = run(setup)(f"def read(): return {expression}").read
    assert await worker.call(read) == (before := read())
    run(change)
    assert await worker.call(read) == read() != before


async def received(worker):
    return (await worker.stats())["bytes_received"]


async def test_a_large_value_travels_once_though_all_around_it_changes(run, worker):
    run("""
        model = torch.nn.Sequential(torch.nn.Linear(1024, 256), torch.nn.Dropout())
        config = {"model": model, "scale": 1}
        def norm(): return config["scale"] * config["model"][0].weight.norm().item()
    """)
    before = await received(worker)
    assert set(await asyncio.gather(*[worker.call(run.norm) for _ in range(20)])) == {run.norm()}
    run("model.eval(); config['scale'] = 2; model[0].bias.data += 1; other = lambda: model.training")
    assert (await worker.call(run.norm), await worker.call(run.other)) == (run.norm(), False)
    assert 1 << 20 < await received(worker) - before < 1.1 * (1 << 20)


async def test_a_change_of_one_variable_leaves_the_others_alone(run, worker):
    run("total, rate = 0, 1\ndef step():\n global total; total += rate; return total")
    assert await worker.call(run.step) == 1
    run.rate = 10
    assert await worker.call(run.step) == 11


async def test_variables_that_share_objects_still_do_when_they_are_sent_apart(run, worker):
    run("""
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        def loss(): return model(torch.ones(2)).square().sum()
        def train():
            optimizer.zero_grad(); loss().backward(); optimizer.step()
            return loss().item()
    """)
    await worker.call(run.loss)
    there = [await worker.call(run.train) for _ in range(2)]
    run("optimizer.param_groups[0]['lr'] = 0.01")
    there.append(await worker.call(run.train))
    run("optimizer.param_groups[0]['lr'] = 0.1")
    here = [run.train(), run.train()]
    run("optimizer.param_groups[0]['lr'] = 0.01")
    assert there == [*here, run.train()]


@pytest.mark.parametrize("change", ["i = k", "i = k; del j; j = 0", "config['i'] = k", "t.fill_(k)"])
async def test_calls_that_overlap_each_see_the_variables_of_their_own_moment(run, worker, change):
    run("""
        i, j, config, t, met = 0, 0, {"i": 0}, torch.zeros(()), []
        class Reader:
            def read(self): return i + j + config["i"] + int(t)
        async def read():
            if not met:
                met.append(asyncio.Event())
            met.append(None)
            if len(met) > 6:
                met[0].set()
            await met[0].wait()
            return Reader().read()
    """)
    calls = []
    for run.k in range(6):
        calls.append(worker.call(run(change).read))
    assert await asyncio.gather(*calls) == list(range(6))


async def test_so_do_closures_that_are_made_in_a_loop(worker):
    calls = []
    for i in range(50):
        calls.append(worker.call(lambda: i))  # noqa: B023
    assert await asyncio.gather(*calls) == list(range(50))


async def test_a_cell_that_is_run_again_resets_what_it_assigns(run, worker):
    cell = """
        model = None
        def load():
            global model, loads
            if not model:
                model, loads = {}, loads + 1
            return model, loads
    """
    run("loads = 0")(cell.format(1))
    assert [await worker.call(run.load), await worker.call(run.load)] == [(1, 1), (1, 1)]
    assert await worker.call(run(cell.format(2)).load) == (2, 2)
    assert await worker.call(run(cell.format(2)).load) == (2, 3)
    assert await worker.call(run.load) == (2, 3)


async def test_the_globals_of_an_exec_outlast_its_functions(worker):
    run = Notebook()("seen = []")
    for count in (1, 2):
        assert await worker.call(run("f = lambda: seen.append(0) or len(seen)").f) == count
        run("del f")


async def test_a_call_that_is_cancelled_before_it_leaves_loses_nothing_for_later_ones(run, worker):
    run("t = torch.ones(1 << 18)\ndef total(): return t.sum().item()")
    limits = aiorpc.Limits(max_calls_in_flight=1)
    async with (
        aiorpc.serve(aiorpc.Service(), allow_code=True, token=TOKEN, limits=limits) as server,
        aiorpc.connect(server.address, token=TOKEN, allow_code=True) as client,
    ):
        blocking = client.call(asyncio.sleep, 100)
        client.call(run.total).cancel()
        later = client.call(run.total)
        blocking.cancel()
        assert await later == 1 << 18


async def test_a_bundle_that_cannot_be_read_is_read_again_by_the_next_call(
    run, worker, tmp_path, monkeypatch
):
    (tmp_path / "installed_late.py").write_text("ANSWER = 42")
    monkeypatch.syspath_prepend(tmp_path)
    run("import installed_late\ndef answer(): return installed_late.ANSWER")
    with pytest.raises(aiorpc.SerializationError, match="installed_late"):
        await worker.call(run.answer)
    await worker.call(exec, f"import sys; sys.path.append({str(tmp_path)!r})")
    assert await worker.call(run.answer) == 42


async def test_gradients_reach_the_senders_variables_without_sending_them_again(run, worker):
    run("""
        model, scale = torch.nn.Linear(512, 512), torch.tensor(2.0, requires_grad=True)
        doubled = scale * 2
        def loss(x): return (model(x) * scale + doubled).sum()
    """)
    x = torch.rand(512, requires_grad=True)
    wanted = [x, run.scale, *run.model.parameters()]
    expected = torch.autograd.grad(run.loss(x), wanted, retain_graph=True)
    await worker.call(run.loss, x)
    before = await received(worker)
    losses = await asyncio.gather(worker.call(run.loss, x), worker.remote(run.loss, x).to_here())
    assert await received(worker) - before < 1 << 16
    for loss in losses:
        torch.testing.assert_close(await aiorpc.grad(loss, wanted, retain_graph=True), expected)
    assert await worker.call(run("f = lambda: model.weight.grad").f) is None


async def test_gradients_reach_the_value_behind_a_captured_ref(workers):
    x = torch.ones(2, requires_grad=True)
    ref = workers[0].remote(torch.mul, x, 3)
    await aiorpc.backward(await workers[1].call(lambda: ref.to_here().wait().sum()))
    assert x.grad.tolist() == [3, 3]


@pytest.mark.parametrize("end", ["del ref", "ref.release()"])
async def test_a_ref_in_a_global_is_freed_with_the_senders(run, workers, end):
    run.ref = workers[0].remote(int, "7")
    assert await workers[1].call(run("def get(): return ref.to_here().wait()").get) == 7
    run(end)
    await stat_reaches(workers[0], "rrefs", 0)


async def test_the_sender_keeps_nothing_alive(worker):
    def make():
        tensor = torch.ones(1)
        held = [{"tensor": tensor}]

        class Local:
            def get(self):
                return super().__class__ and held

        def recurse(n):
            return recurse(n - 1) if n else Local().get()

        return recurse, weakref.ref(tensor)

    function, tensor = make()
    assert await worker.call(function, 2) == [{"tensor": 1}]
    del function
    await eventually(lambda: gc.collect() < 0 or tensor() is None)


COUNTING = """
    n = 0
    class Box:
        n = 0
    def step():
        global n
        n, Box.n = n + 1, Box.n + 1
        return n, Box.n, Box()
"""


async def test_two_clients_share_nothing(run, worker):
    step = run(COUNTING).step
    async with aiorpc.connect(worker.address, token=TOKEN, allow_code=True) as other:
        results = [await each.call(step) for each in (worker, other, worker, other, other)]
    assert [result[:2] for result in results] == [(1, 1), (1, 1), (2, 2), (2, 2), (3, 3)]
    assert {type(result[2]) for result in results} == {run.Box}
    assert (run.n, run.Box.n) == (0, 0)


async def test_a_clients_state_goes_when_it_leaves(run, worker, tmp_path):
    run.path = str(tmp_path / "freed")
    run("""
        import os, weakref
        class Model: pass
        at_home = Model()
        def load():
            at_home.is_used = True
            Model.loaded = globals()["model"] = Model()
            weakref.finalize(Model.loaded, os.mkdir, path)
    """)
    async with aiorpc.connect(worker.address, token=TOKEN, allow_code=True) as client:
        await client.call(run.load)
        await client.call(gc.collect)
        assert not (tmp_path / "freed").exists()
    await eventually((tmp_path / "freed").exists)


async def test_a_class_is_one_class_however_it_reaches_a_worker(run, workers):
    run("""
        class Colour(enum.Enum):
            RED = 1
        class Box:
            calls = 0
            lock = None
        def check(box, colour):
            Box.calls += 1
            Box.lock = threading.Lock()
            return isinstance(box, Box) and colour is Colour.RED and Box.calls, box
        def forward(): return aiorpc.current().peers["worker1"].call(check, Box(), Colour.RED).wait()[0]
    """)
    count, box = await workers[1].call(run.check, run.Box(), run.Colour.RED)
    assert (count, type(box)) == (1, run.Box)
    made = workers[0].remote(run.Box)
    assert (await workers[1].call(run.check, made.by_value(), run.Colour.RED))[0] == 2


async def test_a_worker_passes_functions_on_and_they_keep_their_state_there(run, workers):
    run(STATE["global"])("def forward(): return aiorpc.current().peers['worker2'].call(step).wait()")
    assert [await workers[1].call(run.forward) for _ in range(3)] == [1, 2, 3]


async def test_an_object_in_a_global_is_rebuilt_by_its_own_code(run, worker):
    run("""
        import collections
        FACTOR = [2]
        class Scaled:
            def __init__(self, x): self.x = x
            def __getstate__(self): return self.x / FACTOR[0]
            def __setstate__(self, state): self.x = state * FACTOR[0]
            def Is_first(self): return self is first
        Scaled.zero, first = Scaled(0.5), Scaled(4)
        pair = collections.namedtuple("Pair", "a b")(first, 1)
        def read(): return pair.a.x, Scaled.zero.x, pair.a.Is_first()
    """)
    assert await worker.call(run.read) == (4, 0.5, True)


async def test_methods_and_streams_share_the_state_of_functions(run, worker):
    run(STATE["global"])("class Actor:\n def step(self): return step()\ndef steps():\n yield step()")
    actor = worker.remote(run.Actor)
    assert [await actor.call("step"), await worker.call(run.step)] == [1, 2]
    assert [n async for n in worker.stream(run.steps)] == [3]


async def test_a_failed_call_does_not_spoil_the_code_for_later_ones(run, worker):
    run("""
        class Unreadable:
            def __reduce__(self): return int, ("x",)
        w, token = torch.ones((), requires_grad=True), Unreadable()
        def helper(): return w * 2
        def f(): return helper(), token
    """)
    with pytest.raises(aiorpc.SerializationError, match="invalid literal"):
        await worker.call(run.f)
    await aiorpc.backward(await worker.call(run.helper))
    run.token = "mended"
    assert (await worker.call(run.f), run.w.grad) == ((2, "mended"), 2)


async def test_gradients_come_back_over_each_connection_of_a_pool(run, worker):
    run("w = torch.ones((), requires_grad=True)\ndef f(): return w * 2")
    async with aiorpc.pool([worker.address], connections=2, token=TOKEN, allow_code=True) as pool:
        for _ in range(4):
            await aiorpc.backward(await pool.call(run.f))
    assert run.w.grad == 8


async def test_changes_reach_a_class_by_way_of_a_peer_and_of_a_broadcast(run, workers):
    run("""
        scale = 1
        class Model:
            bias = 0
            def run(self): return scale, self.bias
        def inner(): return Model().run()
        def outer(): return aiorpc.current().peers["worker1"].call(inner).wait()
    """)
    await asyncio.gather(*[each.call(run.inner) for each in workers])
    assert await workers[0].call(run("scale, Model.bias = 2, 5").outer) == (2, 5)
    refs = await aiorpc.broadcast(workers, run("scale, Model.bias = 3, 6").Model())
    assert [await ref.call("run") for ref in refs] == [(3, 6)] * 3


async def test_an_argument_that_is_also_a_variable_stays_the_same_object(run, worker):
    run("""
        MISSING, model, log = object(), torch.nn.Linear(1, 1), []
        @dataclasses.dataclass
        class Box: held: object
        def check(value, box, layer, items, x):
            assert value is box.held is MISSING and layer is model and items[0] is log
            return layer(x)
    """)
    x = torch.ones(1, requires_grad=True)
    await aiorpc.backward(
        await worker.call(run.check, run.MISSING, run.Box(run.MISSING), run.model, [run.log], x)
    )
    assert (run.model.bias.grad, x.grad) == (1, run.model.weight[0])


def entries_kept():
    return len(aiorpc.current()._request.connection.code_cache._entries)


async def test_what_closures_have_captured_does_not_pile_up(worker, monkeypatch):
    monkeypatch.setattr("aiorpc.scripting.versions._IDLE_BYTES", 1 << 16)
    batches = list(torch.ones(100, 1 << 12))

    def closure_of(batch):
        tree = {"children": []}
        tree["children"].append({"parent": tree})
        return lambda: len(batch) + len(tree)

    await worker.call(closure_of(batches[0]))
    before = await worker.call(entries_kept)
    for batch in batches:
        await worker.call(closure_of(batch))

    async def is_flat():
        return await worker.call(entries_kept) < before + 20

    await eventually(is_flat)


async def test_a_container_that_the_script_has_dropped_leaves_the_worker_but_not_its_live_parts(worker):
    seen = []
    await worker.call(lambda: seen)
    before = await worker.call(entries_kept)
    for number in range(1, 100):
        batch = {"rows": [number], "seen": seen}
        assert await worker.call(lambda batch=batch: batch["seen"].append(0) or len(batch["seen"])) == number
        for _ in range(3):
            await worker.call(lambda other=[number]: other)

    async def is_flat():
        return await worker.call(entries_kept) < before + 30

    await eventually(is_flat)


@pytest.mark.parametrize("size", [1, 1 << 20])
@pytest.mark.parametrize("how", ["closure", "default", "argument"])
async def test_writes_to_a_local_container_reach_the_next_lambda(worker, size, how):
    def bump(state):
        state["count"] += 1
        state["rows"].append(state["total"].add_(1))
        return state["count"], len(state["rows"]), int(state["total"][0])

    def call(state):
        if how == "argument":
            return worker.call(lambda fn: fn(), lambda: bump(state))
        return worker.call((lambda: bump(state)) if how == "closure" else lambda state=state: bump(state))

    state = {"count": 0, "rows": [torch.zeros(size)], "total": torch.zeros(size)}
    for count in (1, 2, 3):
        assert await call(state) == (count, count + 1, count)
        gc.collect()
    before, gone = await worker.call(entries_kept), weakref.ref(state["total"])
    del state
    gc.collect()
    assert gone() is None

    async def has_left():
        return await worker.call(entries_kept) <= before - 8

    await eventually(has_left)


async def test_many_small_objects_do_not_crowd_out_a_gradient(worker):
    def closure_of(value):
        return lambda: len(value)

    others = [[[n] for n in range(500)] for _ in range(20)]
    weight = torch.nn.Parameter(torch.ones(1))
    await worker.call(lambda: setattr(weight, "grad", torch.ones(1)))
    for each in others:
        await worker.call(closure_of(each))
    assert await worker.call(lambda: weight.grad) == 1


async def mark_seen(worker, batch):
    await worker.call(lambda: batch.update(seen=True))


async def test_a_finalizer_in_a_dropped_container_may_make_a_call(worker):
    def finalize():
        calls.append(worker.call(lambda rows=[1, 2]: len(rows)))

    calls, batch = [], {"x": torch.zeros(1)}
    weakref.finalize(batch["x"], finalize)
    await mark_seen(worker, batch)
    del batch
    gc.collect()
    assert await asyncio.gather(*calls) == [2]


async def test_dropped_batches_do_not_wait_behind_small_containers(worker):
    small, tensors = [[n] for n in range(600)], weakref.WeakSet()
    for each in small:
        await worker.call(lambda each=each: len(each))
    for _ in range(40):
        tensors.add(x := torch.zeros(1 << 20))
        await mark_seen(worker, {"x": x})
        assert len(tensors) <= 5


async def test_a_call_without_data_frees_a_dropped_container(worker):
    def nothing():
        pass

    gc.collect()
    await worker.call(nothing)
    batch = {"x": torch.zeros(1)}
    gone = weakref.ref(batch["x"])
    await mark_seen(worker, batch)
    del batch
    for _ in range(1000):
        if gone() is not None:
            await worker.call(nothing)
    assert gone() is None


def link_to_parent(state):
    state["child"] = {"parent": state}


def refer_from_a_method(state):
    class Reader:
        def read(self):
            return state["count"]

    state["reader"] = Reader()


def refer_from_a_hook(state):
    hook = torch.utils.hooks.unserializable_hook(lambda grad: state.update(grad=grad))
    state["x"].requires_grad_().register_hook(hook)


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize("close_a_cycle", [link_to_parent, refer_from_a_method, refer_from_a_hook])
async def test_a_container_in_a_cycle_is_kept_until_it_is_dropped(worker, close_a_cycle, is_late):
    def bump(state):
        return worker.call(lambda: state.update(count=state["count"] + 1) or state["count"])

    state = {"count": 0, "x": torch.zeros(1 << 19)}
    gone = weakref.ref(state["x"])
    if not is_late:
        close_a_cycle(state)
    for count in (1, 2, 3):
        assert await bump(state) == count
        gc.collect()
    if is_late:
        close_a_cycle(state)
    del state

    async def is_freed():
        gc.collect()
        return gone() is None

    await eventually(is_freed)


async def test_a_large_tensor_does_not_hide_a_later_write_to_its_dict(worker):
    def add(state, amount):
        return worker.call(lambda: state.update(count=state["count"] + amount) or state["count"])

    for _ in range(3):
        state = {"count": 0, "x": torch.zeros(1 << 23)}
        assert [await add(state, amount) for amount in (0, 0, 1, 1, 1)] == [0, 0, 1, 2, 3]
