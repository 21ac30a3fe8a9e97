"""Serve a module's aiorpc.Service until stopped.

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
import inspect
import itertools
import logging
import math
import os
import queue
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Callable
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
    seconds,
    size,
    switch,
    words,
)
from aiorpc.jobs import DEFAULT_THREADS
from aiorpc.loading import BadSpec, load_service, prepare_to_exit
from aiorpc.server import DEFAULT_GRACE

logger = logging.getLogger("aiorpc")

STUCK_SECONDS = 15.0  # Past the grace period. An orderly stop takes a few at most.

_DEFAULT_ADDRESS = "127.0.0.1:7070"
_LOG_LEVELS = ("debug", "info", "warning", "error")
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

    add("--listen", str, "ADDRESS", "HOST:PORT, [IPV6]:PORT or unix:PATH; port 0 picks one", _DEFAULT_ADDRESS)
    add("--name", str, "NAME", "what errors and peers call this worker (default: its address)")
    add("--allow-code", switch, "", "let clients run any code here, as this user", False)
    add("--insecure", switch, "", "allow code, or listen beyond loopback, without credentials", False)
    add("--peers", words, "[NAME=]ADDRESS,...", "the only workers that this one dials")
    add("--advertise", str, "ADDRESS", "where peers reach this worker, if not at --listen")
    add("--lanes", words, "LANE,...", "how data may travel (default: grpc,shm,unix)")
    add("--threads", count, "N", "how many plain handlers run at once", DEFAULT_THREADS)
    add("--grace", seconds, "SECONDS", "how long running calls get after SIGTERM", DEFAULT_GRACE)
    add("--metrics", str, "ADDRESS", "serve Prometheus metrics at http://ADDRESS/metrics")
    add("--profile-operators", switch, "", "let a client's profile show torch's operators", False)
    add("--log-level", _log_level, "LEVEL", ", ".join(_LOG_LEVELS), "warning")
    credentials.configure(parser, is_worker=True)
    _configure_limits(parser)


def settings_of(options: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments of `serve`."""
    limits = {field.name: getattr(options, field.name) for field in dataclasses.fields(aiorpc.Limits)}
    plain = ("listen", "name", "allow_code", "insecure", "advertise", "lanes", "threads", "profile_operators")
    with checking_settings():
        return {
            **{name: getattr(options, name) for name in plain},
            **credentials.read(options),
            "peers": _peers(options.peers or []),
            "limits": aiorpc.Limits(**limits),
        }


def run(options: argparse.Namespace) -> None:
    settings = settings_of(options)
    # This opens nothing. It finds a bad setting and limits the heaps before a model spends minutes loading.
    with checking_settings(), warnings.catch_warnings(record=True):
        aiorpc.serve(None, **settings)
    serve_metrics = _import_metrics() if options.metrics else None

    _on_stop_signal(signal.default_int_handler)
    try:
        service = _load(options)
    except KeyboardInterrupt:
        return
    # After the import, so that the module's own logging set-up wins.
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    if logger.level == logging.NOTSET:
        logger.setLevel(options.log_level.upper())

    # The loop has a thread of its own, so that a handler which blocks it cannot hold up a signal.
    stops: queue.SimpleQueue[int] = queue.SimpleQueue()
    _on_stop_signal(lambda number, _: stops.put(number))
    with contextlib.ExitStack() as stack:
        with checking_settings():
            server = stack.enter_context(aiorpc.serve(service, **settings))
            metrics = serve_metrics and serve_metrics(server, options.metrics)
        # A handler's own child processes must still die of SIGTERM.
        os.register_at_fork(after_in_child=lambda: _on_stop_signal(signal.SIG_DFL))
        print(f"listening on {server.address}", flush=True)
        if metrics:
            stack.callback(metrics.close)
            print(f"metrics on http://{metrics.address}/metrics", flush=True)
        _serve_until_stopped(server, stops, options.grace)
    prepare_to_exit(server)


def _import_metrics() -> Any:
    try:
        from aiorpc.metrics import serve_metrics
    except ImportError:
        raise CommandError("--metrics needs the prometheus-client package") from None
    return serve_metrics


def _serve_until_stopped(server: aiorpc.Server, stops: queue.SimpleQueue[int], grace: float) -> None:
    closed, deadline = server.wait_closed(), math.inf
    while not closed.done():
        # With a timeout, because a signal that lands on another thread does not wake this one.
        with contextlib.suppress(queue.Empty):
            stops.get(timeout=0.1)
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


def _load(options: argparse.Namespace) -> aiorpc.Service | None:
    spec = options.service or os.environ.get("AIORPC_SERVICE", "").strip()
    if not spec:
        if options.allow_code:
            return None
        raise UsageError("name a service as MODULE:ATTR, such as app:service, or pass --allow-code")
    try:
        return load_service(spec)
    except BadSpec as error:
        raise UsageError(str(error)) from None
    except (Exception, SystemExit) as error:
        if options.log_level == "debug":
            traceback.print_exc()
        raise CommandError(f"cannot load {spec}: {type(error).__name__}: {error}{_place_of(error)}") from None


def _place_of(error: BaseException) -> str:
    """The last line of a module's own top level, which is where its author would start looking."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    return f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""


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
        parser.setting(group, f"--{field.name.replace('_', '-')}", read, metavar, help, default)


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
