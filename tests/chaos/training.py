"""Trains under `Recovery` while daemons are killed and frozen, and compares with an undisturbed run."""

import contextlib
import itertools
import logging
import multiprocessing
import os
import random
import signal
import threading
import time

import torch
from torch.testing import assert_close

import aiorpc
from aiorpc.nn import Pipeline, Recovery, placement, split
from tests.nn import trainings
from tests.support import TOKEN, free_port

LIMITS = aiorpc.Limits(peer_timeout=1.5)


def llama(workers, _trip):
    """The model of `scripts/bench recovery`, with dropout and a small batch."""
    from benchmarks.recovery import make_llama

    model = split(make_llama(attention_dropout=0.1), workers[:2]).wait()
    assert len(set(placement(model).values())) == 2
    pipeline, optimizer = Pipeline(model, microbatches=2), torch.optim.AdamW(model.parameters())

    def step(_number, _x):
        ids = torch.randint(model.config.vocab_size, (4, 16))
        optimizer.zero_grad()
        loss = pipeline.forward_backward(input_ids=ids, labels=ids).wait()
        optimizer.step()
        return loss

    return trainings.Training([model, optimizer], step, lambda: trainings.copied(model.state_dict()))


KINDS = {each.__name__: each for each in (llama, *trainings.KINDS)}


def _serve(address, peers):
    async def serve():
        options = {"token": TOKEN, "allow_code": True, "limits": LIMITS}
        async with aiorpc.serve(None, listen=address, peers=peers, **options) as server:
            await server.wait_closed()

    logging.disable(logging.ERROR)  # A peer's death fails handlers.
    aiorpc.run(serve())


class Daemon:
    """It is forked from a process that has imported torch, so that it is back soon."""

    def __init__(self, context, stack, address, peers):
        self._context, self.address, self._peers = context, address, peers
        self._start()
        stack.callback(self._end)
        options = {"token": TOKEN, "allow_code": True, "limits": LIMITS, "connect_timeout": 20}
        self.client = stack.enter_context(aiorpc.connect(self.address, **options))

    def _start(self):
        self._process = self._context.Process(target=_serve, args=(self.address, self._peers))
        self._process.start()

    def _end(self):
        self._process.kill()
        self._process.join()

    def kill(self, _dice):
        self._end()
        self._start()

    def freeze(self, dice):
        """For about as long as the others wait, so that some give it up and others do not."""
        os.kill(self._process.pid, signal.SIGSTOP)
        time.sleep(dice.uniform(0.5, 1.7) * LIMITS.peer_timeout)
        os.kill(self._process.pid, signal.SIGCONT)


class Striker(threading.Thread):
    """Spares the other workers until training has gone on, since one of them has the only copy."""

    def __init__(self, seed, total, daemons, members):
        super().__init__(daemon=True)
        self._dice, self._total, self._daemons, self._members = random.Random(seed), total, daemons, members
        self.counts = {"kill": 0, "freeze": 0}
        self.stepped = threading.Semaphore(0)
        self.is_over = False

    def run(self):
        dice = self._dice
        while sum(self.counts.values()) < self._total and not self.is_over:
            while self.stepped.acquire(blocking=False):
                pass
            self.stepped.acquire(), self.stepped.acquire()
            members = [each for each in self._daemons if each.address in self._members()]
            victim, spares = dice.choice(members), [each for each in self._daemons if each not in members]
            self._strike(victim, 0.2)
            while dice.random() < 0.3 and sum(self.counts.values()) < self._total:  # Into the recovery.
                self._strike(dice.choice([victim, *spares]), 0.4)

    def _strike(self, daemon, longest_pause):
        time.sleep(self._dice.uniform(0, longest_pause))
        kind = "freeze" if self._dice.random() < 0.25 else "kill"
        getattr(daemon, kind)(self._dice)
        self.counts[kind] += 1


def run(kind, seed, faults):
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "torch._dynamo", *["benchmarks.recovery"] * (kind == "llama")])
    with contextlib.ExitStack() as stack:
        addresses = [f"127.0.0.1:{free_port()}" for _ in range(4 if kind == "data_parallel" else 3)]
        # The last is nobody's peer, so that its traffic goes through the caller.
        daemons = [Daemon(context, stack, each, sorted({*addresses[:-1]} - {each})) for each in addresses]
        clients, losses = [each.client for each in daemons], []
        training = KINDS[kind](clients[:-1], bool)
        with Recovery(*training.stateful, every=4, spares=clients[-1:]) as recovery:
            ring = recovery._driver._ring
            striker = Striker(seed, faults, daemons, lambda: {each.client.address for each in ring.workers})
            striker.start()
            try:
                for number, x in zip(itertools.count(), trainings.batches(1 << 60)):
                    losses.append(recovery.step(training.step, number, x).wait())
                    striker.stepped.release()
                    if not striker.is_alive():
                        break
            finally:
                striker.is_over = True
                striker.stepped.release(2)
                striker.join()
        got = losses, training.state()
        for each in daemons:
            each.kill(None)
        for each in clients:
            with contextlib.suppress(aiorpc.Disconnected):
                each.stats().wait()
        calm = KINDS[kind](clients[:-1], bool)
        want = [calm.step(*each) for each in enumerate(trainings.batches(len(losses)))], calm.state()
        assert_close(got, want, rtol=0, atol=0)
    print(
        f"{kind}: {striker.counts['kill']} kills and {striker.counts['freeze']} freezes, "
        f"{len(recovery.failures)} workers replaced; all {len(losses)} losses and the weights are equal"
    )
