import contextlib
import json
import subprocess
import sys
import time

import pytest

import aiorpc
from tests.faults import hosts
from tests.support import TOKEN, child_environment

# Past `peer_timeout`, for a busy machine to act on it.
_SLACK = 4.0


@contextlib.contextmanager
def torchrun(host, rank, master):
    place = ["--nnodes=2", f"--node-rank={rank}", f"--master-addr={master.address}"]
    command = [sys.executable, "-m", "torch.distributed.run", *place, "-m", "tests.faults.partitioned_rank"]
    environment = child_environment(AIORPC_TOKEN=TOKEN, OMP_NUM_THREADS="1")
    with subprocess.Popen(host.command(*command), env=environment, stdout=subprocess.PIPE) as agent:
        try:
            yield agent
        finally:
            agent.kill()  # It would wait for the other agent, which it cannot reach.


def events_until(last, agent):
    events = {}
    while last not in events:
        line = agent.stdout.readline()
        assert line, f"the rank ended before {last!r}, after {events}"
        event = json.loads(line)
        events[event["event"]] = event
    return events


@pytest.mark.timeout(300)
@pytest.mark.heavy
def test_two_hosts_train_until_a_partition_ends_everything_with_typed_errors():
    if reason := hosts.why_unavailable():
        pytest.skip(reason)
    with (
        hosts.two_hosts() as pair,
        torchrun(pair[0], 0, pair[0]) as trainer,
        torchrun(pair[1], 1, pair[0]) as server,
    ):
        trained = events_until("trained", trainer)["trained"]
        hosts.partition(pair)
        cut_at = time.monotonic()
        near, far = events_until("close", trainer), events_until("close", server)

    assert trained["losses"] == pytest.approx(trained["local_losses"], rel=1e-4)
    assert trained["losses"][-1] < trained["losses"][0]
    assert trained["address"].startswith(f"{pair[1].address}:")
    for lane in ("shm", "unix"):
        assert trained["stats"]["lanes"][lane] == {"bytes_received": 0, "bytes_sent": 0}
    assert trained["stats"]["lanes"]["tcp"]["bytes_received"] > 0

    for name in ("call", "stream", "new call", "close"):
        assert near[name]["error"] == "Disconnected", near[name]
    assert near["training"]["error"] in ("Disconnected", "RefLost")
    assert near["ref"]["error"] == "RefLost"
    assert far["barrier"]["error"] == far["close"]["error"] == "Disconnected"
    assert "host1" in near["close"]["text"]
    assert "host0" in far["close"]["text"]

    print({name: round(event["at"] - cut_at, 1) for name, event in [*near.items(), *far.items()]})
    for event in (near["call"], near["stream"], near["training"], far["barrier"], far["emptied"]):
        assert 0 < event["at"] - cut_at < aiorpc.Limits().peer_timeout + _SLACK, event


@contextlib.contextmanager
def firewalled(host, role, address):
    command = host.command(sys.executable, "-W", "ignore", "-m", "tests.faults.firewalled", role, address)
    with subprocess.Popen(
        command, env=child_environment(), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def lane_of(client):
    print(file=client.stdin, flush=True)
    return json.loads(client.stdout.readline())


def test_a_firewall_that_drops_the_lanes_packets_only_moves_calls_to_the_stream():
    if reason := hosts.why_unavailable():
        pytest.skip(reason)
    with hosts.two_hosts() as (near, far):
        address = f"{far.address}:7070"
        with firewalled(far, "worker", address), firewalled(near, "client", address) as early:
            assert lane_of(early) == "tcp"
            far.ip("rule add sport 7071 blackhole")
            with firewalled(near, "client", address) as late:
                assert (lane_of(early), lane_of(late)) == ("grpc", "grpc")
