"""A worker's part in `aiorpc.process_group`."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import socket
import struct
import sys
import threading
import weakref
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from aiorpc import _torch
from aiorpc._torch import distributed as torch_distributed
from aiorpc._torch import nccl
from aiorpc.concurrency.executor import blocking
from aiorpc.lowlevel import hooking_handlers
from aiorpc.nn.collectives import abortable
from aiorpc.nn.collectives.checking import CheckingCollectives
from aiorpc.nn.collectives.private_group import (
    LOOPBACK,
    MEETING_TIMEOUT,
    choose_nccl_interface,
    reachable_host,
    serve_store,
    with_index,
)

_INTERFACE = "GLOO_SOCKET_IFNAME"
_GET_INTERFACE_ADDRESS = 0x8915  # Linux's SIOCGIFADDR.
_HANDOVER_SECONDS = 2.0  # For the group of a caller that has only just gone.

_taken = threading.Lock()  # A process has one default group.


class Rank:
    """The group ends with this object, and so with the caller that holds it."""

    def __init__(
        self, rank: int, addresses: Sequence[str], backend: str | None, device: torch.device | int | None
    ) -> None:
        torch_distributed.require("process_group")
        if backend is not None and not dist.is_backend_available(backend):
            raise ValueError(f"the torch of rank {rank} has no backend {backend!r}")
        self._rank, self._size, self._backend = rank, len(addresses), backend
        device = None if device is None else torch.device(device)
        self._device = device and with_index(device)
        if (
            device is not None
            and device.type != "cpu"
            and _torch.index_on_accelerator(self._device) not in range(torch.accelerator.device_count())
        ):
            raise ValueError(f"rank {rank} has no device {device}")
        self._host = reachable_host(rank, addresses)
        with blocking():
            if not _taken.acquire(timeout=_HANDOVER_SECONDS):
                raise RuntimeError("the worker is in another aiorpc.process_group")
        self._undo = contextlib.ExitStack()
        self._undo.callback(_taken.release)
        weakref.finalize(self, abortable.start_thread, self._undo.close).atexit = False
        if dist.is_initialized():
            self._undo.close()
            raise RuntimeError("the worker has a default process group already")
        self._aborted = threading.Event()
        self._store: Any = None
        self._server: Any = None  # Of the store. Only this holds it, so dropping it ends every wait there.

    def open_store(self) -> tuple[str, int]:
        self._server, address = serve_store(self._host)
        return address

    def connect(self, address: tuple[str, int]) -> None:
        """All do this before any joins, since nothing ends Gloo's wait for a rank that has given up."""
        with blocking():
            self._store = dist.TCPStore(*address, timeout=MEETING_TIMEOUT)
        # Gloo would listen on whatever the host's name resolves to, which the others may not reach.
        if _INTERFACE not in os.environ and (interface := _interface_with(self._host)):
            os.environ[_INTERFACE] = interface
            self._undo.callback(os.environ.pop, _INTERFACE, None)
        # The program may make groups of NCCL later, whatever the backend of this one.
        if dist.is_nccl_available() and (self._host == LOOPBACK or "nccl" in (self._backend or "nccl")):
            choose_nccl_interface(self._host)
        if dist.is_gloo_available() and "gloo" in (self._backend or "gloo"):
            dist.ProcessGroupGloo(dist.HashStore(), 0, 1, MEETING_TIMEOUT)  # It raises if it cannot listen.

    def join(self, timeout: timedelta | None) -> None:
        self._undo.callback(setattr, sys, "excepthook", sys.excepthook)  # torch wraps it each time.
        self._undo.callback(_end_groups)
        store, self._store = self._store, None
        if (index := _torch.index_on_accelerator(self._device)) is not None:
            torch.accelerator.set_device_index(index)  # Later handlers start on it too.
        # For as long as the group lasts, since those that FSDP makes read the settings again.
        current = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        is_chosen = index is not None or (
            current and "LOCAL_RANK" not in os.environ
        )  # 0 is just the default.
        self._undo.enter_context(nccl.settings(current if is_chosen else None))
        has_nccl = (
            self._device is not None and self._device.type == "cuda" and "nccl" in (self._backend or "nccl")
        )
        with blocking():
            dist.init_process_group(
                self._backend,
                store=store,
                rank=self._rank,
                world_size=self._size,
                timeout=timeout,
                device_id=self._device if has_nccl else None,
            )
        self._undo.enter_context(hooking_handlers(CheckingCollectives))
        self._undo.enter_context(abortable.checking_steps(functools.partial(_check_step, self._aborted)))
        store.set_timeout(timeout or torch_distributed.default_timeout(dist.get_backend()))

    def leave(self) -> None:
        self._undo.close()
        self._store = self._server = None

    # These are async so that they need no thread, of which a stuck worker may have none.

    async def abort(self) -> None:
        self._server = None
        self._aborted.set()
        await asyncio.to_thread(_abort_groups)

    async def waiting_at(self) -> int | None:
        """How many operations the rank has started, if it seems to be waiting for the others."""
        groups = torch_distributed.registered_groups()
        is_waiting = torch_distributed.is_any_thread_in_distributed() or any(
            map(torch_distributed.is_in_collective, groups)
        )
        return sum(map(torch_distributed.operations_started, groups)) if is_waiting else None


def _check_step(aborted: threading.Event) -> None:
    """NCCL's operations return once they are queued, and one that is aborted leaves garbage."""
    abortable.wait_for_nccl(torch_distributed.registered_groups())
    if aborted.is_set():
        raise RuntimeError("the process group was aborted, so the gradients may not have been reduced")


def _abort_groups() -> None:
    abortable.abort_plain(torch_distributed.registered_groups())


def _end_groups() -> None:
    if not dist.is_initialized():
        torch_distributed.forget_groups()
        return
    groups = torch_distributed.registered_groups()
    if any(map(torch_distributed.is_in_collective, groups)):
        _abort_groups()
    dist.destroy_process_group()
    # Freeing a group waits for its operations, and Gloo may have forgotten one until its timeout.
    abortable.start_thread(groups.clear)


def _interface_with(host: str) -> str | None:
    if sys.platform != "linux":
        return "lo0" if host == LOOPBACK and sys.platform == "darwin" else None
    import fcntl

    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):  # It has no IPv4 address.
                answer = fcntl.ioctl(probe, _GET_INTERFACE_ADDRESS, struct.pack("256s", name.encode()))
                if socket.inet_ntoa(answer[20:24]) == host:
                    return name
    return None
