"""Training that goes on when a worker dies. Start with `recovery`."""

from aiorpc.nn.recovery.recovery import Recovery

__all__ = ["Recovery"]
