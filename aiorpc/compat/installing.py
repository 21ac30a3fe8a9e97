"""Puts compat where libraries look for torch's RPC."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import sys
import types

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
    vars(torch.distributed).setdefault("rpc", rpc)  # TorchScript asks it whether it is available.
    # Before the rest, since these load torch's RPC where there is one, and need the real one for that.
    packages = {name: _package(name) for name in ("optim", "nn", "nn.api")}
    vars(packages["optim"])["DistributedOptimizer"] = optim.DistributedOptimizer
    vars(packages["nn"])["RemoteModule"] = nn.RemoteModule
    vars(packages["nn.api"])["remote_module"] = nn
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


def _package(name: str) -> types.ModuleType:
    """That of `torch.distributed`, or an empty one in its place if this torch has dropped it."""
    path = f"torch.distributed.{name}"
    try:
        return importlib.import_module(path)
    except ModuleNotFoundError as error:
        if not (error.name or "").startswith("torch.distributed."):
            raise
    package = sys.modules[path] = importlib.util.module_from_spec(
        importlib.machinery.ModuleSpec(path, None, is_package=True)
    )
    parent, _, last = path.rpartition(".")
    setattr(sys.modules[parent], last, package)
    return package
