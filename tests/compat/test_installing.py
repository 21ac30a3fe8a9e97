"""Programs that import torch's own names, and are started by torch's own launchers."""

import os
import subprocess
import sys
import textwrap

import pytest

from tests.support import ROOT, child_environment, free_port, run_python

UNMODIFIED = """
    import sys
    import torch, torch.distributed.rpc as rpc, torch.multiprocessing as mp
    from torch._C._distributed_rpc import PyRRef, _is_current_rpc_agent_set
    from torch.distributed import autograd
    from torch.distributed.nn import RemoteModule
    from torch.distributed.optim import DistributedOptimizer
    from torch.jit._script import script  # A newer torch has it by this name alone.

    @script
    def scaled(x: torch.Tensor, by: float = 2.0):
        return x * by

    @rpc.api._require_initialized
    def meet(rank):
        assert isinstance(PyRRef(0), rpc.RRef)
        rpc.api._barrier([each.name for each in rpc._get_current_rpc_agent().get_worker_infos()])
        return [rpc.api._all_gather(rank + n) for n in (0, 10)]

    def main(rank):
        assert all("aiorpc" in each.__module__ for each in (rpc.RRef, RemoteModule, DistributedOptimizer))
        rpc.init_rpc(f"w{rank}", rank=rank, world_size=2)
        assert _is_current_rpc_agent_set() and meet(rank) == [{"w0": 0, "w1": 1}, {"w0": 10, "w1": 11}]
        if rank == 1:
            x = torch.ones(1, requires_grad=True)
            with autograd.context() as context:
                loss = rpc.rpc_sync("w0", scaled, (x,)) + rpc.rpc_sync("w0", scaled, (x, 3.0))
                autograd.backward(context, [loss])
                assert autograd.get_gradients(context)[x] == 5
            assert rpc.rpc_sync("w0", script(torch.nn.ReLU()), (-x.detach(),)) == 0
            raise KeyError("the rank's own error")
        rpc.shutdown()

    if __name__ == "__main__":
        mp.spawn(main, nprocs=2)
"""


@pytest.mark.heavy
def test_a_script_and_its_children_run_unmodified_and_a_ranks_error_is_the_one_reported(tmp_path):
    (tmp_path / "program.py").write_text(textwrap.dedent(UNMODIFIED))
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    environment = child_environment(**meeting, TP_SOCKET_IFNAME="lo", AIORPC_TOKEN="t")
    command = [sys.executable, "-m", "aiorpc.compat", tmp_path / "program.py"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=110)
    assert done.stderr.rstrip().endswith('''KeyError: "the rank's own error"'''), done.stderr


RESTARTED = """
    import os, pathlib, threading
    from aiorpc.compat import rpc

    rank, checkpoint = int(os.environ["RANK"]), pathlib.Path("checkpoint")
    resumes = checkpoint.exists()
    rpc.init_rpc(f"w{rank}")
    if not resumes:
        if rank == 1:
            checkpoint.write_text("")
            os._exit(1)
        threading.Event().wait()  # Its agent restarts it without counting a failure.
    restarts = os.environ["TORCHELASTIC_RESTART_COUNT"]
    pathlib.Path(f"done{rank}").write_text(f"{restarts} {rpc.rpc_sync(1 - rank, abs, (-1,))}")
    rpc.shutdown()
"""


@pytest.mark.heavy
def test_two_agents_meet_again_after_a_failure_on_one_node(tmp_path):
    (tmp_path / "program.py").write_text(textwrap.dedent(RESTARTED))
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--max-restarts=1",
        "--rdzv-id=job",
    ]
    command += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--local-addr=127.0.0.1"]
    options = {
        "cwd": tmp_path,
        "env": child_environment(AIORPC_TOKEN="t"),
        "stderr": subprocess.PIPE,
        "text": True,
    }
    agents = [subprocess.Popen([*command, "program.py"], **options) for _ in range(2)]
    try:
        logs = [agent.communicate(timeout=100)[1] for agent in agents]
    finally:
        for agent in agents:
            agent.terminate()  # Unlike a kill, this lets it end its rank.
            agent.wait()
    assert [agent.returncode for agent in agents] == [0, 0], logs
    assert sorted(path.read_text() for path in tmp_path.glob("done*")) == ["0 1", "1 1"]


SHUTS_DOWN_AT_EXIT = """
    import atexit, sys, threading
    import torch.multiprocessing as mp
    from aiorpc.compat import rpc

    is_leaving = threading.Event()

    def answer():
        assert is_leaving.wait(30)
        return 42

    def main(rank, store):
        atexit.register(rpc.shutdown)
        atexit.register(is_leaving.set)
        options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{store}")
        rpc.init_rpc(f"w{rank}", rank=rank, world_size=2, rpc_backend_options=options)
        if rank == 0:
            print(rpc.rpc_sync("w1", answer))

    if __name__ == "__main__":
        mp.spawn(main, sys.argv[1:], nprocs=2)
"""


def test_a_rank_serves_until_its_own_exit_handler_shuts_it_down(tmp_path):
    (tmp_path / "program.py").write_text(textwrap.dedent(SHUTS_DOWN_AT_EXIT))
    command = [sys.executable, tmp_path / "program.py", tmp_path / "store"]
    done = subprocess.run(command, env=child_environment(), capture_output=True, text=True, timeout=100)
    assert (done.returncode, done.stdout, done.stderr) == (0, "42\n", "")


def test_compat_needs_nothing_of_torchs_own_rpc(tmp_path):
    printed = run_python(
        """
        import sys, torch

        gone = tuple(f"torch.distributed.{name}" for name in ("rpc", "autograd", "nn", "optim.optimizer"))

        class Gone:
            def find_spec(self, name, *_):
                if name.startswith(gone):
                    raise ModuleNotFoundError(name, name=name)

        sys.meta_path.insert(0, Gone())
        for name in [each for each in sys.modules if each.startswith((*gone, "torch._C._distributed_rpc"))]:
            del sys.modules[name]
        del torch.distributed.rpc, torch._C._rpc_init, torch._C._distributed_rpc

        import aiorpc.compat
        aiorpc.compat.install()
        from torch.distributed import autograd, rpc
        from torch.distributed.nn import RemoteModule
        from torch.distributed.nn.api.remote_module import RemoteModule as same
        from torch.distributed.optim import DistributedOptimizer

        options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{sys.argv[1]}")
        rpc.init_rpc("only", rank=0, world_size=1, rpc_backend_options=options)
        model, x = RemoteModule("only/cpu", torch.nn.Linear, args=(1, 1)), torch.ones(1)
        optimizer, before = DistributedOptimizer(torch.optim.SGD, model.remote_parameters(), lr=1), model(x)
        with autograd.context() as context:
            autograd.backward(context, [model(x).sum()])
            optimizer.step(context)
        print(round((before - model(x)).item()), same is RemoteModule)
        rpc.shutdown()
        """,
        str(tmp_path / "store"),
    )
    assert printed == "2 True\n"


COLLECTING = """
    import sys, torch
    from tensordict.nn import TensorDictModule
    from torchrl.collectors.distributed import RPCCollector
    from torchrl.testing.mocking_classes import ContinuousActionVecMockEnv

    class Constant(torch.nn.Linear):
        def forward(self, observation):
            return self.bias.expand_as(observation).clone()

    if __name__ == "__main__":
        torch.nn.init.zeros_((layer := Constant(1, 1)).bias)
        policy = TensorDictModule(layer, ["observation"], ["action"])
        settings = {"frames_per_batch": 20, "total_frames": 60, "tcp_port": int(sys.argv[1])}
        makers = [ContinuousActionVecMockEnv] * 2
        collector = RPCCollector(makers, policy, sync=True, launcher="mp", **settings)
        for batch in collector:
            print("batch", batch.numel(), batch["action"].unique().item())
            layer.bias.data += 1
            collector.update_policy_weights_()
        collector.shutdown()
        print("batch by", torch.distributed.rpc.__name__)
"""


@pytest.mark.heavy
def test_torchrls_collector_gets_batches_and_sends_weights(tmp_path):
    if not (library := ROOT / ".tools" / "torchrl").exists() and not os.environ.get("REQUIRE_TOOLCHAINS"):
        pytest.skip("TorchRL is missing; scripts/toolchains installs it")
    (script := tmp_path / "collect.py").write_text(textwrap.dedent(COLLECTING))
    done = subprocess.run(
        [sys.executable, "-m", "aiorpc.compat", script, str(free_port())],
        env=child_environment(
            PYTHONPATH=f"{ROOT}:{library}", MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo"
        ),
        capture_output=True,
        text=True,
        timeout=100,
    )
    printed = [line for line in done.stdout.splitlines() if line.startswith("batch")]
    assert printed == ["batch 20 0.0", "batch 20 1.0", "batch 20 2.0", "batch by aiorpc.compat.rpc"], (
        done.stderr
    )
