"""Show the names that a worker exposes, with signatures and docstrings.

example:
  aiorpc list :7070
"""

from __future__ import annotations

import argparse
import json
import textwrap
from typing import Any

from aiorpc.cli import connecting
from aiorpc.cli.parser import Parser
from aiorpc.utils.escaping import escaped

_PREFIXES = {"class": "class ", "object": "object "}


def configure(parser: Parser) -> None:
    parser.usage = "%(prog)s ADDRESS [--json] [options]"
    parser.add_argument("--json", action="store_true", help="print JSON")
    connecting.configure(parser, timeout=10)


def run(options: argparse.Namespace) -> None:
    with connecting.connected(options) as client:
        exposed = client.describe().wait()
    if options.json:
        print(json.dumps(exposed, indent=2))
    else:
        print(escaped("\n\n".join(map(_describe, exposed))) or "The worker exposes no names.")


def _describe(entry: dict[str, Any], prefix: str = "") -> str:
    heading = _PREFIXES.get(entry.get("kind", ""), prefix) + entry["name"] + entry["signature"]
    methods = [_describe(method, ".") for method in entry.get("methods", ())]
    return "\n".join([heading, *(textwrap.indent(part, "    ") for part in (entry["doc"], *methods) if part)])
