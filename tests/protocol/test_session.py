"""Two sessions, wired together in memory. Their frames cross at any pace, and the wire may be cut."""

import collections
from random import Random

import pytest

from aiorpc import Disconnected, Limits, ProtocolError
from aiorpc.protocol.message import Message
from aiorpc.protocol.releases import REVISION
from aiorpc.protocol.sent import Request
from aiorpc.protocol.session import Session
from aiorpc.v1 import exchange_pb2 as pb

LIMITS = Limits(max_calls_in_flight=3, max_buffered_bytes=40)


class Asked(Request):
    def __init__(self, side, payload):
        self.number, self.fields, self.payload = side.session.refs.next_number(), {}, payload
        self.message = Message(payload, size=len(payload))
        self.outcomes = []

    def on_reply(self, envelope):
        self.outcomes.append("failed" if envelope.reply.HasField("failure") else envelope.payload)

    def fail(self, error):
        self.outcomes.append(error)


class Served:
    depth, is_stream = 0, False

    def __init__(self, side, envelope):
        self.side, self.number, self.payload, self.size = (
            side,
            envelope.id,
            envelope.payload,
            len(envelope.payload),
        )

    def start(self, refusal):
        assert refusal is None, "the sender went past its credit"
        self.side.ran.append(self.number)

    def echo(self):
        self.side.session.received.reply(self, {}, Message(self.payload, size=self.size))

    def abort(self, _):
        self.side.session.received.reply(self, {"failure": {"message": "stopped"}})

    on_session_end = abort


class Side:
    """A session, and a link that does nothing until it is told to."""

    transfers = ()

    def drop_borrowed(self, _):
        pass

    def __init__(self, is_client):
        self.session = Session(
            pb.Identity(revision=REVISION),
            LIMITS,
            lambda envelope, _: Served(self, envelope),
            is_client=is_client,
            label="",
        )
        self.session.attach(self)
        self.wire, self.asked, self.ran = collections.deque(), [], []

    def flush(self, *_): ...

    flush_soon = flush_lazily = flush

    def hello(self):
        return {}

    def on_hello(self, _):
        self.session.open()

    def on_envelope(self, *_): ...

    def ask(self, payload):
        self.asked.append(request := Asked(self, payload))
        self.session.sent.add(request)

    def write(self):
        outbox = self.session.outbox
        if frame := outbox.next_frame():
            self.send(frame)
        elif outbox.last is not None:
            self.send(pb.Frame(envelopes=[outbox.last]).SerializeToString())
            outbox.close()

    def send(self, frame):
        self.wire.append(frame)

    def read(self, other):
        if other.wire:
            self.session.receive(pb.Frame.FromString(other.wire.popleft()))


def pair():
    client, worker = Side(is_client=True), Side(is_client=False)
    worker.session.greet()
    return client, worker


def converse(seed):
    random, sides = Random(seed), pair()
    ending = random.choice([None, "cut", "close"])
    actions = {"ask": 3, "write": 6, "read": 6, "answer": 3, "withdraw": 0.5, ending: 0.05}
    for action in random.choices(list(actions), actions.values(), k=300):
        side, other = random.sample(sides, 2)
        if action == "ask":
            side.ask(random.randbytes(random.randrange(1, 30)))
        elif action == "write":
            side.write()
        elif action == "read":
            side.read(other)
        elif action == "answer" and (waiting := list(side.session.received.unanswered.values())):
            random.choice(waiting).echo()
        elif action == "withdraw" and side.asked and not (request := random.choice(side.asked[-6:])).answered:
            request.is_withdrawn = True
            side.session.sent.withdraw(request)
        elif action == "close":
            side.session.close(Disconnected("closed"))
        elif action == "cut":
            for each in sides:
                each.wire.clear()
                each.session.end(Disconnected("cut"))
    for _ in range(200):
        for side, other in (sides, sides[::-1]):
            side.write()
            other.read(side)
            for served in list(other.session.received.unanswered.values()):
                served.echo()
    if any(side.session.closed for side in sides):
        for side in sides:
            side.session.end(Disconnected("the stream has ended"))
    return sides


def test_every_request_ends_once_runs_at_most_once_and_knows_if_it_cannot_have_run():
    seen = collections.Counter()
    for seed in range(300):
        sides = converse(seed)
        for side, other in (sides, sides[::-1]):
            assert other.ran == sorted(set(other.ran)), seed
            assert not side.session.sent and not side.session.received.unanswered, seed
            for request in side.asked:
                assert len(request.outcomes) == 1 or (request.is_withdrawn and not request.outcomes), seed
                match request.outcomes:
                    case [bytes(payload)]:
                        assert payload == request.payload, seed
                        seen["echoed"] += 1
                    case [Disconnected(maybe_ran=False)]:
                        assert request.number not in other.ran, seed
                        seen["never ran"] += 1
                    case [Disconnected()]:
                        seen["may have run"] += 1
    assert len(seen) == 3 and min(seen.values()) > 50, seen


def test_requests_wait_for_the_hello_and_then_for_credit():
    client, worker = pair()
    for _ in range(5):
        client.ask(b"x")
    client.write()
    assert not client.wire
    for side, other in [(worker, client), (client, worker)]:
        side.write()
        other.read(side)
    assert worker.ran == [1, 3, 5]


@pytest.mark.parametrize(
    ("envelopes", "complaint"),
    [
        ([{"id": 1, "request": {}}], "not a hello"),
        ([{"hello": {"version": 99}}], "version 99"),
        ([{"hello": {"version": 1}}] * 2, "second hello"),
        ([{"hello": {"version": 1}}, {"id": 2, "request": {}}], "may pick"),
        ([{"hello": {"version": 1}}, *[{"id": 1, "request": {}}] * 2], "already in flight"),
        ([{"hello": {"version": 1}}, {"id": 2, "reply": {}}], "not in flight"),
    ],
)
def test_a_broken_rule_raises(envelopes, complaint):
    with pytest.raises(ProtocolError, match=complaint):
        pair()[1].session.receive(pb.Frame(envelopes=envelopes))
