"""The `aiorpc` command. Each subcommand is a module with `configure(parser)` and `run(options)`."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Sequence

import aiorpc
from aiorpc.cli import call, listing, status, worker
from aiorpc.cli.parser import CommandError, Parser
from aiorpc.config import QUIET_GRPC
from aiorpc.utils.escaping import escaped

_COMMANDS = {"worker": worker, "list": listing, "call": call, "status": status}

_INTERRUPTED, _PIPE_CLOSED = 130, 141  # What a shell reports after SIGINT and SIGPIPE.


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 1 if the command failed, 2 if it was given wrongly."""
    argv = list(sys.argv[1:] if argv is None else argv)
    top, parsers = _parsers()
    os.environ.update(QUIET_GRPC | dict(os.environ))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # JSON is, whatever the locale.
    try:
        if not argv or argv[0] not in parsers:
            top.parse_args(argv[:1])
            top.error("the command comes first")
        _COMMANDS[argv[0]].run(parsers[argv[0]].parse(argv[1:]))
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again as it exits.
        return _PIPE_CLOSED
    except KeyboardInterrupt:
        return _INTERRUPTED
    except (CommandError, aiorpc.RpcError) as error:
        print(escaped(f"aiorpc: {error}"), file=sys.stderr)
        return error.status if isinstance(error, CommandError) else 1
    return 0


def _parsers() -> tuple[Parser, dict[str, Parser]]:
    top = Parser(prog="aiorpc", description="Run a PyTorch worker, or call one.")
    top.add_argument("--version", action="version", version=f"aiorpc {aiorpc.__version__}")
    commands = top.add_subparsers(metavar="COMMAND", required=True)
    parsers = {}
    for name, module in _COMMANDS.items():
        summary, _, details = (module.__doc__ or "").partition("\n\n")
        parsers[name] = commands.add_parser(name, help=summary, description=summary, epilog=details)
        module.configure(parsers[name])
    return top, parsers
