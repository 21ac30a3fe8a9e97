"""Finds a model's tensors in safetensors files, so that each process can read its own."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch


class Stored(NamedTuple):
    file: str
    key: str
    dtype: torch.dtype  # The model's.

    def read(self, device: torch.device) -> torch.Tensor:
        with _open(self.file) as file:
            return file.get_tensor(self.key).to(device, self.dtype, copy=True)  # Not the file's mapping.


class Checkpoint:
    def __init__(self, path: str | os.PathLike[str], prefix: str) -> None:
        """A key may have the `prefix` or lack it, as in a Hugging Face model with and without its head."""
        self._prefix = prefix and f"{prefix}."
        self._entries: dict[str, tuple[str, list[int]]] = {}
        for name in _files_of(Path(path).expanduser().absolute()):
            with _open(name) as file:
                for key in file.keys():  # noqa: SIM118
                    if key in self._entries:
                        raise ValueError(f"both {self._entries[key][0]} and {name} have {key!r}")
                    self._entries[key] = name, file.get_slice(key).get_shape()

    def find(self, names: Sequence[str], like: torch.Tensor) -> Stored | None:
        """A tied tensor has several names, and is usually stored under one."""
        prefix = self._prefix
        for key in [*names, *(n.removeprefix(prefix) for n in names), *(prefix + n for n in names)]:
            if key in self._entries:
                file, shape = self._entries[key]
                if shape != list(like.shape):
                    raise ValueError(f"{key!r} is {shape} in {file}, and {list(like.shape)} in the model")
                return Stored(file, key, like.dtype)
        return None


def _files_of(path: Path) -> list[str]:
    if not path.is_dir():
        return [str(path)]
    indexes = sorted(path.glob("*.safetensors.index.json"))
    if len(indexes) == 1:  # Beside the files that it lists, there may be another copy of the weights.
        return sorted(
            {str(path / name) for name in json.loads(indexes[0].read_bytes())["weight_map"].values()}
        )
    if not (files := sorted(path.glob("[!.]*.safetensors"))):
        raise FileNotFoundError(f"{path} has no .safetensors file")
    return list(map(str, files))


def _open(file: str) -> Any:
    try:
        from safetensors import SafetensorError, safe_open
    except ImportError:
        raise ImportError("checkpoint= needs safetensors: pip install 'aiorpc-torch[safetensors]'") from None
    if not os.path.exists(file):
        raise FileNotFoundError(f"there is no {file}; the caller and every worker need the checkpoint there")
    try:
        return safe_open(file, "pt")
    except SafetensorError as error:
        raise ValueError(f"{file} is not a whole safetensors file: {error}") from None
