"""One process of a spawned worker, as its parent sees it."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import io
import json
import multiprocessing.util
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

from aiorpc.cluster import child, output, records, template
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
# Imports make little garbage, so the collector waits for `child.main`.
_BOOTSTRAP = """\
import sys
_, entry, arguments, *sys.path[:] = sys.argv
del sys.argv[1:]
import signal
signal.signal(signal.SIGINT, lambda *_: None)
import gc, json
gc.disable()
from aiorpc.cluster import child
getattr(child, entry)(*json.loads(arguments))
"""


class Launcher:
    """The settings that a fleet's processes have in common, as they were when the fleet began."""

    def __init__(self, service: Any, workers: int) -> None:
        self.service = service
        self.relays_output = output.needs_relay()
        self.path = list(sys.path)
        self.surroundings = child.Surroundings(records.Setup.here(), not self.relays_output)
        # OpenMP's threads spin while they wait, so too many of them slow everything.
        threads = max(torch.get_num_threads() // workers, 1)
        self.environment = {"OMP_NUM_THREADS": str(threads), **QUIET_GRPC, **os.environ}
        for name in child.launchers_variables():
            del self.environment[name]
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
    """Made with its pipes. One of the `start` functions gives it its child."""

    _child: Any

    def __init__(self, launcher: Launcher, role: Role) -> None:
        self.name: str = role.options["name"]
        self.fate: Future[str] = Future()  # How it has ended.
        self._last_record: Future[None] = Future()
        self._role = role
        self._is_watched = False
        self._sending: Future[None] | None = None
        self._surroundings = launcher.surroundings
        self._relay = output.Relay(self.name) if launcher.relays_output else None
        self._log = output.Relay(self.name, records.Receiver())
        self.pipe, self._theirs = multiprocessing.Pipe()
        self._lifeline = Lifeline()
        self._ends = [self._lifeline.childs_end, *self._log.childs_ends]
        self._outputs = self._relay.childs_ends if self._relay else []

    @classmethod
    def start(cls, launcher: Launcher, role: Role) -> Process:
        service = launcher.pickled_service()
        with (self := cls(launcher, role))._starting(service):
            fds = self._theirs.fileno(), *self._ends
            self._child = _python(launcher, role.env, "main", [*fds, os.getpid()], fds, self._outputs)
        return self

    @classmethod
    def start_forked(cls, launcher: Launcher, role: Role, siblings: Sequence[Process]) -> Process:
        """It would inherit the pipes of the `siblings`."""
        with (self := cls(launcher, role))._starting(None):
            ours = [self.pipe, *(sibling.pipe for sibling in siblings)]
            settings = launcher.service, role.options, launcher.surroundings
            ends = [*self._ends, *self._outputs]
            arguments = self._theirs, ours, os.getpid(), ends, settings, role.env
            self._child = multiprocessing.get_context("fork").Process(target=child.forked, args=arguments)
            self._child.start()
        return self

    @classmethod
    def start_all(cls, launcher: Launcher, roles: Sequence[Role]) -> Iterator[Process]:
        common = [
            {name: value for name, value in each.env.items() if name not in template.DEVICE_VARIABLES}
            for each in roles
        ]
        if len(roles) == 1 or common.count(common[0]) < len(roles) or not template.is_possible():
            yield from (cls.start(launcher, role) for role in roles)
            return
        service, (ours, theirs) = launcher.pickled_service(), multiprocessing.Pipe()
        with theirs, contextlib.ExitStack() as stack:
            made = [stack.enter_context(cls(launcher, role)._starting(service)) for role in roles]
            # Other variables may be secrets, which a command line would show.
            devices = [{name: each.env[name] for name in each.env.keys() - common[0]} for each in roles]
            ends = [[each._theirs.fileno(), *each._ends, *each._outputs] for each in made]
            fds = [theirs.fileno(), *(fd for own in ends for fd in own)]
            arguments = [theirs.fileno(), os.getpid(), ends, devices]
            source = template.Template(
                _python(launcher, common[0], "fork_all", arguments, fds, made[0]._outputs), ours
            )
            for index, each in enumerate(made):
                each._child = template.Adopted(source, index)
        yield from made

    @contextlib.contextmanager
    def _starting(self, service: bytes | None) -> Iterator[Process]:
        try:
            yield self
        except BaseException:
            self._lifeline.close()
            raise
        finally:
            self._theirs.close()
            for end in (*self._ends, *self._outputs):
                os.close(end)
        # At exit, multiprocessing waits for its children, though the loop that dismisses them may be idle.
        self._hang_up = multiprocessing.util.Finalize(None, _hang_up, [self.pipe], exitpriority=0)
        if service is not None:  # A large one would fill the pipe before the child reads it.
            self._sending = in_thread(
                lambda: self.pipe.send((service, self._role.options, self._surroundings))
            )

    def exit_code(self) -> int | None:
        return self._child.exitcode if isinstance(self._child, BaseProcess) else self._child.poll()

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
            self._log.start()
            if self._relay is not None:
                self._relay.start()
            threading.Thread(
                target=self._wait, args=[on_exit], name=f"aiorpc-{self.name}", daemon=True
            ).start()

    def _wait(self, on_exit: Callable[[Process, str], object]) -> None:
        self._child.join() if isinstance(self._child, BaseProcess) else self._child.wait()
        self._lifeline.close()
        if self._relay is not None:
            self._relay.drain()
        fate = f"{self.name} {_in_words(self.exit_code())}"
        on_exit(self, fate)
        resolve(self.fate, fate)
        self._log.drain()
        resolve(self._last_record)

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
        await end_of(self._last_record)

    def _is_stopped(self) -> bool:
        try:
            return os.waitid(os.P_PID, self._child.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None
        except (AttributeError, ChildProcessError):  # macOS lacks it.
            return False


def _python(
    launcher: Launcher,
    env: dict[str, str],
    entry: str,
    arguments: Any,
    fds: Sequence[int],
    outputs: list[int],
) -> subprocess.Popen[bytes]:
    """Runs a function of `child` in a new interpreter."""
    stdout, stderr = outputs or (None, None)
    return subprocess.Popen(
        [sys.executable, "-c", _BOOTSTRAP, entry, json.dumps(arguments), *launcher.path],
        pass_fds=fds,
        stdin=subprocess.DEVNULL,
        stdout=stdout,
        stderr=stderr,
        env=launcher.environment | env,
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
