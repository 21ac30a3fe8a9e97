"""The public API of `torch.distributed.rpc`, `.autograd`, `.optim` and `.nn`, on aiorpc."""

from aiorpc.compat import autograd, nn, optim, rpc

__all__ = ["autograd", "nn", "optim", "rpc"]
