"""Serve a module's aiorpc.Service, or the one that a function returns, until stopped.

Every flag has an environment variable, which the flag overrides: AIORPC_LISTEN
for --listen, AIORPC_MAX_REFS for --max-refs, and so on.

Once the worker accepts calls, it prints "listening on ADDRESS". SIGTERM or
Ctrl-C lets the running calls finish; a second one cancels them.

example:
  aiorpc worker app:service --listen 127.0.0.1:7070
"""

from __future__ import annotations

import argparse
import ast
import contextlib
import dataclasses
import faulthandler
import functools
import inspect
import itertools
import logging
import math
import os
import queue
import re
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import aiorpc
from aiorpc.cli import credentials
from aiorpc.cli.parser import (
    CommandError,
    Parser,
    UsageError,
    checking_settings,
    count,
    format_size,
    port,
    seconds,
    size,
    switch,
    words,
)
from aiorpc.cluster import output
from aiorpc.config import DEFAULT_GRACE, ServeOptions, Shared
from aiorpc.lazy import module
from aiorpc.utils import malloc
from aiorpc.utils.escaping import escape_record
from aiorpc.utils.forking import on_fork

logger = logging.getLogger("aiorpc")
process = module("aiorpc.cluster.process")  # `--help` must not wait for gRPC.

STUCK_SECONDS = 15.0  # Past the grace period. An orderly stop takes a few at most.

_DAY = 86_400
_DEFAULT_ADDRESS = "127.0.0.1:7070"
_LOG_LEVELS = ("debug", "info", "warning", "error")
_PARSERS: dict[object, tuple[Callable[[str], Any], str]] = {
    "bool": (switch, ""),
    "int | None": (count, "N"),
    "float | None": (seconds, "SECONDS"),
    "access_log": (switch, ""),
    "name": (str, "NAME"),
    "tcp_port": (port, "PORT"),
    "peers": (words, "[NAME=]ADDRESS,..."),
    "lanes": (words, "LANE,..."),
}
"""For the options of `serve`, by name or else by type. Any other is an address."""
_OPTIONS = [
    field for field in dataclasses.fields(ServeOptions) if field.name not in ("token", "tls", "limits")
]
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def configure(parser: Parser) -> None:
    parser.usage = "%(prog)s [MODULE:ATTR] [--listen ADDRESS] [options]"
    parser.add_argument(
        "service",
        nargs="?",
        metavar="MODULE:ATTR",
        help="such as app:service or src/app.py:service (default: AIORPC_SERVICE); "
        "a worker that allows code needs none",
    )
    group = parser.add_argument_group("serving")

    def add(flag: str, read: Callable[[str], Any], metavar: str, help: str, default: Any = None) -> None:
        parser.setting(
            group, flag, read, metavar, f"{help} (default: {default})" if default else help, default
        )

    docs = _field_docs(ServeOptions) | _field_docs(Shared)
    for field in _OPTIONS:
        read, metavar = _PARSERS.get(field.name) or _PARSERS.get(field.type, (str, "ADDRESS"))
        default = _DEFAULT_ADDRESS if field.name == "listen" else field.default
        help = re.sub(r"^[A-Z][a-z]", lambda first: first[0].lower(), docs.get(field.name, ""))
        add(_flag(field), read, metavar, help.removesuffix("."), default)
    add("--grace", seconds, "SECONDS", "how long running calls get after SIGTERM", DEFAULT_GRACE)
    add("--metrics", str, "ADDRESS", "serve Prometheus metrics at http://ADDRESS/metrics")
    add("--log-level", _log_level, "LEVEL", ", ".join(_LOG_LEVELS), "warning")
    add("--access-log-format", _access_log_format, "FORMAT", "text or json; implies --access-log")
    credentials.configure(parser, is_worker=True)
    _configure_limits(parser)


def settings_of(options: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments of `serve`."""
    limits = {field.name: getattr(options, field.name) for field in dataclasses.fields(aiorpc.Limits)}
    with checking_settings():
        return {
            **{field.name: getattr(options, field.name) for field in _OPTIONS},
            **credentials.read(options),
            "access_log": options.access_log_format or options.access_log,
            "peers": _peers(options.peers or []),
            "limits": aiorpc.Limits(**limits),
        }


def run(options: argparse.Namespace) -> None:
    settings = settings_of(options)
    with checking_settings():  # Before a model spends minutes loading.
        ServeOptions(**settings)
    output.write_promptly()
    faulthandler.enable(2)
    malloc.limit_to_one_for_each_core()
    serve_metrics = _import_metrics() if options.metrics else None

    _on_stop_signal(signal.default_int_handler)
    try:
        service = _load(options, functools.partial(_answering_probes, settings))
    except KeyboardInterrupt:
        return
    # After the import, so that the module's own logging set-up wins.
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    for handler in logging.getLogger().handlers:  # What handlers and libraries log has callers' text too.
        handler.addFilter(escape_record)
    if logger.level == logging.NOTSET:
        logger.setLevel(options.log_level.upper())
    if settings["access_log"] and not (access := logging.getLogger("aiorpc.access")).handlers:
        access.addHandler(logging.StreamHandler())  # Its lines have their own time, and may be JSON.
        access.propagate = False

    # The loop has a thread of its own, so that a handler which blocks it cannot hold up a signal.
    stops: queue.SimpleQueue[int] = queue.SimpleQueue()
    with _reporting("the lifespan failed at its end", service), contextlib.ExitStack() as stack:
        with checking_settings():
            opening = aiorpc.serve(service, **settings)
            try:
                with _reporting("cannot start", service):
                    server = stack.enter_context(opening)
            except KeyboardInterrupt:
                _on_stop_signal(signal.SIG_DFL)
                process.exit_after_cancelled_start()
            _on_stop_signal(lambda number, _: stops.put(number))
            metrics = serve_metrics and serve_metrics(server, options.metrics)
        # A handler's own child processes must still die of SIGTERM.
        on_fork(after_in_child=lambda: _on_stop_signal(signal.SIG_DFL))
        print(f"listening on {server.address}", flush=True)
        if metrics:
            stack.callback(metrics.close)
            print(f"metrics on http://{metrics.address}/metrics", flush=True)
        _serve_until_stopped(server, stops, options.grace)
    process.prepare_to_exit(server)


@contextlib.contextmanager
def _answering_probes(settings: dict[str, Any]) -> Iterator[None]:
    with checking_settings():
        starting = module("aiorpc.gateway").Starting(ServeOptions(**settings))
    settings["listen"] = str(starting.address)
    with contextlib.closing(starting):
        yield


@contextlib.contextmanager
def _reporting(what: str, service: aiorpc.Service | None) -> Iterator[None]:
    """An error that may come from a lifespan is shown with its traceback."""
    try:
        yield
    except CommandError:
        raise
    except Exception as error:
        if not module("aiorpc.serving.service").catalog_of(service).lifespans:
            raise
        traceback.print_exc()
        raise CommandError(f"{what}: {type(error).__name__}: {error}") from None


def _import_metrics() -> Any:
    try:
        from aiorpc.metrics import serve_metrics
    except ImportError:
        raise CommandError("--metrics needs the prometheus-client package") from None
    return serve_metrics


def _serve_until_stopped(server: aiorpc.Server, stops: queue.SimpleQueue[int], grace: float) -> None:
    closed, deadline = server.wait_closed(), math.inf
    sleeper = process.Sleeper(closed)
    while not closed.done():
        if stops.empty():
            sleeper.sleep(min(deadline - time.monotonic(), _DAY))
        else:
            stops.get()
            server.close(grace)
            deadline, grace = min(deadline, time.monotonic() + grace + STUCK_SECONDS), 0
        if time.monotonic() > deadline:
            print(
                "aiorpc: stopping by force, since a handler blocks the event loop",
                file=sys.stderr,
                flush=True,
            )
            os._exit(1)


def _on_stop_signal(handler: Any) -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, handler)


def _load(options: argparse.Namespace, while_making: Callable[[], Any]) -> aiorpc.Service | None:
    spec = options.service or os.environ.get("AIORPC_SERVICE", "").strip()
    if not spec:
        if options.allow_code:
            return None
        raise UsageError(
            "name a service as MODULE:ATTR, such as app:service, or pass --allow-code, "
            "which lets clients run any code"
        )
    try:
        return process.load_service(spec, while_making)
    except CommandError:
        raise
    except process.BadSpec as error:
        raise UsageError(str(error)) from None
    except (Exception, SystemExit) as error:
        if options.log_level == "debug":
            traceback.print_exc()
        raise CommandError(f"cannot load {spec}: {type(error).__name__}: {error}{_place_of(error)}") from None


def _place_of(error: BaseException) -> str:
    """The last line of a module's own top level, which is where its author would start looking."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    frames = frames or [frame for frame in traceback.extract_tb(error.__traceback__) if _is_users(frame)][:1]
    return f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""


def _is_users(frame: traceback.FrameSummary) -> bool:
    return not frame.filename.startswith(
        ("<", os.path.dirname(aiorpc.__file__), os.path.dirname(os.__file__))
    )


def _peers(entries: list[str]) -> dict[str, str]:
    peers: dict[str, str] = {}
    for entry in entries:
        name, equals, address = entry.partition("=")
        if name in peers:
            raise UsageError(f"--peers names {name!r} twice")
        peers[name] = address if equals else name
    return peers


def _log_level(text: str) -> str:
    if text.lower() not in _LOG_LEVELS:
        raise ValueError(f"expected one of {', '.join(_LOG_LEVELS)}, not {text!r}")
    return text.lower()


def _access_log_format(text: str) -> str:
    if text.lower() not in ("text", "json"):
        raise ValueError(f"expected text or json, not {text!r}")
    return text.lower()


def _configure_limits(parser: Parser) -> None:
    group = parser.add_argument_group("limits")
    docs = _field_docs(aiorpc.Limits)
    for field in dataclasses.fields(aiorpc.Limits):
        default: Any = field.default
        read: Callable[[str], Any]
        if field.name.endswith("_bytes"):
            read, metavar, shown = size, "SIZE", format_size(default)
        else:
            read, metavar = (count, "N") if field.type == "int" else (seconds, "SECONDS")
            shown = str(default)
        help = f"{docs.get(field.name, '').replace('%', '%%')} (default: {shown})"
        parser.setting(group, _flag(field), read, metavar, help, default)


def _flag(field: dataclasses.Field[Any]) -> str:
    return f"--{field.name.replace('_', '-')}"


def _field_docs(cls: type) -> dict[str, str]:
    """The string under each field, which Python does not keep."""
    try:
        definition: Any = ast.parse(inspect.getsource(cls)).body[0]
    except OSError:
        return {}
    docs = {}
    for pair in itertools.pairwise(definition.body):
        match pair:
            case (ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(doc)))):
                docs[name] = doc
    return docs
