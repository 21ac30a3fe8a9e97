"""One of two ranks on compat, each of which trains a module on the other. Any release can run it."""

import sys

import torch

from aiorpc.compat import autograd, rpc
from aiorpc.compat.nn import RemoteModule
from aiorpc.compat.optim import DistributedOptimizer

rank, store = int(sys.argv[1]), sys.argv[2]
options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{store}")
rpc.init_rpc(f"w{rank}", rank=rank, world_size=2, rpc_backend_options=options)
module = RemoteModule(f"w{1 - rank}", torch.nn.Linear, (1, 1))
optimizer = DistributedOptimizer(torch.optim.SGD, module.remote_parameters(), lr=1)
with autograd.context() as context:
    autograd.backward(context, [before := module(torch.zeros(1))])
    optimizer.step(context)
print(round((before - module(torch.zeros(1))).item()))
rpc.shutdown()
