"""Two switchboards, wired together in memory. A seeded schedule decides every delay, cut, dial and move."""

import collections
from random import Random
from types import SimpleNamespace

import pytest

from aiorpc import Disconnected, Limits, ProtocolError
from aiorpc.protocol import frame_log, switchboard
from aiorpc.protocol.frames import CHUNK_TAG, UNNUMBERED_TAG, Chunk, FrameTransport
from aiorpc.protocol.switchboard import CUT, OPEN, RESUMING, TICKS, Driver, Switchboard
from aiorpc.v1 import exchange_pb2 as pb

MAX_FRAMES, MAX_BYTES, LARGEST_FRAME = 12, 600, 200
UNIX_MOVED = pb.Frame(envelopes=[{"unix_socket": {"moved": True}}]).SerializeToString()


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(frame_log, "MAX_FRAMES", MAX_FRAMES)
    monkeypatch.setattr(frame_log, "MAX_BYTES", MAX_BYTES)
    monkeypatch.setattr(switchboard, "CONFIRM_FRAMES", 4)
    monkeypatch.setattr(switchboard, "CONFIRM_BYTES", MAX_BYTES // 2)


class Pipe(FrameTransport):
    """One end of a stream or a socket. What it is sent waits until the schedule delivers it."""

    chunk_bytes = LARGEST_FRAME

    def __init__(self, lane, side):
        self.lane, self.receiver, self.inbox = lane, side.board.receiver_for(lane), collections.deque()
        self.is_writable, self.is_reading, self.is_closed, self.is_broken = True, False, False, False

    def send(self, frame):
        if not self.is_broken:
            self.other.inbox.append(frame)
        self.is_writable = len(self.other.inbox) < 5

    def send_chunk(self, head, data, owner):
        self.send(head + data)

    def start_reading(self):
        self.is_reading = True

    def read_the_rest(self):
        while self.is_reading and self.inbox:
            self.deliver()

    def close(self):
        self.is_closed, self.is_reading = True, False

    def deliver(self):
        frame = self.inbox.popleft()
        if self.lane == "tcp" and frame[:1] == bytes([CHUNK_TAG]) and len(frame) % 2:  # Filled in place.
            self.receiver.on_chunk(Chunk(0, 0, len(frame), memoryview(b""), frame), self.lane)
        else:
            self.receiver.on_frame(frame, self.lane)

    def step(self):
        """Does the next thing that this end has to tell its receiver. Returns whether there was any."""
        if self.is_closed:
            return False
        if not self.is_writable and not self.other.inbox:
            self.is_writable = True
            self.receiver.on_writable()
        elif self.is_reading and self.inbox:
            self.deliver()
        elif self.is_reading and (self.is_broken or self.other.is_closed):
            self.receiver.on_end(None)
        else:
            return False
        return True


class Side(Driver):
    """A real switchboard. This is its receiver and its driver, and only records what it is told."""

    def __init__(self, is_client):
        self.session = SimpleNamespace(
            is_client=is_client, label="", limits=Limits(), peer=True, closed=False, peer_is_draining=False
        )
        self.board = Switchboard(self.session, self)
        self.board.driver = self
        self.board.allow_resuming()
        self.sent, self.received, self.errors, self.probes = [], [], [], 0
        self.is_dialling = self.has_offer = self.is_waiting = False

    def write(self, random):
        """Like a link, it waits for `on_writable` once it has been turned down."""
        output = self.board.output
        self.is_waiting = self.is_waiting or not output.is_writable
        if not self.is_waiting:
            data = b"%d " % len(self.sent) + bytes(random.randrange(random.choice([10, LARGEST_FRAME - 10])))
            head = bytes([random.choice([0x0A, 0x0A, CHUNK_TAG])])
            self.sent.append(head + data)
            if head[0] == CHUNK_TAG:
                output.send_chunk(head, memoryview(data), None)
            else:
                output.send(head + data)

    def on_frame(self, frame, lane):
        if frame == UNIX_MOVED:
            self.board.on_moved("unix")
        else:
            self.received.append(frame)

    def on_chunk(self, chunk, lane):
        self.received.append(chunk.owner)

    def on_writable(self):
        self.is_waiting = False

    def on_end(self, error):
        self.errors.append(error)
        self.session.closed = True

    def dial(self):
        self.is_dialling = True

    def connect_tcp(self, offer):
        self.has_offer = True

    def drop_tcp_handshake(self):
        self.has_offer = False

    def probe(self):
        self.probes += 1


class Network:
    def __init__(self, seed=0):
        self.random, self.pipes, self.seen = Random(seed), [], collections.Counter()
        self.sides = self.client, self.worker = Side(is_client=True), Side(is_client=False)
        self.dialled = None  # The client's end of a stream that it does not use yet.
        self.has_unix = False
        for side, stream in zip(self.sides, self.connect("grpc"), strict=True):
            side.board.on_stream(stream)
            side.has_offer = True

    def connect(self, lane):
        near, far = (Pipe(lane, side) for side in self.sides)
        near.other, far.other = far, near
        self.pipes = [*(each for each in self.pipes if not each.is_closed), near, far]
        return near, far

    def write(self):
        self.random.choice(self.sides).write(self.random)

    def deliver(self):
        self.random.choice(self.pipes).step()

    def cut(self):
        """Each end gets only some of what was on its way, and learns of the cut in its own time."""
        if pipes := [each for each in self.pipes if each.lane != "unix" and not each.is_closed]:
            pipe = self.random.choice(pipes)
            for end in pipe, pipe.other:
                end.is_broken = True
                for _ in range(self.random.randint(0, len(end.inbox))):
                    self.seen["lost frame"] += end.inbox.pop()[0] != UNNUMBERED_TAG
            self.seen[f"cut of {pipe.lane}"] += 1

    def reach_worker(self):
        near, far = self.connect("grpc")
        self.worker.board.on_stream(far, resumes=True)
        self.worker.board.send_resume()
        self.worker.has_offer = True
        return near

    def dial(self):
        """First the worker takes the stream. The client takes it later, if the worker's `Resume` came."""
        if self.dialled is not None:
            stream, self.dialled = self.dialled, None
            if stream.inbox:
                self.seen[f"new stream while {self.client.board.state.name}"] += 1
                self.client.is_dialling = False
                self.client.board.on_stream(stream, resumes=True)
            else:
                stream.close()
        elif self.client.is_dialling:
            self.dialled = self.reach_worker()

    def duplicate_dial(self):
        """A dial that the client gave up long ago reaches the worker after all."""
        self.reach_worker().close()

    def duplicate_confirmation(self):
        inbox = self.random.choice(self.pipes).inbox
        if inbox and len(inbox[-1]) <= 3 and inbox[-1][0] == UNNUMBERED_TAG:
            inbox.append(inbox[-1])
            self.seen["duplicate confirmation"] += 1

    def age(self):
        self.worker.board.on_stream_too_old()

    def tick(self):
        if (board := self.random.choice(self.sides).board).silent_ticks < TICKS - 1:
            board.on_tick()

    def move_to_tcp(self):
        if self.client.has_offer and self.client.board.state is OPEN:
            near, far = self.connect("tcp")
            self.client.has_offer = False
            self.client.board.on_socket(near)
            if self.worker.has_offer and self.client.board.stream.other is self.worker.board.stream:
                self.worker.has_offer = False
                self.worker.board.on_socket(far)
            else:  # The secret was that of an earlier stream.
                far.close()

    def move_to_unix(self):
        if not self.has_unix and self.worker.board.state is OPEN:
            self.has_unix = True
            for side, socket in zip(self.sides, self.connect("unix"), strict=True):
                side.board.on_socket(socket)

    def settle(self):
        """Lets everything arrive, without faults and without ticks."""
        for _ in range(1000):
            self.dial()
            if not [each for each in self.pipes if each.step()] and not self.client.is_dialling:
                return
        raise AssertionError("the two sides never come to rest")

    def check(self):
        for side, other in (self.sides, self.sides[::-1]):
            assert not side.errors
            assert side.received == other.sent[: len(side.received)], "a frame is lost, repeated or early"
            kept = side.board.log.after(side.board.log.sent - len(side.board.log))
            assert len(kept) <= MAX_FRAMES + self.has_unix
            assert sum(size for _, (size, *_) in kept) < MAX_BYTES + LARGEST_FRAME + len(UNIX_MOVED)
            self.seen["full log"] += side.board.log.is_full
            self.seen[f"writing to {side.board.output.lane}"] += 1


def run(seed, faults):
    network = Network(seed)
    weights = {"write": 30, "deliver": 100, "dial": 10, "tick": 1, "move_to_tcp": 2, "move_to_unix": 0.1}
    weights |= {"cut": faults, "age": faults / 3, "duplicate_dial": faults / 5, "duplicate_confirmation": 3}
    for action in network.random.choices(list(weights), weights.values(), k=1000):
        getattr(network, action)()
        network.check()
    network.settle()
    network.check()
    for side, other in (network.sides, network.sides[::-1]):
        assert side.received == other.sent and side.board.state is OPEN
        assert not side.is_waiting, "a writer is never woken"
        other.board.on_tick()
        network.settle()
        assert not side.board.log, "frames are kept after a heartbeat"
    return network.seen


@pytest.mark.parametrize("faults", [0.7, 6], ids=["now and then", "again and again"])
def test_every_frame_arrives_once_and_in_order_and_little_is_kept(faults):
    seen = collections.Counter()
    for seed in range(100):
        try:
            seen += run(seed, faults)
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {error}") from error
    wanted = ["cut of grpc", "cut of tcp", "lost frame", "full log", "duplicate confirmation"]
    wanted += ["new stream while OPEN", "new stream while CUT", "writing to tcp", "writing to unix"]
    assert all(seen[each] >= 10 for each in wanted), seen


def test_a_session_ends_after_a_timeout_without_a_stream():
    client = Network().client
    client.board.on_end(None)
    for _ in range(TICKS):
        assert client.board.state is CUT and client.is_dialling and not client.errors
        client.board.on_tick()
    assert [type(error) for error in client.errors] == [Disconnected]


@pytest.mark.parametrize("answers", [True, False])
def test_a_silent_worker_behind_a_proxy_is_given_up_unless_it_answers_probes(answers):
    client = Network().client
    client.board.may_have_proxy = True
    for _ in range(3 * TICKS):
        probes = client.probes
        client.board.on_tick()
        if answers and client.probes > probes:
            client.board.on_probed(True)
    assert client.probes and bool(client.errors) != answers


def test_without_resuming_nothing_is_kept_and_a_cut_is_the_end():
    network = Network()
    for side in network.sides:
        side.board.forbid_resuming()
    network.client.write(network.random)
    network.settle()
    assert network.worker.received == network.client.sent != [] and not network.client.board.log
    network.client.board.on_end(None)
    assert network.client.errors == [None] and not network.client.is_dialling


def test_a_chunk_that_was_dropped_is_sent_again_as_an_empty_frame():
    network = Network()
    board, head = network.client.board, bytes([CHUNK_TAG])
    board.stream.is_broken = True
    for owner in ("dropped", "kept"):
        board.send_chunk(head, memoryview(owner.encode()), owner)
    board.log.blank(lambda owner: owner == "dropped")
    network.settle()
    assert network.worker.received == [b"", head + b"kept"]


def unnumbered(count, *envelopes):
    return pb.Frame(received=count).SerializeToString() + pb.Frame(envelopes=envelopes).SerializeToString()


@pytest.mark.parametrize(
    ("frame", "complaint"),
    [
        (unnumbered(3), "confirms 3 frames, of 2"),
        (unnumbered(0, {"resume": {}}), "has confirmed"),
        (unnumbered(1, {"tcp_socket": {"moved": True}}), "not there"),
        (b"\n\0", "does not begin with a Resume"),
    ],
)
def test_a_broken_rule_ends_the_session(frame, complaint):
    network = Network()
    board = network.worker.board
    board.send(b"\n\0")
    board.send(b"\n\0")
    board.on_frame(unnumbered(1), "grpc")
    network.reach_worker()
    assert board.state is RESUMING
    board.on_frame(frame, "grpc")
    (error,) = network.worker.errors
    assert isinstance(error, ProtocolError) and complaint in str(error)
