"""One profile of a caller and every worker that it reached.

`spans` attaches to the runtime: a call notes its own times, and its reply brings the callee's,
with the calls that the handler made. `events` puts them all on one clock.
"""

from aiorpc.profiler.events import Event, Operator
from aiorpc.profiler.session import Profile, profile

__all__ = ["Event", "Operator", "Profile", "profile"]
