"""This process's membership, between `init_rpc` and `shutdown`."""

from __future__ import annotations

import dataclasses
import threading

from aiorpc import Client
from aiorpc.compat import _core

UNSET_TIMEOUT = -1.0


@dataclasses.dataclass(frozen=True)
class WorkerInfo:
    """A worker's name and rank."""

    name: str
    id: int

    def __post_init__(self) -> None:
        try:
            _core.check_name(self.name)
        except ValueError as error:
            raise RuntimeError(str(error)) from None

    def __repr__(self) -> str:
        return f"WorkerInfo(id={self.id}, name={self.name})"


Destination = str | int | WorkerInfo


class Agent:
    def __init__(self, group: _core.Group, timeout: float) -> None:
        self.group = group
        self.timeout = timeout
        self._known: dict[str | int, WorkerInfo] = {}
        self.me = self.worker(group.name)

    def worker(self, to: Destination) -> WorkerInfo:
        if isinstance(to, WorkerInfo):
            return to
        if not isinstance(to, str | int):
            raise ValueError(f"a worker is given by its name, rank or WorkerInfo, not by {to!r}")
        known = self._known.get(to)
        if known is None or _core.rank_of(self.group, known.name) != known.id:
            self._known = {key: each for each in self.get_worker_infos() for key in (each.name, each.id)}
            known = self._known.get(to)
        if known is None:
            raise self._unknown(to)
        return known

    def get_worker_info(self, name: str | int | None = None) -> WorkerInfo:
        return self.me if name is None else self.worker(name)

    def get_worker_infos(self) -> list[WorkerInfo]:
        ranks = ((name, _core.rank_of(self.group, name)) for name in self.group.names)
        return [WorkerInfo(name, rank) for name, rank in ranks if rank is not None]

    def client(self, worker: WorkerInfo, timeout: float) -> Client:
        try:
            client = self.group[worker.name]
        except KeyError:
            raise self._unknown(worker.name) from None
        return _core.with_torch_options(client, self.seconds(timeout))

    def seconds(self, timeout: float) -> float | None:
        """From torch's convention, where -1 means the default and 0 means none."""
        if timeout == UNSET_TIMEOUT:
            return self.timeout or None
        return _core.check_seconds("timeout", timeout) or None

    def _unknown(self, to: object) -> RuntimeError:
        return RuntimeError(f"there is no worker {to!r}; the group has {', '.join(self.group.names)}")


active: Agent | None = None
starting = threading.RLock()


def current() -> Agent:
    agent = active
    if agent is None:
        # The others may finish `init_rpc`, and call, a moment before this process does.
        with _core.blocking(), starting:
            agent = active
    if agent is None:
        raise RuntimeError("RPC has not been initialized. Call init_rpc() first.")
    return agent
