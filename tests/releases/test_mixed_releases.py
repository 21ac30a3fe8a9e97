"""Clients and workers of this tree work with those of each release, as far as they can."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.releases.trees import python_of
from tests.support import ROOT, TOKEN

pytestmark = pytest.mark.heavy

_WORKER = f"""
import sys, torch, aiorpc
service = aiorpc.Service()
service.expose(lambda value: value, name="echo")
service.expose(lambda n: (yield from range(n)), name="count")
service.expose(lambda text: int(text), name="count_of")
service.expose(lambda x: x.sin(), name="sine", grad=True)
service.expose(lambda: aiorpc.__file__, name="package")
with aiorpc.serve(service, token={TOKEN!r}, allow_code=True) as server:
    print(server.address, flush=True)
    sys.stdin.read()
"""


def test_names_refs_and_streams_work_and_code_and_training_are_refused(released):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    for trees in (released, ROOT), (ROOT, released):
        with subprocess.Popen([sys.executable, "-c", _WORKER], **pipes, **python_of(trees[1])) as worker:
            address = worker.stdout.readline().strip()
            command = [sys.executable, Path(__file__).with_name("program.py"), TOKEN, address]
            done = subprocess.run(command, capture_output=True, timeout=100, **python_of(trees[0]))
        assert done.returncode == worker.returncode == 0 and "Traceback" not in done.stderr, done.stderr
        assert tuple(Path(line).parent.parent for line in done.stdout.splitlines()) == trees
