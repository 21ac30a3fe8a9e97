"""What the commands that call a worker have in common."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Iterator

import aiorpc
from aiorpc import lazy
from aiorpc.cli import credentials
from aiorpc.cli.parser import Parser, checking_settings, explained, seconds
from aiorpc.cluster import directory


def configure(parser: Parser, *, timeout: float | None, needs_address: bool = True) -> None:
    parser.add_argument(
        "address",
        metavar="ADDRESS",
        nargs=None if needs_address else "?",
        help="HOST:PORT, :PORT, [IPV6]:PORT or unix:PATH",
    )
    parser.add_argument(
        "--timeout",
        type=explained(seconds),
        default=timeout,
        metavar="SECONDS",
        help=f"give up on an answer after this long (default: {timeout or 'never'})",
    )
    parser.add_argument(
        "--wait", type=explained(seconds), metavar="SECONDS", help="wait this long for the worker to appear"
    )
    credentials.configure(parser, is_worker=False)


@contextlib.contextmanager
def connected(options: argparse.Namespace, spawned: directory.Entry | None = None) -> Iterator[aiorpc.Client]:
    lazy.put_off_torch()  # It would take seconds to import.
    with checking_settings():
        address, settings = options.address, credentials.read(options)
        if spawned is not None:
            address, settings["token"] = spawned.address, spawned.token
        opening = aiorpc.connect(address, connect_timeout=options.wait or None, **settings)
    with opening as client:
        yield client.with_options(timeout=options.timeout, grad=False)
