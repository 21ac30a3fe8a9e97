from tests.support import run_python

# In a process of its own, since the deadlock that this looks for holds the GIL.
RACE = """
    import faulthandler, os, sys, threading
    import torch
    from aiorpc.autograd import Pass, RemoteOp, backward_through, record
    from aiorpc.autograd.graphs import ANCHOR

    weight = torch.ones(2, 2, requires_grad=True)

    def backward_from_leaf():
        (graph := record([], [])).end([weight])
        backward_through(graph, Pass(os.urandom(16)), [torch.ones(2, 2)])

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
    race(ANCHOR, lambda: RemoteOp().attach([torch.ones(1)]))
    race(weight, lambda: RemoteOp([weight]))
    race(weight, backward_from_leaf)
    print(weight.grad.sum().item())
"""


def test_recording_a_call_does_not_deadlock_with_another_threads_use_of_the_same_leaf():
    assert float(run_python(RACE)) == 4 * 3000
