"""Values to and from a value tree, a tensor table and buffers. No I/O happens here."""

from aiorpc.codec.decoder import Decoder, decode_plain
from aiorpc.codec.encoder import encode, encode_naming, encode_plain, encode_with, unsendable
from aiorpc.codec.memory import Buffer
from aiorpc.codec.structure import parse_if_quick
from aiorpc.codec.types import Borrowed, Encoded, Options, Reference, borrow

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
    "encode_naming",
    "encode_plain",
    "encode_with",
    "parse_if_quick",
    "unsendable",
]
