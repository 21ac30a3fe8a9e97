"""Modules that live on workers."""

from aiorpc.nn.pipeline import Pipeline
from aiorpc.nn.remote_module import RemoteModule

__all__ = ["Pipeline", "RemoteModule"]
