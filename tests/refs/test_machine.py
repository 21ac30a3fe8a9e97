"""Parties create, hand off and drop refs, and crash, while their messages arrive in any order.

The tables and the hand-off rules are the real ones. Only the wires are made up.
"""

import collections
import functools
import gc
import itertools
import random
import weakref

import pytest

from aiorpc import Limits
from aiorpc.protocol import handoff
from aiorpc.protocol.handoff import Ask, RefRow
from aiorpc.protocol.owned import OwnedValue, OwnerTable, new_id
from aiorpc.protocol.refs import RefTable, RemoteRef
from aiorpc.v1 import exchange_pb2 as pb

SEEDS = range(300)


class End:
    """A party's end of one connection. What it sends arrives in order, whenever the test lets it."""

    def __init__(self, party, is_client):
        self.party = party
        self.unsent = collections.deque()  # Messages, each with what must live until it is written.
        self.sent = collections.deque()
        self.released = []
        self.lost = False
        self.table = RefTable(self, self.released.append, Limits(), is_client=is_client)
        self.asked = {}

    def send(self, *message, keep=None):
        if not self.lost:
            self.unsent.append((message, keep))

    def write(self):
        """As the outbox does: releases go ahead of whatever else is waiting."""
        if self.released:
            self.sent.append(("release", self.released.copy()))
            self.released.clear()
        if self.unsent:
            self.sent.append(self.unsent.popleft()[0])

    def ask(self, operation, hold, then):
        if self.lost:
            then(False)
        else:
            number = self.table.next_number()
            self.asked[number] = hold, then
            self.send("request", number, operation, hold.number, hold.id)

    def read(self):
        kind, *fields = self.other.sent.popleft()
        getattr(self, f"on_{kind}")(*fields)

    def on_release(self, numbers):
        self.table.on_release(numbers)

    def on_reply(self, number, succeeded):
        self.asked.pop(number)[1](succeeded)

    def on_request(self, number, operation, hold, ref_id):
        reply = functools.partial(self.send, "reply", number)
        if operation == pb.OPERATION_CONFIRM:
            place = self.table.values.get(hold)
            if isinstance(place, RemoteRef):
                place.table.connection.ask(operation, place, reply)
            else:
                reply(place is not None)
            return
        entry = (
            self.party.owned.find(ref_id) if operation == pb.OPERATION_ACQUIRE else self.party.make(ref_id)
        )
        if entry is not None:
            self.table.check_peer_number(hold)
            self.table.keep_ref(hold, entry)
        reply(entry is not None)

    def on_ref(self, ref):
        passed = handoff.take(ref, self.table, self.party.owned)
        assert passed is not None, "a returning ref was freed early"
        self.party.receive(passed.place, self)

    def lose(self):
        self.lost = True
        self.unsent.clear()
        self.table.on_lost()
        while self.asked:
            self.asked.popitem()[1][1](False)


class Party:
    def __init__(self, world, name):
        self.world = world
        self.identity = pb.Identity(id=name.encode(), name=name)
        self.owned = OwnerTable()
        self.ends = {}
        self.peers = set()  # The parties that it may go to directly.
        self.handles = []
        self.alive = True

    def make(self, ref_id):
        entry = self.owned.create(ref_id)
        self.world.values[ref_id] = weakref.ref(entry)
        return entry

    def receive(self, place, end):
        is_relayed = isinstance(place, RemoteRef) and place.owner is not None and place.table is end.table
        if is_relayed and place.owner.name in self.peers:
            self._trade(handoff.go_direct(place, self.ends[place.owner.name].table), None)
        else:
            self.handles.append(place)

    def _trade(self, steps, answer):
        try:
            ask = steps.send(answer)
        except StopIteration as end:
            self.world.seen["went direct" if end.value.owner is None else "stayed relayed"] += 1
            if self.alive:
                self.handles.append(end.value)
        else:
            self.world.seen["overtook the creation"] += ask.operation == pb.OPERATION_CONFIRM
            ask.hold.table.connection.ask(ask.operation, ask.hold, functools.partial(self._trade, steps))


class World:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.values = {}
        self.seen = collections.Counter()
        self.parties = [Party(self, name) for name in "abcde"[: self.random.randint(3, 5)]]
        self.ends = []
        for pair in itertools.combinations(self.parties, 2):
            ends = [End(party, is_client=party is pair[0]) for party in pair]
            for end, other in (ends, ends[::-1]):
                end.other = other
                end.table.peer.CopyFrom(other.party.identity)
                end.party.ends[other.party.identity.name] = end
                end.pace = self.random.choice([1, 1, 10])
                if self.random.random() < 0.7:
                    end.party.peers.add(other.party.identity.name)
            self.ends += ends

    def act(self):
        party = self.random.choice([party for party in self.parties if party.alive])
        end = self.random.choice(list(party.ends.values()))
        actions = {"own": 3, "create": 10, "hand off": 60, "drop": 30, "cut": 0.7, "crash": 0.7}
        (action,) = self.random.choices(list(actions), actions.values())
        if action == "own":
            party.handles.append(party.make(new_id()))
        elif action == "create":
            party.handles.append(end.table.new_ref(new_id()))
            end.ask(pb.OPERATION_UNSPECIFIED, party.handles[-1], bool)
        elif action == "hand off" and party.handles and not end.lost:
            passed = RefRow(self.random.choice(party.handles[-3:]))
            ref = pb.Ref(**handoff.give(passed, end.table))
            self.seen["returned"] += ref.returning
            end.send("ref", ref, keep=self.keep(passed))
        elif action == "drop" and party.handles:
            party.handles.pop(self.random.randrange(len(party.handles)))
        elif action == "cut":
            end.lose()
        elif action == "crash" and sum(each.alive for each in self.parties) > 2:
            self.seen["crashed"] += 1
            party.alive = False
            party.handles.clear()
            for each in party.ends.values():
                each.lose()

    def keep(self, passed):
        return passed

    def advance(self):
        """Moves one message one step, or lets one end notice a loss. Returns whether there was one."""
        moves = []
        for end in self.ends:
            if not end.lost:
                moves += [end.write] * end.pace * bool(end.unsent or end.released)
                moves += [end.read] * end.pace * bool(end.other.sent) + [end.lose] * end.other.lost
        if moves:
            self.random.choice(moves)()
        return bool(moves)

    def leads_to_a_value(self, place):
        """Follows a handle's holds to the owner. False if a connection on the way is lost."""
        while not isinstance(place, OwnedValue):
            end = place.table.connection
            if end.lost or end.other.lost:
                return False
            following = end.other.table.values.get(place.number)
            if following is None:
                assert any(hold is place for hold, _ in end.asked.values()), "a value was freed early"
                return True
            assert following.id == place.id
            place = following
        return True

    def check_handles(self):
        """Returns the ids that some handle can still reach."""
        return {place.id for party in self.parties for place in party.handles if self.leads_to_a_value(place)}

    def settle_and_check(self):
        while self.advance():
            pass
        alive = {ref_id for ref_id, value in self.values.items() if value() is not None}
        assert alive <= self.check_handles(), "a value was left"
        assert alive == self.check_handles()
        assert sum(len(party.owned) for party in self.parties) == len(alive)

    def run(self):
        for _ in range(150):
            if self.random.random() < 0.4 or not self.advance():
                self.act()
            self.check_handles()
        self.settle_and_check()
        for party in self.parties:
            party.handles.clear()
        self.settle_and_check()
        assert not any(end.table.values for end in self.ends), "a hold was left"
        return self.seen


@pytest.fixture(autouse=True)
def no_collector():
    gc.disable()
    yield
    gc.enable()


def test_no_value_is_freed_early_and_none_is_left():
    seen = collections.Counter()
    for seed in SEEDS:
        try:
            seen += World(seed).run()
        except AssertionError as error:
            raise AssertionError(f"with seed {seed}") from error
    cases = ("went direct", "stayed relayed", "overtook the creation", "returned", "crashed")
    assert min(seen[case] for case in cases) >= 20, seen


def give_without_a_hold(passed, table, give=handoff.give):
    ref = give(passed, table)
    table.values.pop(ref["hold"], None)
    return ref


def go_direct_whatever_the_owner_says(relayed, to_owner):
    direct = to_owner.new_ref(relayed.id)
    yield Ask(pb.OPERATION_ACQUIRE, direct)
    return direct


@pytest.mark.parametrize(
    ("owner", "name", "broken", "symptom"),
    [
        (handoff, "give", give_without_a_hold, "freed early"),
        (handoff, "go_direct", go_direct_whatever_the_owner_says, "freed early"),
        (World, "keep", lambda *_: None, "freed early"),
        (RefTable, "on_lost", lambda _: None, "was left"),
        (RefTable, "on_release", lambda *_: None, "was left"),
    ],
)
def test_breaking_a_rule_is_caught(monkeypatch, owner, name, broken, symptom):
    monkeypatch.setattr(owner, name, broken)
    with pytest.raises(AssertionError, match=symptom):
        for seed in SEEDS:
            World(seed).run()
