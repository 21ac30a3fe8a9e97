"""The tensors that a node has saved for its backward."""

from __future__ import annotations

import contextlib
import functools
import re
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
import torch.utils.checkpoint

_CHECKPOINT = torch.utils.checkpoint.__name__


class Saved:
    def __init__(self, raw: Any, node: Any, name: str, index: int | None) -> None:
        self._raw, self._node, self._name, self._index = raw, node, name, index

    @property
    def tensor(self) -> torch.Tensor | None:
        """None if it has been freed, or hooks have it."""
        return self._raw.data if self._raw.unpack_hook is None else None

    @property
    def held(self) -> Any:
        """The tensor, or what a hook has made of it."""
        return self._raw.data

    @property
    def is_recomputed(self) -> bool:
        return getattr(self._raw.unpack_hook, "__module__", None) == _CHECKPOINT

    def is_intact(self) -> bool:
        """Whether it has not been changed in place since."""
        return self.tensor is not None and not self._error()

    def versions_if_changed(self) -> tuple[int, int] | None:
        """Its version now and when it was saved, if they differ. Only torch's error tells the second."""
        found = re.search(r"is at version (\d+); expected version (\d+)", self._error())
        return None if found is None else (int(found[1]), int(found[2]))

    def _error(self) -> str:
        try:
            if self.tensor is not None:
                self._raw.unpack()
        except RuntimeError as error:
            return str(error)
        return ""

    def register_hooks(self, pack: Callable[..., Any], unpack: Callable[..., Any]) -> None:
        self._raw.register_hooks(pack, unpack)


class _WouldRecompute(Exception):
    pass


def _stop_checkpoints(frame: FrameType, event: str, _: object) -> None:
    if event == "call" and frame.f_globals.get("__name__") == _CHECKPOINT:
        raise _WouldRecompute


class _OpaqueSaved(Saved):
    """An older torch shows one only by unpacking it, and does not say whether hooks have it."""

    @functools.cached_property
    def _unpacked(self) -> Any:
        is_custom = isinstance(self._node, torch._C._FunctionBase)
        name, profiler = "saved_tensors" if is_custom else self._name.removeprefix("_raw"), sys.getprofile()
        sys.setprofile(_stop_checkpoints)
        try:
            found = getattr(self._node, name)
        except _WouldRecompute:
            return _WouldRecompute
        except RuntimeError as error:
            return str(error)
        finally:
            sys.setprofile(profiler)
        return found if self._index is None else found[self._index]

    @property
    def tensor(self) -> torch.Tensor | None:
        return self._unpacked if isinstance(self._unpacked, torch.Tensor) else None

    @property
    def held(self) -> Any:
        return self.tensor

    @property
    def is_recomputed(self) -> bool:
        return self._unpacked is _WouldRecompute

    def _error(self) -> str:
        return self._unpacked if isinstance(self._unpacked, str) else ""

    def register_hooks(self, pack: Callable[..., Any], unpack: Callable[..., Any]) -> None:
        with contextlib.suppress(RuntimeError):  # It has some.
            super().register_hooks(pack, unpack)


_Kind = Saved if {"unpack", "unpack_hook"} <= set(dir(torch._C._autograd.SavedTensor)) else _OpaqueSaved


def saved_tensors(node: Any) -> Iterator[Saved]:
    kind: Any = type(node)
    for name in _saved_attributes(kind):
        try:
            found = getattr(node, name)
        except RuntimeError:  # The node has run and freed them.
            continue
        for index, raw in enumerate(found) if isinstance(found, tuple) else [(None, found)]:
            if raw is not None:
                yield _Kind(raw, node, name, index)


@functools.lru_cache(maxsize=4096)
def _saved_attributes(kind: Any) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]
