"""A client's calls do not wait behind everything that another client has queued."""

import asyncio
import threading

import pytest

import aiorpc
from tests.support import PATIENCE, stat_reaches


class Log:
    def __init__(self):
        self.entries = []
        self.gate = threading.Event()

    def note(self, entry):
        self.gate.wait(PATIENCE)
        self.entries.append(entry)


@pytest.mark.parametrize(("name", "threads"), [("note", 1), ("log.note", 4)], ids=["threads", "object"])
async def test_clients_take_turns(name, threads):
    service, log = aiorpc.Service(), Log()
    service.expose(log, name="log")
    service.expose(log.note)
    async with (
        aiorpc.serve(service, threads=threads) as server,
        aiorpc.connect(server.address) as flooder,
        aiorpc.connect(server.address) as bystander,
    ):
        calls = [flooder.call(name, index) for index in range(200)]
        await stat_reaches(bystander, "calls_in_flight", 200)
        calls.append(bystander.call(name, "bystander"))
        await stat_reaches(bystander, "calls_in_flight", 201)
        log.gate.set()
        await asyncio.gather(*calls)
    assert log.entries.index("bystander") <= 2
    assert [entry for entry in log.entries if entry != "bystander"] == list(range(200))
