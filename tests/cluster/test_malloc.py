"""How many heaps glibc gives a worker's threads. Each case needs a new interpreter."""

import os
import platform

import pytest

import aiorpc
from tests.cli.daemon import daemon
from tests.support import run_python

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators are left alone")

ONE_FOR_EACH_CORE = max(os.cpu_count(), 2)

# Its import has more threads allocating at once than there are cores, as loading a model may.
CROWDED = """
import ctypes, os, tempfile, threading
import aiorpc

def meet():
    kept = bytearray(1 << 16)
    all_running.wait()

all_running = threading.Barrier(os.cpu_count() + 12)
threads = [threading.Thread(target=meet) for _ in range(all_running.parties)]
[thread.start() for thread in threads]
[thread.join() for thread in threads]
service = aiorpc.Service()

@service.expose
def count_heaps():
    libc = ctypes.CDLL(None)
    libc.fopen.restype = ctypes.c_void_p
    with tempfile.NamedTemporaryFile() as report:
        stream = ctypes.c_void_p(libc.fopen(report.name.encode(), b"w"))
        libc.malloc_info(0, stream)
        libc.fclose(stream)
        return report.read().count(b"<heap nr=")
"""


@pytest.fixture(autouse=True)
def crowded(monkeypatch, tmp_path):
    for name in ("MALLOC_ARENA_MAX", "GLIBC_TUNABLES", "LD_PRELOAD"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # Or NumPy's import starts a thread for each core.
    (tmp_path / "crowded.py").write_text(CROWDED)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


@pytest.mark.parametrize(
    ("first", "environment", "heaps"),
    [
        ("os.cpu_count = lambda: 4", {"MALLOC_ARENA_MAX": ""}, 4),
        ("os.environ['MALLOC_ARENA_MAX'] = '7'", {}, 7),
        ("", {"GLIBC_TUNABLES": "glibc.malloc.arena_max=5"}, 5),
    ],
    ids=["default", "variable", "tunable"],
)
def test_there_is_a_heap_for_each_core_unless_the_user_has_chosen(first, environment, heaps):
    script = f"""
        import os
        from aiorpc.utils import malloc
        {first}
        malloc.limit_to_one_for_each_core()
        import crowded
        print(crowded.count_heaps())
    """
    assert int(run_python(script, **environment)) == heaps


def test_serve_leaves_the_allocator_alone():
    script = """
        import aiorpc
        with aiorpc.serve(None):
            import crowded
            print(crowded.count_heaps())
    """
    assert int(run_python(script)) > ONE_FOR_EACH_CORE


async def test_a_spawned_worker_sets_the_limit_before_it_loads_its_service():
    async with aiorpc.spawn(1, "crowded:service") as (worker,):
        assert await worker.call("count_heaps") == ONE_FOR_EACH_CORE


async def test_the_daemon_sets_the_limit_before_it_loads_its_service(tmp_path):
    with daemon("crowded:service", cwd=tmp_path) as worker:
        async with aiorpc.connect(worker.address) as client:
            assert await client.call("count_heaps") == ONE_FOR_EACH_CORE
