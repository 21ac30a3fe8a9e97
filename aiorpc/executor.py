"""The threads that run plain handlers.

Waking a thread for each job makes them all fight for the GIL. So queued jobs wake one thread, the scout.
If jobs are flowing quickly through the threads that already run, the scout only watches. If they are not,
it takes one and wakes the next scout.
"""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Hashable, Iterator
from typing import Protocol

from aiorpc import leases
from aiorpc.errors import Overloaded
from aiorpc.fair_queue import FairQueue

logger = logging.getLogger("aiorpc")

_FIRST_PAUSE = 100e-6
_LONGEST_PAUSE = 1e-3
_SLOW_JOB = 200e-6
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


@contextlib.contextmanager
def blocking() -> Iterator[None]:
    """Frees the calling thread's handler slot and its lease, if it has them, while it waits."""
    executor, lease = _this_thread.executor, leases.this_thread.lease
    _this_thread.executor = leases.this_thread.lease = None
    if lease is not None:
        lease.release()
    if executor is not None:
        executor._leave_slot()
    try:
        yield
    finally:
        if executor is not None:
            executor._retake_slot()
        if lease is not None:
            lease.acquire()
        _this_thread.executor, leases.this_thread.lease = executor, lease


class Executor:
    """Runs up to `slots` jobs at once, not counting those inside `blocking()`."""

    def __init__(self, slots: int, max_threads: int, name: str = "aiorpc-handler") -> None:
        self._slots = slots
        self._max_threads = max_threads
        self._name = name
        self._lock = threading.Lock()
        self._queue: FairQueue[Job] = FairQueue()
        self._threads: set[threading.Thread] = set()
        self._idle: dict[threading.Thread, threading.Lock] = {}
        self._running = 0
        self._started = 0
        self._scouting = False
        self._closed = False

    @property
    def queued(self) -> int:
        return len(self._queue)

    @property
    def threads(self) -> int:
        return len(self._threads)

    def submit(self, job: Job, sender: Hashable = None, *, urgent: bool = False) -> None:
        """Queues `job` behind its sender's others. An urgent one goes first: some thread waits for it."""
        with self._lock:
            self._queue.put(job, sender, first=urgent)
            if self._scouting or self._send_scout():
                return
        self._refuse_stranded()

    def withdraw(self, job: Job) -> bool:
        """Removes `job` if no thread has taken it."""
        with self._lock:
            return self._queue.remove(job)

    def close(self) -> None:
        """Ends the idle threads. A busy one ends when it runs out of jobs."""
        with self._lock:
            self._closed = True
            idle, self._idle = self._idle, {}
            for wakeup in idle.values():
                wakeup.release()
        for thread in idle:
            thread.join(timeout=1)

    def _send_scout(self) -> bool:
        """Returns whether some thread will get to the queue."""
        if self._scouting or self._running >= self._slots:
            return True
        if self._idle:
            self._idle.popitem()[1].release()
        elif len(self._threads) >= self._max_threads or not self._start_thread():
            return self._running > 0
        self._scouting = True
        return True

    def _start_thread(self) -> bool:
        thread = threading.Thread(target=self._work, name=self._name, daemon=True)
        try:
            thread.start()
        except RuntimeError:
            return False
        self._threads.add(thread)
        return True

    def _refuse_stranded(self) -> None:
        with self._lock:
            if self._running or self._scouting:
                return
            stranded = [self._queue.take() for _ in range(len(self._queue))]
        for job in stranded:
            job.refuse(Overloaded(f"every thread waits on a nested call (max_threads={self._max_threads})"))

    def _leave_slot(self) -> None:
        with self._lock:
            self._running -= 1
            if not self._queue.waiting or self._send_scout():
                return
        self._refuse_stranded()

    def _retake_slot(self) -> None:
        # Never waits: this thread may hold a lock that the running ones need.
        with self._lock:
            self._running += 1

    def _work(self) -> None:
        _this_thread.executor = self
        wakeup = threading.Lock()
        wakeup.acquire()
        while True:
            job = self._scout(wakeup)
            while job is not None:
                try:
                    job.run()
                except BaseException:
                    logger.exception("a job escaped its own error handling")
                job = None  # Lets go of the job's values before the lock is taken.
                job = self._next(wakeup)
            if not self._sleep(wakeup):
                return

    def _scout(self, wakeup: threading.Lock) -> Job | None:
        pause, expected = _FIRST_PAUSE, -1.0
        while True:
            with self._lock:
                if not self._queue.waiting or self._running >= self._slots:
                    self._scouting = False
                    self._rest(wakeup)
                    return None
                if self._running == 0 or self._started < expected:
                    self._scouting = False
                    self._running += 1
                    return self._take()
                expected = self._started + pause / _SLOW_JOB
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _next(self, wakeup: threading.Lock) -> Job | None:
        with self._lock:
            if self._queue.waiting and self._running <= self._slots:
                return self._take()
            self._running -= 1
            self._rest(wakeup)
            return None

    def _take(self) -> Job:
        job = self._queue.take()
        self._started += 1
        if self._queue.waiting:
            self._send_scout()
        return job

    def _rest(self, wakeup: threading.Lock) -> None:
        if self._closed:
            wakeup.release()
        else:
            self._idle[threading.current_thread()] = wakeup

    def _sleep(self, wakeup: threading.Lock) -> bool:
        """Returns whether the thread has been sent to scout; if not, it is to end."""
        thread = threading.current_thread()
        woken = wakeup.acquire(timeout=_IDLE_SECONDS)
        if woken and not self._closed:
            return True
        with self._lock:
            if not woken and self._idle.pop(thread, None) is None:
                wakeup.acquire()
                woken = True
            if woken and (self._queue or not self._closed):
                return True
            if woken:
                self._scouting = False
            self._threads.discard(thread)
            return False
