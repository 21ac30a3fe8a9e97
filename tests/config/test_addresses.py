import os
import socket

import pytest

import aiorpc
from aiorpc.config.addresses import Address


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("127.0.0.1:7070", "127.0.0.1:7070"),
        (":7070", "127.0.0.1:7070"),
        (" LocalHost:7070\r\n", "localhost:7070"),
        ("grpc://gpu-1.example:7070", "gpu-1.example:7070"),
        ("GRPC://host:7070/", "host:7070"),
        ("tcp://my_service:0", "my_service:0"),
        ("[::1]:7070", "[::1]:7070"),
        ("grpc://[0:0::1]:65535", "[::1]:65535"),
        ("unix:/run/worker.sock", "unix:/run/worker.sock"),
        ("unix:///run/worker.sock", "unix:/run/worker.sock"),
        ("unix:worker.sock", f"unix:{os.path.abspath('worker.sock')}"),
    ],
)
def test_addresses_are_read_as_people_type_them(typed, meant):
    assert str(Address.parse(typed)) == meant
    assert Address.parse(typed) == Address.parse(meant)


@pytest.mark.parametrize(
    ("typed", "text"),
    [
        *[(each, "no port") for each in ("", "host", "7070", "host:", "[::1]", "grpc://host")],
        *[(f"host:{port}", "bad port") for port in ("http", "-1", "65536", "80/path", "1" * 5000, "\u0667")],
        *[(each, "brackets") for each in ("::1", "::1:7070", "[::g]:7070")],
        *[(f"{host}:1", "bad host") for host in ("a b", "user@host", "[host]", "-a", "a..b", "a" * 64)],
        ("1.2.3.400:1", "bad host"),
        ("a:1,b:2", "one address"),
        ("https://host:443", "unknown scheme"),
        ("unix:", "path"),
        ("unix:/a%41", "path"),
        ("unix:/a\0b", "path"),
        ("unix:/" + "a" * 200, "path"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_a_bad_address_is_refused_with_its_fault(typed, text):
    with pytest.raises(ValueError, match=text):
        Address.parse(typed)


def test_what_cannot_be_dialled_is_refused_at_once():
    with pytest.raises(TypeError, match="string"):
        aiorpc.connect(("localhost", 7070))
    with pytest.raises(ValueError, match="port 0"):
        aiorpc.connect("localhost:0")


def test_only_addresses_of_this_machine_count_as_loopback():
    for address in (":1", "localhost:1", "127.8.0.1:1", "[::1]:1", "unix:/a"):
        assert Address.parse(address).is_loopback
    for address in ("0.0.0.0:1", "[::]:1", "192.0.2.1:1", "localhost.example:1", "127.0.0.1.example:1"):
        assert not Address.parse(address).is_loopback


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.mark.parametrize(
    "listen",
    [
        ":0",
        "localhost:0",
        "grpc://127.0.0.1:0",
        pytest.param("[::1]:0", marks=pytest.mark.skipif(not has_ipv6(), reason="no IPv6 loopback")),
        "unix:{folder}/worker.sock",
        "unix:{folder}/a b?#é.sock",
    ],
)
async def test_every_form_can_be_served_and_dialled(listen, tmp_path_factory):
    listen = listen.format(folder=tmp_path_factory.mktemp("s"))
    async with aiorpc.serve(None, listen) as server, aiorpc.connect(server.address) as client:
        assert (await client.stats())["pid"] == os.getpid()
        assert not listen.startswith("unix:") or os.path.exists(listen.removeprefix("unix:"))
