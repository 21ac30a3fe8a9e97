import datetime
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import aiorpc
from aiorpc.compat import _core, rpc
from tests.compat.ranks import in_group, on_each_rank, start
from tests.support import child_environment, free_port

notes = []

PROGRAM = """
import sys
import torch.multiprocessing as mp
from aiorpc.compat import rpc

calls = 0

class Refused(Exception):
    pass

class Ticket:
    pass

def admit(ticket):
    global calls
    calls += 1
    if not isinstance(ticket, Ticket):
        raise Refused(calls)
    return calls

def main(rank):
    rpc.init_rpc(f"worker{rank}", rank=rank, world_size=2)
    if rank == 0:
        counts = [rpc.rpc_sync(1, admit, (Ticket(),)) for _ in range(2)]
        try:
            rpc.rpc_sync(1, admit, (None,))
        except Refused as error:
            print(counts, error, calls)
    rpc.shutdown()

if __name__ == "__main__":
    mp.start_processes(main, nprocs=2, start_method=sys.argv[1])
"""


def meeting_place():
    return child_environment(MASTER_ADDR="localhost", MASTER_PORT=str(free_port()))


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_a_script_s_functions_classes_and_errors_are_those_of_the_callee(start_method, tmp_path):
    script = tmp_path / "program.py"
    script.write_text(PROGRAM)
    command = [sys.executable, script, start_method]
    done = subprocess.run(command, env=meeting_place(), capture_output=True, text=True, timeout=110)
    assert (done.returncode, done.stdout) == (0, "[1, 2] 3 0\n"), done.stderr
    assert "Refused: 3" in done.stderr  # The callee reports it too.


def test_two_interactive_shells_add_numbers():
    typed = {
        "foo": 'rpc.init_rpc("foo", rank=0, world_size=2)\nrpc.rpc_sync("bar", torch.add, args=(1, 2))\n',
        "bar": 'rpc.init_rpc("bar", rank=1, world_size=2)\n',
    }
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    environment = meeting_place()
    shells = [subprocess.Popen([sys.executable, "-iq"], env=environment, text=True, **pipes) for _ in typed]
    try:
        for shell, lines in zip(shells, typed.values(), strict=True):
            shell.stdin.write(f"import torch\nfrom aiorpc.compat import rpc\n{lines}rpc.shutdown()\n")
            shell.stdin.flush()
        outputs = [shell.communicate(timeout=110) for shell in shells]
    finally:
        for shell in shells:
            shell.kill()
            shell.wait()
    assert [(out, err.replace(">>>", "").strip()) for out, err in outputs] == [("3\n", ""), ("", "")]


def note(value):
    notes.append(value)


def pass_along(hops):
    if hops:
        rpc.rpc_async(hops % 2, abs, (0,)).then(lambda _: rpc.rpc_async(hops % 2, pass_along, (hops - 1,)))
    else:
        note("arrived")


@on_each_rank(2)
def test_shutdown_waits_for_calls_and_callbacks_that_nobody_waits_for(rank, url):
    start(rank, url, 2)
    if rank == 0:
        pass_along(50)
    rpc.shutdown()
    assert notes == ["arrived"] * rank


@on_each_rank(2)
def test_rpc_starts_again_beside_a_process_group(rank, url):
    wait_all = torch.futures.wait_all
    dist.init_process_group("gloo", init_method=url, rank=rank, world_size=2)
    for _ in range(2):
        start(rank, url, 2, rpc_timeout=30)
        with pytest.raises(RuntimeError, match="already initialized"):
            start(rank, url, 2)
        assert rpc.get_rpc_timeout() == 30
        rref = rpc.remote(1 - rank, abs, (-1,))
        assert rref.to_here() == 1
        dist.barrier()
        rpc.shutdown()
        for use in (rref.to_here, rpc.shutdown, rpc.get_worker_info, lambda: rpc.RRef(1)):
            with pytest.raises(RuntimeError, match="not been initialized"):
                use()
    assert torch.futures.wait_all is wait_all


@on_each_rank(3)
def test_shutdown_names_a_dead_worker(rank, url):
    start(rank, url, 3)
    if rank == 0:
        with pytest.raises(RuntimeError):
            rpc.rpc_sync("c", os._exit, (0,))
    with pytest.raises(RuntimeError, match=r"^c has died"):
        rpc.shutdown()


@on_each_rank(2)
def test_a_worker_leaves_a_dynamic_group_and_comes_back(rank, url):
    dist.init_process_group("gloo", init_method=url, rank=rank, world_size=2)
    if rank == 0:
        start(rank, url)
    for _ in range(2):
        if rank == 1:
            start(rank, url)
        dist.barrier()
        assert rpc.rpc_sync(1 - rank, rpc.get_worker_info).id == 1 - rank
        dist.barrier()
        if rank == 1:
            rpc.shutdown()
        dist.barrier()
        if rank == 0:
            with pytest.raises(RuntimeError, match="no worker 'b'"):
                rpc.get_worker_info("b")
        dist.barrier()
    if rank == 0:
        rpc.shutdown()


def test_bad_settings_are_refused(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    options = rpc.TensorPipeRpcBackendOptions(init_method="file:///unused")
    with pytest.raises(RuntimeError, match="name"):
        rpc.init_rpc("no spaces", rank=0, world_size=1, rpc_backend_options=options)
    with pytest.raises(ValueError, match="needs a rank"):
        rpc.init_rpc("a", rpc_backend_options=options)
    with pytest.raises(TypeError, match="BackendType"):
        rpc.init_rpc("a", backend="TENSORPIPE")
    with pytest.raises(TypeError, match="seconds"):
        rpc.TensorPipeRpcBackendOptions(rpc_timeout=datetime.timedelta(seconds=1))


def test_device_maps_add_up_and_stay_one_to_one():
    options = rpc.TensorPipeRpcBackendOptions(device_maps={"b": {0: 1}})
    options.set_device_map("b", {"cuda:1": "cuda:0"})
    for clash in ({0: 2}, {2: 1}):
        with pytest.raises(ValueError, match="one to one"):
            options.set_device_map("b", clash)
    zero, one = torch.device("cuda:0"), torch.device("cuda:1")
    assert options.device_maps == {"b": {zero: one, one: zero}}


@on_each_rank(2)
def test_a_device_map_applies_to_the_worker_that_it_names(rank, url):
    start(rank, url, 2, device_maps={"b": {"cpu": "meta"}})
    if rank == 0:
        assert rpc.rpc_sync("b", lambda x: x.device.type, (torch.ones(1),)) == "meta"
        assert rpc.rpc_sync("a", lambda x: x.device.type, (torch.ones(1),)) == "cpu"
    rpc.shutdown()


@in_group
def test_only_so_many_gatherings_stay_unfinished():
    _core.MAX_OPEN_BARRIERS = 1
    with pytest.raises(RuntimeError, match="timed out"):
        rpc.api._all_gather(1, {"a", "b"}, timeout=1)
    with pytest.raises(aiorpc.LimitExceeded, match="1 earlier barriers"):
        rpc.api._all_gather(2, {"a", "b"})
    assert rpc.rpc_sync("b", rpc.api._all_gather, (3, {"a", "b"})) == {"a": 1, "b": 3}
    theirs = rpc.rpc_async("b", rpc.api._all_gather, (4, {"a", "b"}))
    assert rpc.api._all_gather(5, {"a", "b"}) == theirs.wait() == {"a": 5, "b": 4}
