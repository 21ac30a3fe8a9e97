"""Modules that live on workers."""

from aiorpc.nn.data_parallel import DataParallel
from aiorpc.nn.pipeline import Pipeline
from aiorpc.nn.recovery import Recovery
from aiorpc.nn.remote_module import RemoteModule
from aiorpc.nn.splitting import from_pretrained, placement, split
from aiorpc.nn.sync_batchnorm import SyncBatchNorm

__all__ = [
    "DataParallel",
    "Pipeline",
    "Recovery",
    "RemoteModule",
    "SyncBatchNorm",
    "from_pretrained",
    "placement",
    "split",
]
