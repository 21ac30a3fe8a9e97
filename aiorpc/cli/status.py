"""Show a worker's counters, calls and memory. Without an ADDRESS, those of all your spawned workers.

examples:
  aiorpc status :7070 --watch
  aiorpc status --calls
"""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import aiorpc
from aiorpc.cli import connecting
from aiorpc.cli.parser import Parser, UsageError, explained, format_size, seconds
from aiorpc.cluster import directory
from aiorpc.utils.escaping import as_one_entry

_CLEAR_SCREEN = "\x1b[H\x1b[J"


def configure(parser: Parser) -> None:
    parser.usage = "%(prog)s [ADDRESS] [--calls] [--refs] [--watch] [--json] [options]"
    parser.add_argument("--calls", action="store_true", help="add the calls under way, with their stacks")
    parser.add_argument("--refs", action="store_true", help="add the largest refs and graphs, and memory")
    parser.add_argument("--json", action="store_true", help="print one line of JSON for each reading")
    parser.add_argument("--watch", action="store_true", help="go on until Ctrl-C, through restarts too")
    parser.add_argument(
        "--interval",
        type=explained(seconds),
        default=1,
        metavar="SECONDS",
        help="the pause between readings (default: 1)",
    )
    connecting.configure(parser, timeout=10, needs_address=False)


def run(options: argparse.Namespace) -> None:
    spawned = [each for each in directory.find() if options.address in (None, each.address)]
    if options.address is None and not spawned:
        raise UsageError("none of your programs has spawned a worker; give an ADDRESS")
    render = json.dumps if options.json else _table
    with contextlib.ExitStack() as stack:
        readers = [_reader(stack, options, each) for each in spawned] or [_reader(stack, options, None)]
        redraws = options.watch and sys.stdout.isatty() and not options.json
        with contextlib.suppress(*[KeyboardInterrupt] * options.watch):
            while True:
                text = ("\n" if options.json else "\n\n").join(render(read()) for read in readers)
                is_spaced = options.watch and not (redraws or options.json)
                print(_CLEAR_SCREEN * redraws + text + "\n" * is_spaced, flush=True)
                if not options.watch:
                    return
                time.sleep(min(options.interval, 1e9))


def _reader(
    stack: contextlib.ExitStack, options: argparse.Namespace, spawned: directory.Entry | None
) -> Callable[[], dict[str, Any]]:
    """One of several workers that does not answer must not hide the others: it may be the one that hangs."""
    wanted = ["calls"] * options.calls + ["refs", "graphs", "memory"] * options.refs
    is_alone = options.address is not None
    client = stack.enter_context(connecting.connected(options, spawned)) if is_alone else None

    def read() -> dict[str, Any]:
        nonlocal client
        try:
            client = client or stack.enter_context(connecting.connected(options, spawned))
            inside = client.inspect().wait() if wanted else {}
            reading = client.stats().wait()
        except (aiorpc.Disconnected, aiorpc.DeadlineExceeded) as error:
            if is_alone and not options.watch:
                raise
            known = {} if spawned is None else {"name": spawned.name, "pid": spawned.pid}
            return {**known, "error": str(error)}
        return reading | {"inspect": {name: inside[name] for name in wanted}} if wanted else reading

    return read


def _table(reading: dict[str, Any]) -> str:
    inside = reading.pop("inspect", {})
    rows = list(_rows(reading | {"memory": inside.get("memory", {})}, ""))
    width = max(len(name) for name, _ in rows)
    lines = [f"{name:<{width}}  {value}" for name, value in rows]
    for call in inside.get("calls", ()):
        lines += ["", "{function} for {caller}: {state}, {seconds:.1f} s".format(**call)]
        lines += call["stack"].splitlines()
    for kind in ("refs", "graphs"):
        lines += ["", f"largest {kind}"] if inside.get(kind) else []
        for each in inside.get(kind, ()):
            lines.append(f"{_size(each['bytes']):>10}  {each['type']}, held by {', '.join(each['holders'])}")
    return "\n".join(map(as_one_entry, lines))


def _rows(stats: dict[str, Any], prefix: str) -> Iterator[tuple[str, object]]:
    for name, value in stats.items():
        if isinstance(value, dict):
            yield from _rows(value, f"{prefix}{name}.")
        elif isinstance(value, bool):
            yield prefix + name, "yes" if value else "no"
        else:
            yield prefix + name, format_size(value) if "bytes" in name else value


def _size(count: int | None) -> str:
    return "?" if count is None else format_size(count)
