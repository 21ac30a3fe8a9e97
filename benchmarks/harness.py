"""Runs contenders in turn, so that a slow minute on the machine hits them all alike."""

import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import time

DEVICE_VARIABLE = "BENCHMARK_DEVICE"


class Contender:
    """Frozen while it is not being timed: torch RPC's shared-memory transport polls even when idle."""

    def __init__(self, module, *args):
        self._process = subprocess.Popen(
            [sys.executable, "-m", f"benchmarks.contenders.{module}", *args],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
            env={
                **os.environ,
                "OMP_NUM_THREADS": "1",
                "PYTHONWARNINGS": "ignore",
                "TP_SOCKET_IFNAME": "lo",
                "GLOO_SOCKET_IFNAME": "lo",
            },
        )
        self._answer()

    def time(self, row, seconds):
        """Seconds that each repetition of `row` took, for about `seconds` in all."""
        os.killpg(self._process.pid, signal.SIGCONT)
        print(json.dumps([row, seconds]), file=self._process.stdin, flush=True)
        return self._answer()

    def _answer(self):
        line = self._process.stdout.readline()
        if not line:
            raise SystemExit(f"{self._process.args[2:]} ended with status {self._process.wait()}")
        os.killpg(self._process.pid, signal.SIGSTOP)
        return json.loads(line)

    def close(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGCONT)
        self._process.stdin.close()
        try:
            self._process.wait(30)
        except subprocess.TimeoutExpired:
            os.killpg(self._process.pid, signal.SIGKILL)


def medians(entries, rounds, seconds):
    """`entries` maps a name to a contender and its row. The first round warms up, and does not count."""
    samples = {name: [] for name in entries}
    for index in range(rounds + 1):
        for name, (contender, row) in entries.items():
            times = contender.time(row, seconds)
            samples[name] += times if index else []
    return {name: statistics.median(times) for name, times in samples.items()}


def in_turns(functions, rounds, seconds):
    """The median time of each function, for contenders that need no process of their own."""
    samples = [[] for _ in functions]
    for index in range(rounds + 1):
        for function, kept in zip(functions, samples, strict=True):
            end = time.perf_counter() + seconds
            while (start := time.perf_counter()) < end or len(kept) < index:
                function()
                kept += [time.perf_counter() - start] if index else []
    return list(map(statistics.median, samples))


def requests():
    """In a contender: yields each row to time, a time limit, and the list to put the times in."""
    print("[]", flush=True)
    for line in sys.stdin:
        row, seconds = json.loads(line)
        times = []
        yield row, seconds, times
        print(json.dumps(times), flush=True)


def repetitions(seconds, times, calls=1):
    """Times each pass through the loop that iterates over it."""
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or len(times) < 3:
        yield
        times.append((time.perf_counter() - start) / calls)


def duration(seconds):
    return (
        f"{seconds * 1e6:.0f} µs" if seconds < 1e-3 else f"{seconds * 1e3:.{2 if seconds < 0.01 else 1}f} ms"
    )


def print_table(header, rows):
    widths = [max(len(str(cell)) for cell in column) for column in zip(header, *rows, strict=True)]
    for row in (header, ["-" * width for width in widths], *rows):
        print("|", " | ".join(str(cell).ljust(width) for cell, width in zip(row, widths, strict=True)), "|")
    print(flush=True)
