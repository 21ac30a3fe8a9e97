import contextlib
import subprocess
import sys

import pytest

from tests.chaos import soak
from tests.chaos.faults import FAULTS
from tests.chaos.journal import Journal
from tests.support import child_environment


@pytest.mark.heavy
@pytest.mark.timeout(400)
def test_a_cluster_survives_every_kind_of_fault():
    command = [sys.executable, "-m", "tests.chaos", "--seed", "1", "--faults", str(2 * len(FAULTS))]
    done = subprocess.run(command, env=child_environment(), capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout + done.stderr
    for fault in FAULTS:
        assert f"2 {fault.__name__}" in done.stdout
    assert "Disconnected" in done.stdout, "no client noticed a fault"


@pytest.mark.heavy
@pytest.mark.timeout(400)
@pytest.mark.parametrize("kind", ["llama", "remote_modules"])
def test_training_survives_kills_and_freezes(kind):
    command = [sys.executable, "-m", "tests.chaos", "--recovery", kind, "--faults", "10"]
    done = subprocess.run(command, env=child_environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "the weights are equal" in done.stdout and " 0 workers replaced" not in done.stdout


@pytest.mark.parametrize(
    ("ran", "never_ran", "complaints"),
    [([1, 2], [3], []), ([1, 2, 1], [], ["more than once"]), ([1, 2], [2], ["maybe_ran=False"])],
)
def test_the_audit_compares_what_ran_with_what_callers_were_told(tmp_path, ran, never_ran, complaints):
    with contextlib.closing(Journal(tmp_path)) as journal:
        for ticket in ran:
            journal.ran(ticket)
        for ticket in never_ran:
            journal.never_ran(ticket)
        journal.audit()
        for problem, complaint in zip(journal.problems(), complaints, strict=True):
            assert complaint in problem


def test_the_soak_tells_growth_from_warming_up_and_from_a_spike():
    gauge = soak.Gauge("MiB", slack=10)
    assert soak.grows([100 + at / 4 for at in range(120)], gauge)
    assert not soak.grows([min(10 * at, 300) for at in range(120)], gauge)
    assert not soak.grows([100] * 115 + [500] * 5, gauge)
