"""Keeps another process's text from acting on a terminal, or from passing for a line of a log."""

from __future__ import annotations

import json
import logging
import re

# Control characters but for tab and newline, line separators, overrides of direction, and lone surrogates.
_ACTIVE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escaped(text: str) -> str:
    """Returns the text with those characters written as in JSON, so that JSON keeps its meaning."""
    return _ACTIVE.sub(lambda match: json.dumps(match[0])[1:-1], text)


def as_one_entry(text: str) -> str:
    """Escapes the text, and indents all its lines but the first."""
    return re.sub(r"\n(?=[^ \n]| [^ ])", "\n  ", escaped(text))


def escape_record(record: logging.LogRecord) -> bool:
    """A filter for a logger or a handler, which makes the message and the traceback one entry."""
    try:
        message = record.getMessage()
    except Exception:  # The handler reports a bad format.
        return True
    if (entry := as_one_entry(message)) != message:
        record.msg, record.args = entry, ()
    if record.exc_info and not record.exc_text:
        record.exc_text = as_one_entry(logging.Formatter().formatException(record.exc_info))
    return True
