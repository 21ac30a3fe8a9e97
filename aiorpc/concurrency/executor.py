"""The threads that run plain handlers.

Waking a thread for each job makes them all fight for the GIL. So queued jobs wake only one spare thread.
If the jobs that are running are slow, or leave the processor idle, it takes one and wakes the next spare.
Otherwise it only watches, and has the running threads step down until one is left.

A model gets a thread of its own. Each thread has its own malloc heap, OpenMP team and cuBLAS workspace, and
a model that moved between threads would fill them all.
"""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Hashable
from typing import Protocol

from aiorpc.concurrency import leases
from aiorpc.concurrency.fair_queue import FairQueue
from aiorpc.errors import Overloaded

logger = logging.getLogger("aiorpc")

_FIRST_PAUSE = 100e-6
_LONGEST_PAUSE = 4e-3
_SLOW_JOB = 600e-6
_BUSY = 0.75  # Of one core.
_MANY_JOBS = 4
_IDLE_SECONDS = 30.0


class Job(Protocol):
    def run(self) -> None: ...

    def refuse(self, error: Overloaded) -> None:
        """Called in place of `run` when no thread can be had."""


class _ThreadState(threading.local):
    executor: Executor | None = None


_this_thread = _ThreadState()


def is_on_its_thread() -> bool:
    """Whether this thread is running a job of some executor."""
    return _this_thread.executor is not None


class blocking:
    """Frees the calling thread's handler slot and its lease, if it has them, while it waits."""

    __slots__ = ("_executor", "_lease")

    def __enter__(self) -> None:
        self._executor, self._lease = _this_thread.executor, leases.this_thread.lease
        _this_thread.executor = leases.this_thread.lease = None
        if self._lease is not None:
            self._lease.release()
        if self._executor is not None:
            self._executor._leave_slot()

    def __exit__(self, *_: object) -> None:
        if (executor := self._executor) is not None:
            with executor._lock:  # It waits for no slot: this thread may hold a lock that the others need.
                executor._running += 1
        if self._lease is not None:
            self._lease.acquire()
        _this_thread.executor, leases.this_thread.lease = executor, self._lease


class _Worker:
    """What an idle thread is woken with: a job, or without one the order to stand by as the spare."""

    def __init__(self) -> None:
        self.job: Job | None = None
        self.wakeup = threading.Lock()
        self.wakeup.acquire()


class _ModelWorker(_Worker):
    def __init__(self) -> None:
        super().__init__()
        self.is_idle = True
        self.thread: threading.Thread | None = None


class Executor:
    """Runs up to `slots` jobs at once, not counting those inside `blocking()`."""

    def __init__(self, slots: int, max_threads: int, name: str = "aiorpc-handler") -> None:
        self._slots = slots
        self._max_threads = max_threads
        self._name = name
        self._lock = threading.Lock()
        self._queue: FairQueue[Job] = FairQueue()
        self._threads: set[threading.Thread] = set()
        self._idle: dict[_Worker, threading.Thread] = {}
        self._of_models: dict[Hashable, _ModelWorker] = {}
        self._running = 0
        self._started = 0
        self._has_spare = self._has_surplus = self._closed = False

    @property
    def queued(self) -> int:
        return len(self._queue)

    @property
    def has_backlog(self) -> bool:
        return len(self._queue.waiting) >= _MANY_JOBS

    @property
    def threads(self) -> int:
        return len(self._threads)

    def submit(self, job: Job, sender: Hashable = None, *, urgent: bool = False) -> None:
        """Queues `job` behind its sender's others. An urgent one goes first: some thread waits for it."""
        with self._lock:
            if self._idle and not self._running and not self._queue.waiting:
                worker = self._idle.popitem()[0]
                worker.job, self._running = job, 1
                worker.wakeup.release()
                return
            self._queue.put(job, sender, first=urgent)
            if self._has_spare or self._wake_spare():
                return
        self._refuse_stranded()

    def submit_for_model(self, model: Hashable, job: Job, sender: Hashable, *, urgent: bool = False) -> None:
        """The model's previous job has to be over, or about to return."""
        with self._lock:
            worker = self._of_models.get(model) or self._assign_thread(model)
            # Only with a slot to spare, or it would overtake the jobs that wait for one.
            if worker is not None and worker.job is None and self._running + worker.is_idle < self._slots:
                worker.job = job
                if worker.is_idle:
                    worker.is_idle = False
                    self._running += 1
                    worker.wakeup.release()
                return
        self.submit(job, sender, urgent=urgent)

    def withdraw(self, job: Job) -> bool:
        """Removes `job` if no thread has taken it."""
        with self._lock:
            return self._queue.remove(job)

    def close(self) -> None:
        """Ends the idle threads. A busy one ends when it runs out of jobs."""
        with self._lock:
            self._closed = True
            idle, self._idle = self._idle, {}
            for each in self._of_models.values():
                if each.is_idle and each.thread is not None:
                    idle[each] = each.thread
            self._of_models = {}
            for worker in idle:
                worker.wakeup.release()
        for thread in idle.values():
            thread.join(timeout=1)

    def _wake_spare(self) -> bool:
        """Returns whether some thread will get to the queue."""
        if self._has_spare or self._running >= self._slots:
            return True
        if self._idle:
            self._idle.popitem()[0].wakeup.release()
        elif len(self._threads) >= self._max_threads or not self._start_thread(self._work):
            return self._running > 0
        self._has_spare = True
        return True

    def _start_thread(self, work: Callable[..., None], *args: object) -> threading.Thread | None:
        thread = threading.Thread(target=work, args=args, name=self._name, daemon=True)
        try:
            thread.start()
        except RuntimeError:
            return None
        self._threads.add(thread)
        return thread

    def _assign_thread(self, model: Hashable) -> _ModelWorker | None:
        """A new one while there is plenty of room, and then one that another model has left idle."""
        has_room = len(self._of_models) < self._slots // 2 and len(self._threads) < self._max_threads // 2
        if has_room and not self._closed:
            worker = _ModelWorker()
            worker.thread = self._start_thread(self._work_for_models, worker)
            if worker.thread is None:
                return None
        elif (
            other := next((key for key, each in self._of_models.items() if each.is_idle), None)
        ) is not None:
            worker = self._of_models.pop(other)
        else:
            return None
        self._of_models[model] = worker
        return worker

    def _work_for_models(self, worker: _ModelWorker) -> None:
        _this_thread.executor = self
        while True:
            is_woken = worker.wakeup.acquire(timeout=0 if self._closed else _IDLE_SECONDS)
            with self._lock:
                job, worker.job = worker.job, None
                if job is None:
                    self._of_models = {
                        key: each for key, each in self._of_models.items() if each is not worker
                    }
                    self._threads.discard(threading.current_thread())
                    return
            if not is_woken:
                worker.wakeup.acquire()
            while job is not None:
                _run(job)
                job = None
                with self._lock:
                    job, worker.job = worker.job, None
                    worker.is_idle = job is None
            self._leave_slot()

    def _refuse_stranded(self) -> None:
        with self._lock:
            if self._running or self._has_spare:
                return
            stranded = [self._queue.take() for _ in range(len(self._queue))]
        for job in stranded:
            job.refuse(Overloaded(f"every thread waits on a nested call (max_threads={self._max_threads})"))

    def _leave_slot(self) -> None:
        with self._lock:
            self._running -= 1
            if not self._queue.waiting or self._wake_spare():
                return
        self._refuse_stranded()

    def _work(self) -> None:
        _this_thread.executor = self
        worker, thread = _Worker(), threading.current_thread()
        while True:
            job, worker.job = worker.job or self._stand_by(worker), None
            while job is not None:
                _run(job)
                job = None  # Lets go of the job's values before the lock is taken.
                with self._lock:
                    steps_down = self._has_surplus and self._running > 1
                    if self._queue.waiting and self._running <= self._slots and not steps_down:
                        job = self._take()
                    else:
                        self._has_surplus = False
                        self._running -= 1
                        self._idle[worker] = thread
            is_woken = not self._closed and worker.wakeup.acquire(timeout=_IDLE_SECONDS)
            if (not is_woken or self._closed) and not self._has_work(worker, is_woken):
                return

    def _stand_by(self, worker: _Worker) -> Job | None:
        pause, is_stalled = _FIRST_PAUSE, False
        while True:
            with self._lock:
                is_needless = not self._queue.waiting or self._running >= self._slots
                if is_needless or is_stalled or not self._running:
                    self._has_spare = self._has_surplus = False
                    if is_needless:
                        self._idle[worker] = threading.current_thread()
                        return None
                    self._running += 1
                    return self._take()
                self._has_surplus = pause > _FIRST_PAUSE and self._running > 1
            started, wall, busy = self._started, time.monotonic(), time.process_time()
            time.sleep(pause)  # It measures rates, so there is no event to wait for.
            wall, busy = time.monotonic() - wall, time.process_time() - busy
            is_stalled = (self._started - started) * _SLOW_JOB < wall or busy < _BUSY * wall
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _take(self) -> Job:
        job = self._queue.take()
        self._started += 1
        if self._queue.waiting:
            self._wake_spare()
        return job

    def _has_work(self, worker: _Worker, is_woken: bool) -> bool:
        """For a thread that has been idle for long, or whose executor is closed. Without work, it ends."""
        with self._lock:
            if self._idle.pop(worker, None) is None:
                if not is_woken:
                    worker.wakeup.acquire()
                if worker.job is not None or self._queue.waiting or not self._closed:
                    return True
                self._has_spare = False
            self._threads.discard(threading.current_thread())
            return False


def _run(job: Job) -> None:
    try:
        job.run()
    except BaseException:
        logger.exception("a job escaped its own error handling")
    del job  # An error's traceback keeps this frame, and the job may keep the error.
