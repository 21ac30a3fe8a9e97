"""One replica's place in a private torch process group that can be broken up and formed again.

A collective waits for every member, however slow, so none of them ends by itself when a member fails. The
driver sees the failure and aborts that generation of the group. Its next call forms the next one.
"""

from __future__ import annotations

import os
import socket
import threading
import time
from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

from aiorpc._torch import distributed as torch_distributed
from aiorpc.config.addresses import Address
from aiorpc.nn.collectives import abortable

MEETING_TIMEOUT = timedelta(seconds=30)  # For connecting, once all members are known to be there.
_COLLECTIVE_TIMEOUT = timedelta(minutes=30)
_POLL_SECONDS = 0.005
_NO_GPU = "none"
_NCCL_INTERFACE = "NCCL_SOCKET_IFNAME"
_ONLY_LOOPBACK = "=lo"
LOOPBACK = "127.0.0.1"


class Membership:
    def __init__(self, rank: int, addresses: Sequence[str], device: torch.device) -> None:
        self.rank = rank
        self.size = len(addresses)
        self.generation = 0
        self.group: dist.ProcessGroup | None = None
        self.meeting_point: tuple[str, int] | None = None  # Of the store, which rank 0 serves.
        self._device = device
        self._host = reachable_host(rank, addresses)
        self._aborted = 0  # The latest generation that was.
        self._lock = threading.Lock()
        self._store: dist.Store | None = None
        if rank == 0:
            self._store, self.meeting_point = serve_store(self._host)

    def check(self, generation: int) -> None:
        if generation <= self._aborted:
            raise RuntimeError("the call was given up, because an earlier one of its group failed")

    def form(self, generation: int) -> None:
        """Waits for the other members to do the same."""
        if self._store is None:
            assert self.meeting_point is not None
            self._store = dist.TCPStore(*self.meeting_point, timeout=MEETING_TIMEOUT)
        store = dist.PrefixStore(str(generation), self._store)
        store.set(f"arrived{self.rank}", gpu := _gpu_of(self._device))
        arrivals = [f"arrived{rank}" for rank in range(self.size)]
        # Polled, because nothing can interrupt the store's own wait.
        while not store.check(arrivals):
            self.check(generation)
            time.sleep(_POLL_SECONDS)
        self.check(generation)
        host = None if "GLOO_SOCKET_IFNAME" in os.environ else self._host
        with_nccl = gpu != _NO_GPU and _suit_nccl([store.get(key).decode() for key in arrivals])
        if with_nccl:
            choose_nccl_interface(self._host)
        timeouts, bound = (
            (MEETING_TIMEOUT, _COLLECTIVE_TIMEOUT),
            with_index(self._device) if with_nccl else None,
        )
        group = torch_distributed.private_group(store, self.rank, self.size, host, timeouts, gpu=bound)
        if not with_nccl:  # torch batches NCCL's sends and receives only in a group of its own class.
            group = abortable.AbortableGroup(group)
        torch_distributed.remember(group)
        self.leave()
        with self._lock:
            self.group, self.generation = group, generation
        self.check(generation)

    def leave(self) -> None:
        with self._lock:
            group, self.group = self.group, None
        if group is not None:
            torch_distributed.forget(group)
            abortable.retire(group)

    def abort(self, generation: int) -> None:
        """From any thread, makes this member's collectives fail: those in progress, and later ones."""
        with self._lock:
            group = self.group if self._aborted < self.generation <= generation else None
            self._aborted = max(self._aborted, generation)
        if group is not None:
            abortable.abort(group)

    def wait_for_queued(self) -> None:
        if (group := self.group) is not None:
            abortable.wait_for_queued(group)

    def operations_started(self) -> int:
        group = self.group
        return 0 if group is None else torch_distributed.operations_started(group)

    def is_in_collective(self) -> bool:
        group = self.group
        return group is not None and abortable.is_in_collective(group)


def with_index(device: torch.device) -> torch.device:
    is_complete = device.type == "cpu" or device.index is not None
    return device if is_complete else torch.device(device.type, torch.accelerator.current_device_index())


def _gpu_of(device: torch.device) -> str:
    """Equal for two members if NCCL would take their GPUs for the same."""
    if device.type != "cuda" or not dist.is_nccl_available():
        return _NO_GPU
    return f"{os.environ.get('NCCL_HOSTID', '')}/{torch.cuda.get_device_properties(device).uuid}"


def _suit_nccl(gpus: Sequence[str]) -> bool:
    """It needs a GPU for each member."""
    return len(set(gpus) - {_NO_GPU}) == len(gpus)


def choose_nccl_interface(host: str) -> None:
    """Keeps NCCL off the network if all members are local. It reads its setting once in a process's life."""
    if host == LOOPBACK:
        os.environ.setdefault(_NCCL_INTERFACE, _ONLY_LOOPBACK)
    elif os.environ.get(_NCCL_INTERFACE) == _ONLY_LOOPBACK:
        raise RuntimeError(
            "NCCL in this worker listens on loopback only, as it does after a group of local workers. Start "
            f"the worker afresh, or with {_NCCL_INTERFACE} naming the interface that leads to the others."
        )


def serve_store(host: str) -> tuple[dist.Store, tuple[str, int]]:
    """Also returns its address. Left to itself, the store would listen on every interface."""
    torch_distributed.require("a process group")
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    address = host, listener.getsockname()[1]
    store = torch_distributed.store_on(listener, address, MEETING_TIMEOUT)
    return store, address


def reachable_host(rank: int, addresses: Sequence[str]) -> str:
    """This machine's address on the network that leads to the other workers: loopback if all are local."""
    parsed = [Address.parse(each) for each in (*addresses[rank + 1 :], *addresses[: rank + 1])]
    for address in parsed:
        if not address.is_loopback:
            family, kind, _, _, target = socket.getaddrinfo(address.host, 1, type=socket.SOCK_DGRAM)[0]
            with socket.socket(family, kind) as probe:
                probe.connect(target)  # Picks a route, and sends nothing.
                return probe.getsockname()[0]
    return LOOPBACK
