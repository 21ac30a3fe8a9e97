"""OpenTelemetry spans for calls and handlers, joined by `traceparent`. Needs the `telemetry` extra."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Awaitable, Callable
from typing import Any

try:
    from opentelemetry import context, propagate, trace
except ImportError as error:
    raise ImportError("telemetry needs opentelemetry-api; install aiorpc-torch[telemetry]") from error

from aiorpc.concurrency.future import Future, add_listener, failure_of
from aiorpc.config.addresses import Address
from aiorpc.errors import RemoteError, RpcError
from aiorpc.gateway.statuses import code_of
from aiorpc.runtime import hooks
from aiorpc.runtime.scope import Current, current_request
from aiorpc.utils.objects import type_name

__all__ = ["instrument", "uninstrument"]

_SYSTEM = "aiorpc"
_UNNAMED = "_OTHER"  # The conventions' method for one that the worker does not offer.

_tracer: trace.Tracer | None = None


def instrument(tracer_provider: trace.TracerProvider | None = None) -> None:
    """From now on, each call and each handler of this process has a span."""
    global _tracer
    uninstrument()
    _tracer = trace.get_tracer("aiorpc", tracer_provider=tracer_provider)
    hooks.on_call.append(_ON_CALL)
    hooks.middleware.append(_around_handler)


def uninstrument() -> None:
    if _ON_CALL in hooks.on_call:
        hooks.on_call.remove(_ON_CALL)
        hooks.middleware.remove(_around_handler)


def _on_call(call: Any) -> None:
    if call.function is None or _tracer is None:
        return
    parent: Any = context.get_current()
    if not trace.get_current_span(parent).get_span_context().is_valid:
        # A batch runs for many callers, and counts as the first one's.
        members = getattr(call.parent, "members", None)
        given = call.fields.get("scope", {}).get("metadata", {})
        parent = getattr(members[0], "span_context", parent) if members else propagate.extract(given, parent)
    attributes = {"rpc.system.name": _SYSTEM, "rpc.method": call.name, **_server_at(call.connection.address)}
    span = _tracer.start_span(call.name, parent, trace.SpanKind.CLIENT, attributes)
    propagate.inject(call.scope.setdefault("metadata", {}), trace.set_span_in_context(span, parent))
    add_listener(call.future, lambda done: _end(span, done))


@functools.lru_cache(maxsize=1024)
def _server_at(text: str | None) -> dict[str, Any]:
    if not text:  # A call back to a client, or to this process.
        return {}
    address = Address.parse(text)
    return (
        {"server.address": address.path}
        if address.path
        else {"server.address": address.host, "server.port": address.port}
    )


def _end(span: trace.Span, done: Future[Any]) -> None:
    _note_outcome(span, asyncio.CancelledError() if done.cancelled() else failure_of(done))
    span.end()


def _note_outcome(span: trace.Span, error: BaseException | None) -> None:
    """The status is the one that a stock gRPC caller would get."""
    status = "OK"
    if isinstance(error, asyncio.CancelledError):
        status = "CANCELLED"
    elif error is not None:
        is_foreign = isinstance(error.__cause__, RemoteError) or not isinstance(error, RpcError)
        status = "UNKNOWN" if is_foreign else code_of(error).name  # type: ignore[arg-type]
    span.set_attribute("rpc.status_code", status)
    if error is not None:
        name = error.remote_type if isinstance(error, RemoteError) else type_name(error)
        span.set_attribute("error.type", name if status == "UNKNOWN" else status)
        span.set_status(trace.StatusCode.ERROR)


async def _around_handler(call: Current, proceed: Callable[[], Awaitable[Any]]) -> Any:
    assert _tracer is not None
    request: Any = current_request.get()
    attributes = {
        "rpc.system.name": _SYSTEM,
        "rpc.method": call.function or _UNNAMED,
        "aiorpc.request_id": call.request_id,
        **_server_at(request.connection.endpoint.identity.address),
    }
    if call.caller is not None:
        attributes["aiorpc.caller"] = call.caller
    parent = propagate.extract(call.metadata, context.Context())
    span = _tracer.start_span(call.function or _SYSTEM, parent, trace.SpanKind.SERVER, attributes)
    request.span_context = trace.set_span_in_context(span, parent)
    token = context.attach(request.span_context)
    try:
        result = await proceed()
    except BaseException as error:
        if not isinstance(error, asyncio.CancelledError):
            span.record_exception(error)
        _note_outcome(span, request.aborted or error)
        raise
    else:
        _note_outcome(span, None)
        return result
    finally:
        context.detach(token)
        span.end()


_ON_CALL = (lambda: True, _on_call)
