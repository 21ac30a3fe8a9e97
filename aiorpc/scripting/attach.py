"""Attaches scripts to the runtime, as it is imported."""

import functools

from aiorpc.runtime import hooks
from aiorpc.scripting import sending, stateless
from aiorpc.scripting.code_cache import CodeCache

hooks.send_code = sending.add_to_call
hooks.follow_code = sending.follow_code_of
hooks.guard_relayed_code = functools.partial(stateless.guarded, reason=stateless.RELAYED)
hooks.make_code_cache = CodeCache
