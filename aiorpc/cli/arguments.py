"""The values that the arguments of `aiorpc call` stand for."""

from __future__ import annotations

import json
import os
import re
from typing import Any

from aiorpc.cli.parser import CommandError, UsageError, reason
from aiorpc.cli.text import parse_json, read_text
from aiorpc.lazy import numpy as np
from aiorpc.lazy import torch

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_NEARLY_A_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_SAFETENSORS = re.compile(r"(.*?\.safetensors)(?::(.*))?", re.IGNORECASE)


def read(text: str) -> Any:
    if text.startswith("@"):
        return _read_file(os.path.expanduser(text[1:]))
    if text.lstrip().startswith(("[", "{", '"')):
        return parse_json(text, f"the argument {text!r:.60}")
    try:
        return json.loads(text)
    except ValueError:
        pass
    # As strings, these would go wrong without a word: "False" is true.
    if text in _PYTHON_WORDS:
        raise UsageError(f"write {text} as {_PYTHON_WORDS[text]}, or as '\"{text}\"' for the string")
    if _NEARLY_A_NUMBER.fullmatch(text):
        raise UsageError(
            f"write {text} as a JSON number ({float(text):g}), or as '\"{text}\"' for the string"
        )
    return text


def import_safetensors() -> Any:
    try:
        import safetensors.torch
    except ImportError:
        raise CommandError(
            ".safetensors files need the safetensors package: pip install safetensors"
        ) from None
    return safetensors


def _read_file(path: str) -> Any:
    suffix = os.path.splitext(path)[1].lower()
    try:
        if match := _SAFETENSORS.fullmatch(path):
            return _read_safetensors(*match.groups())
        if suffix == ".npy":
            return _read_npy(path)
    except OSError as error:
        raise UsageError(f"cannot read {reason(error)}") from None
    if suffix == ".json" or path == "-":
        return parse_json(read_text(path), "standard input" if path == "-" else path)
    if suffix == ".txt":
        return read_text(path).removesuffix("\n")
    raise UsageError(
        f"@{path} is not a .npy, .safetensors, .json or .txt file. For the string, write '\"@{path}\"'"
    )


def _read_npy(path: str) -> np.ndarray:
    with open(path, "rb") as file:
        try:
            array = np.lib.format.read_array(file, allow_pickle=False)
        except Exception as error:  # A damaged header raises whatever Python's own parser does.
            raise UsageError(f"{path} is not a .npy file of plain data: {error}") from None
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def as_tensor(value: Any) -> Any:
    try:
        return torch.from_numpy(value)
    except TypeError:
        return value  # Strings, dates and records have no tensor.


def _read_safetensors(path: str, key: str | None) -> Any:
    safetensors = import_safetensors()
    open(path, "rb").close()  # For an error that names the file.
    try:
        tensors = safetensors.torch.load_file(path)
    except safetensors.SafetensorError as error:
        raise UsageError(f"{path} is not a safetensors file: {error}") from None
    if key is not None and key not in tensors:
        raise UsageError(f"{path} has no tensor {key!r}; it has: {', '.join(list(tensors)[:20])}")
    return tensors if key is None else tensors[key]
