"""Clients and workers of this tree work with those of each release."""

import contextlib
import subprocess
import sys
from pathlib import Path

import pytest

from tests.releases.trees import python_of
from tests.support import ROOT, TOKEN

pytestmark = pytest.mark.heavy

_HOST = f"""
import sys, aiorpc
with aiorpc.spawn(2, token={TOKEN!r}, start_method="fork") as workers:
    print(*(worker.address for worker in workers), flush=True)
    sys.stdin.read()
"""


@contextlib.contextmanager
def two_workers(tree):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", _HOST], **pipes, **python_of(tree)) as host:
        yield [(address, tree) for address in host.stdout.readline().split()]
    assert host.returncode == 0


def test_any_client_works_with_any_workers(released):
    with two_workers(released) as old, two_workers(ROOT) as new:
        for client, workers in [(released, new), (ROOT, old), (ROOT, [old[0], new[0]])]:
            addresses, trees = zip(*workers, strict=True)
            command = [sys.executable, Path(__file__).with_name("program.py"), TOKEN, *addresses]
            done = subprocess.run(command, capture_output=True, timeout=100, **python_of(client))
            assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
            assert [Path(line).parent.parent for line in done.stdout.splitlines()] == [client, *trees]


def test_ranks_of_two_releases_train_together_on_compat(released, tmp_path):
    def start(rank, tree):
        command = [sys.executable, Path(__file__).with_name("compat_rank.py"), str(rank), tmp_path / "store"]
        return subprocess.Popen(command, stdout=subprocess.PIPE, **python_of(tree))

    ranks = [start(0, released), start(1, ROOT)]
    try:
        assert [rank.communicate(timeout=100)[0] for rank in ranks] == ["1\n"] * 2
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
