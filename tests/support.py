"""Helpers that many test modules use."""

import asyncio
import inspect
import os
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parent.parent
TOKEN = "token-of-the-tests"
PATIENCE = 30.0
# By the lane that large buffers take.
LANES = {"shm": None, "grpc": ("grpc",), "unix": ("grpc", "unix"), "tcp": ("grpc", "tcp")}

# For a test, or as a module's `pytestmark`.
needs_use_counts = pytest.mark.skipif(
    not hasattr(torch._C, "_storage_Use_Count"), reason="this torch cannot tell who shares a storage"
)
needs_fsdp_on_cpu = pytest.mark.skipif(
    not hasattr(torch.cpu.Stream, "record_event"), reason="this torch runs FSDP2 only on accelerators"
)
both_lanes = pytest.mark.parametrize("lane", ["shm", "grpc"])


async def eventually(check, what="the condition", timeout=PATIENCE):
    """Waits for something that happens by itself but announces nothing, such as a batched release."""
    deadline = time.monotonic() + timeout
    while True:
        result = check()
        if inspect.isawaitable(result):
            result = await result
        if result:
            return result
        assert time.monotonic() < deadline, f"{what} did not come about in {timeout} s"
        await asyncio.sleep(0.005)


async def stat_reaches(client, key, value):
    async def check():
        return (await client.stats())[key] == value

    await eventually(check, f"{key} == {value} on {client.name}")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def child_environment(**extra):
    """For a Python child that is to import this checkout's `aiorpc` and `tests`."""
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("AIORPC_")}
    return {**inherited, "PYTHONPATH": str(ROOT), **extra}


def run_python(source, *args, timeout=100, **environment):
    """Runs a script in a new interpreter, which must exit with 0 and a quiet stderr. Returns its stdout."""
    command = [sys.executable, "-c", textwrap.dedent(source), *args]
    done = subprocess.run(
        command, env=child_environment(**environment), capture_output=True, text=True, timeout=timeout
    )
    assert (done.returncode, done.stderr) == (0, ""), done.stdout + done.stderr
    return done.stdout
