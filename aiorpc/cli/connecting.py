"""What the commands that call a worker have in common."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Iterator

import aiorpc
from aiorpc import lazy
from aiorpc.cli import credentials
from aiorpc.cli.parser import Parser, checking_settings, explained, seconds


def configure(parser: Parser, *, timeout: float | None) -> None:
    parser.add_argument("address", metavar="ADDRESS", help="HOST:PORT, :PORT, [IPV6]:PORT or unix:PATH")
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
def connected(options: argparse.Namespace) -> Iterator[aiorpc.Client]:
    lazy.put_off_torch()  # It would take seconds to import.
    with checking_settings():
        opening = aiorpc.connect(
            options.address, connect_timeout=options.wait or None, **credentials.read(options)
        )
    with opening as client:
        yield client.with_options(timeout=options.timeout, grad=False)
