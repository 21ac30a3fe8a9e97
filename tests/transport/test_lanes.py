"""The handshake and the sender's pool, without a connection."""

import itertools
import os
import types
from random import Random

import numpy as np
import pytest

from aiorpc import ProtocolError
from aiorpc.config import check_lanes
from aiorpc.limits import Limits
from aiorpc.transport import memfd
from aiorpc.transport.arena import Arena
from aiorpc.transport.deliveries import Deliveries
from aiorpc.transport.interfaces import Meter
from aiorpc.transport.pools import PAGE
from aiorpc.transport.shared_memory import SharedMemoryChannel
from aiorpc.v1 import exchange_pb2 as pb

pytestmark = pytest.mark.skipif(not memfd.AVAILABLE, reason="shared memory needs Linux")

SIZE = 256 * PAGE


class Side(SharedMemoryChannel):
    def __init__(self, is_client):
        self.said = []
        outbox = types.SimpleNamespace(put=self.said.append, release_block=lambda offset: None)
        session = types.SimpleNamespace(
            outbox=outbox, limits=Limits(shared_memory_bytes=SIZE), is_client=is_client
        )
        super().__init__(session, Deliveries(), Meter(), is_wanted=True)
        self.secret = self.hello()["shared_memory_secret"]

    def offer(self, secret):
        self.on_hello(pb.Hello(shared_memory_secret=secret))
        return self.said.pop()["shared_memory"]["offer"]

    def take_block(self, offset, size):
        return self.take(pb.Buffer(block=offset, size=size))


@pytest.fixture
def sides():
    client, worker = Side(is_client=True), Side(is_client=False)
    yield client, worker
    client.close()
    worker.close()


def accepts(side, offer):
    return side.accept(offer["pid"], offer["fd"])


@pytest.mark.parametrize("lanes", [(), ("shm", "rdma"), "udp"])
def test_unknown_lanes_are_refused(lanes):
    with pytest.raises(ValueError, match="lanes must be some of"):
        check_lanes(lanes)


def test_an_offer_is_accepted_once(sides):
    client, worker = sides
    offer = client.offer(worker.secret)
    assert accepts(worker, offer)
    assert not accepts(worker, offer)


def test_a_file_that_was_made_for_another_connection_is_refused(sides):
    """So it goes with another host, where the same pid and descriptor mean something else."""
    client, worker = sides
    assert not accepts(worker, client.offer(os.urandom(16)))


def test_a_side_does_not_take_its_own_file_for_the_others(sides):
    _, worker = sides
    assert not accepts(worker, worker.offer(worker.secret))


def test_a_descriptor_of_anything_else_is_refused(sides, tmp_path):
    _, worker = sides
    name = f"aiorpc-client-{worker.secret.hex()}"
    unsealed = memfd._libc.memfd_create(name.encode(), 0)
    os.ftruncate(unsealed, SIZE)
    descriptors = [unsealed, os.open(tmp_path / name, os.O_CREAT | os.O_RDWR), *os.pipe()]
    try:
        assert not any(accepts(worker, {"pid": os.getpid(), "fd": fd}) for fd in [*descriptors, 2**31 - 1])
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


def test_a_block_must_lie_in_the_file_and_be_free(sides):
    client, worker = sides
    with pytest.raises(ProtocolError, match="not agreed"):
        worker.take_block(0, 1)
    assert accepts(worker, client.offer(worker.secret))
    held = worker.take_block(0, SIZE)
    for offset, size in [(0, 1), (1, 1), (PAGE, SIZE), (SIZE, 1), (2**63, 2**63)]:
        with pytest.raises(ProtocolError, match="not free"):
            worker.take_block(offset, size)
    del held
    assert worker.take_block(0, 1).size == 1


@pytest.mark.parametrize("seed", range(5))
def test_blocks_never_overlap_and_all_of_the_pool_comes_back(seed):
    descriptor, mapping = memfd.create("aiorpc-test", SIZE)
    os.close(descriptor)
    random, arena, marks, live, refusals = Random(seed), Arena(mapping), itertools.cycle(range(1, 256)), [], 0

    def free(buffer, mark):
        assert (np.asarray(buffer) == mark).all()
        if random.random() < 0.5:
            offset = arena.lend(buffer)
            arena.take_back(offset)
            arena.take_back(offset)  # A receiver that says so twice must not get it handed out twice.

    for _ in range(2000):
        action = random.random()
        if action < 0.5:
            live.append((arena.allocate(random.randint(1, 40 * PAGE)), next(marks)))
            if live[-1][0] is None:
                refusals += 1
                live.pop()
            else:
                assert live[-1][0].block + live[-1][0].size <= SIZE
                np.asarray(live[-1][0]).fill(live[-1][1])
        elif action < 0.85 and live:
            free(*live.pop(random.randrange(len(live))))
        else:
            random.choice([arena.tick, arena.cool])()
    while live:
        free(*live.pop())
    assert refusals and arena.allocate(SIZE) is not None
