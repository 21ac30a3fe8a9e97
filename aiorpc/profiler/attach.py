"""Importing this has calls show as ranges in `torch.profiler`."""

from aiorpc._torch import profiler
from aiorpc.profiler import spans
from aiorpc.runtime import hooks

hooks.on_call.append((profiler.is_on_for_thread, spans.on_call))
