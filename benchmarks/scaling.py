"""Each kind of work at a usual size and at ten times that, each in new processes."""

import itertools
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor

import torch

import aiorpc
from benchmarks.harness import duration, print_table


class Cell:
    state = 0

    def step(self, x):
        self.state = (self.state + x).tanh()
        return self.state


def recurrent_steps(workers, count):
    cells, x = [worker.remote(Cell) for worker in workers], torch.ones(64, requires_grad=True)
    for cell in itertools.islice(itertools.cycle(cells), count):
        x = cell.call("step", x).wait()
    x.sum().backward()


def mapped_items(workers, count):
    with aiorpc.pool(workers) as pool:
        assert sum(pool.map(abs, itertools.repeat(-1, count))) == count


def streamed_items(workers, count):
    assert workers[0].call(sum, aiorpc.streamed(itertools.repeat(1, count))).wait() == count


def closures(workers, count):
    for number in range(count):
        assert workers[0].call(lambda data=[number]: data).wait() == [number]


def microbatches(workers, count):
    stages = [aiorpc.nn.RemoteModule.create(worker, torch.nn.Linear, (64, 64)).wait() for worker in workers]
    x, pipeline = torch.ones(count, 64), aiorpc.nn.Pipeline(stages, microbatches=count)
    pipeline.forward_backward(x, target=x, loss_fn=torch.nn.functional.mse_loss).wait()


USUAL = {recurrent_steps: 200, mapped_items: 50_000, streamed_items: 2000, closures: 500, microbatches: 100}


def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(work, count):
    """The seconds, and by how much the peaks of all three processes together have grown."""
    torch.set_num_threads(1)
    with aiorpc.spawn(2, start_method="fork") as workers:
        work(workers, USUAL[work] // 10)
        before = peak_mib() + sum(worker.call(peak_mib).wait() for worker in workers)
        start = time.perf_counter()
        work(workers, count)
        seconds = time.perf_counter() - start
        return seconds, peak_mib() + sum(worker.call(peak_mib).wait() for worker in workers) - before


def main():
    table = []
    for work, usual in USUAL.items():
        found = []
        for count in usual, 10 * usual:
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
                found.append(process.submit(measure, work, count).result())
        (short, little), (long, much) = found
        name = f"{usual:,} {work.__name__.replace('_', ' ')}"
        table.append([name, duration(short), f"{long / short:.1f}x", f"{little:.0f} MiB", f"{much:.0f} MiB"])
    print_table(["", "time", "for ten times as many", "memory", "for ten times as many"], table)


if __name__ == "__main__":
    main()
