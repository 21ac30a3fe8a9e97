"""A worker in this process, so that a test can look at both ends of a lane."""

import contextlib
import ctypes
import mmap
from pathlib import Path

import torch

import aiorpc
from tests.support import TOKEN, eventually

MIB = 1 << 20


def filled(value, size=MIB):
    return torch.full((size,), value, dtype=torch.uint8)


def holds_only(tensor, value):
    return tensor.min() == tensor.max() == value


async def echo(value):
    return value


@contextlib.asynccontextmanager
async def local_worker(service=None, **options):
    options = {"token": TOKEN, "allow_code": True, **options}
    async with (
        aiorpc.serve(service, **options) as server,
        aiorpc.connect(server.address, **options) as client,
    ):
        await client.stats()  # By its reply, both sides have settled their offers of shared memory.
        yield client


async def shared_bytes(client):
    """What has reached and left the worker through shared memory."""
    counters = (await client.stats())["lanes"]["shm"]
    return counters["bytes_received"], counters["bytes_sent"]


async def comes_in_shared_memory(client, size=MIB):
    """Asks for results until one does: freed blocks reach their sender a moment later."""

    async def attempt():
        tensor = await client.call(filled, 255, size)
        return [tensor] if is_in_shared_memory(tensor) else None

    return (await eventually(attempt, "a result in shared memory"))[0]


def shared_mappings():
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {
        range(*(int(end, 16) for end in line.split()[0].split("-")))
        for line in lines
        if "memfd:aiorpc-" in line
    }


def mapping_of(tensor):
    return next((each for each in shared_mappings() if tensor.data_ptr() in each), None)


def is_in_shared_memory(tensor):
    return mapping_of(tensor) is not None


def resident_bytes(mapping):
    """How much memory the file behind a mapping takes up, whichever process touched it."""
    pages = ctypes.create_string_buffer(len(mapping) // mmap.PAGESIZE)
    assert (
        ctypes.CDLL(None).mincore(ctypes.c_void_p(mapping.start), ctypes.c_size_t(len(mapping)), pages) == 0
    )
    return pages.raw.count(1) * mmap.PAGESIZE
