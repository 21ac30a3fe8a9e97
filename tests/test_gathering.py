import pytest

from aiorpc import Future
from aiorpc.concurrency.gathering import all_done, gather


def test_results_come_in_the_order_of_the_futures():
    first, second = Future(), Future()
    whole, done = gather([first, second]), all_done([first, second])
    second.set_result(2)
    assert not whole.done() and not done.done()
    first.set_result(1)
    assert (whole.value(), done.value(), gather([]).value()) == ([1, 2], None, [])


def test_the_first_failure_is_reported_once_all_are_done():
    futures = [Future(), Future(), Future()]
    done = all_done(futures)
    futures[2].set_exception(KeyError())
    futures[1].set_exception(ValueError())
    assert not done.done()
    futures[0].set_result(None)
    with pytest.raises(ValueError):
        done.value()


def test_cancelling_the_whole_leaves_the_parts_running():
    part = Future()
    gather([part]).cancel()
    assert not part.done()
