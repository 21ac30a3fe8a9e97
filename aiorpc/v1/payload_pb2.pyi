from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Node(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    NODE_UNSPECIFIED: _ClassVar[Node]
    NODE_NONE: _ClassVar[Node]
    NODE_FALSE: _ClassVar[Node]
    NODE_TRUE: _ClassVar[Node]
    NODE_INT: _ClassVar[Node]
    NODE_BIG_INT: _ClassVar[Node]
    NODE_FLOAT: _ClassVar[Node]
    NODE_COMPLEX: _ClassVar[Node]
    NODE_STR: _ClassVar[Node]
    NODE_BYTES: _ClassVar[Node]
    NODE_LONG_BYTES: _ClassVar[Node]
    NODE_LIST: _ClassVar[Node]
    NODE_TUPLE: _ClassVar[Node]
    NODE_SET: _ClassVar[Node]
    NODE_FROZEN_SET: _ClassVar[Node]
    NODE_DICT: _ClassVar[Node]
    NODE_TENSOR: _ClassVar[Node]
    NODE_REF: _ClassVar[Node]
    NODE_OBJECT: _ClassVar[Node]
    NODE_DTYPE: _ClassVar[Node]
    NODE_DEVICE: _ClassVar[Node]
    NODE_SIZE: _ClassVar[Node]
    NODE_ARRAY: _ClassVar[Node]
    NODE_ARRAY_SCALAR: _ClassVar[Node]
    NODE_EVERYDAY: _ClassVar[Node]
    NODE_COLUMN: _ClassVar[Node]

class Role(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ROLE_UNSPECIFIED: _ClassVar[Role]
    ROLE_PARAMETER: _ClassVar[Role]
    ROLE_MODULE_PARAMETER: _ClassVar[Role]

class Form(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    FORM_UNSPECIFIED: _ClassVar[Form]
    FORM_SPARSE_COO: _ClassVar[Form]
    FORM_SPARSE_CSR: _ClassVar[Form]
    FORM_SPARSE_CSC: _ClassVar[Form]
    FORM_SPARSE_BSR: _ClassVar[Form]
    FORM_SPARSE_BSC: _ClassVar[Form]
    FORM_QUANTIZED: _ClassVar[Form]
    FORM_META: _ClassVar[Form]
    FORM_NESTED: _ClassVar[Form]
    FORM_MKLDNN: _ClassVar[Form]
NODE_UNSPECIFIED: Node
NODE_NONE: Node
NODE_FALSE: Node
NODE_TRUE: Node
NODE_INT: Node
NODE_BIG_INT: Node
NODE_FLOAT: Node
NODE_COMPLEX: Node
NODE_STR: Node
NODE_BYTES: Node
NODE_LONG_BYTES: Node
NODE_LIST: Node
NODE_TUPLE: Node
NODE_SET: Node
NODE_FROZEN_SET: Node
NODE_DICT: Node
NODE_TENSOR: Node
NODE_REF: Node
NODE_OBJECT: Node
NODE_DTYPE: Node
NODE_DEVICE: Node
NODE_SIZE: Node
NODE_ARRAY: Node
NODE_ARRAY_SCALAR: Node
NODE_EVERYDAY: Node
NODE_COLUMN: Node
ROLE_UNSPECIFIED: Role
ROLE_PARAMETER: Role
ROLE_MODULE_PARAMETER: Role
FORM_UNSPECIFIED: Form
FORM_SPARSE_COO: Form
FORM_SPARSE_CSR: Form
FORM_SPARSE_CSC: Form
FORM_SPARSE_BSR: Form
FORM_SPARSE_BSC: Form
FORM_QUANTIZED: Form
FORM_META: Form
FORM_NESTED: Form
FORM_MKLDNN: Form

class Payload(_message.Message):
    __slots__ = ("nodes", "ints", "floats", "blobs", "tensors", "packed", "packed_buffer", "pickle_row")
    NODES_FIELD_NUMBER: _ClassVar[int]
    INTS_FIELD_NUMBER: _ClassVar[int]
    FLOATS_FIELD_NUMBER: _ClassVar[int]
    BLOBS_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    PACKED_FIELD_NUMBER: _ClassVar[int]
    PACKED_BUFFER_FIELD_NUMBER: _ClassVar[int]
    PICKLE_ROW_FIELD_NUMBER: _ClassVar[int]
    nodes: bytes
    ints: _containers.RepeatedScalarFieldContainer[int]
    floats: _containers.RepeatedScalarFieldContainer[float]
    blobs: _containers.RepeatedScalarFieldContainer[bytes]
    tensors: _containers.RepeatedScalarFieldContainer[bytes]
    packed: bytes
    packed_buffer: int
    pickle_row: int
    def __init__(self, nodes: _Optional[bytes] = ..., ints: _Optional[_Iterable[int]] = ..., floats: _Optional[_Iterable[float]] = ..., blobs: _Optional[_Iterable[bytes]] = ..., tensors: _Optional[_Iterable[bytes]] = ..., packed: _Optional[bytes] = ..., packed_buffer: _Optional[int] = ..., pickle_row: _Optional[int] = ...) -> None: ...

class TensorSpec(_message.Message):
    __slots__ = ("dtype", "shape", "strides", "buffer", "offset", "requires_grad", "role", "device", "form", "parts", "coalesced", "axis")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    STRIDES_FIELD_NUMBER: _ClassVar[int]
    BUFFER_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    REQUIRES_GRAD_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    FORM_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    COALESCED_FIELD_NUMBER: _ClassVar[int]
    AXIS_FIELD_NUMBER: _ClassVar[int]
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    strides: _containers.RepeatedScalarFieldContainer[int]
    buffer: int
    offset: int
    requires_grad: bool
    role: Role
    device: str
    form: Form
    parts: _containers.RepeatedScalarFieldContainer[int]
    coalesced: bool
    axis: int
    def __init__(self, dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., strides: _Optional[_Iterable[int]] = ..., buffer: _Optional[int] = ..., offset: _Optional[int] = ..., requires_grad: bool = ..., role: _Optional[_Union[Role, str]] = ..., device: _Optional[str] = ..., form: _Optional[_Union[Form, str]] = ..., parts: _Optional[_Iterable[int]] = ..., coalesced: bool = ..., axis: _Optional[int] = ...) -> None: ...
