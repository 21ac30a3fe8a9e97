"""Processes that a test may kill, freeze or watch exit.

Importing torch takes seconds, so one process does it and forks the others. Each runs its script as
`__main__`, and leaves through the interpreter's ordinary exit.
"""

import atexit
import contextlib
import functools
import json
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

from tests.support import TOKEN, child_environment, eventually

_FORKER = """
import gc, json, os, sys
if os.fork():  # Outlives the test that needed it first, so it must not count as that test's child.
    os._exit(0)
import asyncio, aiorpc, pytest, torch
[getattr(aiorpc, name) for name in aiorpc.__all__]
gc.freeze()
for _line in sys.stdin:
    _order = json.loads(_line)
    if isinstance(_order, int):
        _pid, _status = os.waitpid(_order, os.WNOHANG)
        print(json.dumps(os.waitstatus_to_exitcode(_status) if _pid else None), flush=True)
    elif _pid := os.fork():
        print(_pid, flush=True)
    else:
        os.setsid()
        for _fd, _name in enumerate(["stdin", "stdout", "stderr"]):
            os.dup2(os.open(os.path.join(_order["folder"], _name), os.O_RDWR | os.O_APPEND), _fd)
        exec(_order["source"])
        break
"""


@functools.cache
def _forker():
    forker = subprocess.Popen(
        [sys.executable, "-c", _FORKER],
        env=child_environment(),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    forker.wait()
    atexit.register(forker.stdin.close)
    return forker


def _ask(order):
    print(json.dumps(order), file=_forker().stdin, flush=True)
    return json.loads(_forker().stdout.readline())


class Process:
    def __init__(self, source, folder):
        self._folder = Path(folder)
        self._status = None
        for name in ("stdin", "stdout", "stderr"):
            (self._folder / name).touch()
        self.pid = _ask({"source": textwrap.dedent(source), "folder": folder})

    @property
    def stdout(self):
        return (self._folder / "stdout").read_text()

    @property
    def stderr(self):
        return (self._folder / "stderr").read_text()

    def poll(self):
        if self._status is None:
            self._status = _ask(self.pid)
        return self._status

    async def first_line(self):
        await eventually(lambda: "\n" in self.stdout or self.poll() is not None, "a line of output", 60)
        assert "\n" in self.stdout, self.stderr
        return self.stdout.partition("\n")[0]

    async def ended(self):
        await eventually(lambda: self.poll() is not None, "the end of the process", 100)
        return self.poll()

    async def kill(self):
        os.kill(self.pid, signal.SIGKILL)
        await self.ended()

    def freeze(self):
        os.kill(self.pid, signal.SIGSTOP)


@contextlib.asynccontextmanager
async def running(source):
    """Starts a script that has `asyncio`, `aiorpc`, `os`, `pytest`, `sys` and `torch` imported."""
    with tempfile.TemporaryDirectory() as folder:
        process = Process(source, folder)
        try:
            yield process
        finally:
            if process.poll() is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                await process.kill()


async def output_of(source):
    """Runs a script, which must exit with 0 and a quiet stderr."""
    async with running(source) as process:
        assert (await process.ended(), process.stderr) == (0, ""), process.stdout + process.stderr
        return process.stdout


@contextlib.asynccontextmanager
async def lone_worker(listen="127.0.0.1:0", **options):
    """A worker that allows code and has no peers unless it is given some. It has an `address`."""
    source = f"""
        from aiorpc import Limits
        server = aiorpc.serve(None, {listen!r}, token={TOKEN!r}, allow_code=True, **{options!r}).wait()
        print(server.address, flush=True)
        server.wait_closed().wait()
    """
    async with running(source) as process:
        process.address = await process.first_line()
        yield process
