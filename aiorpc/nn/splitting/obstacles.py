"""Finds what keeps a placed module from running on its worker as a whole."""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import Any

import torch
from torch import nn

from aiorpc._torch import modules as insides

_NEW_MODULE = "it holds a module that is not on its worker"
_NEW_PARAMETER = "it has been given a parameter, or a tensor that needs gradients"
ADDITIONS = (_NEW_MODULE, _NEW_PARAMETER)


class Obstacles:
    """The obstacles of one module, valid for as long as its attributes stay the same."""

    def __init__(
        self,
        held: list[Any],
        needing_gradients: Container[torch.Tensor],
        classes: dict[int, type],
    ) -> None:
        """`held` is the module and all under it. `classes` are those of the modules on the worker, by id."""
        self._inner = inner = [each for each in held[1:] if isinstance(each, nn.Module)]
        self._classes = [classes.get(id(each)) for each in inner]
        self._hooks = [table for each in inner for table in insides.call_hooks(each)]
        self._has_script_code = any(
            base.__module__ == "__main__" for each in held for base in type(each).__mro__
        )
        self._lasting = None
        if None in self._classes:
            self._lasting = _NEW_MODULE
        elif any("forward" in vars(each) for each in inner):
            self._lasting = "the forward of a module inside it has been replaced"
        elif any(isinstance(each, torch.Tensor) and each in needing_gradients for each in held):
            self._lasting = _NEW_PARAMETER

    def first(self, script_uses_a_split_model: Callable[[], bool]) -> str | None:
        if self._lasting is not None:
            return self._lasting
        if any(self._hooks) or (self._inner and insides.has_global_call_hooks()):
            return "a module inside it has a hook"
        if list(map(type, self._inner)) != self._classes:
            return "a module inside it has been given another class"
        if self._has_script_code and script_uses_a_split_model():
            return "its code uses a split model through a global"
        return None
