"""Call an exposed name, and print its result as JSON.

An argument is a JSON value, plain text, or a file:
  @x.npy               a tensor
  @x.safetensors       a dict of tensors
  @x.safetensors:KEY   one of them
  @x.json, @-          the JSON in a file, or on standard input
  @x.txt               a string

examples:
  aiorpc call :7070 embed '["a sentence", "another"]' --output vectors.npy
  aiorpc call :7070 model @batch.npy
  aiorpc call :7070 generate 'Once upon a time' -k max_tokens=20 --stream
"""

from __future__ import annotations

import argparse
from typing import Any

import aiorpc
from aiorpc.cli import arguments, connecting, results
from aiorpc.cli.parser import CommandError, Parser, UsageError
from aiorpc.lazy import imported


def configure(parser: Parser) -> None:
    parser.usage = "%(prog)s ADDRESS NAME [ARG ...] [-k NAME=ARG] [--output FILE | --stream] [options]"
    connecting.configure(parser, timeout=None)
    parser.add_argument("name", metavar="NAME", help="a function, an object, or OBJECT.METHOD")
    parser.add_argument("arguments", metavar="ARG", nargs="*", default=[], help="see below")
    parser.add_argument(
        "-k", "--keyword", action="append", default=[], metavar="NAME=ARG", help="a keyword argument"
    )
    where = parser.add_mutually_exclusive_group()
    where.add_argument(
        "-o", "--output", metavar="FILE", help="save the result as .npy, .safetensors or .json"
    )
    where.add_argument(
        "--stream", action="store_true", help="call a generator, and print a line for each item"
    )


def run(options: argparse.Namespace) -> None:
    args = [arguments.read(text) for text in options.arguments]
    kwargs = _keywords(options.keyword)
    if options.output is not None:
        results.check_destination(options.output)
    if imported("torch"):  # A .safetensors file needs it. Without it, arrays arrive as tensors by themselves.
        args, kwargs = (
            list(map(arguments.as_tensor, args)),
            {name: arguments.as_tensor(each) for name, each in kwargs.items()},
        )
    with connecting.connected(options) as client:
        try:
            if options.stream:
                with client.stream(options.name, *args, **kwargs) as items:
                    for item in items:
                        print(results.to_json(item), flush=True)
                return
            result = client.call(options.name, *args, **kwargs).wait()
        except Exception as error:
            if isinstance(error.__cause__, aiorpc.RemoteError):
                raise error.__cause__ from None  # It has the worker's name and the traceback.
            raise
    if options.output is None:
        print(results.to_json(result))
        return
    try:
        results.save(result, options.output)
    except CommandError as error:
        print(results.to_json(result))  # The call has run, and may not be one to repeat.
        raise CommandError(f"{error}; the result went to standard output instead") from None


def _keywords(pairs: list[str]) -> dict[str, Any]:
    kwargs = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not (name and equals):
            raise UsageError(f"a keyword argument is NAME=ARG, not {pair!r}")
        if name in kwargs:
            raise UsageError(f"the keyword {name!r} is given twice")
        kwargs[name] = arguments.read(text)
    return kwargs
