"""The life of a process that `spawn` started.

Over its pipe it gets its settings, answers with its address, gets its peers and answers again. It then
serves until the pipe closes or its parent dies.
"""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import io
import os
import pickle
import re
import signal
import sys
import time
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from aiorpc.client import add_peer
from aiorpc.cluster import directory, lifeline, output, records, terminal
from aiorpc.cluster.process import Sleeper, load_service, prepare_to_exit
from aiorpc.codec import classes, failures
from aiorpc.concurrency.future import run_on
from aiorpc.lazy import numpy, torch
from aiorpc.runtime import hooks
from aiorpc.runtime.endpoint import Endpoint
from aiorpc.server import Server, endpoint_of, serve
from aiorpc.utils import malloc
from aiorpc.utils.forking import on_fork

GRACE = 2.0
_WATCH_SECONDS = 0.2
_ORPHAN_SECONDS = 3.0
_OF_A_RANK = re.compile(
    r"(LOCAL_|GROUP_|ROLE_|NODE_)?(RANK|WORLD_SIZE)|(PMI_|OMPI_COMM_WORLD_(LOCAL_)?)(RANK|SIZE)"
)
_OF_TORCHRUN = re.compile(r"MASTER_(ADDR|PORT)|ROLE_NAME|TORCHELASTIC_.*|TORCH_NCCL_ASYNC_ERROR_HANDLING")


class Surroundings(NamedTuple):
    """The parent's, as they were when the fleet began."""

    logging: records.Setup
    has_terminal: bool


Settings = tuple[Any, dict[str, Any], Surroundings]  # With the service, and the options of `serve`.


def launchers_variables() -> set[str]:
    """Those that give this process its rank. A worker that had them would take itself for that rank."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return {name for name in os.environ if _OF_A_RANK.fullmatch(name) or _OF_TORCHRUN.fullmatch(name)}
    found = set(filter(_OF_A_RANK.fullmatch, os.environ))
    return found if any(name.endswith("RANK") for name in found) else set()


def main(fd: int, line: int, log: int, parent: int) -> None:
    lifeline.hang_on(line)
    hooks.load()
    gc.freeze()
    gc.enable()
    os.set_inheritable(fd, False)
    pipe = Connection(fd)
    run(pipe, parent, log, None)


def fork_all(fd: int, parent: int, ends: list[list[int]], envs: list[dict[str, str]]) -> None:
    """Runs in a `Template`. The `ends` of each worker are its pipe, lifeline, log and outputs."""
    hooks.load()
    template, pids = os.getpid(), []
    for own, env in zip(ends, envs, strict=True):
        if pid := os.fork():
            pids.append(pid)
            continue
        for number, end in enumerate(own[3:], 1):
            os.dup2(end, number)
        for other in {fd}.union(*ends) - set(own[:3]):
            os.close(other)
        os.environ.update(env)
        _seed_afresh()
        while os.getppid() == template:
            time.sleep(0.001)
        return main(own[0], own[1], own[2], parent)
    with contextlib.suppress(EOFError, OSError):
        (pipe := Connection(fd)).send(pids)
        pipe.recv()
    os._exit(0)


def forked(
    pipe: Connection,
    parents_ends: list[Connection],
    parent: int,
    ends: list[int],
    settings: Settings,
    env: dict[str, str],
) -> None:
    """Runs a forked worker. The last `ends` are pipes for stdout and stderr, if those are relayed."""
    line, log, *outputs = ends
    lifeline.hang_on(line)
    for inherited in parents_ends:
        inherited.close()
    for number, (name, end) in enumerate(zip(("stdout", "stderr"), outputs, strict=False), 1):
        os.dup2(end, number)
        os.close(end)
        raw = io.FileIO(number, "w", closefd=False)
        setattr(sys, name, io.TextIOWrapper(raw, "utf-8", "backslashreplace", write_through=True))
    for name in launchers_variables():
        del os.environ[name]
    os.environ.update(env)
    if (threads := env.get("OMP_NUM_THREADS", "")).isdigit():  # The library has read it long ago.
        torch.set_num_threads(int(threads))
    for value in list(vars(sys.modules["__main__"]).values()):
        if issubclass(type(value), type) and value.__module__ == "__main__":
            classes.is_original[value] = False  # It is a copy, and follows the parent's.
    torch.set_anomaly_enabled(False)  # Each call brings its own.
    _seed_afresh()
    run(pipe, parent, log, settings)


def _seed_afresh() -> None:
    """Each would otherwise draw its parent's numbers. `random` sees to itself."""
    torch.seed()
    numpy.random.seed()


def _read_settings(pipe: Connection) -> Settings:
    service, options, surroundings = pipe.recv()
    return pickle.loads(service), options, surroundings


def run(pipe: Connection, parent: int, log: int, settings: Settings | None) -> None:
    # Ctrl-C reaches the whole process group. It is the parent's to handle, and the parent closes us.
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.set_wakeup_fd(-1)
    output.write_promptly()
    faulthandler.enable(2)
    malloc.limit_to_one_for_each_core()
    hooks.load()
    gc.freeze()  # Every full collection, and the exit, would otherwise walk all of torch's objects.
    try:
        service, options, surroundings = settings or _read_settings(pipe)
        records.forward(log, options["name"], surroundings.logging)
        terminal.lend(parent, options["name"], has_terminal=surroundings.has_terminal)
        server = serve(load_service(service) if isinstance(service, str) else service, **options).wait()
    except EOFError:
        return
    except Exception as error:
        failure = failures.of_handler(error, f"process {os.getpid()}", with_pickle=True)
        with contextlib.suppress(OSError):  # The parent hangs up as soon as it hears of one failure.
            pipe.send(failure.SerializeToString())
        return
    endpoint = endpoint_of(server)
    token = endpoint.options.own_token()
    directory.announce(directory.Entry(parent, options["name"], os.getpid(), server.address, token))
    signal.signal(signal.SIGTERM, lambda *_: endpoint.loop.post_later(server.close))
    # A process that a handler forks would inherit that, and so outlive its `terminate()`.
    on_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    try:
        pipe.send(server.address)
        peers = pipe.recv()
        run_on(endpoint.loop, lambda: _add_peers(endpoint, peers)).wait()
        pipe.send(True)
        _serve_until_dismissed(server, pipe, parent)
    except (EOFError, OSError):
        pass
    _stop(server, parent)


def _serve_until_dismissed(server: Server, pipe: Connection, parent: int) -> None:
    """Waits until the server closes, or the parent writes or dies.

    The pipe alone would miss the parent's death if a process that it forked has a copy.
    """
    try:
        watched, seconds = [pipe, os.pidfd_open(parent)], None
    except (AttributeError, OSError):  # Only Linux has an event for that.
        watched, seconds = [pipe], _WATCH_SECONDS
    sleeper = Sleeper(closed := server.wait_closed())
    while not closed.done() and os.getppid() == parent and not sleeper.sleep(seconds, *watched):
        pass


def _stop(server: Server, parent: int) -> None:
    """A handler that blocks the loop keeps the server from closing. The parent then kills us, if it lives."""
    closed = server.close(GRACE if os.getppid() == parent else 0)
    while not closed.done():
        is_orphan = os.getppid() != parent
        with contextlib.suppress(TimeoutError):
            closed.wait(_ORPHAN_SECONDS)
        if is_orphan and not closed.done():
            os._exit(1)
    prepare_to_exit(server)


async def _add_peers(endpoint: Endpoint, peers: dict[str, str]) -> None:
    for name, address in peers.items():
        add_peer(endpoint, name, address)
