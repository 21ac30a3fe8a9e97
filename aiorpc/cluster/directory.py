"""Lets a user's other programs find the workers that their scripts have spawned, on Linux.

A worker keeps its address and token in a file without a name. Only its own user can open that, through
/proc, and it ends with the process, however that ends.
"""

from __future__ import annotations

import contextlib
import glob
import json
import os
from pathlib import Path
from typing import NamedTuple

from aiorpc.transport import memfd

_LABEL = "aiorpc-worker"


class Entry(NamedTuple):
    parent: int
    name: str
    pid: int
    address: str
    token: str


def announce(entry: Entry) -> None:
    if not memfd.AVAILABLE:
        return
    with contextlib.suppress(OSError):
        fd = memfd.empty(_LABEL)
        os.fchmod(fd, 0o600)
        os.write(fd, json.dumps(entry).encode())


def find() -> list[Entry]:
    found = []
    for process in glob.glob("/proc/[0-9]*"):
        with contextlib.suppress(OSError):
            if os.stat(process).st_uid == os.getuid():
                found += _announced_by(Path(process))
    return sorted(found)


def _announced_by(process: Path) -> list[Entry]:
    for link in (process / "fd").iterdir():
        with contextlib.suppress(OSError, TypeError, ValueError):
            is_entry = os.readlink(link).startswith(f"/memfd:{_LABEL} ")
            # A process that the worker has forked has the file too.
            if is_entry and (entry := Entry(*json.loads(link.read_text()))).pid == int(process.name):
                return [entry]
    return []
