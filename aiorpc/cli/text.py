"""Text and JSON files, as editors save them."""

from __future__ import annotations

import codecs
import json
import sys
from pathlib import Path
from typing import Any

from aiorpc.cli.parser import UsageError, reason


def read_text(path: str) -> str:
    """`-` is standard input. Line ends become `\\n`."""
    try:
        data = sys.stdin.buffer.read() if path == "-" else Path(path).expanduser().read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {reason(error)}") from None
    # Windows PowerShell writes UTF-16.
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text (at byte {error.start}); save it as UTF-8") from None
    if "\0" in text:
        raise UsageError(f"{path} is not UTF-8 text (it has NUL bytes); save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def parse_json(text: str, source: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{source} is not valid JSON: {error}") from None
