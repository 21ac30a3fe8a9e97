import logging
import warnings

import pytest

import aiorpc
from aiorpc.transport.grpc_setup import grpc
from tests.support import TOKEN


@pytest.fixture
async def server():
    async with aiorpc.serve(None, token=TOKEN) as server:
        yield server


@pytest.mark.parametrize("token", ["", "wrong", TOKEN[:-1], TOKEN + "x", TOKEN.upper()])
async def test_a_wrong_token_is_refused_and_harms_no_other_client(server, token, caplog):
    caplog.set_level(logging.DEBUG, "aiorpc")
    async with aiorpc.connect(server.address, token=TOKEN) as client:
        with pytest.raises(
            aiorpc.Unauthorized, match="token is wrong" if token else "needs a token"
        ) as caught:
            await aiorpc.connect(server.address, token=token, connect_timeout=1000)
        assert not caught.value.maybe_ran
        assert (await client.stats())["connections"] == 1
        assert TOKEN[:-1] not in f"{caught.value}{caplog.text}{client!r}{server!r}{await client.stats()}"


@pytest.mark.parametrize(
    ("header", "admitted"),
    [(f"Bearer {TOKEN}", True), (f"bearer {TOKEN}", True), (TOKEN, False), (f"Basic {TOKEN}", False)],
)
async def test_the_token_is_a_bearer_header_and_is_checked_before_the_greeting(server, header, admitted):
    async with grpc.aio.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel:
        call = channel.stream_stream("/aiorpc.v1.Worker/Exchange")(metadata=[("authorization", header)])
        if admitted:
            assert await call.read()
        else:
            with pytest.raises(grpc.aio.AioRpcError) as caught:
                await call.read()
            assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED


async def test_both_sides_default_to_the_environment(monkeypatch):
    monkeypatch.setenv("AIORPC_TOKEN", f"\ufeff{TOKEN}\r\n")
    async with aiorpc.serve(None) as server:
        for token in (None, TOKEN):
            async with aiorpc.connect(server.address, token=token) as client:
                assert await client.describe() == []
        with pytest.raises(aiorpc.Unauthorized):
            await aiorpc.connect(server.address, token="")


@pytest.mark.parametrize("token", ["secret\nline", "secrét", "secret" * 1000, b"secret"])
def test_a_token_that_cannot_travel_is_refused_without_being_shown(token):
    for opener in (lambda: aiorpc.serve(None, token=token), lambda: aiorpc.connect(":1", token=token)):
        with pytest.raises((TypeError, ValueError), match="a token is") as caught:
            opener()
        assert "secr" not in str(caught.value)


# Nothing below is awaited, so nothing listens or dials.


@pytest.mark.parametrize("options", [{"allow_code": True}, {"listen": "0.0.0.0:0"}, {"listen": "[::]:0"}])
def test_a_risky_worker_needs_credentials_or_insecure(options):
    encrypted = {"cert": "cert.pem", "key": "key.pem", "ca": "ca.pem"}
    for weak in ({}, {"token": " \n"}, {"tls": aiorpc.Tls(**encrypted)}):
        with pytest.raises(ValueError, match=r"needs a token.*insecure=True"):
            aiorpc.serve(None, **options, **weak)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        aiorpc.serve(None, **options, insecure=True)
        aiorpc.serve(None, **options, token=TOKEN, tls=aiorpc.Tls(**encrypted))
        aiorpc.serve(None, **options, tls=aiorpc.Tls(**encrypted, verify_clients=True))


def test_a_token_without_tls_draws_a_warning_beyond_loopback():
    with pytest.warns(UserWarning, match="unencrypted"):
        aiorpc.serve(None, "0.0.0.0:0", token=TOKEN)
    with pytest.warns(UserWarning, match="unencrypted"):
        aiorpc.connect("worker.example:7070", token=TOKEN)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        aiorpc.serve(None, "localhost:0", token=TOKEN)
        aiorpc.connect("[::1]:7070", token=TOKEN)
