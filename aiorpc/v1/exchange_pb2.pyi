from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Operation(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    OPERATION_UNSPECIFIED: _ClassVar[Operation]
    OPERATION_STREAM: _ClassVar[Operation]
    OPERATION_FETCH: _ClassVar[Operation]
    OPERATION_LOOKUP: _ClassVar[Operation]
    OPERATION_ACQUIRE: _ClassVar[Operation]
    OPERATION_CONFIRM: _ClassVar[Operation]
    OPERATION_AWAIT: _ClassVar[Operation]
    OPERATION_BACKWARD: _ClassVar[Operation]
    OPERATION_STATS: _ClassVar[Operation]
    OPERATION_DESCRIBE: _ClassVar[Operation]
    OPERATION_POST: _ClassVar[Operation]
    OPERATION_INSPECT: _ClassVar[Operation]

class GradMode(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    GRAD_MODE_UNSPECIFIED: _ClassVar[GradMode]
    GRAD_MODE_RECORD: _ClassVar[GradMode]
    GRAD_MODE_UNLINKED: _ClassVar[GradMode]

class Anomalies(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ANOMALIES_UNSPECIFIED: _ClassVar[Anomalies]
    ANOMALIES_TRACED: _ClassVar[Anomalies]
    ANOMALIES_NAN: _ClassVar[Anomalies]

class Stage(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    STAGE_UNSPECIFIED: _ClassVar[Stage]
    STAGE_ANNOUNCE: _ClassVar[Stage]
    STAGE_RUN: _ClassVar[Stage]
    STAGE_DELIVER: _ClassVar[Stage]
    STAGE_LATE: _ClassVar[Stage]

class FailureKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    FAILURE_KIND_UNSPECIFIED: _ClassVar[FailureKind]
    FAILURE_KIND_REMOTE: _ClassVar[FailureKind]
    FAILURE_KIND_NOT_FOUND: _ClassVar[FailureKind]
    FAILURE_KIND_UNAUTHORIZED: _ClassVar[FailureKind]
    FAILURE_KIND_SERIALIZATION: _ClassVar[FailureKind]
    FAILURE_KIND_LIMIT_EXCEEDED: _ClassVar[FailureKind]
    FAILURE_KIND_OVERLOADED: _ClassVar[FailureKind]
    FAILURE_KIND_DEADLINE_EXCEEDED: _ClassVar[FailureKind]
    FAILURE_KIND_DISCONNECTED: _ClassVar[FailureKind]
    FAILURE_KIND_REF_LOST: _ClassVar[FailureKind]
    FAILURE_KIND_PROTOCOL: _ClassVar[FailureKind]
    FAILURE_KIND_CANCELLED: _ClassVar[FailureKind]
    FAILURE_KIND_REJECTED: _ClassVar[FailureKind]
    FAILURE_KIND_UNSUPPORTED_TORCH: _ClassVar[FailureKind]

class TraceLevel(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    TRACE_LEVEL_UNSPECIFIED: _ClassVar[TraceLevel]
    TRACE_LEVEL_CALLS: _ClassVar[TraceLevel]
    TRACE_LEVEL_OPERATORS: _ClassVar[TraceLevel]
OPERATION_UNSPECIFIED: Operation
OPERATION_STREAM: Operation
OPERATION_FETCH: Operation
OPERATION_LOOKUP: Operation
OPERATION_ACQUIRE: Operation
OPERATION_CONFIRM: Operation
OPERATION_AWAIT: Operation
OPERATION_BACKWARD: Operation
OPERATION_STATS: Operation
OPERATION_DESCRIBE: Operation
OPERATION_POST: Operation
OPERATION_INSPECT: Operation
GRAD_MODE_UNSPECIFIED: GradMode
GRAD_MODE_RECORD: GradMode
GRAD_MODE_UNLINKED: GradMode
ANOMALIES_UNSPECIFIED: Anomalies
ANOMALIES_TRACED: Anomalies
ANOMALIES_NAN: Anomalies
STAGE_UNSPECIFIED: Stage
STAGE_ANNOUNCE: Stage
STAGE_RUN: Stage
STAGE_DELIVER: Stage
STAGE_LATE: Stage
FAILURE_KIND_UNSPECIFIED: FailureKind
FAILURE_KIND_REMOTE: FailureKind
FAILURE_KIND_NOT_FOUND: FailureKind
FAILURE_KIND_UNAUTHORIZED: FailureKind
FAILURE_KIND_SERIALIZATION: FailureKind
FAILURE_KIND_LIMIT_EXCEEDED: FailureKind
FAILURE_KIND_OVERLOADED: FailureKind
FAILURE_KIND_DEADLINE_EXCEEDED: FailureKind
FAILURE_KIND_DISCONNECTED: FailureKind
FAILURE_KIND_REF_LOST: FailureKind
FAILURE_KIND_PROTOCOL: FailureKind
FAILURE_KIND_CANCELLED: FailureKind
FAILURE_KIND_REJECTED: FailureKind
FAILURE_KIND_UNSUPPORTED_TORCH: FailureKind
TRACE_LEVEL_UNSPECIFIED: TraceLevel
TRACE_LEVEL_CALLS: TraceLevel
TRACE_LEVEL_OPERATORS: TraceLevel

class Frame(_message.Message):
    __slots__ = ("envelopes", "buffer", "chunk", "received")
    ENVELOPES_FIELD_NUMBER: _ClassVar[int]
    BUFFER_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_FIELD_NUMBER: _ClassVar[int]
    envelopes: _containers.RepeatedCompositeFieldContainer[Envelope]
    buffer: int
    chunk: bytes
    received: int
    def __init__(self, envelopes: _Optional[_Iterable[_Union[Envelope, _Mapping]]] = ..., buffer: _Optional[int] = ..., chunk: _Optional[bytes] = ..., received: _Optional[int] = ...) -> None: ...

class Envelope(_message.Message):
    __slots__ = ("id", "request", "reply", "item", "credit", "cancel", "release", "hello", "goodbye", "shared_memory", "unix_socket", "tcp_socket", "resume", "lesson", "payload", "buffers", "refs", "payload_in_buffer")
    ID_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    REPLY_FIELD_NUMBER: _ClassVar[int]
    ITEM_FIELD_NUMBER: _ClassVar[int]
    CREDIT_FIELD_NUMBER: _ClassVar[int]
    CANCEL_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    HELLO_FIELD_NUMBER: _ClassVar[int]
    GOODBYE_FIELD_NUMBER: _ClassVar[int]
    SHARED_MEMORY_FIELD_NUMBER: _ClassVar[int]
    UNIX_SOCKET_FIELD_NUMBER: _ClassVar[int]
    TCP_SOCKET_FIELD_NUMBER: _ClassVar[int]
    RESUME_FIELD_NUMBER: _ClassVar[int]
    LESSON_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    BUFFERS_FIELD_NUMBER: _ClassVar[int]
    REFS_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_IN_BUFFER_FIELD_NUMBER: _ClassVar[int]
    id: int
    request: Request
    reply: Reply
    item: Item
    credit: Credit
    cancel: Cancel
    release: Release
    hello: Hello
    goodbye: Goodbye
    shared_memory: SharedMemory
    unix_socket: UnixSocket
    tcp_socket: TcpSocket
    resume: Resume
    lesson: Lesson
    payload: bytes
    buffers: _containers.RepeatedCompositeFieldContainer[Buffer]
    refs: _containers.RepeatedCompositeFieldContainer[Ref]
    payload_in_buffer: bool
    def __init__(self, id: _Optional[int] = ..., request: _Optional[_Union[Request, _Mapping]] = ..., reply: _Optional[_Union[Reply, _Mapping]] = ..., item: _Optional[_Union[Item, _Mapping]] = ..., credit: _Optional[_Union[Credit, _Mapping]] = ..., cancel: _Optional[_Union[Cancel, _Mapping]] = ..., release: _Optional[_Union[Release, _Mapping]] = ..., hello: _Optional[_Union[Hello, _Mapping]] = ..., goodbye: _Optional[_Union[Goodbye, _Mapping]] = ..., shared_memory: _Optional[_Union[SharedMemory, _Mapping]] = ..., unix_socket: _Optional[_Union[UnixSocket, _Mapping]] = ..., tcp_socket: _Optional[_Union[TcpSocket, _Mapping]] = ..., resume: _Optional[_Union[Resume, _Mapping]] = ..., lesson: _Optional[_Union[Lesson, _Mapping]] = ..., payload: _Optional[bytes] = ..., buffers: _Optional[_Iterable[_Union[Buffer, _Mapping]]] = ..., refs: _Optional[_Iterable[_Union[Ref, _Mapping]]] = ..., payload_in_buffer: bool = ...) -> None: ...

class Buffer(_message.Message):
    __slots__ = ("size", "id", "block")
    SIZE_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    BLOCK_FIELD_NUMBER: _ClassVar[int]
    size: int
    id: int
    block: int
    def __init__(self, size: _Optional[int] = ..., id: _Optional[int] = ..., block: _Optional[int] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("version", "identity", "allow_code", "max_message_bytes", "max_calls_in_flight", "max_buffered_bytes", "shared_memory_secret", "device_map", "unix_socket", "resumable", "tcp_offer")
    class DeviceMapEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    VERSION_FIELD_NUMBER: _ClassVar[int]
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    ALLOW_CODE_FIELD_NUMBER: _ClassVar[int]
    MAX_MESSAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_CALLS_IN_FLIGHT_FIELD_NUMBER: _ClassVar[int]
    MAX_BUFFERED_BYTES_FIELD_NUMBER: _ClassVar[int]
    SHARED_MEMORY_SECRET_FIELD_NUMBER: _ClassVar[int]
    DEVICE_MAP_FIELD_NUMBER: _ClassVar[int]
    UNIX_SOCKET_FIELD_NUMBER: _ClassVar[int]
    RESUMABLE_FIELD_NUMBER: _ClassVar[int]
    TCP_OFFER_FIELD_NUMBER: _ClassVar[int]
    version: int
    identity: Identity
    allow_code: bool
    max_message_bytes: int
    max_calls_in_flight: int
    max_buffered_bytes: int
    shared_memory_secret: bytes
    device_map: _containers.ScalarMap[str, str]
    unix_socket: bool
    resumable: Resumable
    tcp_offer: TcpSocket.Offer
    def __init__(self, version: _Optional[int] = ..., identity: _Optional[_Union[Identity, _Mapping]] = ..., allow_code: bool = ..., max_message_bytes: _Optional[int] = ..., max_calls_in_flight: _Optional[int] = ..., max_buffered_bytes: _Optional[int] = ..., shared_memory_secret: _Optional[bytes] = ..., device_map: _Optional[_Mapping[str, str]] = ..., unix_socket: bool = ..., resumable: _Optional[_Union[Resumable, _Mapping]] = ..., tcp_offer: _Optional[_Union[TcpSocket.Offer, _Mapping]] = ...) -> None: ...

class Resumable(_message.Message):
    __slots__ = ("peer_timeout", "secret", "port", "follows_goodbye")
    PEER_TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    SECRET_FIELD_NUMBER: _ClassVar[int]
    PORT_FIELD_NUMBER: _ClassVar[int]
    FOLLOWS_GOODBYE_FIELD_NUMBER: _ClassVar[int]
    peer_timeout: float
    secret: bytes
    port: int
    follows_goodbye: bool
    def __init__(self, peer_timeout: _Optional[float] = ..., secret: _Optional[bytes] = ..., port: _Optional[int] = ..., follows_goodbye: bool = ...) -> None: ...

class Resume(_message.Message):
    __slots__ = ("requested", "tcp_offer")
    REQUESTED_FIELD_NUMBER: _ClassVar[int]
    TCP_OFFER_FIELD_NUMBER: _ClassVar[int]
    requested: bool
    tcp_offer: TcpSocket.Offer
    def __init__(self, requested: bool = ..., tcp_offer: _Optional[_Union[TcpSocket.Offer, _Mapping]] = ...) -> None: ...

class Identity(_message.Message):
    __slots__ = ("id", "name", "address", "revision")
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    id: bytes
    name: str
    address: str
    revision: int
    def __init__(self, id: _Optional[bytes] = ..., name: _Optional[str] = ..., address: _Optional[str] = ..., revision: _Optional[int] = ...) -> None: ...

class Goodbye(_message.Message):
    __slots__ = ("closing", "failure")
    CLOSING_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    closing: bool
    failure: Failure
    def __init__(self, closing: bool = ..., failure: _Optional[_Union[Failure, _Mapping]] = ...) -> None: ...

class Request(_message.Message):
    __slots__ = ("operation", "name", "target", "keywords", "hold", "ref_id", "grad", "scope", "backward", "credit", "kept", "linked", "tied", "derived", "paced", "receiver", "head")
    OPERATION_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    KEYWORDS_FIELD_NUMBER: _ClassVar[int]
    HOLD_FIELD_NUMBER: _ClassVar[int]
    REF_ID_FIELD_NUMBER: _ClassVar[int]
    GRAD_FIELD_NUMBER: _ClassVar[int]
    SCOPE_FIELD_NUMBER: _ClassVar[int]
    BACKWARD_FIELD_NUMBER: _ClassVar[int]
    CREDIT_FIELD_NUMBER: _ClassVar[int]
    KEPT_FIELD_NUMBER: _ClassVar[int]
    LINKED_FIELD_NUMBER: _ClassVar[int]
    TIED_FIELD_NUMBER: _ClassVar[int]
    DERIVED_FIELD_NUMBER: _ClassVar[int]
    PACED_FIELD_NUMBER: _ClassVar[int]
    RECEIVER_FIELD_NUMBER: _ClassVar[int]
    HEAD_FIELD_NUMBER: _ClassVar[int]
    operation: Operation
    name: str
    target: int
    keywords: bool
    hold: int
    ref_id: bytes
    grad: GradMode
    scope: Scope
    backward: Backward
    credit: int
    kept: _containers.RepeatedScalarFieldContainer[int]
    linked: _containers.RepeatedScalarFieldContainer[int]
    tied: _containers.RepeatedScalarFieldContainer[bytes]
    derived: _containers.RepeatedScalarFieldContainer[int]
    paced: bool
    receiver: int
    head: bytes
    def __init__(self, operation: _Optional[_Union[Operation, str]] = ..., name: _Optional[str] = ..., target: _Optional[int] = ..., keywords: bool = ..., hold: _Optional[int] = ..., ref_id: _Optional[bytes] = ..., grad: _Optional[_Union[GradMode, str]] = ..., scope: _Optional[_Union[Scope, _Mapping]] = ..., backward: _Optional[_Union[Backward, _Mapping]] = ..., credit: _Optional[int] = ..., kept: _Optional[_Iterable[int]] = ..., linked: _Optional[_Iterable[int]] = ..., tied: _Optional[_Iterable[bytes]] = ..., derived: _Optional[_Iterable[int]] = ..., paced: bool = ..., receiver: _Optional[int] = ..., head: _Optional[bytes] = ...) -> None: ...

class Lesson(_message.Message):
    __slots__ = ("sender", "numbers", "uses")
    SENDER_FIELD_NUMBER: _ClassVar[int]
    NUMBERS_FIELD_NUMBER: _ClassVar[int]
    USES_FIELD_NUMBER: _ClassVar[int]
    sender: bytes
    numbers: _containers.RepeatedScalarFieldContainer[int]
    uses: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, sender: _Optional[bytes] = ..., numbers: _Optional[_Iterable[int]] = ..., uses: _Optional[_Iterable[int]] = ...) -> None: ...

class Scope(_message.Message):
    __slots__ = ("timeout", "turns", "autocast", "context", "restricted", "trace", "origin", "autocast_uncached", "depth", "record_draws", "replay_draws", "metadata", "request_id", "watch", "relayed", "anomalies")
    class AutocastEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class MetadataEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    TURNS_FIELD_NUMBER: _ClassVar[int]
    AUTOCAST_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    RESTRICTED_FIELD_NUMBER: _ClassVar[int]
    TRACE_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    AUTOCAST_UNCACHED_FIELD_NUMBER: _ClassVar[int]
    DEPTH_FIELD_NUMBER: _ClassVar[int]
    RECORD_DRAWS_FIELD_NUMBER: _ClassVar[int]
    REPLAY_DRAWS_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    WATCH_FIELD_NUMBER: _ClassVar[int]
    RELAYED_FIELD_NUMBER: _ClassVar[int]
    ANOMALIES_FIELD_NUMBER: _ClassVar[int]
    timeout: float
    turns: _containers.RepeatedScalarFieldContainer[bytes]
    autocast: _containers.ScalarMap[str, str]
    context: int
    restricted: bool
    trace: TraceLevel
    origin: int
    autocast_uncached: bool
    depth: int
    record_draws: int
    replay_draws: int
    metadata: _containers.ScalarMap[str, str]
    request_id: str
    watch: bytes
    relayed: bool
    anomalies: Anomalies
    def __init__(self, timeout: _Optional[float] = ..., turns: _Optional[_Iterable[bytes]] = ..., autocast: _Optional[_Mapping[str, str]] = ..., context: _Optional[int] = ..., restricted: bool = ..., trace: _Optional[_Union[TraceLevel, str]] = ..., origin: _Optional[int] = ..., autocast_uncached: bool = ..., depth: _Optional[int] = ..., record_draws: _Optional[int] = ..., replay_draws: _Optional[int] = ..., metadata: _Optional[_Mapping[str, str]] = ..., request_id: _Optional[str] = ..., watch: _Optional[bytes] = ..., relayed: bool = ..., anomalies: _Optional[_Union[Anomalies, str]] = ...) -> None: ...

class Backward(_message.Message):
    __slots__ = ("pass_id", "accumulate", "retain_graph", "context", "parameters", "stage", "create_graph", "finishes")
    PASS_ID_FIELD_NUMBER: _ClassVar[int]
    ACCUMULATE_FIELD_NUMBER: _ClassVar[int]
    RETAIN_GRAPH_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    CREATE_GRAPH_FIELD_NUMBER: _ClassVar[int]
    FINISHES_FIELD_NUMBER: _ClassVar[int]
    pass_id: bytes
    accumulate: bool
    retain_graph: bool
    context: int
    parameters: bool
    stage: Stage
    create_graph: bool
    finishes: bool
    def __init__(self, pass_id: _Optional[bytes] = ..., accumulate: bool = ..., retain_graph: bool = ..., context: _Optional[int] = ..., parameters: bool = ..., stage: _Optional[_Union[Stage, str]] = ..., create_graph: bool = ..., finishes: bool = ...) -> None: ...

class Reach(_message.Message):
    __slots__ = ("carried", "open_refs")
    CARRIED_FIELD_NUMBER: _ClassVar[int]
    OPEN_REFS_FIELD_NUMBER: _ClassVar[int]
    carried: bool
    open_refs: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, carried: bool = ..., open_refs: _Optional[_Iterable[bytes]] = ...) -> None: ...

class Unsettled(_message.Message):
    __slots__ = ("ref_ids", "counts", "hooks")
    REF_IDS_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    HOOKS_FIELD_NUMBER: _ClassVar[int]
    ref_ids: _containers.RepeatedScalarFieldContainer[bytes]
    counts: _containers.RepeatedScalarFieldContainer[int]
    hooks: bool
    def __init__(self, ref_ids: _Optional[_Iterable[bytes]] = ..., counts: _Optional[_Iterable[int]] = ..., hooks: bool = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ("failure", "held", "grad_refused", "trace", "parameters_linked", "unread_lessons", "arguments_held", "reach", "written", "unsettled", "target_released", "changed")
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    GRAD_REFUSED_FIELD_NUMBER: _ClassVar[int]
    TRACE_FIELD_NUMBER: _ClassVar[int]
    PARAMETERS_LINKED_FIELD_NUMBER: _ClassVar[int]
    UNREAD_LESSONS_FIELD_NUMBER: _ClassVar[int]
    ARGUMENTS_HELD_FIELD_NUMBER: _ClassVar[int]
    REACH_FIELD_NUMBER: _ClassVar[int]
    WRITTEN_FIELD_NUMBER: _ClassVar[int]
    UNSETTLED_FIELD_NUMBER: _ClassVar[int]
    TARGET_RELEASED_FIELD_NUMBER: _ClassVar[int]
    CHANGED_FIELD_NUMBER: _ClassVar[int]
    failure: Failure
    held: bool
    grad_refused: bool
    trace: Trace
    parameters_linked: bool
    unread_lessons: _containers.RepeatedScalarFieldContainer[int]
    arguments_held: bool
    reach: Reach
    written: _containers.RepeatedScalarFieldContainer[int]
    unsettled: Unsettled
    target_released: bool
    changed: bool
    def __init__(self, failure: _Optional[_Union[Failure, _Mapping]] = ..., held: bool = ..., grad_refused: bool = ..., trace: _Optional[_Union[Trace, _Mapping]] = ..., parameters_linked: bool = ..., unread_lessons: _Optional[_Iterable[int]] = ..., arguments_held: bool = ..., reach: _Optional[_Union[Reach, _Mapping]] = ..., written: _Optional[_Iterable[int]] = ..., unsettled: _Optional[_Union[Unsettled, _Mapping]] = ..., target_released: bool = ..., changed: bool = ...) -> None: ...

class Item(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Credit(_message.Message):
    __slots__ = ("items",)
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    items: int
    def __init__(self, items: _Optional[int] = ...) -> None: ...

class Cancel(_message.Message):
    __slots__ = ("pass_id",)
    PASS_ID_FIELD_NUMBER: _ClassVar[int]
    pass_id: bytes
    def __init__(self, pass_id: _Optional[bytes] = ...) -> None: ...

class Release(_message.Message):
    __slots__ = ("holds", "blocks", "kept")
    HOLDS_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    KEPT_FIELD_NUMBER: _ClassVar[int]
    holds: _containers.RepeatedScalarFieldContainer[int]
    blocks: _containers.RepeatedScalarFieldContainer[int]
    kept: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, holds: _Optional[_Iterable[int]] = ..., blocks: _Optional[_Iterable[int]] = ..., kept: _Optional[_Iterable[int]] = ...) -> None: ...

class Ref(_message.Message):
    __slots__ = ("hold", "returning", "id", "owner", "by_value", "token", "streamed", "follows_calls")
    HOLD_FIELD_NUMBER: _ClassVar[int]
    RETURNING_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    OWNER_FIELD_NUMBER: _ClassVar[int]
    BY_VALUE_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    STREAMED_FIELD_NUMBER: _ClassVar[int]
    FOLLOWS_CALLS_FIELD_NUMBER: _ClassVar[int]
    hold: int
    returning: bool
    id: bytes
    owner: Identity
    by_value: bool
    token: bool
    streamed: bool
    follows_calls: bool
    def __init__(self, hold: _Optional[int] = ..., returning: bool = ..., id: _Optional[bytes] = ..., owner: _Optional[_Union[Identity, _Mapping]] = ..., by_value: bool = ..., token: bool = ..., streamed: bool = ..., follows_calls: bool = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("kind", "message", "maybe_ran", "worker", "type_module", "type_name", "traceback", "arguments", "pickle", "notes", "members", "cause", "context", "status")
    KIND_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    MAYBE_RAN_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    TYPE_MODULE_FIELD_NUMBER: _ClassVar[int]
    TYPE_NAME_FIELD_NUMBER: _ClassVar[int]
    TRACEBACK_FIELD_NUMBER: _ClassVar[int]
    ARGUMENTS_FIELD_NUMBER: _ClassVar[int]
    PICKLE_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    kind: FailureKind
    message: str
    maybe_ran: bool
    worker: str
    type_module: str
    type_name: str
    traceback: str
    arguments: bytes
    pickle: bytes
    notes: _containers.RepeatedScalarFieldContainer[str]
    members: _containers.RepeatedCompositeFieldContainer[Failure]
    cause: Failure
    context: Failure
    status: str
    def __init__(self, kind: _Optional[_Union[FailureKind, str]] = ..., message: _Optional[str] = ..., maybe_ran: bool = ..., worker: _Optional[str] = ..., type_module: _Optional[str] = ..., type_name: _Optional[str] = ..., traceback: _Optional[str] = ..., arguments: _Optional[bytes] = ..., pickle: _Optional[bytes] = ..., notes: _Optional[_Iterable[str]] = ..., members: _Optional[_Iterable[_Union[Failure, _Mapping]]] = ..., cause: _Optional[_Union[Failure, _Mapping]] = ..., context: _Optional[_Union[Failure, _Mapping]] = ..., status: _Optional[str] = ...) -> None: ...

class SharedMemory(_message.Message):
    __slots__ = ("offer", "accepted", "placed")
    class Offer(_message.Message):
        __slots__ = ("pid", "fd")
        PID_FIELD_NUMBER: _ClassVar[int]
        FD_FIELD_NUMBER: _ClassVar[int]
        pid: int
        fd: int
        def __init__(self, pid: _Optional[int] = ..., fd: _Optional[int] = ...) -> None: ...
    class Placed(_message.Message):
        __slots__ = ("buffer", "block")
        BUFFER_FIELD_NUMBER: _ClassVar[int]
        BLOCK_FIELD_NUMBER: _ClassVar[int]
        buffer: int
        block: int
        def __init__(self, buffer: _Optional[int] = ..., block: _Optional[int] = ...) -> None: ...
    OFFER_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_FIELD_NUMBER: _ClassVar[int]
    PLACED_FIELD_NUMBER: _ClassVar[int]
    offer: SharedMemory.Offer
    accepted: bool
    placed: SharedMemory.Placed
    def __init__(self, offer: _Optional[_Union[SharedMemory.Offer, _Mapping]] = ..., accepted: bool = ..., placed: _Optional[_Union[SharedMemory.Placed, _Mapping]] = ...) -> None: ...

class UnixSocket(_message.Message):
    __slots__ = ("listening", "connected", "moved", "declined")
    class Listening(_message.Message):
        __slots__ = ("name", "pid")
        NAME_FIELD_NUMBER: _ClassVar[int]
        PID_FIELD_NUMBER: _ClassVar[int]
        name: bytes
        pid: int
        def __init__(self, name: _Optional[bytes] = ..., pid: _Optional[int] = ...) -> None: ...
    LISTENING_FIELD_NUMBER: _ClassVar[int]
    CONNECTED_FIELD_NUMBER: _ClassVar[int]
    MOVED_FIELD_NUMBER: _ClassVar[int]
    DECLINED_FIELD_NUMBER: _ClassVar[int]
    listening: UnixSocket.Listening
    connected: int
    moved: bool
    declined: bool
    def __init__(self, listening: _Optional[_Union[UnixSocket.Listening, _Mapping]] = ..., connected: _Optional[int] = ..., moved: bool = ..., declined: bool = ...) -> None: ...

class TcpSocket(_message.Message):
    __slots__ = ("moved",)
    class Offer(_message.Message):
        __slots__ = ("port", "secret")
        PORT_FIELD_NUMBER: _ClassVar[int]
        SECRET_FIELD_NUMBER: _ClassVar[int]
        port: int
        secret: bytes
        def __init__(self, port: _Optional[int] = ..., secret: _Optional[bytes] = ...) -> None: ...
    MOVED_FIELD_NUMBER: _ClassVar[int]
    moved: bool
    def __init__(self, moved: bool = ...) -> None: ...

class Trace(_message.Message):
    __slots__ = ("times", "details")
    TIMES_FIELD_NUMBER: _ClassVar[int]
    DETAILS_FIELD_NUMBER: _ClassVar[int]
    times: _containers.RepeatedScalarFieldContainer[int]
    details: bytes
    def __init__(self, times: _Optional[_Iterable[int]] = ..., details: _Optional[bytes] = ...) -> None: ...
