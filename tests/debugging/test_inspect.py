"""`Client.inspect()`, and `aiorpc status` on top of it."""

import asyncio
import gc
import json
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch

import aiorpc
from aiorpc.protocol.owned import owned
from tests.support import TOKEN, child_environment, eventually, run_python

OPEN = {"token": TOKEN, "allow_code": True}


async def test_every_kind_of_handler_shows_where_it_waits_while_all_threads_are_busy():
    service, released, entered = aiorpc.Service(), threading.Event(), []

    def hang():
        entered.append(None)
        released.wait(60)

    async def hang_on_the_loop():
        entered.append(None)
        await eventually(released.is_set)

    async def yield_on_the_loop():
        yield await hang_on_the_loop()

    service.expose(lambda: hang(), name="plain")
    service.expose(lambda: (hang() for _ in "1"), name="generator")
    service.expose(lambda items: [hang()], name="batched", batch=aiorpc.Batch())
    service.expose(hang_on_the_loop, name="coroutine")
    service.expose(yield_on_the_loop, name="async_generator")
    service.expose(abs, name="late")

    async def consume(name):
        return [each async for each in client.stream(name)]

    async with (
        aiorpc.serve(service, threads=3, **OPEN) as server,
        aiorpc.connect(server.address, **OPEN) as client,
    ):
        calls = [client.call("plain"), client.call("batched", 0), client.call("coroutine")]
        calls += [asyncio.create_task(consume(name)) for name in ("generator", "async_generator")]
        try:
            await eventually(lambda: len(entered) == 5)
            calls.append(client.call("late", -1))
            seen = {each["function"]: each for each in (await client.inspect())["calls"]}
        finally:
            released.set()
        await asyncio.gather(*calls)
        assert (await client.inspect())["calls"] == []
    assert (seen["late"]["state"], seen.pop("late")["stack"]) == ("queued", "")
    assert set(seen) == {"plain", "generator", "batched", "coroutine", "async_generator"}
    for call in seen.values():
        assert call["state"] == "running" and call["seconds"] > 0 and call["caller"]
        assert ", in hang" in call["stack"] and __file__ in call["stack"].splitlines()[0]


class Holder:
    def __init__(self):
        self.array = np.zeros(1 << 20, np.uint8)
        self.views = [self.array[1:], self.array[2:]]

    def __sizeof__(self):
        raise AssertionError


def trained():
    (layer := torch.nn.Linear(1024, 1024, bias=False)).weight.grad = torch.zeros(1024, 1024)
    return layer


async def test_refs_and_graphs_are_listed_by_size_and_not_kept(workers):
    worker = workers[0]
    refs = [worker.remote(Holder), worker.remote(trained), worker.remote(torch.ones, 1 << 20)]
    await asyncio.gather(*(each.call(id) for each in refs))
    result = await refs[1].call(lambda layer, x: layer(x).exp(), torch.ones(64, 1024))
    seen = await worker.inspect()
    assert [(each["type"].split(".")[-1], each["bytes"] >> 20) for each in seen["refs"]] == [
        *(("Linear", 4), ("Tensor", 4), ("Holder", 1))
    ]
    assert seen["refs"][1]["bytes"] == 4 << 20
    (graph,) = seen["graphs"]
    assert (graph["type"], graph["bytes"]) == ("ExpBackward0", 2 * result.nbytes)
    assert len(graph["holders"]) == 1 and graph["holders"] == seen["refs"][0]["holders"]
    assert seen["memory"]["resident_bytes"] > 13 << 20


def held_up_in_backward(x, path):
    (y := x.exp()).register_hook(lambda _: wait_for_a_file(path) and None)
    return y


async def test_graphs_are_not_weighed_while_a_pass_may_free_what_they_have_saved(workers, tmp_path):
    x = torch.ones(4, requires_grad=True)
    idle, busy = (
        await workers[0].call(torch.exp, x),
        await workers[0].call(held_up_in_backward, x, tmp_path / "go"),
    )
    passing = aiorpc.backward(busy.sum())
    try:
        await eventually((tmp_path / "go.begun").exists)
        seen = await workers[0].inspect()
    finally:
        (tmp_path / "go").touch()
    assert {each["bytes"] for each in seen["graphs"]} == {None}
    assert "wait_for_a_file" in seen["calls"][0]["stack"]
    await passing
    assert max(each["bytes"] for each in (await workers[0].inspect())["graphs"]) == idle.nbytes


class Marked(torch.Tensor):
    pass


def odd_tensors():
    escaped = []
    torch.func.vmap(lambda x: escaped.append(x) or x)(torch.ones(2, 2))
    (scalar := torch.ones(())).kept = torch.ones(1 << 18)
    sparse = torch.ones(1 << 18).to_sparse()  # With 2 MiB of indices.
    return [escaped, scalar, sparse, torch.ones(1 << 18).as_subclass(Marked), torch.UntypedStorage(1 << 20)]


async def test_odd_tensors_are_weighed_or_passed_over(workers):
    await (ref := workers[0].remote(odd_tensors)).call(id)
    assert [each["bytes"] >> 20 for each in (await workers[0].inspect())["refs"]] == [6]
    del ref


async def test_a_worker_without_code_shows_nothing():
    async with aiorpc.serve(aiorpc.Service()) as server, aiorpc.connect(server.address) as client:
        with pytest.raises(aiorpc.Unauthorized, match="does not allow code"):
            await client.inspect()


def wait_for_a_file(path):
    path.with_suffix(".begun").touch()
    while not path.exists():
        threading.Event().wait(0.01)


async def test_another_terminal_reaches_spawned_workers_without_their_token(workers, tmp_path):
    async def status(*arguments):
        command = [sys.executable, "-m", "aiorpc", "status", workers[1].address, *arguments]
        return await asyncio.to_thread(subprocess.check_output, command, env=child_environment(), text=True)

    ref, call = workers[1].remote(torch.ones, 1 << 20), workers[1].call(wait_for_a_file, tmp_path / "go")
    try:
        await eventually((tmp_path / "go.begun").exists)
        text, data = await asyncio.gather(status("--calls", "--refs"), status("--calls", "--json"))
    finally:
        (tmp_path / "go").touch()
    await call
    assert "wait_for_a_file for " in text and "4 MiB  torch.Tensor, held by " in text
    assert [each["function"] for each in json.loads(data)["inspect"]["calls"]] == ["wait_for_a_file"]
    del ref


async def test_an_inspection_keeps_no_value_until_the_collector_runs():
    async with aiorpc.serve(None, **OPEN) as server, aiorpc.connect(server.address, **OPEN) as client:
        gc.disable()
        try:
            ref = client.remote(torch.ones, 2)
            await ref.to_here()
            assert len((await client.inspect())["refs"]) == 1
            del ref
            await eventually(lambda: not len(owned))
        finally:
            gc.enable()


def test_threads_that_run_on_during_a_collection_do_not_crash_an_inspection():
    printed = run_python(f"""
        import gc, threading, time, aiorpc

        def narrow(depth):
            return narrow(depth - 1) if depth else time.sleep(1e-5)

        def wide(depth, a=[], b=[], c=[], d=[], e=[], f=[], g=[]):  # It overwrites the other's frames.
            return wide(depth - 1) if depth else time.sleep(1e-5)

        def churn():
            while not stopped.is_set():
                narrow(20), wide(20)

        stopped = threading.Event()
        with aiorpc.serve(aiorpc.Service(), **{OPEN}) as server:
            with aiorpc.connect(server.address, token={TOKEN!r}) as client:
                client.inspect().wait()
                for _ in range(3):
                    threading.Thread(target=churn, daemon=True).start()
                gc.freeze(), gc.set_threshold(3)
                gc.callbacks.append(lambda *_: time.sleep(1e-5))  # As a finalizer that lets others run.
                for _ in range(100):
                    client.inspect().wait()
                stopped.set(), gc.callbacks.clear()
        print(gc.get_threshold()[0])
    """)
    assert printed == "3\n"


async def test_a_report_that_is_too_large_for_the_client_is_an_error():
    limits = aiorpc.Limits(max_message_bytes=10)
    async with (
        aiorpc.serve(None, **OPEN) as server,
        aiorpc.connect(server.address, limits=limits, **OPEN) as client,
    ):
        with pytest.raises(aiorpc.LimitExceeded, match="max_message_bytes=10"):
            await client.inspect()


async def test_a_graph_is_weighed_on_a_worker_that_has_an_optimizer(workers):
    model = await aiorpc.nn.split(torch.nn.Sequential(torch.nn.Linear(8, 8)), {"0": workers[0]})
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    await aiorpc.backward(model(x := torch.ones(100, 8)).sum())
    optimizer.step()
    _result = await workers[0].call(lambda x: x.requires_grad_().clone().exp(), x)
    assert [each["bytes"] for each in (await workers[0].inspect())["graphs"]] == [x.nbytes]
