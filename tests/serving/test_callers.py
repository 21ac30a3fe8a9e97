"""Who calls, with what, and what the worker says of it."""

import asyncio
import json
import logging
import os

import pytest

import aiorpc
from tests.config.test_tls import Authority
from tests.gateway.conftest import failure, request
from tests.support import eventually, stat_reaches


def who():
    call = aiorpc.current()
    return [call.caller, dict(call.metadata), call.request_id, call.function]


class Actor:
    def who(self):
        return who()


async def test_every_way_in_tells_the_same(service, start):
    service.expose(who)
    service.expose(Actor)
    service.expose(Actor(), name="actor")
    service.expose(lambda: (yield who()), name="items")
    service.expose(lambda x: [who()] * len(x), name="batch", batch=aiorpc.Batch())
    served = await start("b2", token={"a": "a1", "b": ["b1", "b2"]})
    sent = {"tenant": "t", "x-request-id": "r"}
    view = served.client.with_options(metadata={"Tenant": "t"}).with_options(metadata={"x-request-id": "r"})
    async with aiorpc.pool([served.client]) as pool:
        answers = [
            await view.call("who"),
            await view.remote("who").to_here(),
            await pool.with_options(metadata=sent).call("who"),
            await view.remote("Actor").call("who"),
            await view.ref("actor").call("who"),
            await view.call("actor.who"),
            *[item async for item in view.stream("items")],
            await view.call("batch", 0),
        ]
    names = ["who", "who", "who", "Actor.who", "actor.who", "actor.who", "items", "batch"]
    assert answers == [["b", sent, "r", name] for name in names]
    stock = await served.stub.Call(request("who"), metadata=[("authorization", "Bearer a1"), *sent.items()])
    caller, metadata, request_id, _ = stock.result.list.items
    assert (caller.text, set(metadata.dict.entries), request_id.text) == ("a", set(sent), "r")
    assert (await view.with_options(metadata=None).call("who"))[1] == {}


async def test_a_nested_call_inherits_the_request_id_and_no_metadata(workers):
    def outer():
        return who(), aiorpc.current().peers["worker1"].call(who).wait()

    own, nested = await workers[0].with_options(metadata={"tenant": "t"}).call(outer)
    assert (own[1], nested[1], nested[2]) == ({"tenant": "t"}, {}, own[2])
    assert (await workers[0].call(who))[2] != own[2]


async def test_a_batch_shows_each_of_its_callers(service, start):
    @service.expose(batch=aiorpc.Batch(2, max_wait=30))
    def batch(x):
        call = aiorpc.current()
        return [(each.metadata["n"], dict(call.metadata)) for each in call.batch]

    client = (await start()).client
    calls = [client.with_options(metadata={"n": n, "all": "1"}).call("batch", 0) for n in "ab"]
    assert await asyncio.gather(*calls) == [("a", {"all": "1"}), ("b", {"all": "1"})]


async def test_metadata_is_text_and_is_bounded(service, start):
    service.expose(who)
    served = await start()
    for bad in ({"a": 1}, {"a b": ""}, {"a": "x" * 9000}, {str(n): "" for n in range(65)}, "a"):
        with pytest.raises((TypeError, ValueError), match="metadata"):
            served.client.with_options(metadata=bad)
    error = await failure(served.stub.Call(request("who"), metadata=[(str(n), "") for n in range(65)]))
    assert error.code().name == "RESOURCE_EXHAUSTED"


async def test_baggage_of_full_size_leaves_the_caller_its_own_allowance(service, start):
    service.expose(who)
    sent = {"baggage": "k=" + "v" * 8190, "own": "x" * 8000}
    assert (await (await start()).client.with_options(metadata=sent).call("who"))[1] == sent


def replace(path, text):
    (fresh := path.with_suffix(".new")).write_text(text)
    os.replace(fresh, path)


async def test_a_token_file_is_followed_and_a_revoked_client_is_dropped(service, start, tmp_path, caplog):
    service.expose(who)
    service.expose(lambda: asyncio.sleep(100), name="wait")
    replace(file := tmp_path / "tokens", '{"old": "t1"}')
    served = await start("t1", token=file)
    stock = served.stub.Call(request("wait"), metadata=[("authorization", "Bearer t1")])
    await stat_reaches(served.client, "calls_in_flight", 1)
    for broken in ('{"old": ', "{", "[]", "{'a': 'b'}", ""):
        replace(file, broken)
        async with aiorpc.connect(served.server.address, token="t1") as client:
            assert (await client.call("who"))[0] == "old" and "keeping the credentials" in caplog.text
    replace(file, '{"new": "t2"}')
    async with aiorpc.connect(served.server.address, token="t2") as client:
        await eventually(lambda: served.client._dialer.latest.closed)
        assert (await client.call("who"))[0] == "new"
    with pytest.raises(aiorpc.Unauthorized):
        await served.client.call("who")
    assert (await failure(stock)).code().name == "UNAUTHENTICATED"
    replace(file, "{ }")
    for token in ("t2", "{ }", ""):
        with pytest.raises(aiorpc.Unauthorized):
            await aiorpc.connect(served.server.address, token=token)


@pytest.mark.parametrize("tokens", [{}, {"a": ""}, {"a": None}, {"": "t"}, {"a": "t", "b": "t"}])
def test_named_tokens_that_would_mislead_are_refused(tokens):
    with pytest.raises(ValueError, match="token"):
        aiorpc.serve(None, token=tokens)


async def test_a_certificate_names_its_caller_and_the_workers_can_be_renewed(service, tmp_path):
    service.expose(who)
    authority = Authority(tmp_path)
    own, renewed = authority.issue("old.test"), authority.issue("new.test")
    client_of = lambda name: aiorpc.connect(  # noqa: E731
        server.address, tls=aiorpc.Tls(ca=authority.ca, server_name=name, **authority.issue("search.test"))
    )
    tls = aiorpc.Tls(ca=authority.ca, verify_clients=True, **own)
    async with aiorpc.serve(service, tls=tls) as server, client_of("old.test") as before:
        for kind in own:
            os.replace(renewed[kind], own[kind])
        async with client_of("new.test") as after:
            assert (await before.call("who"))[0] == (await after.call("who"))[0] == "search.test"


def fail():
    try:
        {}["inner secret"]
    except KeyError:
        raise ValueError("no\nforged line")  # noqa: B904


async def test_an_error_is_logged_and_its_traceback_can_stay_there(service, start, caplog):
    service.expose(fail)
    served = await start(tracebacks=False)
    view = served.client.with_options(metadata={"x-request-id": "r\n7"})
    for call in (view.call("fail"), view.remote("fail").to_here()):
        with pytest.raises(ValueError, match="no") as caught:
            await call
        remote = caught.value.__cause__
        assert (remote.remote_traceback, remote.__context__) == ("", None)
    assert "aiorpc-traceback-bin" not in dict((await failure(served.stub.result("fail"))).trailing_metadata())
    first, *rest = caplog.records[0].getMessage().split("\n")
    assert "request_id=r?7 function=fail" in first and "inner secret" in "".join(rest)
    assert all(line.startswith("  ") for line in rest) and len(caplog.records) == 3


@pytest.mark.parametrize("form", [True, "json"])
async def test_the_access_log_has_one_line_for_each_call(service, start, caplog, form):
    caplog.set_level(logging.INFO, "aiorpc.access")
    service.expose(who)
    served = await start("t", token={"ops": "t"}, access_log=form)
    await served.client.with_options(metadata={"x-request-id": 'a "b"'}).call("who")
    await asyncio.gather(served.client.stats(), served.client.call("what"), return_exceptions=True)
    good, bad = (each.getMessage() for each in caplog.records if each.name == "aiorpc.access")
    if form == "json":
        wanted = {"request_id": 'a "b"', "caller": "ops", "function": "who", "outcome": "ok"}
        assert json.loads(good).items() >= wanted.items() and json.loads(bad)["outcome"] == "not_found"
    else:
        assert r'request_id="a \"b\"" caller=ops operation=call function=who outcome=ok' in good
