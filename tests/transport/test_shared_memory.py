"""What is particular to the shared-memory lane."""

import asyncio
import gc
import multiprocessing
import os
import signal
from pathlib import Path

import psutil
import pytest
import torch

import aiorpc
from aiorpc import Limits, borrow
from aiorpc.transport import memfd
from tests.support import PATIENCE, TOKEN, eventually
from tests.transport.support import (
    MIB,
    comes_in_shared_memory,
    echo,
    filled,
    holds_only,
    is_in_shared_memory,
    local_worker,
    mapping_of,
    resident_bytes,
    shared_bytes,
    shared_mappings,
)

pytestmark = pytest.mark.skipif(not memfd.AVAILABLE, reason="shared memory needs Linux")


@pytest.fixture
def quick_ticks(monkeypatch):
    """Memory counts as idle after a few ticks."""
    monkeypatch.setattr("aiorpc.transport.link._TICK_SECONDS", 0.01)


async def test_received_tensors_use_the_shared_memory_in_place(workers):
    assert await workers[0].call(is_in_shared_memory, filled(1))
    assert is_in_shared_memory(await workers[0].call(filled, 1))


@pytest.mark.parametrize("side", ["worker", "client"])
async def test_either_side_can_insist_on_chunks(side):
    lanes = {"worker": None, "client": None, side: ("grpc",)}
    async with (
        aiorpc.serve(None, token=TOKEN, allow_code=True, lanes=lanes["worker"]) as server,
        aiorpc.connect(server.address, token=TOKEN, lanes=lanes["client"]) as client,
    ):
        assert holds_only(await client.call(echo, filled(1)), 1)
        assert await shared_bytes(client) == (0, 0)


@pytest.mark.parametrize("step", ["create", "open_offered"])
async def test_a_system_that_refuses_a_step_of_the_handshake_gets_chunks(step, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(memfd, step, refuse)
    async with local_worker() as client:
        assert holds_only(await client.call(echo, filled(1)), 1)
        assert await shared_bytes(client) == (0, 0)


async def test_a_full_pool_falls_back_to_chunks_until_there_is_room_again():
    async with local_worker(limits=Limits(shared_memory_bytes=4 * MIB)) as client:
        held = [await client.call(filled, value) for value in range(8)]
        assert [is_in_shared_memory(each) for each in held] == [True] * 4 + [False] * 4
        assert resident_bytes(mapping_of(held[0])) == len(mapping_of(held[0])) == 4 * MIB
        assert all(holds_only(each, value) for value, each in enumerate(held))
        del held
        await comes_in_shared_memory(client, 4 * MIB)  # The freed blocks have to merge.


@pytest.mark.parametrize("wrap", [lambda tensor: tensor, borrow], ids=["snapshot", "borrowed"])
async def test_a_tensor_larger_than_the_pool_goes_in_chunks(wrap):
    async with local_worker(limits=Limits(shared_memory_bytes=MIB)) as client:
        assert holds_only(await client.call(echo, wrap(filled(1, MIB + 1))), 1)
        assert await shared_bytes(client) == (0, 0)


async def test_calls_that_fail_or_are_cancelled_give_their_blocks_back():
    async def wait(_):
        await asyncio.Event().wait()

    async with local_worker(limits=Limits(shared_memory_bytes=4 * MIB)) as client:
        for turns in range(8):
            for function in ("missing", wait, echo):
                for argument in (filled(1), borrow(filled(1, 3 * MIB))):
                    call = client.call(function, argument)
                    for _ in range(turns):
                        await asyncio.sleep(0)
                    call.cancel()
                    await asyncio.gather(call, return_exceptions=True)
        del call
        await eventually(lambda: client.call(is_in_shared_memory, filled(1, 4 * MIB)), "an empty pool")
        await comes_in_shared_memory(client, 4 * MIB)


async def test_idle_memory_goes_back_to_the_system(quick_ticks):
    async with local_worker() as client:
        before, kept, after = [await client.call(filled, 1, size) for size in (20 * MIB, MIB, 20 * MIB)]
        mapping = mapping_of(kept)
        assert resident_bytes(mapping) == 41 * MIB
        del before, after
        await eventually(lambda: resident_bytes(mapping) == MIB, "the return of idle memory")
        assert holds_only(kept, 1)
        assert holds_only(await comes_in_shared_memory(client, 20 * MIB), 255)


async def test_tensors_outlive_a_killed_sender_and_then_nothing_is_left():
    gc.collect()
    mappings = shared_mappings()
    async with aiorpc.spawn(1) as workers:
        (worker,) = workers
        process = psutil.Process((await worker.stats())["pid"])
        first, dropped, last = [await worker.call(echo, filled(value, 4 * MIB)) for value in (1, 2, 3)]
        mapping = mapping_of(first)
        del dropped
        # Nothing has a name that could outlast the processes.
        assert not [each.path for each in process.memory_maps() if each.path.startswith("/dev/shm")]
        process.send_signal(signal.SIGKILL)
        await eventually(lambda: workers.exit_codes == [-signal.SIGKILL], "the worker's death")
        await eventually(lambda: resident_bytes(mapping) == 8 * MIB, "the return of the unused blocks")
        assert holds_only(first, 1) and holds_only(last.add_(1), 4)
        del first
        await eventually(lambda: resident_bytes(mapping) == 4 * MIB, "the return of a dropped block")
        assert holds_only(last, 4)
        del last
    await eventually(lambda: (gc.collect(), shared_mappings() <= mappings)[1], "the end of the mappings")


async def test_ten_thousand_tensors_take_neither_descriptors_nor_mappings():
    def count():
        return psutil.Process().num_fds() + Path("/proc/self/maps").read_text().count("\n")

    size = 64 << 10  # The smallest that gets a block of its own.
    async with local_worker(limits=Limits(shared_memory_bytes=8000 * size)) as client:
        before, held = count(), []
        for value in range(100):
            held += await client.call(lambda value: [filled(value, size) for _ in range(100)], value)
        assert await shared_bytes(client) == (0, 8000 * size)  # The rest came in chunks.
        assert count() - before < 200
        assert all(each[0] == each[-1] == index // 100 for index, each in enumerate(held))


def _report_when_asked(tensors, pipe):
    tensors.pop()  # Dropping a tensor here must not give up the parent's block.
    pipe.send(None)
    pipe.recv()
    pipe.send(set(tensors[0].numpy().tobytes()))


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("then", ["more results come", "the connection ends"])
async def test_a_forked_child_keeps_its_tensors_after_the_parent_has_dropped_them(then, quick_ticks):
    pipe, childs_end = multiprocessing.Pipe()
    async with local_worker(limits=Limits(shared_memory_bytes=2 * MIB)) as client:
        tensors = [await client.call(filled, value) for value in (1, 2)]
        assert all(map(is_in_shared_memory, tensors))
        child = multiprocessing.get_context("fork").Process(
            target=_report_when_asked, args=(tensors, childs_end)
        )
        child.start()
        try:
            await eventually(pipe.poll, "the child's start")
            pipe.recv()
            del tensors[0]
            if then == "the connection ends":
                await client.close()
            else:
                for _ in range(20):
                    assert not is_in_shared_memory(await client.call(filled, 3))
            pipe.send(None)
            await eventually(pipe.poll, "the child's report")
            assert pipe.recv() == {1} and holds_only(tensors[0], 2)
            child.join(PATIENCE)
            assert child.exitcode == 0
        finally:
            child.kill()
            child.join()
        if then == "more results come":
            await comes_in_shared_memory(client)


def _write_and_report(tensor, pipe):
    tensor[:10] = 7
    pipe.send(None)
    pipe.recv()
    pipe.send((tensor[0].item(), tensor[-1].item()))


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("is_closed", [False, True])
async def test_a_forked_child_and_its_parent_do_not_see_each_others_writes(is_closed, quick_ticks):
    pipe, childs_end = multiprocessing.Pipe()
    async with local_worker(limits=Limits(shared_memory_bytes=MIB)) as client:
        tensor = await client.call(filled, 1)
        assert is_in_shared_memory(tensor)
        if is_closed:
            await client.close()
        child = multiprocessing.get_context("fork").Process(
            target=_write_and_report, args=(tensor, childs_end)
        )
        child.start()
        try:
            await eventually(pipe.poll, "the child's write")
            pipe.recv()
            assert holds_only(tensor, 1)
            tensor.fill_(2)
            pipe.send(None)
            await eventually(pipe.poll, "the child's report")
            assert pipe.recv() == (7, 1)
        finally:
            child.kill()
            child.join()
        del tensor
        if not is_closed:  # The same block, without what this process wrote to it.
            assert holds_only(await comes_in_shared_memory(client), 255)


async def test_a_tensor_that_grows_gives_its_block_back():
    async with local_worker(limits=Limits(shared_memory_bytes=MIB)) as client:
        tensor = await client.call(filled, 1)
        assert is_in_shared_memory(tensor)
        tensor.resize_(2 * MIB)
        await comes_in_shared_memory(client)
        assert holds_only(tensor[:MIB], 1)


async def test_each_connection_has_memory_of_its_own(workers):
    one, other = [await worker.call(filled, 1) for worker in workers[:2]]
    async with aiorpc.connect(workers[0].address, token=TOKEN) as second_client:
        third = await second_client.call(filled, 1)
        assert len({None, mapping_of(one), mapping_of(other), mapping_of(third)}) == 4


async def test_a_received_tensor_can_be_saved_and_shared_like_any_other(workers, tmp_path):
    tensor = await workers[0].call(filled, 1)
    torch.save(tensor, tmp_path / "tensor.pt")
    assert os.path.getsize(tmp_path / "tensor.pt") < 1.1 * MIB
    assert holds_only(torch.load(tmp_path / "tensor.pt"), 1) and holds_only(tensor.share_memory_(), 1)
