"""What aiorpc does to the process that uses it. Each case needs a new interpreter."""

import textwrap

import pytest
import torch

import aiorpc
from tests.support import TOKEN, run_python

WITHOUT_TORCH = "import sys; sys.modules['torch'] = None\n"


@pytest.fixture(scope="module")
def address():
    service = aiorpc.Service()
    service.expose(lambda x: (type(x).__name__, x * 2), name="double")
    service.expose(lambda size, dtype: torch.ones(size, 2, dtype=getattr(torch, dtype)).t(), name="ones")
    service.expose(lambda: (torch.full((2,), step) for step in range(3)), name="steps")
    service.expose(lambda x: torch.nn.functional.dropout(x), name="dropout", grad=True)
    service.expose(lambda: torch.ones(2, requires_grad=True) * 3, name="trainable", grad=True)
    with aiorpc.serve(service, token=TOKEN) as server:
        yield server.address


def as_client(source, address, first=""):
    script = f"{first}import aiorpc, sys\nwith aiorpc.connect({address!r}, token={TOKEN!r}) as client:\n"
    return run_python(script + textwrap.indent(textwrap.dedent(source), "    "))


def test_the_command_line_gives_help_without_the_heavy_imports():
    script = """
        import contextlib, sys
        from aiorpc.cli import main
        with contextlib.suppress(SystemExit):
            main(["worker", "--help"])
        print(sorted({"torch", "grpc", "numpy"} & sys.modules.keys()))
    """
    assert run_python(script).splitlines()[-1] == "[]"


def test_a_client_gets_tensors_and_gradients_though_it_never_imported_torch(address):
    script = """
        result = client.with_options(timeout=60).call("trainable").wait()
        assert type(result) is sys.modules["torch"].Tensor
        result.sum().backward()
    """
    as_client(script, address)


def test_status_does_not_import_torch(address):
    script = f"""
        import sys
        from aiorpc.cli import main
        assert main(["status", {address!r}]) == 0 and not sys.modules.get("torch")
    """
    run_python(script, AIORPC_TOKEN=TOKEN)


def test_a_client_without_torch_has_arrays_for_tensors(address):
    script = """
        import numpy as np
        kind, doubled = client.call("double", np.arange(3, dtype=np.int16)).wait()
        assert (kind, doubled.dtype, doubled.tolist()) == ("Tensor", np.int16, [0, 2, 4])
        for size in (3, 1 << 18):
            ones = client.remote("ones", size, "float32").to_here().wait()
            assert (type(ones), ones.shape, ones.sum()) == (np.ndarray, (2, size), 2 * size)
            assert client.call("double", ones).wait()[1].sum() == 4 * size
        with aiorpc.profile() as profile:
            assert [each.tolist() for each in client.stream("steps")] == [[0, 0], [1, 1], [2, 2]]
        assert [event.function for event in profile.events()] == ["steps"]
        assert client.call("trainable").wait().tolist() == [3, 3]
        try:
            client.call("ones", 1, "bfloat16").wait()
        except aiorpc.SerializationError as error:
            print(error)
    """
    assert "install torch" in as_client(script, address, WITHOUT_TORCH)


def test_a_first_connection_inside_a_checkpoint_raises_and_a_later_one_is_right(address):
    script = f"""
        import aiorpc, contextlib, pytest, torch
        from torch.utils.checkpoint import checkpoint
        def block(x):
            if not clients:
                clients.append(stack.enter_context(aiorpc.connect({address!r}, token={TOKEN!r})))
            return clients[0].call("dropout", x).wait()
        x, clients = torch.ones(1000, requires_grad=True), []
        with contextlib.ExitStack() as stack:
            with pytest.raises(RuntimeError, match="Connect outside the checkpoint"):
                checkpoint(block, x, use_reentrant=True)
            (output := checkpoint(block, x, use_reentrant=True)).sum().backward()
        assert torch.equal(x.grad, output)
    """
    run_python(script)


def test_importing_calling_and_profiling_leave_the_process_alone(address):
    script = f"""
        import ctypes, os, signal, torch, torch.utils.checkpoint
        libc = ctypes.CDLL(None)
        libc.getenv.restype = ctypes.c_char_p

        def settings():
            return (
                dict(os.environ),
                libc.getenv(b"GRPC_ENABLE_FORK_SUPPORT"),
                [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
                dict(torch.nn.modules.module._global_module_registration_hooks),
                torch.autograd.profiler._disable_profiler,
                torch.autograd._engine_run_backward,
                torch.nn.Module._apply,
            )

        before, checkpoint = settings(), torch.utils.checkpoint.CheckpointFunction.forward
        from aiorpc import *
        assert (settings(), torch.utils.checkpoint.CheckpointFunction.forward) == (before, checkpoint)
        with connect({address!r}, token={TOKEN!r}) as client, torch.autograd.profiler.profile() as traced:
            client.call("double", torch.ones(1)).wait()
        assert "aiorpc::call double" in [event.name for event in traced.function_events]
        assert settings() == before
    """
    run_python(script, KINETO_LOG_LEVEL="6")


def test_a_context_finds_a_replica_that_was_made_and_frozen_before_it(tmp_path):
    script = f"""
        import gc, os, torch, torch.distributed as dist, aiorpc
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", init_method="file://{tmp_path}/store", rank=0, world_size=1)
        class Replica(torch.nn.parallel.DistributedDataParallel): ...
        def doubled(_, bucket):
            (future := torch.futures.Future()).set_result(2 * bucket.buffer())
            return future
        model = Replica(torch.nn.Linear(1, 1))
        model.register_comm_hook(None, doubled)
        gc.freeze()
        with aiorpc.autograd.context() as context:
            context.backward(model(torch.ones(1)).sum()).wait()
            print(context.gradients()[model.module.bias].item())
        dist.destroy_process_group()
        gc.unfreeze()  # Or triton, where it is installed, reports leaks.
    """
    assert float(run_python(script)) == 2


def test_a_signal_after_a_worker_has_stopped_writes_to_no_file(tmp_path):
    script = f"""
        import gc, signal, aiorpc
        from aiorpc.cluster.process import Sleeper
        Sleeper(stopped := aiorpc.Future())
        stopped.set_result(None)
        gc.collect()
        files = [open("{tmp_path}/" + str(number), "wb") for number in range(20)]
        signal.signal(signal.SIGTERM, lambda *_: None)
        signal.raise_signal(signal.SIGTERM)
    """
    run_python(script)
    assert {each.read_bytes() for each in tmp_path.iterdir()} == {b""}


def torch_built_without(*parts):
    """The start of a script. torch asks its extension module what it was built with."""
    return f"""
        import importlib.machinery, os

        def leave_out(loader, module, load=importlib.machinery.ExtensionFileLoader.exec_module):
            load(loader, module)
            for part in {parts} if module.__name__ == "torch._C" else ():
                vars(module).pop(f"_{{part}}_init", None)

        importlib.machinery.ExtensionFileLoader.exec_module = leave_out
        import torch
    """


def test_compat_stands_in_for_an_rpc_that_torch_lacks(tmp_path):
    script = f"""
        assert not torch.distributed.rpc.is_available()
        import aiorpc.compat
        aiorpc.compat.install()
        from torch.distributed import autograd, rpc
        from torch.distributed.nn import RemoteModule
        from torch.distributed.optim import DistributedOptimizer

        options = rpc.TensorPipeRpcBackendOptions(init_method="file://{tmp_path}/store")
        rpc.init_rpc("a", rank=0, world_size=1, rpc_backend_options=options)
        module = RemoteModule("a", torch.nn.Linear, (1, 1))
        optimizer = DistributedOptimizer(torch.optim.SGD, module.remote_parameters(), lr=1)
        with autograd.context() as context:
            autograd.backward(context, [before := module(torch.zeros(1))])
            optimizer.step(context)
        print(round((before - module(torch.zeros(1))).item()))
        rpc.shutdown()
    """
    start = torch_built_without("rpc", "dist_autograd", "faulty_agent") + "    import torch.distributed.rpc"
    assert run_python(start + script).strip() == "1"


def test_a_system_without_fork_and_a_torch_without_distributed():
    script = """
        import concurrent.futures.thread
        del os.fork, os.register_at_fork
        import aiorpc, aiorpc.cli.worker

        assert not torch.distributed.is_available()
        with aiorpc.serve(aiorpc.Service(), allow_code=True, token="t") as server:
            with aiorpc.connect(server.address, allow_code=True, token="t") as client:
                module = aiorpc.nn.RemoteModule.create(client, torch.nn.Linear, (1, 1)).wait()
                optimizer = aiorpc.optim.DistributedOptimizer.create(torch.optim.SGD, [module], lr=1).wait()
                before = module(torch.zeros(1)).wait()
                before.backward()
                optimizer.step().wait()
                print(round((before - module(torch.zeros(1)).wait()).item()), callable(aiorpc.spawn))
        try:
            aiorpc.join("a", rank=0, world_size=1).wait()
        except RuntimeError as error:
            print(error)
    """
    start = torch_built_without("c10d", "rpc", "dist_autograd", "faulty_agent")
    assert run_python(start + script).startswith("1 True\na group needs torch.distributed")
