"""Puts compat where libraries look for torch's RPC."""

from __future__ import annotations

import importlib
import sys

import torch

from aiorpc._torch import rpc as torch_rpc
from aiorpc.compat import autograd, nn, optim, rpc


def install() -> None:
    """Makes compat `torch.distributed`'s `rpc`, `autograd`, `DistributedOptimizer` and `RemoteModule`.

    Call it before importing what uses them: a name that has been imported already stays torch's.
    """
    if sys.modules.get("torch.distributed.rpc") is rpc:
        return
    if torch_rpc.is_own_agent_running():
        raise RuntimeError("torch's own RPC is running; call install() before init_rpc()")
    # First, since these load torch's RPC, and need the real one for that.
    optimizers, modules = (importlib.import_module(f"torch.distributed.{name}") for name in ("optim", "nn"))
    vars(optimizers)["DistributedOptimizer"] = optim.DistributedOptimizer
    vars(modules)["RemoteModule"] = nn.RemoteModule
    vars(torch.distributed).update(rpc=rpc, autograd=autograd)
    replacements = {
        "rpc": rpc,
        **{f"rpc.{name}": getattr(rpc, name) for name in ("api", "constants", "functions", "options")},
        "autograd": autograd,
        "optim.optimizer": optim,
        "nn.api.remote_module": nn,
    }
    sys.modules.update({f"torch.distributed.{name}": module for name, module in replacements.items()})
    torch_rpc.replace_private_names(rpc)
