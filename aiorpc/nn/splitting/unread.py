"""Tensors that are still in a checkpoint. Operators on them are noted, and run by whoever reads them."""

from __future__ import annotations

import os
import re
import zipfile
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

import torch

from aiorpc import _torch, trees
from aiorpc._torch import modules as insides

_CONTENT_HASH = re.compile(r"[0-9a-f]{64}")  # The hub's cache names its files so.


class File(NamedTuple):
    path: str
    stamp: tuple[int, int | str]  # Another machine may have another file at that path.

    @staticmethod
    def at(path: str | os.PathLike[str]) -> File:
        status, name = os.stat(path), os.path.basename(os.path.realpath(path))
        version = name if _CONTENT_HASH.fullmatch(name) else status.st_mtime_ns
        return File(os.path.abspath(path), (status.st_size, version))

    def is_here(self) -> bool:
        return os.access(self.path, os.R_OK) and File.at(self.path) == self


class Entry:
    def __init__(self, file: File, key: str, dtype: torch.dtype) -> None:
        self.file, self.key, self.dtype = file, key, dtype


class Operation:
    def __init__(self, function: Any, arguments: Any, index: int) -> None:
        """The `arguments` have recipes for tensors. `index` is among the tensors that it returns."""
        self.function, self.arguments, self.index = function, arguments, index
        self.base: Recipe | None = None  # Whose memory it shares.
        self.writer = ""  # The operator that has changed it since.


Recipe = Entry | Operation


class Unread(torch.Tensor):
    noted: Recipe

    @property
    def recipe(self) -> Recipe:
        if isinstance(base := _base_of(self.noted), Operation) and base.writer:
            _refuse_write(base.writer)
        return self.noted

    @staticmethod
    def of(recipe: Recipe, like: torch.Tensor) -> Unread:
        tensor = insides.without_data(Unread, like.shape, like.dtype, _torch.CPU, False)
        tensor.noted = recipe
        return tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _torch.ignoring_subclasses():
            if insides.name_of_operator(func) != "set data":
                return func(*args, **kwargs or {})
            if type(args[1]) is not Unread:
                raise NotImplementedError("the model's code replaces the data of a weight while it is loaded")
            func(*args)
            args[0].noted = args[1].recipe
            return None

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        arguments = args, kwargs or {}
        if written := trees.leaves(insides.written_by(func, *arguments), Unread):
            return _write(func, arguments, written)
        if not insides.has_side_effects(func):
            try:
                blanks = trees.replace(arguments, _on_meta, torch.Tensor | torch.device)
                result = func(*blanks[0], **blanks[1])
            except (NotImplementedError, RuntimeError):  # Its result depends on the values.
                result = None
            if made := trees.leaves(result, torch.Tensor):
                function, noted = insides.picklable(func), trees.replace(arguments, _recipe_of, Unread)
                operations = [Operation(function, noted, at) for at in range(len(made))]
                for each in operations if func.is_view and type(args[0]) is Unread else ():
                    each.base = _base_of(args[0].recipe)
                unread = map(Unread.of, operations, made)
                return trees.replace(result, lambda _: next(unread), torch.Tensor)
        reader = Reader()
        args, kwargs = trees.replace(arguments, lambda each: reader.view(each.recipe), Unread)
        return func(*args, **kwargs)


def _write(func: Any, arguments: Any, written: list[Unread]) -> Unread:
    """Initializers write to computed weights, as of `weight_norm`. That is refused only if one is used."""
    bases = [_base_of(each.noted) for each in written]
    if len(written) > 1 or not isinstance(bases[0], Operation):
        _refuse_write(func)
    reader = Reader()
    args, kwargs = trees.replace(arguments, lambda each: reader.view(each.noted).clone(), Unread)
    func(*args, **kwargs)  # It may draw random numbers.
    bases[0].writer = str(func)
    return written[0]


def _refuse_write(operator: Any) -> NoReturn:
    raise NotImplementedError(f"the model's code changes a weight in place ({operator}) while it is loaded")


def _base_of(recipe: Recipe) -> Recipe:
    return recipe.base or recipe if isinstance(recipe, Operation) else recipe


def _on_meta(value: Any) -> Any:
    if isinstance(value, torch.device):
        return torch.device("meta")
    return torch.empty(value.shape, dtype=value.dtype, device="meta")


def _recipe_of(tensor: Unread) -> Recipe:
    return tensor.recipe


def entries_of(recipe: Recipe) -> Iterator[Entry]:
    if isinstance(recipe, Entry):
        yield recipe
    else:
        for each in trees.leaves(recipe.arguments, Recipe):
            yield from entries_of(each)


def tensors_in(path: str | os.PathLike[str]) -> dict[str, Any]:
    """What a safetensors file or one of `torch.save` has."""
    file, contents = File.at(path), _contents_of(str(path))
    if isinstance(contents, dict):
        likes = contents
    else:
        parts = {key: contents.get_slice(key) for key in contents.keys()}  # noqa: SIM118
        likes = {
            key: torch.empty(shape, dtype=(part[:0] if shape else part[...]).dtype, device="meta")
            for key, part in parts.items()
            if (shape := part.get_shape()) is not None
        }
    return {
        key: Unread.of(Entry(file, key, like.dtype), like) if isinstance(like, torch.Tensor) else like
        for key, like in likes.items()
    }


class Reader:
    """It keeps the files mapped, so drop it after a few tensors."""

    def __init__(self) -> None:
        self._files: dict[File, Any] = {}

    def read(self, recipe: Recipe, device: torch.device) -> torch.Tensor:
        return self.view(recipe).to(device, copy=True, memory_format=torch.contiguous_format)

    def view(self, recipe: Recipe) -> torch.Tensor:
        """The result may be a part of the file's mapping."""
        if isinstance(recipe, Operation):
            args, kwargs = trees.replace(recipe.arguments, self._view_as_noted, Recipe)
            return trees.leaves(recipe.function(*args, **kwargs), torch.Tensor)[recipe.index]
        if recipe.file not in self._files:
            if not recipe.file.is_here():
                raise FileNotFoundError(f"{recipe.file.path} has been changed or removed while it was loaded")
            self._files[recipe.file] = _contents_of(recipe.file.path)
        contents = self._files[recipe.file]
        return contents[recipe.key] if isinstance(contents, dict) else contents.get_tensor(recipe.key)

    def _view_as_noted(self, recipe: Recipe) -> torch.Tensor:
        return self.view(recipe).contiguous()


def _contents_of(path: str) -> Any:
    if path.endswith((".bin", ".pt", ".pth")):
        return dict(torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path)))
    try:
        from safetensors import SafetensorError, safe_open
    except ImportError:
        raise ImportError("checkpoint= needs safetensors: pip install 'aiorpc-torch[safetensors]'") from None
    try:
        return safe_open(path, "pt")
    except SafetensorError as error:
        raise ValueError(f"{path} is not a whole safetensors file: {error}") from None
