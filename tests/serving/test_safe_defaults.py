"""What a careless caller, or a careless worker, cannot do to the other side."""

import asyncio
import dataclasses
import json
import os
import resource
from decimal import Decimal
from fractions import Fraction

import pydantic
import pytest
import torch

import aiorpc
from aiorpc.cli import main
from aiorpc.protocol import sent
from tests.codec.support import round_trip
from tests.support import eventually
from tests.transport.support import MIB, filled

CODES = "\x1b[2J\x07\r\x9b\u202e"


def is_text(text):
    return text.replace("\n", "").isprintable()


class Head(torch.nn.Linear):
    def wipe(self):
        self.weight.zero_()


async def test_a_module_offers_only_its_forward_unless_told_otherwise(service, start):
    service.expose(model := Head(2, 1), name="model")
    service.expose(Head)
    service.expose(wider := Head(2, 1), name="wider", methods=["wipe"])
    client, x = (await start()).client, torch.ones(2)
    assert await client.call("model", x) == await client.call("model.forward", x) == model(x)
    for ref in client.ref("model"), client.remote("Head", 2, 1):
        assert (await ref.call("forward", x)).shape == (1,)
        for method in "wipe", "reset_parameters":
            with pytest.raises(aiorpc.NotFound, match="methods="):
                await ref.call(method)
    await client.call("wider.wipe")
    assert model.weight.all() and not wider.weight.any()


async def test_calls_that_are_held_back_are_bounded_in_bytes(service, start, monkeypatch):
    monkeypatch.setattr(sent, "_LEAST_BACKLOG_BYTES", 0)
    opened = asyncio.Event()

    @service.expose
    async def slow(x):
        await opened.wait()
        return len(x)

    client = (await start(limits=aiorpc.Limits(max_buffered_bytes=5 * MIB // 2))).client
    for _ in range(2):  # All the room comes back.
        opened.clear()
        calls = [client.call("slow", filled(1)) for _ in range(6)]
        for refused in calls[4:]:
            with pytest.raises(aiorpc.Overloaded, match="max_buffered_bytes") as caught:
                await refused
            assert not caught.value.maybe_ran
        calls[3].cancel()
        calls[3] = client.call("slow", filled(1))
        opened.set()
        assert await asyncio.gather(*calls[:4]) == [MIB] * 4
    assert await asyncio.gather(*(client.call("slow", filled(1, 3 * MIB)) for _ in range(2))) == [3 * MIB] * 2


async def test_the_other_sides_text_stays_text_in_logs_and_errors(service, start, caplog, logged_errors):
    @service.expose
    def check(name):
        raise ValueError(name)

    client, text = (await start(access_log=True)).client, f"{CODES}\nERROR forged"
    with pytest.raises(ValueError) as caught:
        await client.with_options(metadata={"x-request-id": "a b"}).call("check", text)
    assert caught.value.args == (text,) and is_text(str(caught.value.__cause__))
    dropped = client.call("check", text)
    await eventually(dropped.done)
    del dropped
    await eventually(lambda: logged_errors, "the report of the dropped failure")
    logged_errors.clear()
    assert is_text(caplog.text) and caplog.text.count("\n  ERROR forged") >= 3
    assert "\nERROR forged" not in caplog.text


async def test_a_workers_text_stays_text_on_the_command_line(service, start, capsys):
    @service.expose
    def answer(fails):
        if fails:
            raise ValueError(CODES)
        return CODES

    answer.__doc__ = f"Codes: {CODES}."
    address = (await start()).server.address
    assert await asyncio.to_thread(main, ["call", address, "answer", "false"]) == 0
    assert is_text(out := capsys.readouterr().out) and json.loads(out) == CODES
    for command in ["call", address, "answer", "true"], ["list", address]:
        await asyncio.to_thread(main, command)
        assert is_text(shown := "".join(capsys.readouterr())) and r"\u001b[2J" in shown


@pytest.mark.parametrize(
    "make",
    [
        lambda: Decimal("1e10000000"),
        lambda: Decimal("-1e-10000000"),
        lambda: Decimal("7" * 100_000),
        lambda: [Decimal("1e10000") for _ in range(100)],
        lambda: [Decimal(1), 1 << 1_000_000],
    ],
)
def test_numbers_that_are_slow_to_convert_need_a_receiver_that_allows_code(make):
    with pytest.raises(aiorpc.LimitExceeded, match="digits"):
        round_trip(make())
    assert round_trip(make(), allow_code=True) == make()


def test_everyday_decimals_and_lone_huge_ints_travel():
    for value in [Decimal("1e308")] * 50_000, Decimal("3" * 10_000), Decimal("-Infinity"), 1 << 1_000_000:
        assert round_trip(value) == value


class Price(pydantic.BaseModel):
    amount: Decimal


@dataclasses.dataclass
class Share:
    part: Fraction


async def test_validation_refuses_numbers_that_are_slow_to_convert(service, start):
    @service.expose(validate=True)
    def take(price: Price | None = None, shares: list[Share] = (), note: str = ""):
        return str(price and price.amount), [str(each.part) for each in shares], note

    client = (await start()).client
    for number in "1e10000000", f"1e-{'0' * 5000}10_000_000 ", 1 << 1_000_000:
        for arguments in {"price": {"amount": number}}, {"shares": [{"part": number}]}:
            with pytest.raises(aiorpc.Rejected, match="too long"):
                await client.call("take", **arguments)
    taken = await client.call("take", {"amount": "1.50"}, [{"part": "1/3"}], "1e10000000")
    assert taken == ("1.50", ["1/3"], "1e10000000")


async def test_a_worker_that_is_short_of_descriptors_says_so_and_recovers(start, caplog):
    served, limits, fillers = await start(), resource.getrlimit(resource.RLIMIT_NOFILE), []
    highest = max(map(int, os.listdir("/dev/fd")))
    resource.setrlimit(resource.RLIMIT_NOFILE, (highest + 20, limits[1]))
    try:
        with pytest.raises(OSError):
            while True:
                fillers.append(os.open(os.devnull, os.O_RDONLY))
        for _ in range(6):
            os.close(fillers.pop())
        with pytest.raises(aiorpc.Overloaded, match="file descriptors"):
            await aiorpc.connect(served.server.address)
        assert caplog.text.count("ulimit -n") == 1
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        for each in fillers:
            os.close(each)
    async with aiorpc.connect(served.server.address) as client:
        assert (await client.stats())["connections"] == 2
