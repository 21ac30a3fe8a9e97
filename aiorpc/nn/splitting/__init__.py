"""Puts some of an ordinary model's modules on workers. Start with `moving`."""

from aiorpc.nn.splitting.additions import place_in
from aiorpc.nn.splitting.moving import placement, split
from aiorpc.nn.splitting.pretrained import from_pretrained

__all__ = ["from_pretrained", "place_in", "placement", "split"]
