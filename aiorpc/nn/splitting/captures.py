"""Runs the hooks with which transformers collects hidden states and router losses on the worker.

At the caller they would make every layer a round trip, and stay for good.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from aiorpc._torch import modules as insides
from aiorpc._torch import transformers
from aiorpc.nn.splitting.contents import PLACE

Collector = dict[str, Any]


def are_in(module: nn.Module) -> bool:
    return any(
        any(map(transformers.is_capture, insides.forward_hooks(each).values())) for each in module.modules()
    )


def take_hooks(modules: Sequence[nn.Module]) -> bool:
    """Moves them from the modules' tables to their places. Returns whether there were any."""
    has_taken = False
    for module in modules:
        table = insides.forward_hooks(module)
        # Beside another hook, the order matters.
        if table and PLACE in vars(module) and all(map(transformers.capture_of, table.values())):
            vars(module)[PLACE].captures |= table
            table.clear()
            has_taken = True
    return has_taken


def describe(modules: Sequence[nn.Module]) -> list[tuple[list[Any], bool]]:
    places = [vars(each).get(PLACE) for each in modules]
    return [
        (
            list(map(transformers.capture_of, place.captures.values())) if place else [],
            transformers.HAS_CAPTURES in vars(each),
        )
        for each, place in zip(modules, places, strict=True)
    ]


def install(modules: Sequence[nn.Module], described: Sequence[tuple[list[Any], bool]]) -> None:
    for module, (captures, are_all) in zip(modules, described, strict=True):
        transformers.set_captures(module, captures, are_all=are_all)


def outline(collector: Collector | None) -> Collector | None:
    """The hooks look only at how much has been collected."""
    if not collector:
        return None
    return {
        key: [None] * len(each) if isinstance(each, list) and key[0] != "_" else each
        for key, each in collector.items()
    }


@contextlib.contextmanager
def collecting(collector: Collector | None) -> Iterator[dict[str, list[Any]]]:
    """On the worker. Gives a dict, which afterwards has what was appended."""
    appended: dict[str, list[Any]] = {}
    if collector is None:
        yield appended
        return
    lengths = {key: len(each) for key, each in collector.items() if isinstance(each, list)}
    with transformers.collecting(collector):
        yield appended
    appended.update((key, collector[key][length:]) for key, length in lengths.items())
