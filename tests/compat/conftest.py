import multiprocessing.forkserver

import pytest


@pytest.fixture(scope="package", autouse=True)
def fork_server():
    """A process that has imported torch and aiorpc, and not used gRPC, makes each rank cheap."""
    modules = ["aiorpc.compat", "pytest", "torch._dynamo", "tests.compat.ranks"]
    multiprocessing.forkserver.set_forkserver_preload(modules)
    multiprocessing.forkserver.ensure_running()
    yield
    multiprocessing.forkserver._forkserver._stop()
