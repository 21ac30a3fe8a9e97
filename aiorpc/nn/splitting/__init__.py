"""`split`: an unmodified model, with some of its modules on workers. See docs/architecture.md."""

from aiorpc.nn.splitting.moving import placement, split

__all__ = ["placement", "split"]
