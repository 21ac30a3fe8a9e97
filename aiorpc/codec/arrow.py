"""Apache Arrow's tables and arrays, whose own pickle brings all the memory that a slice looks into."""

from __future__ import annotations

from typing import Any

import numpy as np

from aiorpc.codec.definitions import Reduced
from aiorpc.lazy import imported

_SLACK_BYTES = 64  # Arrow pads its buffers.


def reduce(obj: Any) -> Any:
    """None for all but an array, of which tables are made, and its buffers."""
    arrow: Any = imported("pyarrow")
    if isinstance(obj, arrow.Buffer) and obj.is_cpu and obj.size:
        return arrow.py_buffer, (
            Reduced(np.asarray, np.frombuffer(obj, np.uint8)),
        )  # It may arrive as a tensor.
    if not isinstance(obj, arrow.Array) or not getattr(obj, "is_cpu", True):
        return None
    try:
        if str(obj.type) in ("string_view", "binary_view"):  # A copy would still point into all the text.
            lengths = np.frombuffer(obj.buffers()[1], np.int32)[4 * obj.offset :: 4][: len(obj)]
            if 2 * lengths.sum() >= obj.get_total_buffer_size():  # Views may share their text.
                return None
            compact = obj.cast(arrow.large_binary()).cast(obj.type)
        elif obj.offset or obj.get_total_buffer_size() > obj.nbytes + _SLACK_BYTES * len(obj.buffers()):
            compact = arrow.concat_arrays([obj])
        else:
            return None
    except (arrow.ArrowException, TypeError):  # Not every type can be measured or copied.
        return None
    return compact.__reduce__()
