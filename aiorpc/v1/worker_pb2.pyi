from aiorpc.v1 import call_pb2 as _call_pb2
from aiorpc.v1 import exchange_pb2 as _exchange_pb2
from google.protobuf import descriptor as _descriptor
from typing import ClassVar as _ClassVar

DESCRIPTOR: _descriptor.FileDescriptor
