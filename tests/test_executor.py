import threading

import pytest

from aiorpc import Future, Overloaded
from aiorpc.concurrency.executor import Executor
from aiorpc.concurrency.jobs import FutureJob, in_thread
from tests.support import PATIENCE, eventually


@pytest.fixture
async def executor(request):
    executor = Executor(**getattr(request, "param", {"slots": 2, "max_threads": 4}))
    yield executor
    executor.close()
    await eventually(lambda: executor.threads == 0, "the end of every thread")


def submit(executor, work, **options):
    job = FutureJob(work)
    executor.submit(job, **options)
    return job


def fill(executor, count, wait):
    """Starts jobs that call `wait`, and returns once all have begun."""
    begun = threading.Barrier(2, timeout=PATIENCE)
    jobs = []
    for _ in range(count):
        jobs.append(submit(executor, lambda: (begun.wait(), wait())))
        begun.wait()
    return jobs


def test_every_job_runs_once(executor):
    ran = []
    for job in [submit(executor, lambda index=index: ran.append(index)) for index in range(3000)]:
        job.future.wait(PATIENCE)
    assert sorted(ran) == list(range(3000))


def test_jobs_past_the_slots_wait_and_urgent_ones_go_first(executor):
    gates, order = [threading.Event(), threading.Event()], []
    for gate in gates:
        fill(executor, 1, gate.wait)
    ordinary = submit(executor, lambda: order.append("ordinary"))
    withdrawn = submit(executor, lambda: order.append("withdrawn"))
    submit(executor, lambda: order.append("urgent"), urgent=True)
    assert executor.queued == 3
    assert executor.withdraw(withdrawn) and not executor.withdraw(withdrawn)
    gates[0].set()
    ordinary.future.wait(PATIENCE)
    gates[1].set()
    assert order == ["urgent", "ordinary"]


def test_a_job_that_waits_for_a_future_frees_its_slot(executor):
    gate = Future()
    waiting = fill(executor, 3, gate.wait)
    submit(executor, lambda: gate.set_result(None))
    for job in waiting:
        job.future.wait(PATIENCE)


def test_past_the_cap_on_threads_a_job_is_refused_until_one_is_free(executor):
    gate = Future()
    waiting = fill(executor, 4, gate.wait)
    with pytest.raises(Overloaded, match="max_threads=4"):
        submit(executor, int).future.wait(PATIENCE)
    gate.set_result(None)
    for job in waiting:
        job.future.wait(PATIENCE)
    assert submit(executor, int).future.wait(PATIENCE) == 0


def test_whatever_a_job_raises_goes_to_its_future():
    def leave():
        raise SystemExit(3)

    with pytest.raises(SystemExit):
        in_thread(leave).wait(PATIENCE)


def thread_for(executor, model):
    job = FutureJob(threading.current_thread)
    executor.submit_for_model(model, job, None)
    return job.future.wait(PATIENCE)


@pytest.mark.parametrize("executor", [{"slots": 4, "max_threads": 8}], indirect=True)
def test_a_model_keeps_its_thread_which_other_jobs_do_not_use(executor):
    own = {thread_for(executor, "model") for _ in range(50)}
    assert len(own) == 1
    assert submit(executor, threading.current_thread).future.wait(PATIENCE) not in own


def test_any_number_of_models_stays_within_the_threads(executor):
    assert len({thread_for(executor, model) for model in range(50)}) <= 4


def test_a_model_waits_for_a_slot(executor):
    gate, job = threading.Event(), FutureJob(int)
    fill(executor, 2, gate.wait)
    executor.submit_for_model("model", job, None)
    assert executor.queued == 1
    gate.set()
    assert job.future.wait(PATIENCE) == 0
