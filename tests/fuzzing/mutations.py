"""Damages valid messages field by field, so that most of them still parse and reach the checks behind."""

import contextlib
import math

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError

from aiorpc._torch import DTYPES
from aiorpc.v1 import payload_pb2

# Bytes fields that hold a message of their own.
_INNER = {"payload": payload_pb2.Payload, "arguments": payload_pb2.Payload, "tensors": payload_pb2.TensorSpec}

_NUMBERS = [
    *range(10),
    63,
    64,
    65,
    255,
    4096,
    *(2**n + d for n in (16, 31, 32, 40, 62, 63, 64) for d in (-1, 0)),
]
_FLOATS = [0.0, -1.0, 1e-9, 1.0, 1e300, math.inf, math.nan]
_DATATYPES = ["BOOL", "INT8", "UINT16", "INT64", "UINT64", "FP16", "BF16", "FP32", "FP64", "BYTES", ""]
_WORDS = [
    *("", "cpu", "meta", "cuda:0", "cuda:-1", "mkldnn", "x" * 300, "\0"),
    *("echo", "square", "count", "fail", "Counter", "shared", "shared.add", "add", "__class__"),
    *("x", "k", "mode", "output", "output_0", "1"),
    *("builtins", "torch", "os", "SyntaxError", "OSError", "SystemExit", "ExceptionGroup"),
    *("<f4", "O", "|V0", "<U0", "<U3", "i4,i4", "(2,3)f8", "M8[ns]", "S99999999999", "T"),
]


def pack(parts):
    """A fuzzer's input is one string of bytes, and a target's is several."""
    return payload_pb2.Payload(blobs=parts).SerializeToString()


def unpack(data):
    try:
        return list(payload_pb2.Payload.FromString(data).blobs)
    except DecodeError:
        return []


def mutate_serialized(random, data, kind):
    try:
        message = kind.FromString(data)
    except DecodeError:
        return mutate_bytes(random, data)
    if random.random() < 0.03:
        return mutate_bytes(random, data)
    _mutate_message(random, message)
    return message.SerializeToString()


def mutate_bytes(random, data):
    data = bytearray(data)
    at = random.randint(0, len(data))
    match random.randrange(6):
        case 0:
            del data[at : at + random.choice([1, 4, 8, len(data)])]
        case 1:
            data[at:at] = random.randbytes(random.choice([1, 4, 8]))
        case 2:
            data[at : at + 1] = [random.randrange(25)]
        case 3:
            data[at : at + 1] = random.randbytes(1)
        case _:  # An index, most likely.
            at -= at % 8
            data[at : at + 8] = (_number(random, 0) % 2**64).to_bytes(8, "little")
    return bytes(data)


def mutate_list(random, items, mutate_item):
    """Changes one item, or drops, repeats or moves one."""
    at = random.randrange(len(items))
    match random.randrange(12):
        case 0:
            del items[at]
        case 1:
            items.insert(random.randint(0, len(items)), items[at])
        case 2:
            items.insert(random.randrange(len(items)), items.pop(at))
        case _:
            items[at] = mutate_item(items[at])


def _mutate_message(random, message):
    present = [field for field, _ in message.ListFields()]
    present += [field for field in present if field.message_type or field.name in _INNER] * 3
    fields = present if present and random.random() < 0.8 else message.DESCRIPTOR.fields
    if not fields:
        return message
    field = random.choice(fields)
    value = getattr(message, field.name)
    with contextlib.suppress(ValueError):  # A number that the field cannot hold.
        if random.random() < 0.04:
            message.ClearField(field.name)
        elif field.message_type and field.message_type.GetOptions().map_entry:
            key = random.choice([*value, *_WORDS[:8], "k", "mode", "x", "x-request-id"])
            if field.message_type.fields_by_name["value"].message_type:
                _mutate_message(random, value[key])
            else:
                value[key] = random.choice(_WORDS[:8] + list(DTYPES))
        elif field.is_repeated:
            _mutate_repeated(random, field, value)
        elif field.message_type:
            value.SetInParent()
            _mutate_message(random, value)
        else:
            setattr(message, field.name, _mutate_scalar(random, field, value))
    return message


def _mutate_repeated(random, field, values):
    if field.message_type:
        items = [type(each).FromString(each.SerializeToString()) for each in values or [values.add()]]
        mutate_list(random, items, lambda item: _mutate_message(random, item))
    else:
        items = list(values) or [
            {FieldDescriptor.TYPE_BYTES: b"", FieldDescriptor.TYPE_STRING: ""}.get(field.type, 0)
        ]
        mutate_list(random, items, lambda item: _mutate_scalar(random, field, item))
    del values[:]
    values.extend(items)


def _mutate_scalar(random, field, value):
    if field.name in _INNER:
        return mutate_serialized(random, value, _INNER[field.name])
    match field.type:
        case FieldDescriptor.TYPE_BOOL:
            return not value
        case FieldDescriptor.TYPE_DOUBLE | FieldDescriptor.TYPE_FLOAT:
            return random.choice(_FLOATS)
        case FieldDescriptor.TYPE_ENUM:
            return random.randint(0, len(field.enum_type.values))
        case FieldDescriptor.TYPE_STRING:
            return random.choice({"dtype": list(DTYPES), "datatype": _DATATYPES}.get(field.name, _WORDS))
        case FieldDescriptor.TYPE_BYTES if field.name == "blobs" and random.random() < 0.5:
            return random.choice(_WORDS).encode()
        case FieldDescriptor.TYPE_BYTES:
            return mutate_bytes(random, value)
    return _number(random, value)


def _number(random, old):
    return random.choice([old + 1, old - 1, old + 2, old * 2, old // 2, -1, *random.choices(_NUMBERS, k=6)])
