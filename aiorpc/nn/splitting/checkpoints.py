"""Finds a model's tensors in a checkpoint, so that each process can read its own."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from aiorpc._torch import transformers
from aiorpc.nn.splitting import unread
from aiorpc.nn.splitting.unread import Unread

Names = Mapping[torch.Tensor, list[str]]  # All of each tensor's.

# What peft puts into the path of a module that it wraps.
_WRAPPED = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")


def find(path: str | os.PathLike[str], model: nn.Module, names: Names) -> dict[torch.Tensor, torch.Tensor]:
    """The values of the model's tensors, most of which are `Unread`. Raises if any might be wrong."""
    path = Path(path).expanduser().absolute()
    if not path.exists():
        raise FileNotFoundError(f"there is no {path}")
    base: Any = getattr(model, "get_base_model", lambda: model)()
    prefix = next(name for name, module in model.named_modules() if module is base)
    if transformers.is_model(base):
        stored, dtypes = _as_transformers_loads(path, base)
    else:
        stored, dtypes = _entries_in(path), {}
    added = getattr(getattr(model, "base_model", None), "prefix", None) if base is not model else None
    is_saved = set(model.state_dict(keep_vars=True).values())
    found, missing = {}, []
    for tensor, own in names.items():
        keys = [_WRAPPED.sub("", name).removeprefix(f"{prefix}.") for name in own]
        if sources := {key: stored[key] for key in keys if key in stored}:
            key, source = _the_one_of(sources, path)
            if source.shape != tensor.shape:
                raise ValueError(
                    f"{key!r} is {list(source.shape)} in {path}, and {list(tensor.shape)} in the model"
                )
            if tensor in is_saved or tensor.is_meta:
                found[tensor] = source.detach().to(dtypes.get(key, tensor.dtype))
        elif tensor in is_saved and not (added and added in own[0]):
            missing.append(repr(own[0]))
    if not found:
        raise ValueError(f"{path} has none of the model's tensors")
    if missing:
        raise ValueError(f"{path} lacks {some_of(missing)}. Add new modules after the split.")
    refuse_quantized({names[tensor][0]: values for tensor, values in found.items()})
    return found


def refuse_quantized(tensors: Mapping[str, Any]) -> None:
    """Narrow numbers have scales, which a plain conversion would leave out."""
    for name, tensor in tensors.items():
        if type(tensor) is Unread and tensor.is_floating_point():
            for entry in unread.entries_of(tensor.recipe):
                if entry.dtype.itemsize == 1 and entry.dtype not in (tensor.dtype, torch.bool):
                    raise ValueError(
                        f"{name!r} is quantized: {entry.file.path} has it as {entry.dtype}, which needs "
                        "a scale. Load it in one process, and save it dequantized."
                    )


def some_of(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def _the_one_of(sources: dict[str, torch.Tensor], path: Path) -> tuple[str, torch.Tensor]:
    """A tied tensor has several names, and is usually stored under one."""
    (key, source), *others = sources.items()
    for other_key, other in others:
        if other is not source and not torch.equal(source, other):
            raise ValueError(
                f"the model ties {key!r} to {other_key!r}, and they differ in {path}; untie them"
            )
    return key, source


def _as_transformers_loads(path: Path, model: Any) -> tuple[dict[str, Any], dict[str, torch.dtype]]:
    """Also returns the dtypes of the tensors that it keeps wider than the rest."""
    config, dtype = transformers.config_to_load(model, None if path.is_dir() else path.name), model.dtype
    folder = path if path.is_dir() else path.parent
    options = {"config": config, "dtype": dtype, "ignore_mismatched_sizes": True, "output_loading_info": True}
    loaded, report = transformers.load(type(model), str(folder), options, unread.tensors_in)
    stored = {**dict(loaded.named_buffers(remove_duplicate=False)), **loaded.state_dict(keep_vars=True)}
    for key in report["missing_keys"]:
        stored.pop(key, None)
    for key, shape, _ in report["mismatched_keys"]:
        stored[key] = torch.empty(shape, device="meta")
    wider = {
        key: each.dtype for key, each in loaded.named_parameters() if each.dtype.itemsize > dtype.itemsize
    }
    return stored, wider


def _entries_in(path: Path) -> dict[str, Any]:
    indexes = sorted(path.glob("*.safetensors.index.json")) if path.is_dir() else []
    if len(indexes) == 1:
        if (single := indexes[0].with_name(indexes[0].name.removesuffix(".index.json"))).exists():
            return unread.tensors_in(single)  # As in transformers, whose index may be left from earlier.
        homes = json.loads(indexes[0].read_bytes())["weight_map"]
        files = {name: unread.tensors_in(path / name) for name in set(homes.values())}
        return {key: files[name][key] for key, name in homes.items() if key in files[name]}
    if not (paths := sorted(path.glob("[!.]*.safetensors")) if path.is_dir() else [path]):
        raise FileNotFoundError(f"{path} has no .safetensors file")
    entries: dict[str, Any] = {}
    for each in paths:
        for key, tensor in unread.tensors_in(each).items():
            if entries.setdefault(key, tensor) is not tensor:
                raise ValueError(f"both {entries[key].recipe.file.path} and {each} have {key!r}")
    return entries
