"""The private memory that chunks are sent from and received into."""

import weakref

from aiorpc.transport.pools import PrivatePool
from tests.transport.support import MIB


def spare_after_use(pool, count, size):
    """Weak references to the memory of buffers that were used and dropped. Its pages are never touched."""
    buffers = [pool.allocate(size) for _ in range(count)]
    return [weakref.ref(buffer.owner.owner) for buffer in buffers]


def test_a_buffer_is_reused_once_it_is_dropped():
    pool = PrivatePool()
    first, second = pool.allocate(MIB), pool.allocate(MIB)
    address = first.address
    del first
    assert pool.allocate(MIB - 100).address == address != second.address


def test_only_so_much_is_kept_for_reuse():
    pool = PrivatePool()
    assert sum(each() is not None for each in spare_after_use(pool, 16, 64 * MIB)) == 8


def test_idle_memory_is_freed():
    pool = PrivatePool()
    (memory,) = spare_after_use(pool, 1, MIB)
    pool.tick()
    assert memory() is not None
    for _ in range(2):
        pool.tick()
    assert memory() is None
