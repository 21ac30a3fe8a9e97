"""What aiorpc needs of the insides of transformers. Only `load` imports that."""

from __future__ import annotations

import contextlib
import contextvars
import copy
import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from aiorpc.errors import UnsupportedTorch

_CAPTURING = "transformers.utils.output_capturing"
HAS_CAPTURES = "_output_capturing_hooks_installed"

Capture = tuple[str, int, bool]  # The arguments that make a hook which collects a module's outputs.

_read_file: contextvars.ContextVar[Callable[[str], dict[str, Any]] | None] = contextvars.ContextVar(
    "aiorpc.read_file", default=None
)


def is_model(value: object) -> bool:
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(value, library.PreTrainedModel)


def unsplittable_classes(module: torch.nn.Module) -> Iterable[str]:
    """The names of the classes that a model wants to be kept on one device."""
    return getattr(module, "_no_split_modules", None) or ()


# Loading.


def load(cls: Any, name: Any, options: dict[str, Any], read_file: Callable[[str], dict[str, Any]]) -> Any:
    """`cls.from_pretrained(name, **options)`, which gets each file's tensors from `read_file`."""
    _divert_files()
    token = _read_file.set(read_file)
    try:
        return cls.from_pretrained(name, **options)
    finally:
        _read_file.reset(token)


@functools.cache
def _divert_files() -> None:
    import transformers

    original = transformers.PreTrainedModel._load_pretrained_model
    if list(inspect.signature(original).parameters)[1:4] != ["state_dict", "checkpoint_files", "load_config"]:
        raise UnsupportedTorch(
            f"loading in parts needs transformers 5, and does not fit {transformers.__version__}"
        )

    @functools.wraps(original)
    def load_diverted(
        model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if (read_file := _read_file.get()) is not None and state_dict is None:
            if load_config.hf_quantizer is not None:
                method = load_config.hf_quantizer.quantization_config.quant_method
                raise ValueError(
                    f"a model that is quantized with {getattr(method, 'value', method)} cannot be loaded in "
                    "parts. Load it in one process, and save it dequantized."
                )
            state_dict = {key: value for file in checkpoint_files for key, value in read_file(file).items()}
        return original(model, state_dict, checkpoint_files, load_config, *args, **kwargs)

    transformers.PreTrainedModel._load_pretrained_model = staticmethod(load_diverted)  # type: ignore[method-assign]


def config_to_load(model: Any, file_name: str | None) -> Any:
    config = copy.deepcopy(model.config)
    if file_name is not None:
        config.transformers_weights = file_name
    return config


def progress_bar(total: int) -> Any:
    """In bytes. It is off if transformers' own are."""
    from transformers.utils import logging

    return logging.tqdm(total=total, desc="Placing weights", unit="B", unit_scale=True)


# Hidden states and router losses. A model's first forward that asks for any gives its modules hooks, which
# append to the lists of a collector in a context variable.


def register(modules: Sequence[Any]) -> None:
    """Registers the modules as `__init__` would. Only then do they collect anything."""
    registry: Any = getattr(sys.modules.get("transformers.modeling_utils"), "_CAN_RECORD_REGISTRY", None)
    for each in modules if registry is not None else ():
        if hasattr(type(each), "_can_record_outputs"):
            registry[str(type(each)) if type(registry) is dict else each] = each._can_record_outputs


def reduce_model(model: Any) -> Any:
    """For a pickle without the collecting hooks, which the copy makes anew."""
    make, args, state, *rest = model.__reduce_ex__(5)
    state = {name: value for name, value in state.items() if name != HAS_CAPTURES}
    return make, args, state, *[*rest, None, None][:2], _set_state


def _set_state(model: Any, state: dict[str, Any]) -> None:
    model.__setstate__(state)
    register([model])


def is_capture(hook: Any) -> bool:
    return getattr(hook, "__module__", "") == _CAPTURING and "<locals>" in getattr(hook, "__qualname__", "")


def no_capture(*_: Any) -> None:
    """Takes the place of such a hook in a pickle."""


def capture_of(hook: Any) -> Capture | None:
    values = inspect.getclosurevars(hook).nonlocals if is_capture(hook) else {}
    names = "key", "index", "capture_initial_hidden_state"
    return tuple(values[name] for name in names) if values.keys() >= set(names) else None


def set_captures(module: torch.nn.Module, captures: Sequence[Capture], *, are_all: bool) -> None:
    """Replaces the module's. If those under it `are_all` there, it will add none by itself."""
    from transformers.utils import output_capturing

    for key in [key for key, hook in module._forward_hooks.items() if is_capture(hook)]:
        del module._forward_hooks[key]
    for each in captures:
        output_capturing.install_output_capuring_hook(module, *each)
    vars(module).pop(HAS_CAPTURES, None)
    if are_all:
        vars(module)[HAS_CAPTURES] = True


def collector() -> dict[str, Any] | None:
    library = sys.modules.get(_CAPTURING)
    return None if library is None else library._active_collector.get()


@contextlib.contextmanager
def collecting(into: dict[str, Any]) -> Iterator[None]:
    variable = sys.modules[_CAPTURING]._active_collector
    token = variable.set(into)
    try:
        yield
    finally:
        variable.reset(token)
