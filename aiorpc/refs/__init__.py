"""Who keeps a value alive. No I/O happens here.

An `Entry` is a value at its owner, and lives while something refers to it. A `Hold` is a claim, across one
connection, on an entry or on another hold. So every handle has a chain of holds that leads to the entry,
and ordinary reference counting does the rest: dropping a hold sends a release, and losing a connection
drops all that it held.
"""

from aiorpc.refs.handoff import Ask, Passed, give, go_direct, take
from aiorpc.refs.route import Hold, Place, Route
from aiorpc.refs.table import Entry, Table, new_id

__all__ = ["Ask", "Entry", "Hold", "Passed", "Place", "Route", "Table", "give", "go_direct", "new_id", "take"]
