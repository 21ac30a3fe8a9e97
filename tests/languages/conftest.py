"""Without what scripts/toolchains installs, these tests skip; with REQUIRE_TOOLCHAINS=1 they fail."""

import os
import shutil
import subprocess

import pytest

from tests.cli.daemon import daemon
from tests.support import ROOT, TOKEN, child_environment

EXAMPLES = ROOT / "docs/examples"
TOOLS = ROOT / ".tools"
PATH = os.pathsep.join(map(str, [TOOLS / "grpcurl/bin", TOOLS / "buf/node_modules/.bin", os.environ["PATH"]]))


def require(is_there, what):
    if not is_there:
        give_up = pytest.fail if os.environ.get("REQUIRE_TOOLCHAINS") else pytest.skip
        give_up(f"{what} is missing; scripts/toolchains installs it")


def require_programs(*names):
    for name in names:
        require(shutil.which(name, path=PATH), name)


def run(*command, status=0, cwd=ROOT, token=TOKEN, timeout=100):
    """Returns stdout, or stderr if the command is meant to fail."""
    environment = child_environment(PATH=PATH, AIORPC_TOKEN=token)
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=timeout)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stderr if status else done.stdout


@pytest.fixture(scope="package")
def tour():
    """The address of a daemon that serves tour_worker.py."""
    with daemon("tour_worker:service", cwd=EXAMPLES, AIORPC_TOKEN=TOKEN) as worker:
        yield worker.address
        worker.process.terminate()
        assert worker.outcome() == (0, "")
