"""The tokens that a worker accepts, and whose they are."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from aiorpc.utils.files import Reloaded, decode_text

Named = Mapping[str, str | Sequence[str]]
Source = str | Named | os.PathLike[str] | None

_LONGEST_NAME = 256


def resolve_token(token: str | None) -> str | None:
    """Checks and trims a token. `None` means the one in `AIORPC_TOKEN`; an empty string means none."""
    if token is None:
        token = os.environ.get("AIORPC_TOKEN", "")
    if not isinstance(token, str):
        raise TypeError(f"a token is a string, not {type(token).__name__}")
    token = token.removeprefix("\ufeff").strip()
    if not (token.isascii() and token.isprintable() and len(token) <= 4096):
        raise ValueError("a token is one line of at most 4096 printable ASCII characters")
    return token or None


def parse_file(text: str, source: object) -> str | Named:
    """Parses a token file: one token, or a JSON object of named ones."""
    text = text.strip()
    if not text:  # It would switch authentication off.
        raise ValueError(f"the token file {source} is empty")
    if text.startswith(("{", "[")):  # Broken JSON must not pass for a token that anyone could guess.
        try:
            named = json.loads(text, object_pairs_hook=_without_repeats)
        except ValueError as error:
            raise ValueError(f"the token file {source} is not a JSON object of names: {error}") from None
        if not isinstance(named, dict):
            raise ValueError(f"the token file {source} is a JSON list; give each token a name")
        return named
    if not (text.isascii() and text.isprintable()):
        raise ValueError(
            f"the token file {source} must hold one line of printable ASCII, or a JSON object of names"
        )
    return text


def _without_repeats(pairs: list[tuple[str, str]]) -> dict[str, str]:
    if len(named := dict(pairs)) < len(pairs):
        raise ValueError("a name appears twice; give it a list of tokens")
    return named


def digest(token: str) -> bytes:
    """Looking this up tells a caller nothing about the right token, however long it takes."""
    return hashlib.sha256(token.encode(errors="replace")).digest()


class Table:
    def __init__(self, given: str | Named | None) -> None:
        self.names: dict[bytes, str | None] = {}  # By each token's digest.
        self._first_of: dict[str | None, str] = {}
        self.is_open = False  # Named tokens that are empty admit nobody.
        if not isinstance(given, Mapping):
            if token := resolve_token(given):
                self._add(None, token)
            self.is_open = not token
            return
        for name, tokens in given.items():
            if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= _LONGEST_NAME):
                raise ValueError(f"a token's name is 1 to {_LONGEST_NAME} printable characters")
            for each in tokens if isinstance(tokens, list | tuple) else [tokens]:
                if not isinstance(each, str) or not (token := resolve_token(each)):
                    raise ValueError(f"the token of {name!r} is empty, or is not a string")
                self._add(name, token)

    def _add(self, name: str | None, token: str) -> None:
        if (other := self.names.setdefault(digest(token), name)) != name:
            raise ValueError(f"{other!r} and {name!r} have the same token")
        self._first_of.setdefault(name, token)

    def own(self, worker: str | None) -> str:
        """What the worker shows to its peers: the token under its own name, or else the first."""
        return self._first_of.get(worker) or next(iter(self._first_of.values()), "")


class Tokens:
    def __init__(self, source: Source) -> None:
        self.path = Path(source).expanduser() if isinstance(source, os.PathLike) else None
        self._source = source
        self._table = Reloaded([self.path], self._load)
        if not self.current().is_open and not self.current().names:
            raise ValueError("the named tokens are empty, so nobody could call")

    def _load(self) -> Table:
        if (path := self.path) is None:
            return Table(self._source)  # type: ignore[arg-type]
        return Table(parse_file(decode_text(path.read_bytes(), path), path))

    def current(self) -> Table:
        return self._table.get()
