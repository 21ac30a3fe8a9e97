"""The strings that a caller attaches to a call."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

REQUEST_ID = "x-request-id"
MAX_ENTRIES = 64
MAX_CHARACTERS = 8192
LONGEST_REQUEST_ID = 128
BOUNDS = f"metadata has at most {MAX_ENTRIES} entries and {MAX_CHARACTERS} characters"

Pairs = tuple[tuple[str, str], ...]

_TRACING = ("traceparent", "tracestate", "baggage")
_TRACING_CHARACTERS = 9216  # Baggage may have 8,192 by itself.
_KEY = re.compile(r"[0-9a-z_.-]+")


def fits(metadata: Mapping[str, str]) -> bool:
    """Tracing adds entries behind the caller's back, so those have an allowance of their own."""
    if len(metadata) > MAX_ENTRIES + len(_TRACING):
        return False
    sizes = {key: len(key) + len(value) for key, value in metadata.items()}
    tracing = sum(sizes.pop(key, 0) for key in _TRACING)
    return (
        len(sizes) <= MAX_ENTRIES and sum(sizes.values()) <= MAX_CHARACTERS and tracing <= _TRACING_CHARACTERS
    )


def merged(earlier: Pairs, added: Mapping[str, str]) -> Pairs:
    """Keys are as in gRPC, so that a handler sees the same from any caller."""
    if not isinstance(added, Mapping):
        raise TypeError(f"metadata is a dict of strings, not a {type(added).__name__}")
    entries = dict(earlier)
    for key, value in added.items():
        if not isinstance(key, str) or not isinstance(value, str):
            raise TypeError(f"metadata maps strings to strings, unlike {key!r:.40}: {value!r:.40}")
        if not _KEY.fullmatch(key.lower()):
            raise ValueError(f"a metadata key has only letters, digits and _.-, unlike {key!r:.40}")
        value.encode()  # A lone surrogate raises.
        entries[key.lower()] = value
    if not fits(entries):
        raise ValueError(BOUNDS)
    return tuple(entries.items())


def of_grpc(received: Iterable[tuple[str, str | bytes]]) -> Pairs:
    """Without the token, what gRPC adds itself, and binary values. A repeated key has its values joined."""
    entries: dict[str, str] = {}
    for key, value in received:
        if (
            isinstance(value, str)
            and key not in ("authorization", "user-agent")
            and not key.startswith("grpc-")
        ):
            value = value.encode(errors="replace").decode()
            entries[key] = f"{entries[key]},{value}" if key in entries else value
    return tuple(entries.items())


def as_request_id(text: str) -> str:
    """It goes into logs, where it must not pass for another line."""
    return "".join(each if each.isprintable() else "?" for each in text[:LONGEST_REQUEST_ID])
