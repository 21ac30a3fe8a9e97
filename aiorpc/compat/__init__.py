"""The public API of `torch.distributed.rpc`, `.autograd`, `.optim` and `.nn`, on aiorpc."""

from aiorpc.compat import autograd, nn, optim, rpc
from aiorpc.compat.installing import install

__all__ = ["autograd", "install", "nn", "optim", "rpc"]
