"""Training that goes on when a worker dies. Start with `recovery`.

Each piece of state has a keeper, which saves and restores it. Survivors are restored in place, since users
hold refs and views. A worker keeps its own snapshot too, because the neighbour that has the copy may be the
one that dies.
"""

from aiorpc.nn.recovery.recovery import Recovery

__all__ = ["Recovery"]
