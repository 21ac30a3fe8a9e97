import gc

import torch
from torch.utils.checkpoint import checkpoint

from tests.support import run_python

# In a process of its own, since the deadlock that this looks for holds the GIL.
RACE = """
    import faulthandler, os, sys, threading
    import torch
    from aiorpc.autograd.graph import Graph
    from aiorpc.autograd.passes import ANCHOR, Pass
    from aiorpc.autograd.nodes import RecordedCall

    weight = torch.ones(2, 2, requires_grad=True)

    def backward_from_leaf():
        Graph(None, [weight]).backward(Pass(os.urandom(16), True, False), [torch.ones(2, 2)])

    def race(leaf, work):
        over = threading.Event()

        def use_leaf():
            while not over.is_set():
                leaf.t()

        thread = threading.Thread(target=use_leaf)
        thread.start()
        for _ in range(3000):
            work()
        over.set()
        thread.join()

    sys.setswitchinterval(1e-5)
    faulthandler.dump_traceback_later(60, exit=True)
    race(ANCHOR, lambda: RecordedCall((), ()).attach([torch.ones(1)], tokens=0))
    race(weight, lambda: RecordedCall([weight], ()))
    race(weight, backward_from_leaf)
    print(weight.grad.sum().item())
"""


def test_recording_a_call_does_not_deadlock_with_another_threads_use_of_the_same_leaf():
    assert float(run_python(RACE)) == 4 * 3000


def taken_for_garbage(make):
    """The tensor, after a collection that thought it unreachable.

    That happens to its node if an operator on another thread starts to use it in the middle of a collection.
    """
    rescued = []

    class Cycle:
        def __del__(self):
            rescued.append(self.tensor)

    cycle = Cycle()
    cycle.tensor, cycle.itself = make(), cycle
    del cycle
    gc.collect()
    return rescued.pop()


def test_a_collection_does_not_release_the_graph_of_a_live_result(plain_workers):
    worker, x = plain_workers[0], torch.ones(2, requires_grad=True)
    y = taken_for_garbage(lambda: settled(worker, worker.call(torch.mul, x, 2).wait()))
    y.sum().backward()
    assert x.grad.tolist() == [2, 2]


def test_a_collection_does_not_release_the_draws_of_a_checkpoint(plain_workers):
    def dropped(x):
        return worker.call(torch.dropout, x, 0.5, True).wait()

    worker, x = plain_workers[0], torch.ones(256, requires_grad=True)
    y = taken_for_garbage(lambda: settled(worker, checkpoint(dropped, x, use_reentrant=True)))
    y.sum().backward()
    assert torch.equal(x.grad, y)


def settled(worker, result):
    """A later call leaves the runtime with nothing of this one."""
    worker.stats().wait()
    return result


class Keeper:
    def keep(self, x):
        self.kept = x

    def collect(self):
        self.kept = taken_for_garbage(lambda: vars(self).pop("kept"))

    def doubled(self):
        return 2 * self.kept


def test_a_collection_does_not_cut_a_kept_argument_from_its_history(plain_workers):
    keeper, x = plain_workers[0].remote(Keeper), torch.ones(2, requires_grad=True)
    keeper.call("keep", 3 * x).wait()
    keeper.call("collect").wait()
    keeper.call("doubled").wait().sum().backward()
    assert x.grad.tolist() == [6, 6]
