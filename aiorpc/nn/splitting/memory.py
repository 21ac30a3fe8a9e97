"""How much memory a worker has left for a model."""

from __future__ import annotations

import contextlib
import os
import re
import resource
import socket
import sys
from pathlib import Path
from typing import NamedTuple

import torch


class Room(NamedTuple):
    pool: str  # The same for workers that take from the same memory.
    shared: int  # The bytes that are free there.
    own: int  # Those that the process's own limits leave it.


def room_on(device: str | None) -> tuple[str, int, int]:
    """On the worker. Returns the fields of a `Room`."""
    where = torch.empty(0, device=device or "cpu").device
    if where.type == "cpu":
        return socket.gethostname(), _free_on_host(), _left_by_limits()
    backend = torch.get_device_module(where)
    if not hasattr(backend, "mem_get_info"):
        return "", sys.maxsize, sys.maxsize
    cached = backend.memory_reserved(where) - backend.memory_allocated(where)
    name = getattr(backend.get_device_properties(where), "uuid", f"{socket.gethostname()} {where}")
    return str(name), backend.mem_get_info(where)[0] + cached, sys.maxsize


def _free_on_host() -> int:
    free = _field("/proc/meminfo", "MemAvailable") or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError, ValueError):  # It is in no control group with a limit.
        group = Path("/sys/fs/cgroup", Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip())
        used = int((group / "memory.stat").read_text().split()[1])  # Without the files that are cached.
        free = min(free, int((group / "memory.max").read_text()) - used)
    return free


def _left_by_limits() -> int:
    limits = {"VmSize": resource.RLIMIT_AS, "VmData": resource.RLIMIT_DATA}
    left = [
        limit - _field("/proc/self/status", name)
        for name, kind in limits.items()
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY
    ]
    return max(min(left, default=sys.maxsize), 0)


def _field(path: str, name: str) -> int:
    """In bytes, or 0 on a system without that file."""
    found = os.path.exists(path) and re.search(rf"^{name}:\s*(\d+) kB", Path(path).read_text(), re.MULTILINE)
    return int(found[1]) << 10 if found else 0
