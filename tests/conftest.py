"""Long-lived workers that the tests share, and the checks that make a leak fail the test that caused it."""

import asyncio
import contextlib
import gc
import logging
import os

import psutil
import pytest
import pytest_asyncio
import torch

import aiorpc
from aiorpc.autograd.recording import live_graphs
from aiorpc.protocol.owned import owned
from aiorpc.transport.drivers import ClientDriver
from aiorpc.transport.interfaces import Handshake
from tests.devices import standin
from tests.support import LANES, TOKEN, eventually

_shared_pids = set()
_shared_tasks = set()


def pytest_addoption(parser):
    help = "run tests/devices, and only those, on this device type: sim (the stand-in), cuda, mps..."
    parser.addoption("--device", help=help)


def pytest_ignore_collect(collection_path, config):
    """The stand-in changes torch for the whole process, so the device tests have a run of their own."""
    if collection_path.is_file():
        return (collection_path.parent.name == "devices") != bool(config.getoption("device")) or None
    return None


def pytest_configure(config):
    if config.getoption("device") == "sim":
        standin.load()
    for name in [name for name in os.environ if name.startswith("AIORPC_")]:
        del os.environ[name]
    # Many small processes run at once, and would spin against each other. Also, sums in bf16 depend on the
    # number of threads, so a worker and the process that checks it need the same.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    gc.freeze()  # Keeps torch's many objects out of the collections that the leak checks run.


@pytest.fixture(scope="session")
def worker_service(pytestconfig):
    """For `spawn`, so that the workers have the same devices as this process."""
    return "tests.devices.with_standin:service" if pytestconfig.getoption("device") == "sim" else None


@pytest_asyncio.fixture(scope="session")
async def shared_workers(worker_service):
    """Starts three workers for a lane, the first time that a test asks for them."""
    started = {}
    async with contextlib.AsyncExitStack() as stack:

        async def on_lane(lane):
            if lane not in started:
                before = asyncio.all_tasks()
                started[lane] = await stack.enter_async_context(
                    aiorpc.spawn(3, worker_service, token=TOKEN, lanes=LANES[lane])
                )
                _shared_pids.update([(await worker.stats())["pid"] for worker in started[lane]])
                _shared_tasks.update(asyncio.all_tasks() - before)
            return started[lane]

        yield on_lane
    assert [workers.exit_codes for workers in started.values()] == [[0, 0, 0]] * len(started)


@pytest.fixture
def lane():
    """`support.both_lanes` overrides it."""
    return "shm"


@pytest.fixture
async def workers(shared_workers, lane, no_leaks):
    """Three workers that allow code and are each other's peers. Do not kill them."""
    workers = await shared_workers(lane)
    yield workers
    for worker in workers:
        await _wait_until_clean(worker)


@pytest.fixture
def plain_workers(workers, lane):
    """The same workers for tests that are not async: clients on the background loop."""
    with contextlib.ExitStack() as stack:
        options = {"token": TOKEN, "allow_code": True, "lanes": LANES[lane]}
        yield [stack.enter_context(aiorpc.connect(worker.address, **options)) for worker in workers]


@pytest.fixture
def no_resuming(monkeypatch):
    """Clients of this process behave as those of the first release, so that a cut is a loss at once."""
    monkeypatch.setattr(ClientDriver, "hello", Handshake.hello)
    monkeypatch.setattr(ClientDriver, "on_hello", Handshake.on_hello)


async def _wait_until_clean(worker):
    async def is_clean():
        stats = await worker.stats()
        left = {key: stats[key] for key in ("rrefs", "graphs", "calls_in_flight") if stats[key]}
        if left:
            gc.collect()  # The test's own frames and tracebacks may form cycles.
        return not left

    await eventually(is_clean, f"an empty ref, graph and call table on {worker.name}", timeout=10)


class _Errors(logging.Handler):
    def __init__(self):
        super().__init__(logging.ERROR)
        self.messages = []

    def emit(self, record):
        if not hasattr(record, "worker"):  # A shared worker's may come during a later test.
            self.messages.append(self.format(record))


@pytest.fixture
def logged_errors():
    """What aiorpc and asyncio have logged as errors. A test that expects some empties the list."""
    handler = _Errors()
    loggers = [logging.getLogger(name) for name in ("aiorpc", "asyncio")]
    for logger in loggers:
        logger.addHandler(handler)
    yield handler.messages
    for logger in loggers:
        logger.removeHandler(handler)
    assert not handler.messages, "\n".join(handler.messages)


@pytest.fixture(autouse=True)
def seeded():
    """Or a tolerance could hold for most inputs and fail now and then."""
    torch.default_generator.manual_seed(0)


@pytest.fixture(autouse=True)
async def no_leaks(logged_errors):
    tasks, children = asyncio.all_tasks(), _children()
    refs, graphs = len(owned), len(live_graphs)
    yield

    def leaks():
        found = list(asyncio.all_tasks() - tasks - _shared_tasks - {asyncio.current_task()})
        found += [f"process {pid}" for pid in _children() - children - _shared_pids]
        found += ["ref"] * (len(owned) - refs) + ["graph"] * (len(live_graphs) - graphs)
        if found:
            gc.collect()
        return found

    with contextlib.suppress(AssertionError):
        await eventually(lambda: not leaks(), timeout=10)
    assert not leaks()


def _children():
    # multiprocessing starts its resource tracker once, and keeps it.
    pids = set()
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if "resource_tracker" not in " ".join(child.cmdline()):
                pids.add(child.pid)
    return pids
