"""Runs a test's body in new processes, since a process has only one `init_rpc`."""

import importlib
import multiprocessing
import multiprocessing.connection
import os
import tempfile
import time
import traceback
from pathlib import Path

import torch

from aiorpc.compat import rpc
from tests.support import PATIENCE

NAMES = ["a", "b", "c"]


def on_each_rank(count):
    """The body gets its rank and an `init_method`, and starts RPC by itself."""
    return lambda body: _as_test(body, count, _run_bare)


def in_group(body):
    """The body runs on worker "a" of the group a, b, c."""
    return _as_test(body, len(NAMES), _run_in_group)


def start(rank, url, world_size=None, **options):
    options = rpc.TensorPipeRpcBackendOptions(init_method=url, **options)
    rpc.init_rpc(NAMES[rank], rank=rank, world_size=world_size, rpc_backend_options=options)


def until(check):
    deadline = time.monotonic() + PATIENCE
    while not check():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def _as_test(body, count, run):
    def test():
        context = multiprocessing.get_context("forkserver")
        with tempfile.TemporaryDirectory() as folder:
            where = (run, body.__module__, body.__name__, folder)
            ranks = [context.Process(target=_main, args=(*where, rank)) for rank in range(count)]
            for process in ranks:
                process.start()
            try:
                while (alive := [p.sentinel for p in ranks if p.is_alive()]) and not any(
                    p.exitcode for p in ranks
                ):
                    multiprocessing.connection.wait(alive)
                assert [process.exitcode for process in ranks] == [0] * count, _failures(folder)
            finally:
                for process in ranks:
                    process.kill()
                    process.join()

    test.body = body
    return test


def _failures(folder):
    return "".join(path.read_text() for path in sorted(Path(folder).glob("*.failure")))


def _main(run, module, name, folder, rank):
    torch.set_num_threads(1)
    tempfile.tempdir = folder
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    try:
        run(getattr(importlib.import_module(module), name).body, rank, f"file://{folder}/store")
    except BaseException:
        Path(folder, f"{rank}.failure").write_text(f"--- rank {rank}\n{traceback.format_exc()}")
        os._exit(1)


def _run_bare(body, rank, url):
    body(rank, url)


def _run_in_group(body, rank, url):
    start(rank, url, len(NAMES))
    if rank == 0:
        body()
    rpc.shutdown()
