import io
import threading
import weakref

import pytest
import torch

from aiorpc.compat import rpc
from tests.compat.ranks import in_group, until

alive = weakref.WeakSet()


class Room:
    def __init__(self):
        self.barrier = threading.Barrier(2)
        self.items = []
        alive.add(self)

    def meet(self):
        return self.barrier.wait()

    def put(self, name):
        self.items.append(name)
        return len(self.items)

    @rpc.functions.async_execution
    def ask(self, worker):
        return rpc.rpc_async(worker, abs, (-7,))


def count_rooms():
    return len(alive)


def describe(rref):
    return rref.owner_name(), rref.is_owner(), rref.confirmed_by_owner(), rref.to_here()


def put_directly(rref):
    return rref.local_value().put("direct")


@in_group
def test_a_ref_knows_its_owner_wherever_it_goes():
    made_there, made_here = rpc.remote("b", list, ("xy",)), rpc.RRef(["z"])
    assert made_there.owner() == rpc.get_worker_info("b")
    for worker in "abc":
        assert rpc.rpc_sync(worker, describe, (made_there,)) == ("b", worker == "b", True, ["x", "y"])
        assert rpc.rpc_sync(worker, describe, (made_here,)) == ("a", worker == "a", True, ["z"])
    assert made_there.confirmed_by_owner()
    assert rpc.rpc_sync("c", rpc.RRef, (4,)).owner_name() == "c"
    with pytest.raises(RuntimeError, match="use to_here"):
        made_there.local_value()


@in_group
def test_on_its_owner_a_ref_gives_the_object_itself():
    room = Room()
    for rref in (rpc.RRef(room), rpc.remote("a", Room)):
        assert rref.is_owner() and rref.local_value() is rref.to_here()
        assert rpc.rpc_sync("a", put_directly, (rref,)) == 1
        assert rref.rpc_sync().put(name="proxy") == 2
        assert rpc.rpc_sync("b", lambda ref: ref, (rref,)).local_value().items == ["direct", "proxy"]
    assert len(room.items) == 2


@in_group
def test_proxies_run_methods_of_one_object_concurrently():
    room = rpc.remote("b", Room)
    assert sorted(torch.futures.wait_all([room.rpc_async().meet() for _ in range(2)])) == [0, 1]
    assert room.remote().put("x").to_here() == 1
    assert room.rpc_sync().ask("c") == room.remote().ask("c").to_here() == 7
    for proxy in (room.rpc_sync(), room.remote()):
        with pytest.raises(AttributeError, match="absent"):
            proxy.absent()


@in_group
def test_a_failed_creation_fails_every_use():
    for owner in "ab":
        rref = rpc.remote(owner, int, ("x",))
        for use in (rref.to_here, rref.rpc_sync().bit_length, rref._get_future().wait):
            with pytest.raises(ValueError, match="invalid literal"):
                use()
        with pytest.raises(ValueError, match="invalid literal"):
            rpc.rpc_sync("c", describe, (rref,))


def wait_for_barrier(rref):
    return rref.local_value().meet()


@in_group
def test_to_here_times_out_and_can_be_repeated():
    for owner in "ab":
        room = rpc.remote(owner, Room)
        slow = rpc.remote(owner, wait_for_barrier, (room,))
        with pytest.raises(RuntimeError, match="timed out"):
            slow.to_here(timeout=0.01)
        assert not slow.confirmed_by_owner()
        assert room.rpc_sync().meet() + slow.to_here() == 1


@in_group
def test_a_value_is_freed_with_its_last_ref_and_cannot_be_saved():
    room = rpc.remote("b", Room)
    assert room.rpc_async().put("x").wait() == rpc.rpc_sync("b", count_rooms) == 1
    del room
    until(lambda: rpc.rpc_sync("b", count_rooms) == 0)
    with pytest.raises(RuntimeError, match="cannot be pickled"):
        torch.save(rpc.RRef(1), io.BytesIO())
