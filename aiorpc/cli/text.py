"""Text and JSON files, as editors save them."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

from aiorpc.cli.parser import UsageError, reason
from aiorpc.utils.files import decode_text


def read_text(path: str) -> str:
    """Reads a text file, or standard input for `-`. Line ends become `\\n`."""
    try:
        data = sys.stdin.buffer.read() if path == "-" else Path(path).expanduser().read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {reason(error)}") from None
    try:
        return decode_text(data, path)
    except ValueError as error:
        raise UsageError(str(error)) from None


def parse_json(text: str, source: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{source} is not valid JSON: {error}") from None
