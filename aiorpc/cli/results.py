"""Printing and saving what `aiorpc call` gets back."""

from __future__ import annotations

import base64
import contextlib
import json
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from aiorpc.cli.arguments import import_safetensors
from aiorpc.cli.parser import CommandError, UsageError
from aiorpc.lazy import is_tensor, module, torch
from aiorpc.lazy import numpy as np
from aiorpc.utils.escaping import escaped

stdlib_types = module("aiorpc.codec.stdlib_types")


def to_json(value: Any) -> str:
    return escaped(json.dumps(_plain(value), ensure_ascii=False))


def check_destination(name: str) -> None:
    """Checks `--output` before the call, so that a slip of the hand does not cost its result."""
    path = Path(name).expanduser()
    if path.suffix.lower() not in _WRITERS:
        raise UsageError(f"--output ends in one of {', '.join(_WRITERS)}, and {name} does not")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise UsageError(f"cannot write {name}: it must be a file in a folder that exists and is writable")
    if path.suffix.lower() == ".safetensors":
        import_safetensors()


def save(value: Any, name: str) -> None:
    """Replaces the file whole, or leaves it as it was."""
    path = Path(name).expanduser()
    write = _WRITERS[path.suffix.lower()]
    path = path.resolve()
    partial = path.with_name(f".aiorpc-{os.getpid()}.partial")
    try:
        write(value, partial)
        partial.replace(path)
    except Exception as error:
        raise CommandError(f"cannot save {name}: {error}") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _plain(value: Any) -> Any:
    if is_tensor(value):
        return _plain(list(value.unbind()) if value.is_nested else _dense(value).tolist())
    if isinstance(value, np.ndarray | np.generic):
        listed = value.tolist()
        if value.dtype.char in "?bBhHiIlLqQefd" and np.isfinite(value).all():
            return listed
        return str(value) if isinstance(listed, np.generic) else _plain(listed)
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    if value is None or isinstance(value, int | str):
        return value
    if type(value) in stdlib_types.WRITERS:
        return _plain(stdlib_types.simplest(value))
    if isinstance(value, complex):
        return _plain([value.real, value.imag])
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, dict):
        plain = {key if isinstance(key, str) else to_json(key): _plain(item) for key, item in value.items()}
        return plain if len(plain) == len(value) else _plain(list(value.items()))  # Such as 1 and "1".
    if isinstance(value, list | tuple | set | frozenset):
        return [_plain(item) for item in value]
    return str(value)


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_meta:
        raise CommandError("the result holds a meta tensor, which has no values")
    return (tensor.dequantize() if tensor.is_quantized else tensor.to_dense()).detach()


def _write_json(value: Any, path: Path) -> None:
    path.write_text(to_json(value) + "\n", encoding="utf-8")


def _write_npy(value: Any, path: Path) -> None:
    if is_tensor(value):
        try:
            value = _dense(value).numpy(force=True)
        except TypeError:
            raise ValueError(f"NumPy has no {value.dtype}; use .safetensors") from None
    elif not isinstance(value, np.ndarray | np.generic | int | float | complex):
        raise ValueError(f".npy holds one tensor, not a {type(value).__name__}; use .safetensors or .json")
    with path.open("wb") as file:
        np.save(file, value, allow_pickle=False)


def _write_safetensors(value: Any, path: Path) -> None:
    tensors: dict[str, torch.Tensor] = {}
    for name, tensor in _named_tensors(value, ()):
        if name in tensors:
            raise ValueError(f"two tensors would be named {name!r}")
        # safetensors refuses tensors that share memory.
        tensors[name] = _dense(tensor).clone(memory_format=torch.contiguous_format)
    import_safetensors().torch.save_file(tensors, path)


def _named_tensors(value: Any, where: tuple[str, ...]) -> Iterator[tuple[str, torch.Tensor]]:
    name = ".".join(where) or "result"
    if is_tensor(value):
        yield name, value
    elif isinstance(value, np.ndarray | np.generic | int | float):
        yield name, torch.from_numpy(np.array(value))
    elif isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _named_tensors(item, (*where, str(key)))
    else:
        raise ValueError(f"{name} is a {type(value).__name__}, not a tensor; use .json")


_WRITERS: dict[str, Callable[[Any, Path], None]] = {
    ".npy": _write_npy,
    ".safetensors": _write_safetensors,
    ".json": _write_json,
}
