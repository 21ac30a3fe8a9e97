"""Which hooks of a module or a parameter travel with it, and as what."""

from __future__ import annotations

import io
import warnings
from collections.abc import Iterable
from typing import Any, NoReturn

import numpy as np

from aiorpc import lazy
from aiorpc.codec import definitions
from aiorpc.codec.types import Reference
from aiorpc.lazy import torch, torch_private

_leaf_hooks = lazy.module("aiorpc._torch.hooks")

_TO_LEAVE_BEHIND = "decorate it with torch.utils.hooks.unserializable_hook to leave it behind"


class LeftBehind:
    """Takes the place of a hook that cannot be pickled. Without it the copy might compute something else."""

    def __init__(self, name: str, reason: str) -> None:
        self.name, self.reason = name, reason

    def __call__(self, *_args: object, **_kwargs: object) -> NoReturn:
        raise RuntimeError(
            f"the hook {self.name} could not be sent with its module ({self.reason}). Register it on this "
            f"side, or {_TO_LEAVE_BEHIND}."
        )


def stays_behind(hook: Any) -> bool:
    hook = torch_private.unwrap_hook(_leaf_hooks.unwrap(hook))
    is_ours = (
        _module_of(hook).startswith(("aiorpc.", "transformers.utils.output_capturing"))
        and type(hook) is not LeftBehind
    )
    return is_ours or torch_private.is_marked_unserializable(hook)


def to_send(hook: Any) -> Any:
    """The hook itself if it can be pickled, and else a note that it was left behind."""
    inner = torch_private.unwrap_hook(hook := _leaf_hooks.unwrap(hook))
    try:
        _Trial(io.BytesIO()).dump(inner)
    except Exception as error:
        return LeftBehind(f"{inner!r:.200}", f"{error!s:.200}")
    return hook


def has_any(parameter: torch.Tensor) -> bool:
    with torch_private.ignoring_subclasses():
        return bool(torch_private.tensor_hooks(parameter))


def tables_to_send(parameter: torch.Tensor) -> list[Any]:
    """A parameter's two tables of hooks, or nothing if none of those travel."""
    with torch_private.ignoring_subclasses():
        if all(map(stays_behind, found := torch_private.tensor_hooks(parameter))):
            return []
        warn_of_copies(parameter, map(_leaf_hooks.unwrap, found))
        return _leaf_hooks.tables_of(parameter)


def set_state_and_hooks(parameter: Any, parts: tuple[Any, Any, list[Any]]) -> None:
    state, setter, tables = parts
    if state is not None:
        (setter or type(parameter).__setstate__)(parameter, state)
    _leaf_hooks.give_copies(parameter, tables, lambda hook: type(hook) is not LeftBehind)


def set_state_and_late_hooks(module: Any, parts: tuple[Any, list[tuple[Any, list[Any]]]]) -> None:
    """For a module whose parameters had been pickled by themselves, and so without their hooks."""
    module.__setstate__(parts[0])
    for parameter, tables in parts[1]:
        if tables:
            set_state_and_hooks(parameter, (None, None, tables))


def warn_of_copies(owner: object, hooks: Iterable[Any]) -> None:
    """Warns once for each hook that is copied, except those that `torch.nn` builds layers from."""
    for hook in map(torch_private.unwrap_hook, hooks):
        if stays_behind(hook) or type(hook) is LeftBehind or _module_of(hook).startswith("torch.nn."):
            continue
        if id(hook) not in (warned := torch_private.warned_hooks.setdefault(owner, set())):
            warned.add(id(hook))
            warnings.warn(
                f"the {type(owner).__name__}'s hook {hook!r} is copied with it, so what the copy records "
                f"stays on the other side. If it is only for this process, {_TO_LEAVE_BEHIND}.",
                stacklevel=2,
            )


def _module_of(hook: Any) -> str:
    return str(getattr(hook, "__module__", ""))


class _Trial(definitions.CodePickler):
    """Passes over what the codec carries by itself."""

    def reducer_override(self, obj: Any) -> Any:
        if issubclass(type(obj), (torch.Tensor, torch.nn.Module, np.ndarray, Reference)):
            return object, ()
        return super().reducer_override(obj)
