"""The settings for tokens and TLS."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import aiorpc
from aiorpc.cli.parser import Parser, UsageError, explained, switch
from aiorpc.cli.text import read_text
from aiorpc.config import tokens


def configure(parser: Parser, *, is_worker: bool) -> None:
    group = parser.add_argument_group("credentials")
    group.add_argument("--token", type=explained(_refuse_token), help=argparse.SUPPRESS)
    parser.setting(
        group,
        "--token-file",
        str,
        "FILE",
        "the token, or a JSON object of named ones, in place of AIORPC_TOKEN",
    )
    parser.setting(group, "--tls-cert", str, "FILE", "this side's certificate chain (PEM)")
    parser.setting(group, "--tls-key", str, "FILE", "the private key of --tls-cert (PEM)")
    parser.setting(group, "--tls-ca", str, "FILE", "the authorities that vouch for the other side (PEM)")
    whose = "a peer's" if is_worker else "the worker's"
    parser.setting(group, "--tls-server-name", str, "NAME", f"the name to expect in {whose} certificate")
    if is_worker:
        parser.setting(
            group, "--tls-verify-clients", switch, "", "admit only clients that --tls-ca vouches for", False
        )
    else:
        parser.setting(group, "--tls", switch, "", "use TLS, even without another --tls-* setting")


def read(options: argparse.Namespace) -> dict[str, Any]:
    """The `token` and `tls` arguments of `serve` and `connect`."""
    return {"token": _token(options.token_file), "tls": _tls(options)}


def _refuse_token(_: str) -> None:
    raise ValueError("other users can read a command line; set AIORPC_TOKEN or pass --token-file")


def _token(path: str | None) -> tokens.Source:
    if path is None:
        return None
    try:
        given = tokens.parse_file(read_text(path), path)
    except ValueError as error:
        raise UsageError(str(error)) from None
    file = Path(path).expanduser()
    return file if path != "-" and file.is_file() else given  # A pipe cannot be read again.


def _tls(options: argparse.Namespace) -> aiorpc.Tls | None:
    settings = {
        name.removeprefix("tls_"): value
        for name, value in vars(options).items()
        if name.startswith("tls_") and value
    }
    wanted = getattr(options, "tls", None)
    if not (settings if wanted is None else wanted):
        return None
    if ("cert" in settings) != ("key" in settings):
        raise UsageError("--tls-cert and --tls-key go together")
    if "verify_clients" in settings and "ca" not in settings:
        raise UsageError("--tls-verify-clients needs --tls-ca")
    return aiorpc.Tls(**settings)
