"""Show a worker's counters.

example:
  aiorpc status :7070 --watch
"""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
import time
from collections.abc import Iterator
from typing import Any

import aiorpc
from aiorpc.cli import connecting
from aiorpc.cli.parser import Parser, explained, format_size, seconds
from aiorpc.utils.escaping import as_one_entry

_CLEAR_SCREEN = "\x1b[H\x1b[J"


def configure(parser: Parser) -> None:
    parser.usage = "%(prog)s ADDRESS [--watch] [--json] [options]"
    parser.add_argument("--json", action="store_true", help="print one line of JSON for each reading")
    parser.add_argument("--watch", action="store_true", help="go on until Ctrl-C, through restarts too")
    parser.add_argument(
        "--interval",
        type=explained(seconds),
        default=1,
        metavar="SECONDS",
        help="the pause between readings (default: 1)",
    )
    connecting.configure(parser, timeout=10)


def run(options: argparse.Namespace) -> None:
    render = json.dumps if options.json else _table
    with connecting.connected(options) as client:
        if not options.watch:
            print(render(client.stats().wait()))
            return
        redraws = sys.stdout.isatty() and not options.json
        with contextlib.suppress(KeyboardInterrupt):
            while True:
                try:
                    reading = client.stats().wait()
                except (aiorpc.Disconnected, aiorpc.DeadlineExceeded) as error:
                    reading = {"error": str(error)}
                text = render(reading)
                print(_CLEAR_SCREEN + text if redraws else text if options.json else f"{text}\n", flush=True)
                time.sleep(min(options.interval, 1e9))


def _table(stats: dict[str, Any]) -> str:
    rows = list(_rows(stats, ""))
    width = max(len(name) for name, _ in rows)
    return "\n".join(as_one_entry(f"{name:<{width}}  {value}") for name, value in rows)


def _rows(stats: dict[str, Any], prefix: str) -> Iterator[tuple[str, object]]:
    for name, value in stats.items():
        if isinstance(value, dict):
            yield from _rows(value, f"{prefix}{name}.")
        elif isinstance(value, bool):
            yield prefix + name, "yes" if value else "no"
        else:
            yield prefix + name, format_size(value) if "bytes" in name else value
