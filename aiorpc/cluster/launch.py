"""One process of a spawned worker, as its parent sees it."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import io
import multiprocessing.util
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

from aiorpc.cluster import child, output
from aiorpc.cluster.lifeline import Lifeline
from aiorpc.codec import failures
from aiorpc.concurrency import loops
from aiorpc.concurrency.future import Future, end_of, ignore_failure, resolve
from aiorpc.concurrency.jobs import in_thread
from aiorpc.config import QUIET_GRPC
from aiorpc.errors import Disconnected
from aiorpc.lazy import torch
from aiorpc.scripting.sources import SourcePickler
from aiorpc.v1 import exchange_pb2 as pb

_EXIT_SECONDS = child.GRACE + 20
_FROZEN_SECONDS = child.GRACE + 1

# Unlike multiprocessing's own "spawn", this does not import the parent's script again.
_BOOTSTRAP = """\
import sys
_, fd, parent, line, *sys.path[:] = sys.argv
del sys.argv[1:]
import signal
signal.signal(signal.SIGINT, lambda *_: None)
from aiorpc.cluster.child import main
main(int(fd), int(parent), int(line))
"""


class Launcher:
    """The settings that a fleet's processes have in common, as they were when the fleet began."""

    def __init__(self, service: Any, workers: int) -> None:
        self.service = service
        self.relays_output = output.needs_relay()
        self.path = list(sys.path)
        # OpenMP's threads spin while they wait, so too many of them slow everything.
        threads = max(torch.get_num_threads() // workers, 1)
        self.environment = {"OMP_NUM_THREADS": str(threads), **QUIET_GRPC, **os.environ}
        if self.relays_output:
            self.environment |= {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8:backslashreplace"}
        self._pickled = b""

    def pickled_service(self) -> bytes:
        if not self._pickled:
            SourcePickler(file := io.BytesIO()).dump(self.service)
            self._pickled = file.getvalue()
        return self._pickled


@dataclasses.dataclass
class Role:
    """The settings that are particular to one worker."""

    options: dict[str, Any]  # Of `serve`.
    env: dict[str, str]


class Process:
    def __init__(
        self, launcher: Launcher, role: Role, forked_beside: Sequence[Process] | None = None
    ) -> None:
        """It is forked if it is told of the siblings whose pipes it would inherit."""
        self.name: str = role.options["name"]
        self.fate: Future[str] = Future()  # How it has ended.
        self._is_watched = False
        self._sending: Future[None] | None = None
        service = launcher.pickled_service() if forked_beside is None else b""
        self._relay = output.Relay(self.name) if launcher.relays_output else None
        outputs = self._relay.childs_ends if self._relay else []
        self.pipe, theirs = multiprocessing.Pipe()
        self._lifeline = Lifeline()
        line = self._lifeline.childs_end
        try:
            if forked_beside is None:
                self._child: Any = _start(launcher, role, theirs, line, outputs)
                # A large service would fill the pipe before the child reads it, so a thread writes.
                self._sending = in_thread(lambda: self.pipe.send((service, role.options)))
            else:
                ours = [self.pipe, *(sibling.pipe for sibling in forked_beside)]
                settings = launcher.service, role.options
                arguments = theirs, ours, os.getpid(), line, settings, role.env, outputs
                self._child = multiprocessing.get_context("fork").Process(target=child.forked, args=arguments)
                self._child.start()
        except BaseException:
            self._lifeline.close()
            raise
        finally:
            theirs.close()
            for end in (line, *outputs):
                os.close(end)
        # At exit, multiprocessing waits for its children, though the loop that dismisses them may be idle.
        self._hang_up = multiprocessing.util.Finalize(None, _hang_up, [self.pipe], exitpriority=0)

    def exit_code(self) -> int | None:
        return self._child.poll() if isinstance(self._child, subprocess.Popen) else self._child.exitcode

    async def receive(self) -> Any:
        try:
            if self._sending is not None:
                await self._sending
            await loops.ready(self.pipe.fileno())
            os.set_blocking(self.pipe.fileno(), True)
            message = self.pipe.recv()
        except (EOFError, OSError):
            await self.ended()
            raise Disconnected(f"{self.name} ended with status {self.exit_code()} while starting") from None
        if isinstance(message, bytes):
            raise failures.to_error(pb.Failure.FromString(message), allow_code=True)
        return message

    async def introduce(self, peers: dict[str, str]) -> None:
        with contextlib.suppress(OSError):  # It has died, which `receive` reports.
            self.pipe.send(peers)
        await self.receive()

    def dismiss(self) -> None:
        self._hang_up()
        if self._sending is not None:
            ignore_failure(self._sending)
        self.pipe.close()

    def watch(self, on_exit: Callable[[Process, str], object] = lambda *_: None) -> None:
        """Starts a thread that waits for the exit. It belongs after the last fork, and before our own exit.

        `on_exit` runs on that thread, before anyone else hears of the end.
        """
        if not self._is_watched:
            self._is_watched = True
            if self._relay is not None:
                self._relay.start()
            threading.Thread(
                target=self._wait, args=[on_exit], name=f"aiorpc-{self.name}", daemon=True
            ).start()

    def _wait(self, on_exit: Callable[[Process, str], object]) -> None:
        self._child.wait() if isinstance(self._child, subprocess.Popen) else self._child.join()
        self._lifeline.close()
        if self._relay is not None:
            self._relay.drain()
        fate = f"{self.name} {_in_words(self.exit_code())}"
        on_exit(self, fate)
        resolve(self.fate, fate)

    async def ended(self, patience: float = _EXIT_SECONDS, *, is_silent: bool = False) -> None:
        """Kills it after `patience`, or sooner if it has stopped answering or a signal has stopped it."""
        self.watch()
        loop = asyncio.get_running_loop()
        timers = (
            loop.call_later(patience, self._child.kill),
            loop.call_later(
                _FROZEN_SECONDS, lambda: (is_silent or self._is_stopped()) and self._child.kill()
            ),
        )
        try:
            await end_of(self.fate)
        finally:
            for timer in timers:
                timer.cancel()

    def _is_stopped(self) -> bool:
        try:
            return os.waitid(os.P_PID, self._child.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None
        except (AttributeError, ChildProcessError):  # macOS lacks it.
            return False


def _start(
    launcher: Launcher, role: Role, pipe: Connection, line: int, outputs: Sequence[int]
) -> subprocess.Popen[bytes]:
    stdout, stderr = outputs or (None, None)
    return subprocess.Popen(
        [sys.executable, "-c", _BOOTSTRAP, str(pipe.fileno()), str(os.getpid()), str(line), *launcher.path],
        pass_fds=[pipe.fileno(), line],
        stdin=subprocess.DEVNULL,
        stdout=stdout,
        stderr=stderr,
        env=launcher.environment | role.env,
    )


def _in_words(exit_code: int | None) -> str:
    if exit_code is None or exit_code >= 0:
        return f"exited with code {exit_code}"
    names = {each.value: each.name for each in signal.Signals}
    hint = ", which often means that memory ran out" if -exit_code == signal.SIGKILL else ""
    return f"was killed by {names.get(-exit_code, f'signal {-exit_code}')}{hint}"


def _hang_up(pipe: Connection) -> None:
    # Shut down, not just closed: a forked child of ours may have a copy of the descriptor.
    with contextlib.suppress(OSError), socket.socket(fileno=os.dup(pipe.fileno())) as ours:
        ours.shutdown(socket.SHUT_RDWR)
