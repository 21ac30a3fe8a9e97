"""Local workers, and the life of a process that uses aiorpc: each script must exit with 0, and quietly."""

import asyncio
import contextlib
import os
import signal

import psutil
import pytest

import aiorpc
from aiorpc.cluster.launch import Process
from tests.runtime.handlers import terminate_a_child
from tests.runtime.processes import output_of, running
from tests.support import PATIENCE, eventually

both_methods = pytest.mark.parametrize("method", ["spawn", "fork"])


async def gone(*pids):
    def is_running(pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE

    await eventually(lambda: not any(is_running(int(pid)) for pid in pids), "the end of the workers")


async def test_workers_are_named_and_are_each_others_peers(workers):
    async def ask_the_peers():
        return {name: await peer.call(os.getpid) for name, peer in aiorpc.current().peers.items()}

    pids = {worker.name: await worker.call(os.getpid) for worker in workers}
    assert list(pids) == ["worker0", "worker1", "worker2"] and len({os.getpid(), *pids.values()}) == 4
    assert await workers[-1].call(ask_the_peers) == pids


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"n": 0}, ValueError),
        ({"n": 1.0}, ValueError),
        ({"start_method": "forkserver"}, ValueError),
        ({"thread": 2}, TypeError),
        ({"service": object()}, TypeError),
    ],
)
def test_a_bad_argument_raises_before_any_process_starts(options, error):
    with pytest.raises(error):
        aiorpc.spawn(**{"n": 1, **options})


@both_methods
async def test_a_script_sends_its_own_code_and_its_workers_exit_cleanly(method):
    output = await output_of(f"""
        class Point:
            def __init__(self, x):
                self.x = x

        service = aiorpc.Service()
        service.expose(Point)

        async def main():
            async with aiorpc.spawn(1, service, start_method={method!r}) as workers:
                point = await workers[0].call("Point", torch.ones(2))
                assert type(point) is Point and workers.exit_codes == [None]
                await workers[0].call(print, "from the worker")
                with pytest.raises(aiorpc.Unauthorized):
                    await aiorpc.connect(workers[0].address)
            await workers.close()
            print(workers.exit_codes)

        aiorpc.run(main())
    """)
    assert output == "from the worker\n[0]\n"


async def test_workers_survive_each_other():
    output = await output_of("""
        with aiorpc.spawn(2, start_method="fork") as workers:
            a, b = workers
            b.call(lambda ref: None, a.remote(int)).wait()
            with pytest.raises(aiorpc.Disconnected):
                a.call(os._exit, 7).wait()
            assert b.call(int, 1).wait() == 1
        print(workers.exit_codes)
    """)
    assert output == "[7, 0]\n"


async def test_a_worker_that_cannot_start_says_why_and_leaves_no_process():
    await output_of("""
        import multiprocessing
        with pytest.raises(ModuleNotFoundError, match="no_such_module"):
            aiorpc.spawn(2, "no_such_module:service", start_method="fork").wait()
        with pytest.raises(ValueError, match="threads"):
            aiorpc.spawn(1, start_method="fork", threads=0).wait()
        os.register_at_fork(after_in_child=lambda: os._exit(5))
        with pytest.raises(aiorpc.Disconnected, match="worker0 ended with status 5"):
            aiorpc.spawn(1, start_method="fork").wait()
        assert not multiprocessing.active_children()
    """)


async def test_closing_does_not_wait_for_a_handler_that_never_returns():
    output = await output_of("""
        def spin():
            while True:
                torch.ones(50, 50).exp()

        with aiorpc.spawn(1, start_method="fork") as workers:
            call = workers[0].call(spin)
            while not workers[0].stats().wait()["threads"]:
                pass
        print(type(call.exception()).__name__, workers.exit_codes)
    """)
    assert output == "Disconnected [0]\n"


@both_methods
async def test_workers_die_with_their_parent(method):
    source = f"""
        import warnings
        warnings.filterwarnings("ignore", ".*multi-threaded, use of fork")
        with aiorpc.spawn(1, start_method={method!r}) as workers:
            pid = workers[0].call(os.getpid).wait()
            if (bystander := os.fork()) == 0:  # It inherits the pipe, which therefore stays open.
                import time
                time.sleep(100)
            print(pid, bystander, flush=True)
            aiorpc.Future().wait()
    """
    async with running(source) as parent:
        worker, bystander = (await parent.first_line()).split()
        try:
            await parent.kill()
            await gone(worker)
        finally:
            os.kill(int(bystander), signal.SIGKILL)
        assert parent.stderr == ""


async def test_a_worker_whose_loop_is_blocked_dies_with_its_parent_too():
    source = """
        import time

        async def block():
            print(os.getpid(), flush=True)
            time.sleep(100)

        with aiorpc.spawn(1, start_method="fork") as (worker,):
            worker.call(block).wait()
    """
    async with running(source) as parent:
        worker = await parent.first_line()
        await parent.kill()
        await gone(worker)


@pytest.mark.heavy
@both_methods
async def test_a_worker_whose_handler_holds_the_gil_dies_with_its_parent_too(method):
    source = f"""
        def hold():
            print(os.getpid(), flush=True)
            sum(range(10**12))

        with aiorpc.spawn(1, start_method={method!r}) as (worker,):
            worker.call(hold).wait()
    """
    async with running(source) as parent:
        worker = await parent.first_line()
        await parent.kill()
        await gone(worker)


@pytest.mark.heavy
@pytest.mark.parametrize("how", ["given up", "stopped"])
async def test_closing_kills_a_frozen_worker_without_the_usual_patience(how, monkeypatch):
    monkeypatch.setattr(Process.ended, "__defaults__", (3600,))
    async with aiorpc.spawn(1, limits=aiorpc.Limits(peer_timeout=1 if how == "given up" else 60)) as workers:
        os.kill(pid := await workers[0].call(os.getpid), signal.SIGSTOP)
        try:
            if how == "given up":
                monkeypatch.setattr(Process, "_is_stopped", lambda _: False)  # As in a frozen cgroup.
                with pytest.raises(aiorpc.Disconnected):
                    await workers[0].call(abs, 1)
            await asyncio.wait_for(workers.close(), PATIENCE)
            assert workers.exit_codes == [-signal.SIGKILL]
        finally:
            if workers.exit_codes == [None]:
                os.kill(pid, signal.SIGKILL)


async def test_a_process_that_a_handler_forks_can_be_terminated(workers):
    assert await workers[0].call(terminate_a_child) == -signal.SIGTERM


@pytest.mark.parametrize("wait", ["plain()", "asyncio.run(main())", "aiorpc.run(main())"])
async def test_ctrl_c_is_the_parents_to_handle(wait):
    source = f"""
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        spawn = aiorpc.spawn(1, start_method="fork")

        def call(opened):
            global workers
            workers = opened
            return workers[0].call(lambda: print("waiting", flush=True) or asyncio.sleep(1000))

        def plain():
            with spawn as workers:
                call(workers).wait()

        async def main():
            async with spawn as workers:
                await call(workers)

        with pytest.raises(KeyboardInterrupt):
            {wait}
        print(workers.exit_codes)
    """
    async with running(source) as parent:
        await parent.first_line()
        os.killpg(parent.pid, signal.SIGINT)
        assert (await parent.ended(), parent.stderr, parent.stdout) == (0, "", "waiting\n[0]\n")


LOOPS = {
    "background": "use(opening.wait())",
    "asyncio.run": "asyncio.run(main())",
    "uvloop": "aiorpc.run(main())",
    # asyncio itself complains of the tasks of a loop that is abandoned.
    "abandoned": "logging.disable(); asyncio.new_event_loop().run_until_complete(main())",
}


@pytest.mark.parametrize("loop", LOOPS)
async def test_what_is_left_open_is_closed_at_exit(loop):
    output = await output_of(f"""
        import logging
        opening = aiorpc.spawn(1, start_method="fork")

        def use(workers):
            global kept
            kept = workers[0].remote(torch.ones, 1 << 18), workers[0].call(asyncio.sleep, 1000)
            print(workers._supervisors[0].process._child.pid)

        async def main():
            use(await opening)
            await kept[0].to_here()

        {LOOPS[loop]}
    """)
    await gone(output)


async def test_a_server_and_its_client_may_be_busy_at_exit():
    await output_of("""
        def spin():
            while not aiorpc.current().cancelled:
                torch.ones(50, 50).exp()

        server = aiorpc.serve(None, token="token", allow_code=True).wait()
        client = aiorpc.connect(server.address, token="token").wait()
        call, own = client.call(spin), aiorpc.RRef([])
        own.call("append", client.remote(int)).wait()
    """)


async def test_a_call_on_a_client_whose_loop_is_closed_fails():
    await output_of("""
        async def main():
            server = await aiorpc.serve(None)
            return await aiorpc.connect(server.address)

        client = asyncio.run(main())
        with pytest.raises(aiorpc.Disconnected):
            client.stats().wait(20)
    """)


async def test_a_fork_after_grpc_gets_a_clear_error_and_the_parent_goes_on():
    await output_of("""
        import multiprocessing

        def child():
            uses = [
                lambda: client.stats().wait(),
                lambda: pending.wait(),
                lambda: aiorpc.connect(server.address).wait(),
                lambda: aiorpc.serve(None).wait(),
                lambda: aiorpc.spawn(1).wait(),
            ]
            for use in uses:
                with pytest.raises(RuntimeError, match="forked after"):
                    use()
            client.close().wait()

        options = {"token": "token", "allow_code": True}
        with aiorpc.serve(None, **options) as server, aiorpc.connect(server.address, **options) as client:
            pending = client.call(asyncio.sleep, 1000)
            process = multiprocessing.get_context("fork").Process(target=child)
            process.start()
            process.join()
            assert process.exitcode == 0
            with pytest.raises(RuntimeError, match="forked after"):
                aiorpc.spawn(1, start_method="fork").wait()
            assert client.call(int, 1).wait() == 1
            pending.cancel()
    """)


async def test_a_fork_before_grpc_may_use_it(workers):
    await output_of(f"""
        import multiprocessing
        from tests.runtime.handlers import client_of

        def child():
            assert client_of({workers[0].address!r}).wait().call(int, 1).wait() == 1

        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        child()
        process.join()
        assert process.exitcode == 0
    """)


async def test_a_forked_worker_does_not_answer_for_its_parents_refs():
    output = await output_of("""
        def pass_on(ref):
            return aiorpc.current().peers["worker0"].call(aiorpc.RRef.to_here, ref)

        items = ["before the fork"]
        ref = aiorpc.RRef(items)
        with aiorpc.spawn(1, start_method="fork") as (worker,):
            items[0] = "after the fork"
            print(worker.call(pass_on, ref).wait(), worker.stats().wait()["rrefs"])
    """)
    assert output == "['after the fork'] 0\n"


async def test_data_loader_workers_are_harmless_on_both_sides():
    await output_of("""
        def load(each):
            data = torch.arange(8.0)
            loader = torch.utils.data.DataLoader(data, 4, num_workers=1, multiprocessing_context="fork")
            return sum(each(batch) for _ in range(3) for batch in loader)

        with aiorpc.spawn(1, start_method="fork") as workers:
            (worker,) = workers
            ref = worker.remote(torch.ones, 1 << 18)
            fetched = ref.to_here().wait()
            assert load(lambda batch: worker.call(torch.sum, batch).wait()) == 3 * 28
            assert worker.call(load, torch.sum).wait() == 3 * 28
            assert torch.equal(ref.to_here().wait(), fetched)
        assert workers.exit_codes == [0]
    """)


async def test_workers_of_one_template_are_children_with_their_own_devices_and_numbers():
    def look():
        import random

        import numpy
        import torch

        drawn = random.random(), numpy.random.rand(), torch.rand(()).item()
        where = os.getppid(), os.environ["CUDA_VISIBLE_DEVICES"], torch.get_num_threads()
        return where, drawn, hash("inherited")

    env = [{"OMP_NUM_THREADS": "2", "CUDA_VISIBLE_DEVICES": each} for each in "01"]
    async with aiorpc.spawn(2, env=env) as fleet:
        (first, drawn, key), (second, other, same_key) = [await each.call(look) for each in fleet]
        assert (first, second) == ((os.getpid(), "0", 2), (os.getpid(), "1", 2))
        assert len({*drawn, *other}) == 6 and key == same_key
        with pytest.raises(aiorpc.Disconnected, match="exited with code 7"):
            await fleet[0].call(os._exit, 7)
    assert fleet.exit_codes == [7, 0]


async def test_a_template_that_cannot_import_says_so(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import os; os._exit(3)")
    with pytest.raises(aiorpc.Disconnected, match="status 3"):
        await aiorpc.spawn(2, env={"PYTHONPATH": str(tmp_path)})


async def test_workers_do_not_take_the_rank_of_their_launcher(monkeypatch):
    given = {
        "LOCAL_RANK": "3",
        "WORLD_SIZE": "8",
        "TORCHELASTIC_RUN_ID": "x",
        "MASTER_PORT": "1",
        "RANKING": "a",
    }
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    async with aiorpc.spawn(1, env={"WORLD_SIZE": "1"}) as (worker,):
        assert [await worker.call(os.getenv, name) for name in given] == [None, "1", None, None, "a"]
