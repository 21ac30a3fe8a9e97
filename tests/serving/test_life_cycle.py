import asyncio
import contextlib
import subprocess
import sys
import textwrap
import threading

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import aiorpc
from aiorpc.transport.grpc_setup import grpc
from tests.cli.daemon import daemon
from tests.support import PATIENCE, child_environment, free_port


def probe(address):
    """Liveness, and then readiness."""
    with grpc.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        asked = (health_pb2.HealthCheckRequest(service=name) for name in ("liveness", ""))
        return [
            check(each, timeout=PATIENCE).status == health_pb2.HealthCheckResponse.SERVING for each in asked
        ]


async def test_a_worker_is_live_while_its_model_blocks_the_loop_and_ready_only_afterwards(service):
    address, events, loading, loaded = f"127.0.0.1:{free_port()}", [], threading.Event(), threading.Event()

    @service.lifespan
    async def model():
        loading.set()
        loaded.wait(PATIENCE)
        service.expose(lambda: asyncio.sleep(0.05, "answer"), name="model")
        yield
        events.append("unloaded")

    @service.lifespan
    @contextlib.contextmanager
    def inner():
        yield
        events.append("inner")

    def meanwhile():
        loading.wait(PATIENCE)
        events.append(probe(address))
        with pytest.raises(aiorpc.Disconnected, match="is starting"):
            aiorpc.connect(address).wait()
        threading.Timer(0.1, loaded.set).start()
        with aiorpc.connect(address, connect_timeout=PATIENCE) as client:
            events.extend([client.call("model").wait(), probe(address)])

    outside = asyncio.get_running_loop().run_in_executor(None, meanwhile)
    async with aiorpc.serve(service, address):
        await outside
    assert events == [[True, False], "answer", [True, True], "inner", "unloaded"]
    async with aiorpc.serve(service) as server, aiorpc.connect(server.address) as client:
        call = client.call("model")
        await client.stats()
        await server.close()
        assert await call == "answer"


async def test_a_failed_start_leaves_the_earlier_lifespans_and_frees_the_port(service):
    address, left = f"127.0.0.1:{free_port()}", []

    @service.lifespan
    def first():
        try:
            yield
        finally:
            left.append("first")

    service.lifespan(lambda: (yield 1 / 0))
    with pytest.raises(ZeroDivisionError):
        await aiorpc.serve(service, address)
    async with aiorpc.serve(None, address):
        assert left == ["first"]


APP = """
    import asyncio, os, sys, aiorpc

    async def make():
        service = aiorpc.Service()

        @service.lifespan
        async def lifespan():
            service.expose(lambda: os.environ["WEIGHTS"] and 1 / 0, name="model")
            if os.environ["WEIGHTS"] == "endless":
                try:
                    print("loading", flush=True)
                    await asyncio.Future()
                finally:
                    print("gave up")
            yield
            print("cleaned up", file=sys.stderr)

        return service
"""


def test_the_daemon_takes_a_factory_logs_its_calls_and_says_why_it_cannot_start(tmp_path):
    (tmp_path / "app.py").write_text(textwrap.dedent(APP))
    flags = ["app:make", "--no-tracebacks", "--access-log-format", "json"]
    command = [sys.executable, "-m", "aiorpc", "worker", *flags, "--listen", ":0"]
    failing = subprocess.Popen(
        command, cwd=tmp_path, env=child_environment(), stderr=subprocess.PIPE, text=True
    )
    with failing, daemon(*flags, cwd=tmp_path, WEIGHTS="w") as worker:
        with aiorpc.connect(worker.address) as client, pytest.raises(ZeroDivisionError):
            client.with_options(metadata={"x-request-id": "r1"}).call("model").wait()
        worker.process.terminate()
        status, log = worker.outcome()
        complaint = failing.communicate(timeout=PATIENCE)[1]
    assert status == 0 and "request_id=r1" in log and "1 / 0" in log and log.endswith("cleaned up\n")
    assert '\n{"time": ' in log
    assert failing.returncode == 1 and complaint.endswith("cannot start: KeyError: 'WEIGHTS'\n")


def test_a_signal_during_the_start_unwinds_the_lifespan(tmp_path):
    (tmp_path / "app.py").write_text(textwrap.dedent(APP))
    command = [sys.executable, "-m", "aiorpc", "worker", "app:make", "--listen", ":0"]
    options = {"cwd": tmp_path, "env": child_environment(WEIGHTS="endless"), "text": True}
    with subprocess.Popen(command, stdout=subprocess.PIPE, **options) as worker:
        try:
            assert worker.stdout.readline() == "loading\n"
            worker.terminate()
            assert (worker.wait(PATIENCE), worker.stdout.read()) == (0, "gave up\n")
        finally:
            worker.kill()
