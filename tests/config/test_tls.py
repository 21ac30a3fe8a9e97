import asyncio
import contextlib
import datetime

import pytest
import torch
import trustme

import aiorpc
from aiorpc import Tls
from tests.support import TOKEN, free_port

service = aiorpc.Service()
service.expose(torch.neg, name="neg")


@service.expose
async def ask_peer(x):
    return await aiorpc.current().peers["other"].call("neg", x)


class Authority:
    def __init__(self, folder):
        self._ca, self._folder, self._issued = trustme.CA(), folder, 0
        self.ca = folder / "ca.pem"
        self._ca.cert_pem.write_to_path(self.ca)

    def issue(self, *names, **options):
        """The `cert` and `key` of a `Tls`."""
        self._issued += 1
        leaf = self._ca.issue_cert(*names or ["127.0.0.1"], **options)
        files = {kind: self._folder / f"{kind}{self._issued}.pem" for kind in ("cert", "key")}
        leaf.cert_chain_pems[0].write_to_path(files["cert"])
        leaf.private_key_pem.write_to_path(files["key"])
        return files


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("ours"))


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("theirs"))


@pytest.fixture
def mutual(ours):
    return Tls(**ours.issue(), ca=ours.ca, verify_clients=True)


async def call_once(address, **options):
    async with aiorpc.connect(address, **options) as client:
        x = torch.arange(1 << 17)
        assert torch.equal(await client.call("neg", x), -x)


@pytest.mark.parametrize("lanes", [None, ["grpc"]])
async def test_calls_work_over_tls(ours, lanes):
    async with aiorpc.serve(service, tls=Tls(**ours.issue()), token=TOKEN) as server:
        await call_once(server.address, tls=Tls(ca=ours.ca), token=TOKEN, lanes=lanes)


@pytest.mark.parametrize("encrypted", [True, False])
async def test_an_eavesdropper_reads_neither_token_nor_data(ours, encrypted):
    heard, pumps = bytearray(), []

    async def pump(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            while data := await reader.read(1 << 16):
                heard.extend(data)
                writer.write(data)

    async def tap(reader, writer):
        far_reader, far_writer = await asyncio.open_connection(*server.address.split(":"))
        pumps.extend(map(asyncio.create_task, [pump(reader, far_writer), pump(far_reader, writer)]))

    settings = [Tls(**ours.issue()), Tls(ca=ours.ca)] if encrypted else [None, None]
    async with (
        aiorpc.serve(service, tls=settings[0], token=TOKEN) as server,
        await asyncio.start_server(tap, "127.0.0.1") as proxy,
    ):
        address = f"127.0.0.1:{proxy.sockets[0].getsockname()[1]}"
        await call_once(address, tls=settings[1], token=TOKEN, lanes=["grpc"])
    await asyncio.gather(*pumps)
    data = torch.arange(1000, 1004).numpy().tobytes()
    assert (TOKEN.encode() in heard, data in heard) == (not encrypted, not encrypted)


async def test_a_worker_that_cannot_prove_who_it_is_is_refused(ours, theirs):
    past = datetime.datetime(2001, 1, 1)
    expired = ours.issue(not_before=past - datetime.timedelta(days=1), not_after=past)
    for files, text in [
        (theirs.issue(), "certificate"),
        (expired, "certificate"),
        (ours.issue("worker.example"), "server_name"),
    ]:
        async with aiorpc.serve(service, tls=Tls(**files)) as server:
            with pytest.raises(aiorpc.Unauthorized, match=text):
                await call_once(server.address, tls=Tls(ca=ours.ca))


async def test_without_a_ca_a_private_certificate_is_refused(ours):
    async with aiorpc.serve(service, tls=Tls(**ours.issue())) as server:
        with pytest.raises(aiorpc.Unauthorized, match="certificate"):
            await call_once(server.address, tls=Tls())


async def test_server_name_says_which_name_to_expect(ours):
    async with aiorpc.serve(service, tls=Tls(**ours.issue("worker.example"))) as server:
        await call_once(server.address, tls=Tls(ca=ours.ca, server_name="worker.example"))
        with pytest.raises(aiorpc.Unauthorized):
            await call_once(server.address, tls=Tls(ca=ours.ca, server_name="other.example"))


async def test_tls_on_one_side_only_fails_with_a_hint(ours):
    for worker, client in [(Tls(**ours.issue()), None), (None, Tls(ca=ours.ca))]:
        async with aiorpc.serve(service, tls=worker) as server:
            with pytest.raises(aiorpc.Disconnected, match="tls="):
                await call_once(server.address, tls=client)


async def test_mutual_tls_admits_only_certificates_of_its_ca(ours, theirs, mutual):
    async with aiorpc.serve(service, tls=mutual, allow_code=True) as server:
        for files in ({}, theirs.issue("client.example")):
            with pytest.raises(aiorpc.Disconnected, match="client certificate") as caught:
                await call_once(server.address, tls=Tls(**files, ca=ours.ca))
            assert not caught.value.maybe_ran
        await call_once(server.address, tls=Tls(**ours.issue("client.example"), ca=ours.ca))


async def test_a_token_is_needed_on_top_of_a_certificate_if_it_is_set(mutual):
    async with aiorpc.serve(service, tls=mutual, token=TOKEN) as server:
        with pytest.raises(aiorpc.Unauthorized, match="needs a token"):
            await call_once(server.address, tls=mutual)


async def test_peers_and_pools_use_mutual_tls(mutual):
    async with (
        aiorpc.serve(service, tls=mutual) as other,
        aiorpc.serve(service, tls=mutual, peers={"other": other.address}) as server,
        aiorpc.pool([server.address], tls=mutual) as pool,
    ):
        assert await pool.call("ask_peer", torch.tensor(2)) == -2


async def test_bad_files_are_named(ours, tmp_path):
    good, other = ours.issue(), ours.issue()
    (junk := tmp_path / "junk.pem").write_text("not a certificate")
    for settings, kind, text in [
        ({}, ValueError, "needs cert and key"),
        ({**good, "key": other["key"]}, ValueError, other["key"].name),
        ({**good, "cert": junk}, ValueError, "junk.pem"),
        ({**good, "ca": junk}, ValueError, "junk.pem holds no PEM"),
        ({**good, "key": tmp_path / "absent.pem"}, FileNotFoundError, "absent.pem"),
    ]:
        with pytest.raises(kind, match=text):
            await aiorpc.serve(service, tls=Tls(**settings))
    with pytest.raises(ValueError, match=r"junk\.pem"):
        aiorpc.connect("127.0.0.1:1", tls=Tls(ca=junk))


async def test_files_are_read_as_editors_save_them(ours, tmp_path):
    files = {}
    for kind, path in {**ours.issue(), "ca": ours.ca}.items():
        files[kind] = str(tmp_path / kind)
        (tmp_path / kind).write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    async with aiorpc.serve(service, tls=Tls(**files, verify_clients=True)) as server:
        await call_once(server.address, tls=Tls(**files))


async def test_bad_settings_are_refused():
    with pytest.raises(ValueError, match="both cert and key"):
        Tls(cert="cert.pem")
    with pytest.raises(ValueError, match="needs the ca"):
        Tls(verify_clients=True)
    for contents in (b"-----BEGIN PRIVATE KEY-----\nsecret", "-----BEGIN PRIVATE KEY-----\nsecret"):
        with pytest.raises(TypeError, match="path") as caught:
            Tls(cert="cert.pem", key=contents)
        assert "secret" not in str(caught.value)
    with pytest.raises(TypeError, match=r"aiorpc\.Tls"):
        aiorpc.connect("127.0.0.1:1", tls=True)
    with pytest.raises(TypeError, match=r"aiorpc\.Tls"):
        await aiorpc.serve(service, tls=True, token=TOKEN)


async def test_a_worker_that_is_simply_absent_gets_no_hint_about_tls(ours, tmp_path):
    for address in (f"127.0.0.1:{free_port()}", f"unix:{tmp_path}/s"):
        for tls in (None, Tls(ca=ours.ca)):
            with pytest.raises(aiorpc.Disconnected, match=f"at {address}: "):
                await call_once(address, tls=tls)
