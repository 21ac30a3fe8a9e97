"""The service that the command-line tests run."""

import asyncio
import os
import threading
import time

import torch

import aiorpc
from aiorpc.cli import worker
from tests.runtime.handlers import terminate_a_child

service = aiorpc.Service()


@service.expose
def echo(value=None):
    """Returns its argument.

    Nothing more."""
    return value


@service.expose
def show(*args, **kwargs):
    return repr((args, kwargs))


@service.expose
def count(n: int):
    yield from range(n)
    raise ValueError("no more")


@service.expose
def assorted():
    return {0: torch.eye(2).to_sparse(), "z": [1j, b"hi", float("-inf"), "é\ud800", torch.int8]}


@service.expose
async def wait_for_file(path):
    while not os.path.exists(path):
        await asyncio.sleep(0.005)
    return "found"


@service.expose
def multiply_for_ever():
    while True:
        torch.ones(64, 64) @ torch.ones(64, 64)
        time.sleep(0.001)


@service.expose
async def block_the_loop():
    worker.STUCK_SECONDS = 0
    print("blocking", flush=True)
    threading.Event().wait()


service.expose(terminate_a_child)


class Tally:
    """Adds things up."""

    def add(self, n: int) -> int:
        """Adds n."""
        return n


service.expose(Tally)
service.expose(Tally(), name="tally")
