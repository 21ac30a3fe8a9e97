"""What was written for a release, or saved by it, works with this tree."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests import test_api, test_docs
from tests.releases.trees import RELEASES, python_of
from tests.support import ROOT, TOKEN, child_environment

_TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=3"]


def output_of(tree, *arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, timeout=300, **python_of(tree))
    assert done.returncode == 0, done.stderr
    return done.stdout


def takes_the_same_calls(old, new):
    """Signatures as `api.txt` has them. The new one may have further keywords, with defaults."""
    old, new = (each.removesuffix(")").partition("(")[2].split(", ") for each in (old, new))
    named_only = new[new.index("*") :] if "*" in new else []
    added = [each for each in new if each not in old]
    return [each for each in new if each in old] == old and all(
        each in named_only and (each == "*" or "=" in each) for each in added
    )


def test_the_comparison_of_signatures_notices_a_break():
    old = "f(a, *, b=1)"
    assert takes_the_same_calls(old, "f(a, *, c=2, b=1)")
    for new in "f(a, *, b=2)", "f(a, *, b=1, c)", "f(c=2, a, *, b=1)", "f(a)":
        assert not takes_the_same_calls(old, new)


def test_every_name_and_signature_is_still_there(latest):
    present = test_api.everything()
    by_name = {line.partition("(")[0]: line for line in present}
    for line in set((latest / "tests/api.txt").read_text().splitlines()).difference(present):
        assert "(" in line and takes_the_same_calls(line, by_name[line.partition("(")[0]]), line


_FLAGS = """
from aiorpc import cli
for name, parser in cli._parsers()[1].items():
    for action in parser._actions:
        print(*[f"{name}:{flag}:{action.nargs}" for flag in action.option_strings or [action.metavar]])
"""


def test_every_flag_is_still_there(latest):
    old, new = (set(output_of(tree, "-c", _FLAGS).split()) for tree in (latest, ROOT))
    new |= {each.replace(":?", ":None") for each in new}  # What was required may be optional.
    assert "worker:--listen:None" in old and old - new == set()


@pytest.mark.heavy
@pytest.mark.parametrize(("version", "release"), list(enumerate(RELEASES, 1)))
def test_its_checkpoints_train_on_to_the_same_losses(version, release, tree_of, tmp_path):
    program, released = Path(__file__).with_name("checkpoints.py"), tree_of(release)
    for tree in released, ROOT:
        *losses, package = map(json.loads, output_of(tree, program, tmp_path, str(version)).splitlines())
        assert Path(package).parent.parent == tree
        if tree is released:
            expected = [pytest.approx(each, rel=1e-6) for each in losses]
    assert len(losses) == 2 * version and losses == expected


@pytest.mark.heavy
@pytest.mark.timeout(600)
async def test_the_programs_in_its_manual_run(latest, tmp_path_factory):
    pages = [latest / "README.md", *latest.glob("docs/*.md")]
    programs = [source for page in pages for source in test_docs.programs_in(page)]
    assert len(programs) > 20
    for source in programs:
        await test_docs.run_program(source, tmp_path_factory.mktemp("program"))


@pytest.mark.heavy
@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    "command",
    [
        "batch_inference.py",
        "digits_data_parallel.py",
        "finetune_gpt2.py --steps 1",
        "learner_and_actors.py --rounds 4",
        "parameter_server.py --steps 20",
        "profile_pipeline.py trace.json",
        "sharded_fsdp.py checkpoint",
        "split_training.py --epochs 1",
    ],
)
def test_its_examples_run(latest, command, tmp_path):
    script, *arguments = command.split()
    options = python_of(ROOT) | {"cwd": tmp_path, "capture_output": True}
    launcher = _TORCHRUN if script == "learner_and_actors.py" else []
    command = [sys.executable, *launcher, latest / "docs/examples" / script, *arguments]
    done = subprocess.run(command, **options)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    assert done.stdout or "loss=" in done.stderr  # On a progress bar.


@pytest.mark.heavy
@pytest.mark.timeout(300)
@pytest.mark.parametrize("example", ["embed", "generate"])
def test_its_served_examples_run(latest, example):
    environment = child_environment(PYTHONPATH=str(ROOT), AIORPC_TOKEN=TOKEN)
    options = {"cwd": latest / "docs/examples", "env": environment, "stdout": subprocess.PIPE, "text": True}
    daemon = [sys.executable, "-m", "aiorpc", "worker", f"{example}_worker:service", "--listen=127.0.0.1:0"]
    with subprocess.Popen(daemon, **options) as worker:
        try:
            address = worker.stdout.readline().split()[-1]
            client = [sys.executable, f"{example}_client.py", address, "How do I bake bread?"]
            assert re.search(r"\w", subprocess.run(client, check=True, **options).stdout)
        finally:
            worker.terminate()
    assert worker.returncode == 0
