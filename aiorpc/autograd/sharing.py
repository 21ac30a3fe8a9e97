"""Histories that several calls' graphs run through, since they could not be cut from a ref's object.

One process would run such a history once. Here each of those graphs does, so only the last may free it.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from aiorpc.autograd.gradients import Root, nodes_under

MARK = "aiorpc.shared"

_lock = threading.Lock()
_uncut = WeakIdKeyDictionary()  # While there are none, no graph has to be searched.
# For each pending graph that runs through marked nodes: its call, and those nodes.
_users: weakref.WeakKeyDictionary[Any, tuple[object, set[Any]]] = weakref.WeakKeyDictionary()


def mark(tensors: Iterable[torch.Tensor]) -> None:
    tensors = list(tensors)
    _uncut.update(dict.fromkeys(tensors))
    for node in nodes_under(tensors):
        if not hasattr(node, "variable"):
            node.metadata[MARK] = True


def any_is_marked() -> bool:
    return bool(_uncut)


def add_user(graph: object, call: object, roots: Sequence[Root]) -> None:
    if _uncut and (nodes := {node for node in nodes_under(roots) if MARK in node.metadata}):
        with _lock:
            _users[graph] = call, nodes


def remove_user(graph: object) -> None:
    if _users:
        with _lock:
            _users.pop(graph, None)


def is_needed_later(roots: Sequence[Root], call: object = None) -> bool:
    """Whether the graph of a call other than `call` has yet to run through some of what is under `roots`."""
    if not _users:
        return False
    with _lock:
        others = [nodes for owner, nodes in _users.values() if owner is not call]
    own = set(nodes_under(roots)) if others else set()
    return any(not own.isdisjoint(nodes) for nodes in others)
