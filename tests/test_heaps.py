"""How many heaps glibc gives a worker's threads. Each case needs a new interpreter."""

import platform

import pytest

from tests.support import run_python

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators are left alone")

COUNT_HEAPS_OF_A_BUSY_WORKER = """
    import ctypes, os, threading

    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    import aiorpc

    service, all_running = aiorpc.Service(), threading.Barrier(12)
    service.expose(lambda: all_running.wait(), name="meet")
    with aiorpc.serve(service) as server, aiorpc.connect(server.address) as client:
        for future in [client.call("meet") for _ in range(12)]:
            future.wait()

    libc = ctypes.CDLL(None)
    libc.malloc_info(0, ctypes.c_void_p.in_dll(libc, "stdout"))
"""


@pytest.mark.parametrize(
    ("environment", "heaps"),
    [({}, 2), ({"MALLOC_ARENA_MAX": "7"}, 7), ({"GLIBC_TUNABLES": "glibc.malloc.arena_max=5"}, 5)],
    ids=["default", "variable", "tunable"],
)
def test_a_worker_has_a_heap_for_each_core_unless_its_user_has_chosen(monkeypatch, environment, heaps):
    monkeypatch.delenv("MALLOC_ARENA_MAX", raising=False)
    monkeypatch.delenv("GLIBC_TUNABLES", raising=False)
    assert run_python(COUNT_HEAPS_OF_A_BUSY_WORKER, **environment).count("<heap nr=") == heaps
