"""Values to and from a value tree, a tensor table and buffers. No I/O happens here."""

from aiorpc.codec.decoder import Decoder, decode_plain, is_slow_to_read
from aiorpc.codec.encoder import Encoded, encode, encode_plain
from aiorpc.codec.memory import Buffer
from aiorpc.codec.types import Borrowed, Options, Reference, borrow

__all__ = [
    "Borrowed",
    "Buffer",
    "Decoder",
    "Encoded",
    "Options",
    "Reference",
    "borrow",
    "decode_plain",
    "encode",
    "encode_plain",
    "is_slow_to_read",
]
