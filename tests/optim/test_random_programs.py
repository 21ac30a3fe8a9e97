"""A quick share of the random programs. `python -m tests.optim.programs` runs thousands."""

from tests.optim import programs


async def test_unawaited_calls_on_a_loop_train_as_one_process(workers):
    for seed in range(1, 17, 2):
        await programs.check(workers, seed)


def test_unawaited_calls_on_a_thread_train_as_one_process(plain_workers):
    for seed in range(0, 16, 2):
        programs.check_plain(plain_workers, seed)
