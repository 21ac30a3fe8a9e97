"""Finds a model's tensors in safetensors files, so that each process can read its own."""

from __future__ import annotations

import json
import os
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch


class OnDisk(NamedTuple):
    file: str
    key: str
    dtype: torch.dtype  # The model's.

    def read(self, device: torch.device) -> torch.Tensor:
        with _open(self.file) as file:
            return file.get_tensor(self.key).to(device, self.dtype, copy=True)  # Not the file's mapping.


def find_on_disk(
    path: str | os.PathLike[str], model: torch.nn.Module, names: Mapping[torch.Tensor, list[str]]
) -> dict[torch.Tensor, OnDisk]:
    """Finds the model's tensors in a checkpoint. `names` has all the names of each."""
    checkpoint = _Checkpoint(path, getattr(model, "base_model_prefix", ""))
    saved_as = _saved_names(model, names)
    found = {tensor: checkpoint.find([*own, *saved_as[tensor]], tensor) for tensor, own in names.items()}
    stored = {tensor: source for tensor, source in found.items() if source is not None}
    if not stored:
        raise ValueError(f"{path} has none of the model's tensors")
    missing = [
        repr(names[each][0]) for each in names if each not in stored and isinstance(each, torch.nn.Parameter)
    ]
    if missing and (unused := sorted(map(repr, checkpoint.unused))):
        raise ValueError(
            f"{path} lacks {some_of(missing)}, and the model lacks {some_of(unused)}. "
            "If those are the same weights, save them as the model has them, with "
            "save_pretrained(save_original_format=False). If not, add new modules after the split."
        )
    return stored


def some_of(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def _saved_names(
    model: torch.nn.Module, names: Mapping[torch.Tensor, list[str]]
) -> dict[torch.Tensor, list[str]]:
    """The other names under which transformers saves tensors. Version 5 keeps those of earlier ones."""
    saved: dict[torch.Tensor, list[str]] = defaultdict(list)
    library = sys.modules.get("transformers.modeling_utils")
    revert = getattr(library, "revert_weight_conversion", None)
    if library is None or revert is None or not isinstance(model, library.PreTrainedModel):
        return saved
    blanks, originals = {}, {}
    for tensor, own in names.items():
        for name in own:
            blanks[name] = blank = torch.empty_like(tensor, device="meta")
            originals[blank] = tensor
    for name, blank in revert(model, blanks).items():
        if blank in originals:  # And not cut up or joined.
            saved[originals[blank]].append(name)
    return saved


class _Checkpoint:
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
        self.unused = set(self._entries)

    def find(self, names: Sequence[str], like: torch.Tensor) -> OnDisk | None:
        """A tied tensor has several names, and is usually stored under one."""
        prefix = self._prefix
        keys = [*names, *(n.removeprefix(prefix) for n in names), *(prefix + n for n in names)]
        self.unused.difference_update(keys)
        for key in keys:
            if key in self._entries:
                file, shape = self._entries[key]
                if shape != list(like.shape):
                    raise ValueError(f"{key!r} is {shape} in {file}, and {list(like.shape)} in the model")
                return OnDisk(file, key, like.dtype)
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
