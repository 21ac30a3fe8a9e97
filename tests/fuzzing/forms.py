"""Invents tensors that are not dense, with parts that nearly fit.

torch builds these in C++, where a fuzzer sees no coverage, and a degenerate one needs several fields to
change at once.
"""

import math

import numpy as np

from aiorpc._torch import DTYPES
from aiorpc.v1 import payload_pb2 as pb

_QUANTIZED = ["qint8", "quint8", "qint32", "quint4x2", "quint2x4"]


def invent_payload(random):
    def lengths(most):
        return [random.choice([0, 1, 1, 2, 3]) for _ in range(random.randint(0, most))]

    form = random.randint(pb.FORM_SPARSE_COO, pb.FORM_MKLDNN)
    dtype = random.choice(["float32", "float32", "bfloat16", "bool", random.choice(list(DTYPES))])
    row, count, dense = (
        {"form": form, "shape": lengths(random.choice([3, 14]))},
        random.randrange(3),
        lengths(1),
    )
    if form == pb.FORM_SPARSE_COO:
        parts = [("int64", [len(row["shape"]), count], None), (dtype, [count, *dense], None)]
        row |= {"shape": row["shape"] + dense, "coalesced": random.random() < 0.5}
    elif form <= pb.FORM_SPARSE_BSC:
        batch, side, index = lengths(1), random.randrange(3), random.choice(["int32", "int64"])
        block = [random.randrange(3), random.randrange(3)] if form >= pb.FORM_SPARSE_BSR else []
        starts = sorted([0, *(random.randint(0, count) for _ in range(side - 1)), count])[: side + 1]
        parts = [(index, [*batch, side + 1], starts), (index, [*batch, count], None)]
        parts += [(dtype, [*batch, count, *block, *dense], None)]
        row["shape"] = [*batch, *(side * each for each in block or (1, 1)), *dense]
    elif form == pb.FORM_QUANTIZED:
        dtype, axis = random.choice(_QUANTIZED), random.choice([None, 0, 1])
        size = math.prod(row["shape"]) * DTYPES[dtype].itemsize // random.choice([1, 1, 2])
        channels = [] if axis is None else row["shape"][axis : axis + 1]
        parts = [("uint8", [size], None), (random.choice(["float32", "float64"]), channels, None)]
        parts += [(random.choice(["int32", "int64", "float32"]), channels, None)]
        row["axis"] = axis
    elif form == pb.FORM_NESTED:
        parts = [(dtype, lengths(2), None) for _ in range(count)]
    else:
        parts = [(dtype, row["shape"], None)] * (form == pb.FORM_MKLDNN)
    if row["shape"] and random.random() < 0.2:
        row["shape"] = [random.choice([each, each, 0, 2**31, 2**40]) for each in row["shape"]]
    rows = [{"dtype": name, "shape": shape} for name, shape, _ in parts]
    rows.append({"dtype": dtype, "parts": range(len(parts)), **row})
    return pb.Payload(
        nodes=bytes([pb.NODE_TENSOR]),
        ints=[len(parts)],
        tensors=[pb.TensorSpec(**each).SerializeToString() for each in rows],
        packed=b"".join(_data(random, *part) for part in parts),
    ).SerializeToString()


def _data(random, dtype, shape, pattern):
    if dtype in ("int32", "int64"):
        return (
            np.resize(pattern or random.choices([0, 0, 0, 1, 1, 2, -1], k=4), shape).astype(dtype).tobytes()
        )
    return bytes(math.prod(shape) * DTYPES[dtype].itemsize)
