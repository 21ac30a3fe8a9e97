import re
import subprocess
import sys

import pytest

from tests.support import ROOT, child_environment


@pytest.mark.timeout(300)
@pytest.mark.heavy
def test_the_learner_carries_on_when_an_actor_is_killed():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, "--nproc-per-node=3", ROOT / "docs/examples/learner_and_actors.py"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=child_environment(), text=True, **pipes) as agent:
        try:
            output, errors = agent.communicate()
        finally:
            agent.terminate()  # Unlike a kill, this lets it end its ranks.
    assert agent.returncode == 0, output + errors
    assert "Traceback" not in errors, errors

    rounds = re.findall(r"reward (\S+), actors: (\d)", output)
    assert [int(actors) for _, actors in rounds] == [2] * 15 + [1] * 15
    for line in ("lost actor2", "actor2 ended with exit code -9", "actor1 ended with exit code 0"):
        assert line in output
    rewards = [float(reward) for reward, _ in rounds]
    assert sum(rewards[-5:]) > sum(rewards[10:15]) > sum(rewards[:5])
