"""The paths of a split model's modules, for errors and profiles."""

from __future__ import annotations

import traceback
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from aiorpc.lowlevel import add_note

paths = WeakIdKeyDictionary()  # At the caller.


def name_culprit(error: BaseException, prefix: str = "") -> None:
    """Notes the innermost module that `error` has come through. `prefix` is the path of the outermost."""
    _catching, *frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    actors: Iterator[Any] = (frame.f_locals.get("self") for frame in frames)
    if modules := [each for each in actors if issubclass(type(each), nn.Module)]:
        inside = {id(module): path for path, module in modules[0].named_modules(prefix=prefix)}
        culprit = next(each for each in reversed(modules) if id(each) in inside)
        if path := inside[id(culprit)]:
            owner = "" if prefix else f" of {type(modules[0]).__name__}"  # It may be a loss function.
            add_note(error, f"in the module {path} ({type(culprit).__name__}){owner}")
