"""torch.distributed.rpc. The arguments are "default" or "tcp", and the number of ranks."""

import multiprocessing
import socket
import sys
import warnings

import torch
from torch.distributed import autograd, rpc
from torch.distributed.optim import DistributedOptimizer

from benchmarks import workloads
from benchmarks.harness import requests
from benchmarks.workloads import repetitions


def init(rank, port, transport):
    only_tcp = {"_transports": ["uv"], "_channels": ["mpt_uv", "basic"]} if transport == "tcp" else {}
    options = rpc.TensorPipeRpcBackendOptions(
        init_method=f"tcp://127.0.0.1:{port}", rpc_timeout=3600, **only_tcp
    )
    for other in set(range(WORLD_SIZE)) - {rank} if workloads.DEVICE_MAP else ():
        options.set_device_map(f"rank{other}", workloads.DEVICE_MAP)
    rpc.init_rpc(f"rank{rank}", rank=rank, world_size=WORLD_SIZE, rpc_backend_options=options)


def serve(*args):
    warnings.showwarning = lambda *_: None  # Its optimizer insists on a notice about TorchScript.
    init(*args)
    rpc.shutdown()


def forward(module, inputs):
    return module.local_value()(inputs if isinstance(inputs, torch.Tensor) else inputs.to_here())


def parameters(module):
    return [rpc.RRef(parameter) for parameter in module.local_value().parameters()]


def time_training(by_ref, seconds, times):
    first, second = rpc.remote("rank1", workloads.first_stage), rpc.remote("rank2", workloads.second_stage)
    refs = [ref for each in (first, second) for ref in rpc.rpc_sync(each.owner(), parameters, (each,))]
    optimizer = DistributedOptimizer(torch.optim.SGD, refs, lr=workloads.LEARNING_RATE)
    inputs, targets = workloads.batch()
    losses = []
    for _ in repetitions(seconds, times):
        with autograd.context() as context:
            hidden = (rpc.remote if by_ref else rpc.rpc_sync)("rank1", forward, (first, inputs))
            loss = torch.nn.functional.cross_entropy(
                rpc.rpc_sync("rank2", forward, (second, hidden)), targets
            )
            autograd.backward(context, [loss])
            optimizer.step(context)
        losses.append(loss.item())
    assert losses[-1] < losses[0]


def time_calls(row, seconds, times):
    function, args, kwargs = workloads.call_of(row)
    if row.endswith("in flight"):
        for _ in repetitions(seconds, times, workloads.IN_FLIGHT):
            futures = [rpc.rpc_async("rank1", function, args, kwargs) for _ in range(workloads.IN_FLIGHT)]
            result = torch.futures.wait_all(futures)[-1]
    elif row == "remote + to_here":
        for _ in repetitions(seconds, times):
            result = rpc.remote("rank1", function, args).to_here()
    else:
        for _ in repetitions(seconds, times):
            result = rpc.rpc_sync("rank1", function, args, kwargs)
    workloads.check_result(args, result)


def main(transport):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    context = multiprocessing.get_context("fork")
    for rank in range(1, WORLD_SIZE):
        context.Process(target=serve, args=(rank, port, transport)).start()
    init(0, port, transport)
    for row, seconds, times in requests():
        if row.startswith("training step"):
            time_training(row.endswith("by ref"), seconds, times)
        else:
            time_calls(row, seconds, times)
    rpc.shutdown()


if __name__ == "__main__":
    # An idle third rank would take processor time from the other two, so only training has one.
    WORLD_SIZE = int(sys.argv[2])
    main(sys.argv[1])
