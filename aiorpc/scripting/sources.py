"""Sends code with its source lines, for the tracebacks of a receiver that does not have its file."""

from __future__ import annotations

import itertools
import linecache
import threading
import types
import weakref
from collections import Counter
from typing import Any

from aiorpc.codec.bytecode import with_nested
from aiorpc.codec.definitions import CodePickler, Reduced

_users: Counter[str] = Counter()  # For each entry that we made in `linecache`, the code that is alive.
_lock = threading.RLock()


class SourcePickler(CodePickler):
    def reduce_code(self, code: types.CodeType) -> Any:
        last = max((line or 0 for each in with_nested(code) for *_, line in each.co_lines()), default=0)
        lines = linecache.getlines(code.co_filename)[code.co_firstlineno - 1 : last]
        load, args = super().reduce_code(code)
        return (with_source, (Reduced(load, *args), lines)) if lines else (load, args)


def with_source(code: types.CodeType, lines: list[str]) -> types.CodeType:
    """Where the file's name stands for other lines here, such as another client's, the code is renamed."""
    start = code.co_firstlineno - 1
    with _lock:
        for attempt in itertools.count(1):
            name = code.co_filename if attempt == 1 else f"{code.co_filename} ({attempt})"
            known = linecache.getlines(name)
            there = known[start : start + len(lines)]
            if name not in _users and known:
                if there == lines:
                    return _renamed(code, name)
            elif all(old in (new, "\n") for old, new in zip(there, lines, strict=False)):
                break
        merged = known + ["\n"] * (start - len(known))
        merged[start : start + len(lines)] = lines
        linecache.cache[name] = (0, None, merged, name)  # Without a time, it is never checked against a file.
        _users[name] += 1
    code = _renamed(code, name)
    weakref.finalize(code, _forget, name).atexit = False
    return code


def _renamed(code: types.CodeType, name: str) -> types.CodeType:
    if code.co_filename == name:
        return code
    constants = [_renamed(each, name) if type(each) is types.CodeType else each for each in code.co_consts]
    return code.replace(co_filename=name, co_consts=tuple(constants))


def _forget(name: str) -> None:
    with _lock:
        _users[name] -= 1
        if not _users[name]:
            del _users[name]
            linecache.cache.pop(name, None)
