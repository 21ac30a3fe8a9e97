"""Makes neighbouring modules on one worker cost one round trip.

At the first call, `lookahead` finds those that are certain to follow, and they are all made at once. The
forward then catches up: each call but the last returns an `Output`, which it only passes on to the next.
"""

from __future__ import annotations

import dataclasses
import inspect
import threading
import types
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch

from aiorpc._torch import modules as insides
from aiorpc.autograd import current_checkpoint
from aiorpc.nn.splitting import lookahead
from aiorpc.nn.splitting.contents import PLACE
from aiorpc.nn.splitting.lookahead import ModuleCall
from aiorpc.nn.splitting.outputs import Output
from aiorpc.nn.splitting.part import Part
from aiorpc.utils.objects import everything_in


@dataclasses.dataclass
class _Ahead:
    """Calls that the worker has made, and the forward has not."""

    frame: types.FrameType | None
    calls: deque[tuple[ModuleCall, Any]]  # With what each returns.
    apply_changes: Callable[[], None]


class _ThisThread(threading.local):
    ahead: _Ahead | None = None


_this_thread = _ThisThread()


def is_catching_up() -> bool:
    """Whether the worker has already made this call. Forgets a chain whose forward was interrupted."""
    ahead = _this_thread.ahead
    if ahead is not None and ahead.frame is not _calling_frame():
        _this_thread.ahead = None
    return _this_thread.ahead is not None


def catch_up(call: ModuleCall) -> Any:
    ahead, _this_thread.ahead = _this_thread.ahead, None
    assert ahead is not None
    made, result = ahead.calls.popleft()
    is_as_made = call.module is made.module and list(call.kwargs) == list(made.kwargs)
    is_as_made = is_as_made and lookahead.are_same(call.values, made.values)
    if ahead.calls and is_as_made:
        _this_thread.ahead = ahead
    else:
        ahead.apply_changes()
    if not is_as_made:
        raise RuntimeError(
            f"the arguments of a placed {type(call.module).__name__} changed while its worker ran the "
            "modules before it. Do not change a model from another thread during its forward."
        )
    return result


def run(first: ModuleCall, *, may_fuse: bool) -> Any:
    part: Part = vars(first.module)[PLACE].part
    # A checkpoint's recomputation has to make the same requests as its forward.
    may_fuse = may_fuse and current_checkpoint() is None and insides.is_called_plainly(first.module)
    frame = _calling_frame() if may_fuse else None
    followers = _Followers(part)
    calls, outputs, ends, reads_state, passes_on = lookahead.chain_from(
        frame, first, followers.admit, followers.is_elsewhere
    )
    steps = [(vars(each.module)[PLACE].index, each.args, each.kwargs) for each in calls]
    # Until it has caught up, the forward has to read what was there before.
    result, count, apply_changes = part.run(steps, ends, holds_changes_back=reads_state, passes_on=passes_on)
    if count == 1:
        apply_changes()
        return result
    _this_thread.ahead = _Ahead(
        frame, deque(zip(calls[1:count], [*outputs[1 : count - 1], result], strict=True)), apply_changes
    )
    return outputs[0]


class _Followers:
    """Decides which calls join a chain."""

    def __init__(self, part: Part) -> None:
        self._part = part
        self._in_arguments: dict[int, Any] = {}
        self._calls_seen = self._holders_seen = 0

    def admit(self, calls: Sequence[ModuleCall], call: ModuleCall, holders: Sequence[Any]) -> bool:
        place = vars(call.module).get(PLACE) if isinstance(call.module, torch.nn.Module) else None
        if place is None or self.is_elsewhere(calls[-1]) or not insides.is_called_plainly(call.module):
            return False
        if vars(calls[-1].module)[PLACE].index in self._part.changing:
            return False
        if holders and self._reads_an_argument(calls, holders):
            return False
        return place.part.obstacle(place.index) is None

    def is_elsewhere(self, call: ModuleCall) -> bool:
        return vars(call.module)[PLACE].part is not self._part

    def _reads_an_argument(self, calls: Sequence[ModuleCall], holders: Sequence[Any]) -> bool:
        """Whether the forward reads an earlier call's argument, which the worker may have changed."""
        known = self._in_arguments
        new = [each for call in calls[self._calls_seen :] for each in call.values if id(each) not in known]
        held = everything_in(new, (torch.Tensor, Output))
        known.update(zip(map(id, held), held, strict=True))
        fresh, self._calls_seen, self._holders_seen = holders[self._holders_seen :], len(calls), len(holders)
        return any(id(each) in known for each in fresh)


def _calling_frame() -> types.FrameType | None:
    """The frame of the code that called the placed module."""
    frame = inspect.currentframe()
    while frame is not None and (
        frame.f_globals.get("__package__") == __package__ or insides.is_in_call(frame)
    ):
        frame = frame.f_back
    return frame
