"""argparse, with an environment variable behind each setting and one-line errors."""

from __future__ import annotations

import argparse
import contextlib
import decimal
import math
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)
_TRUE, _FALSE = ("1", "true", "yes", "on"), ("0", "false", "no", "off")


class CommandError(Exception):
    status = 1


class UsageError(CommandError):
    status = 2


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter, **options)
        self._settings: dict[str, tuple[Callable[[str], Any], Any]] = {}
        # argparse would take -1e-3 for a flag.
        self._negative_number_matcher = re.compile(r"-(\.?\d|Infinity$)")

    def setting(
        self, group: Any, flag: str, read: Callable[[str], Any], metavar: str, help: str, default: Any = None
    ) -> None:
        """Adds `--some-flag`, which falls back on `AIORPC_SOME_FLAG` and then on `default`."""
        name = flag.removeprefix("--").replace("-", "_")
        self._settings[name] = (read, default)
        if read is switch:
            group.add_argument(flag, action=argparse.BooleanOptionalAction, help=help)
        elif read is words:
            group.add_argument(flag, action="extend", type=words, metavar=metavar, help=help)
        else:
            group.add_argument(flag, type=explained(read), metavar=metavar, help=help)

    def parse(self, argv: Sequence[str]) -> argparse.Namespace:
        options = self.parse_intermixed_args(argv)
        for name, (read, default) in self._settings.items():
            if getattr(options, name) is None:
                variable = f"AIORPC_{name.upper()}"
                text = os.environ.get(variable, "").strip()
                try:
                    setattr(options, name, read(text) if text else default)
                except ValueError as error:
                    self.error(f"{variable}: {error}")
        return options

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see {self.prog} --help)")


def explained(read: Callable[[str], Any]) -> Callable[[str], Any]:
    """argparse drops the text of a `ValueError`."""

    def convert(text: str) -> Any:
        try:
            return read(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


@contextlib.contextmanager
def checking_settings() -> Iterator[None]:
    """Turns what the library says about a bad setting into one line."""
    with warnings.catch_warnings(record=True) as caught:
        try:
            yield
        except (ValueError, TypeError) as error:
            raise UsageError(str(error)) from None
        except OSError as error:
            raise CommandError(reason(error)) from None
    for warning in caught:
        print(f"aiorpc: warning: {warning.message}", file=sys.stderr)


def reason(error: OSError) -> str:
    text = error.strerror or str(error)
    return f"{error.filename}: {text}" if error.filename else text


def switch(text: str) -> bool:
    if text.lower() not in _TRUE + _FALSE:
        raise ValueError(f"expected true or false, not {text!r}")
    return text.lower() in _TRUE


def words(text: str) -> list[str]:
    return text.replace(",", " ").split()


def count(text: str) -> int:
    with contextlib.suppress(ValueError):
        if int(text) > 0:
            return int(text)
    raise ValueError(f"expected a whole number above 0, not {text!r}")


def port(text: str) -> int:
    if not text.isdecimal():
        raise ValueError(f"expected a port number, not {text!r}")
    return int(text)


def seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        number = float(text.removesuffix("s"))
        if not math.isnan(number) and number >= 0:
            return number
    raise ValueError(f"expected a number of seconds, not {text!r}")


def size(text: str) -> int:
    """Parses a size. As in Kubernetes, `4G` and `4GB` count in thousands, and `4Gi` and `4GiB` in 1024s."""
    match = _SIZE.fullmatch(text)
    if match is None:
        raise ValueError(f"expected a size such as 1048576, 512MiB or 4GB, not {text!r}")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(decimal.Decimal(number) * (1024 if binary else 1000) ** power)


def format_size(number: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if number < 1024:
            return f"{round(number, 1):g} {unit}"
        number /= 1024
    return f"{round(number, 1):g} TiB"
