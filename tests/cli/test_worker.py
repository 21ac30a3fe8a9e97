import asyncio
import signal
import socket
import sys
import urllib.request
from pathlib import Path

import pytest
import torch
import trustme

import aiorpc
from tests.cli.daemon import daemon
from tests.support import ROOT, TOKEN, stat_reaches

APP = "tests.cli.app:service"


def ipv6_or_ipv4():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return "127.0.0.1:0"
    return "[::1]:0"


async def test_sigterm_drains_and_exits_quietly(tmp_path):
    script = [Path(sys.executable).with_name("aiorpc")]  # Unlike `python -m`, it has no folder on its path.
    socket_path = tmp_path / "s"
    with daemon(
        "app:service", "--listen", f"unix:{socket_path}", cwd=ROOT / "tests/cli", command=script
    ) as worker:
        async with aiorpc.connect(worker.address) as client:
            running = client.call("wait_for_file", str(tmp_path / "go"))
            await stat_reaches(client, "calls_in_flight", 1)
            worker.process.terminate()
            await stat_reaches(client, "draining", True)
            with pytest.raises(aiorpc.Disconnected) as refused:
                await client.call("echo")
            assert not refused.value.maybe_ran
            (tmp_path / "go").touch()
            assert await running == "found"
        assert await asyncio.to_thread(worker.outcome) == (0, "")
    assert not socket_path.exists()


async def test_a_second_ctrl_c_ends_a_handler_that_is_inside_torch():
    with daemon("tests/cli/app.py:service", "--listen", ipv6_or_ipv4(), "--grace", "inf") as worker:
        async with aiorpc.connect(worker.address) as client:
            assert await client.call("terminate_a_child") == -signal.SIGTERM
            running = client.call("multiply_for_ever")
            await stat_reaches(client, "calls_in_flight", 1)
            worker.process.send_signal(signal.SIGINT)
            await stat_reaches(client, "draining", True)
            worker.process.send_signal(signal.SIGINT)
            with pytest.raises(aiorpc.Disconnected):
                await running
        assert await asyncio.to_thread(worker.outcome) == (0, "")


def test_a_blocked_loop_does_not_keep_the_worker_alive():
    with daemon(AIORPC_SERVICE=APP, AIORPC_GRACE="0") as worker, aiorpc.connect(worker.address) as client:
        running = client.call("block_the_loop")
        assert worker.process.stdout.readline() == "blocking\n"
        worker.process.terminate()
        status, errors = worker.outcome()
        assert status == 1 and "blocks the event loop" in errors
        with pytest.raises(aiorpc.Disconnected):
            running.wait()


def test_a_bare_worker_with_mutual_tls_a_token_and_metrics(tmp_path, cli):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "both.pem")
    (tmp_path / "token").write_text(TOKEN)
    trusting = ["--tls-ca", "ca.pem", "--token-file", "token"]
    certified = [*trusting, "--tls-cert", "both.pem", "--tls-key", "both.pem"]
    with daemon(
        "--allow-code", "--tls-verify-clients", "--metrics", ":0", *certified, cwd=tmp_path
    ) as worker:
        tls = aiorpc.Tls(ca="ca.pem", cert="both.pem", key="both.pem")
        with aiorpc.connect(worker.address, token=TOKEN, tls=tls) as client:
            assert client.call(torch.add, 1, 2).wait() == 3
        assert cli("list", worker.address, *certified) == (0, "The worker exposes no names.\n", "")
        assert cli("list", worker.address, *trusting)[0] == 1
        url = worker.process.stdout.readline().removeprefix("metrics on ").strip()
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as page:
            assert b'operation="call",outcome="ok"} 1.0' in page.read()
        worker.process.send_signal(signal.SIGINT)
        assert worker.outcome() == (0, "")
