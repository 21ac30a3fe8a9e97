import asyncio
import gc
import os
import threading
import weakref

import pytest
import torch

from aiorpc.compat import rpc
from tests.compat.ranks import in_group, on_each_rank, start, until

gate = threading.Event()
notes = []


def open_gate():
    gate.set()


def note(value):
    notes.append(value)


def fail():
    raise KeyError("missing")


def name_of_callee():
    return rpc.get_worker_info().name


def wait_at_gate():
    return gate.wait()


def bounce(depth):
    other = "a" if name_of_callee() == "b" else "b"
    return depth and 1 + torch.futures.wait_all([rpc.rpc_async(other, bounce, (depth - 1,))])[0]


@rpc.functions.async_execution
def add_elsewhere(x, y):
    return rpc.rpc_async("c", torch.add, (x, y)).then(lambda done: done.value() + 1)


@rpc.functions.async_execution
def promise():
    notes.append(torch.futures.Future())
    return notes[-1]


def keep_promises(count):
    until(lambda: len(notes) == count)
    notes[0].set_exception(ValueError("broken"))
    for each in notes[1:]:
        each.set_result("kept")


@in_group
def test_a_worker_is_named_by_name_rank_or_info():
    info = rpc.get_worker_info("c")
    assert (info.name, info.id) == ("c", 2)
    assert [rpc.rpc_sync(to, name_of_callee) for to in ("b", 2, info, "a")] == ["b", "c", "c", "a"]
    assert rpc.rpc_sync("c", rpc.get_worker_info) == info
    for unknown in ("d", 3, -1):
        with pytest.raises(RuntimeError, match="no worker"):
            rpc.rpc_async(unknown, abs, (1,))
    with pytest.raises(ValueError, match="name, rank or WorkerInfo"):
        rpc.rpc_sync(1.5, abs, (1,))


@in_group
def test_every_keyword_reaches_the_function():
    keywords = {"func": 1, "to": 2, "timeout": 3, "handler": 4, "name": 5}
    assert rpc.rpc_sync("b", dict, kwargs=keywords) == keywords
    assert rpc.remote("b", dict, kwargs=keywords).to_here() == keywords


@in_group
def test_operators_take_numbers_and_report_misuse_as_torch_does():
    total = rpc.rpc_sync("b", torch.add, (1, 2))
    assert (total, type(total)) == (3, int)
    assert rpc.rpc_sync("b", torch.ones, (2,)).tolist() == [1, 1]
    with pytest.raises(RuntimeError, match="add"):
        rpc.rpc_sync("b", torch.add)


@in_group
def test_a_view_keeps_its_strides_unless_that_would_drag_a_large_storage_along():
    for rows, stride in [(4, 4), (4000, 1)]:
        column = torch.rand(rows, 4)[:, 1]
        echoed = rpc.rpc_sync("b", lambda x: x, (column,))
        assert echoed.equal(column) and echoed.stride() == (stride,)
        assert echoed.as_strided([(rows - 1) * stride + 1], [1]).count_nonzero() <= rows


@in_group
def test_errors_keep_their_type_and_unsendable_arguments_fail_at_the_call():
    with pytest.raises(KeyError, match="missing") as caught:
        rpc.rpc_sync("b", fail)
    assert "in fail" in str(caught.value.__cause__)
    for call in (rpc.rpc_async, rpc.remote):
        with pytest.raises(RuntimeError, match="cannot send"):
            call("b", id, (threading.Lock(),))


@in_group
def test_a_handler_has_gradients_on_and_autocast_off_whatever_its_caller_has():
    with torch.no_grad(), torch.autocast("cpu"):
        assert rpc.rpc_sync("b", torch.is_grad_enabled)
        assert rpc.rpc_sync("b", torch.mm, (torch.eye(2), torch.eye(2))).dtype == torch.float32


@in_group
def test_timeouts_default_to_a_minute_and_leave_the_handler_running():
    assert rpc.get_rpc_timeout() == 60
    with pytest.raises(RuntimeError, match="timed out"):
        rpc.rpc_sync("b", wait_at_gate, timeout=0.01)
    rpc._set_rpc_timeout(0.01)
    patient = rpc.rpc_async("b", wait_at_gate, timeout=0)
    with pytest.raises(RuntimeError, match="timed out"):
        rpc.rpc_sync("b", wait_at_gate)
    rpc.rpc_sync("b", open_gate, timeout=0)
    assert patient.wait()


def outlast_deadline(worker):
    rpc.rpc_sync(worker, note, ("begun",))
    gate.wait()
    rpc.rpc_sync(worker, note, ("late",))


@in_group
def test_the_calls_of_a_handler_outlive_its_deadline():
    while not notes:  # A call that times out before it begins is not run.
        with pytest.raises(RuntimeError, match="timed out"):
            rpc.rpc_sync("b", outlast_deadline, ("a",), timeout=0.2)
    rpc.rpc_sync("b", open_gate)
    until(lambda: "late" in notes)


@in_group
def test_futures_are_torch_futures_that_can_be_awaited():
    future = rpc.rpc_async("b", abs, (-1,))
    chained = future.then(lambda done: done.value() + 1)
    assert isinstance(future, torch.futures.Future) and isinstance(chained, torch.futures.Future)
    assert [each.value() for each in torch.futures.collect_all([future, chained]).wait()] == [1, 2]
    assert future.then(lambda _: 3).wait() == 3

    async def main():
        slow = rpc.rpc_async("b", wait_at_gate)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(slow, 0.01)
        with pytest.raises(KeyError):
            await rpc.rpc_async("b", fail)
        return await asyncio.gather(slow, rpc.rpc_async("b", open_gate))

    assert asyncio.run(main()) == [True, None]
    with pytest.raises(RuntimeError, match="belongs to a call"):
        future.set_result(0)


@in_group
def test_callbacks_may_block_and_chains_may_be_long():
    held = rpc.rpc_async("b", wait_at_gate)
    collected = torch.futures.collect_all([held]).then(lambda _: rpc.rpc_sync("c", name_of_callee))
    chain = held
    for _ in range(2000):
        chain = chain.then(lambda done: done.value() + 1)
    broken = held.then(lambda _: 1 / 0)
    rpc.rpc_sync("b", open_gate)
    assert (collected.wait(), chain.wait()) == ("c", 2001)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        broken.wait()


@in_group
def test_wait_all_ends_at_the_first_error():
    held = rpc.rpc_async("b", wait_at_gate)
    with pytest.raises(KeyError):
        torch.futures.wait_all([held, rpc.rpc_async("b", fail)])
    assert not held.done()
    rpc.rpc_sync("b", open_gate)
    plain = torch.futures.Future()
    plain.set_result(5)
    assert torch.futures.wait_all([held, plain]) == [True, 5]


@in_group
def test_a_failed_future_does_not_keep_the_frames_that_waited_for_it():
    def wait(local):
        future = rpc.rpc_async("b", fail)
        with pytest.raises(KeyError):
            future.wait()
        return weakref.ref(local)

    local = wait(torch.ones(1))
    until(lambda: gc.collect() >= 0 and local() is None)


@on_each_rank(3)
def test_one_thread_is_enough_for_nested_calls_and_async_functions(rank, url):
    start(rank, url, 3, num_worker_threads=1)
    if rank == 0:
        assert rpc.rpc_sync("b", bounce, (10,)) == 10
        assert rpc.remote("b", add_elsewhere, (torch.ones(1), 1)).to_here() == 3
        promised = [rpc.rpc_async("b", promise) for _ in range(5)]
        rpc.rpc_sync("b", keep_promises, (5,))
        with pytest.raises(ValueError, match="broken"):
            promised[0].wait()
        assert torch.futures.wait_all(promised[1:]) == ["kept"] * 4
    rpc.shutdown()


@in_group
def test_a_future_is_a_result_only_with_async_execution():
    with pytest.raises(RuntimeError, match="async_execution"):
        rpc.rpc_sync("b", rpc.rpc_async, ("c", os.getpid))
    with pytest.raises(RuntimeError, match="must return a torch Future"):
        rpc.rpc_sync("b", rpc.functions.async_execution(lambda: 1))
