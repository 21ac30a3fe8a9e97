"""Loads a transformers model straight onto workers."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from aiorpc._torch import transformers
from aiorpc.concurrency.future import Future
from aiorpc.nn.splitting import checkpoints, moving, patterns, unread

_OF_OTHER_TOOLS = ("device_map", "max_memory", "offload_folder", "tp_plan", "distributed_config")


def from_pretrained(
    cls: Any,
    name_or_folder: str | os.PathLike[str],
    placement: Mapping[str, Any] | Sequence[Any],
    **kwargs: Any,
) -> Future[Any]:
    """What transformers' `cls.from_pretrained(name_or_folder, **kwargs)` gives, split by `placement`.

    No process holds more than its part. A worker that lacks the files gets its tensors from this one.
    """
    if not callable(getattr(cls, "from_pretrained", None)):
        raise TypeError(f"from_pretrained() takes a model class of transformers, not {cls!r:.80}")
    for name in _OF_OTHER_TOOLS:
        if kwargs.get(name) is not None:
            raise TypeError(f"from_pretrained() places the model itself, and takes no {name}")
    workers = patterns.workers_of(placement)

    def load() -> tuple[moving.Move, Any]:
        result = transformers.load(cls, name_or_folder, kwargs, unread.tensors_in)
        model = result[0] if isinstance(result, tuple) else result
        checkpoints.refuse_quantized(dict(model.named_parameters()))
        move = moving.Move(model, moving.destinations_of(model, placement))
        move.send(None, progress=transformers.progress_bar)
        return move, result

    return moving.start(workers, load)
