"""Importing this has workers answer `Client.inspect()`."""

from __future__ import annotations

import os
import resource
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

from aiorpc import codec
from aiorpc.concurrency.future import Future, add_listener, failure_of, ignore_failure
from aiorpc.concurrency.jobs import in_thread
from aiorpc.debugging import stacks
from aiorpc.debugging.sizes import Scales, of_graphs
from aiorpc.errors import Unauthorized
from aiorpc.lazy import imported, torch, torch_private
from aiorpc.protocol.owned import OwnedValue
from aiorpc.runtime import hooks
from aiorpc.runtime.incoming import IncomingRequest
from aiorpc.runtime.messages import to_message
from aiorpc.utils.objects import type_name
from aiorpc.v1 import exchange_pb2 as pb

_LISTED = 100


class Inspection(IncomingRequest):
    """It takes no handler thread, since all of those may be what is stuck."""

    def proceed(self) -> None:
        if not self.trusted:
            raise Unauthorized("a worker that does not allow code keeps its stacks and values to itself")
        endpoint: Any = self.connection.endpoint
        self.connection.offered_service(while_draining=True)
        others = (each for each in endpoint.active if not isinstance(each, Inspection))
        requests = sorted(others, key=lambda each: each.began)
        calls = stacks.describe(requests, time.monotonic(), _LISTED)
        refs: dict[Any, set[str]] = defaultdict(set)
        graphs: dict[Any, set[str]] = defaultdict(set)
        for table in [each.refs for each in endpoint.connections]:
            holder = table.peer.name or table.connection.label
            for value in list(table.values.values()):
                if isinstance(value, OwnedValue) and value.is_settled and value.failure is None:
                    refs[value].add(holder)
            for graph in list(table.graphs.values()):
                if getattr(graph, "roots", None):
                    graphs[graph].add(holder)
        options = self.connection.sending
        report = in_thread(
            lambda: codec.encode({"calls": calls, **_weighed(refs, graphs)}, options), "aiorpc-inspect"
        )
        ignore_failure(report)  # The caller gets it.
        add_listener(report, lambda _: endpoint.loop.post(self._answer, report))

    def _answer(self, report: Future[codec.Encoded]) -> None:
        if (error := failure_of(report)) is not None:
            self.fail(error)
        else:
            self.succeed(to_message(report.value()))


def _weighed(refs: dict[Any, set[str]], graphs: dict[Any, set[str]]) -> dict[str, Any]:
    """Empties both, so that a caller who has the answer finds nothing kept for it."""
    scales = Scales()
    try:
        sizes = of_graphs([each.roots or () for each in graphs])
        return {
            "refs": _largest([(type_name(each.value), scales.of(each.value), refs[each]) for each in refs]),
            "graphs": _largest([(*size, names) for size, names in zip(sizes, graphs.values(), strict=True)]),
            "memory": _memory(),
        }
    finally:
        refs.clear()
        graphs.clear()


def _largest(rows: list[tuple[str, int | None, set[str]]]) -> list[dict[str, Any]]:
    rows.sort(key=lambda row: -(row[1] or 0))
    return [{"type": kind, "bytes": size, "holders": sorted(names)} for kind, size, names in rows[:_LISTED]]


def _memory() -> dict[str, Any]:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    memory: dict[str, Any] = {"peak_bytes": peak}
    if sys.platform == "linux":
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        memory["resident_bytes"] = pages * os.sysconf("SC_PAGE_SIZE")
    for index in torch_private.started_gpus() if imported("torch") and torch.cuda.is_initialized() else ():
        memory[f"cuda:{index}"] = {
            "allocated_bytes": torch.cuda.memory_allocated(index),
            "reserved_bytes": torch.cuda.memory_reserved(index),
        }
    return memory


hooks.operations[pb.OPERATION_INSPECT] = Inspection
