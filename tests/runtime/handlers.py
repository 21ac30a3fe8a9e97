"""Things for workers to run, and ways to reach a worker, that several test modules share."""

import contextlib
import gc
import multiprocessing
import threading
import time

import aiorpc
from tests.support import LANES, PATIENCE, TOKEN

kept = {}
_flags = {}


def echo(value=None):
    return value


def fail(error):
    raise error


def keep(value, key="value"):
    kept[key] = value


def take(key="value"):
    return kept.pop(key)


def drop(key="value"):
    del kept[key]


async def fetch_kept(key="value"):
    return await kept[key].to_here()


def flag(name):
    return _flags.setdefault(name, threading.Event())


def raise_flag(name):
    flag(name).set()


def wait_for_flag(name, result=None):
    """Lowers it again."""
    assert flag(name).wait(PATIENCE), name
    del _flags[name]
    return result


class Log:
    def __init__(self):
        self.items = []

    def add(self, item, *ballast):
        self.items.append(item)
        return len(self.items)

    def read(self):
        return self.items


def terminate_a_child():
    context = multiprocessing.get_context("fork")
    started = context.Event()
    child = context.Process(target=lambda: (started.set(), time.sleep(60)))
    child.start()
    started.wait()
    child.terminate()
    child.join()
    return child.exitcode


def client_of(address, lane="shm", **options):
    """A client of its own, which has no peers."""
    return aiorpc.connect(address, **{"token": TOKEN, "allow_code": True, "lanes": LANES[lane], **options})


def client_through(proxy, lane="shm", **options):
    """Without the Unix socket, which would go round the proxy."""
    return client_of(proxy.address, lanes=("grpc", lane), **options)


@contextlib.asynccontextmanager
async def in_process(service=None, lane="shm", **options):
    """A worker on the test's own loop and a client of it; both allow code."""
    options = {"token": TOKEN, "allow_code": True, "lanes": LANES[lane], **options}
    async with aiorpc.serve(service, **options) as server, client_of(server.address, lane) as client:
        yield server, client


@contextlib.asynccontextmanager
async def without_collector(*clients):
    """Inside, whatever is caught in a reference cycle stays, as it would in an idle process."""
    gc.disable()
    try:
        for client in clients:
            await client.call(gc.disable)
        yield
    finally:
        gc.enable()
        for client in clients:
            await client.call(gc.enable)
