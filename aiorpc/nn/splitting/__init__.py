"""`split`: an unmodified model, with some of its modules on workers. See docs/architecture.md."""

from aiorpc.nn.splitting.moving import split

__all__ = ["split"]
