"""Shared memory in a container, between containers and between users."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support import child_environment
from tests.transport.support import MIB


@pytest.fixture(scope="module")
def outcomes():
    if not shutil.which("unshare"):
        pytest.skip("needs unshare(1)")
    container = [
        "unshare",
        *["--map-root-user"] * bool(os.geteuid()),
        "--pid",
        "--mount-proc",
        "--kill-child",
    ]
    container += ["sh", "-c", 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"', "sh"]
    probe = subprocess.run([*container, "true"], capture_output=True, text=True)
    if probe.returncode:
        pytest.skip(f"namespaces are not permitted here: {probe.stderr.strip()}")
    command = [*container, sys.executable, "-m", "tests.transport.containers"]
    done = subprocess.run(command, env=child_environment(), capture_output=True, text=True, timeout=100)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)


def lanes_after(outcomes, move):
    """The bytes in shared memory each way, and whether the Unix socket was used."""
    if isinstance(outcomes[move], str):
        pytest.skip(outcomes[move])
    return outcomes[move]


def test_a_tensor_larger_than_dev_shm_goes_through_shared_memory(outcomes):
    assert lanes_after(outcomes, "stay") == [100 * MIB, 100 * MIB, True]


@pytest.mark.parametrize("move", ["enter_another_container", "become_another_user"])
def test_a_worker_that_is_out_of_reach_gets_chunks(outcomes, move):
    assert lanes_after(outcomes, move) == [0, 0, False]
