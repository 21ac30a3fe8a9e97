"""Every change that aiorpc makes to torch for the whole process. The manual lists them, and a test compares.

A patch is made by the first feature that needs it, and leaves the results of a program without calls as they
were. With a torch that it does not fit, it changes nothing and raises `UnsupportedTorch`, each time.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import pkgutil
import sys
import threading
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch
import torch.utils.checkpoint

from aiorpc._torch import compiled, keep_alive
from aiorpc.errors import UnsupportedTorch

Install = Callable[..., Any]
# It gets a checkpoint's arguments and `preserve_rng_state`, and gives a decorator for the recomputation.
AroundForward = Callable[[Any, bool], contextlib.AbstractContextManager[Callable[[Any], Any]]]

TARGETS: list[str] = []  # What the patches change, by the names that the manual gives.

_lock = threading.RLock()
_made: dict[object, object] = {}

# They are tagged as random, but take long and draw nothing.
_NEVER_DRAW = ("aten::_scaled_dot_product_flash_attention_for_cpu", "aten::_fused_sdp_choice")
# An operator with one of these kernels draws only by way of another.
_COMPOSITE = (
    "CompositeImplicitAutograd",
    "CompositeExplicitAutograd",
    "CompositeExplicitAutogradNonFunctional",
    "BackendSelect",
)


def _patch(target: str, needed_by: str) -> Callable[[Callable[..., object]], Install]:
    """Makes a function a patch, which runs once for the same arguments. Its result is kept."""
    TARGETS.append(target)

    def decorate(make: Callable[..., object]) -> Install:
        def install(*arguments: Any) -> Any:
            with _lock:
                try:
                    if (make, arguments) not in _made:
                        _made[make, arguments] = make(*arguments)
                except (AttributeError, ImportError, TypeError, ValueError) as error:
                    raise UnsupportedTorch(
                        f"{needed_by} needs a patch of {target}, which does not fit torch "
                        f"{torch.__version__} ({error}). Upgrade aiorpc, or install an older torch."
                    ) from None
                return _made[make, arguments]

        return functools.cache(functools.update_wrapper(install, make))

    return decorate


def _find(path: str, *parameters: str) -> Any:
    """Returns the function at `path`, whose first parameters must be these."""
    function = pkgutil.resolve_name(path)
    found = tuple(inspect.signature(function).parameters) if parameters else ()
    if found[: len(parameters)] != parameters:
        raise TypeError(f"{path} takes {', '.join(found)}")
    return function


def _wrapping(path: str, *parameters: str, needed_by: str) -> Callable[[Callable[..., Any]], Install]:
    """Makes a patch that replaces the function at `path` with `wrap(original, *arguments)`."""

    def decorate(wrap: Callable[..., Any]) -> Install:
        def make(*arguments: Any) -> None:
            original, (owner, _, name) = _find(path, *parameters), path.rpartition(".")
            wrapper = functools.update_wrapper(wrap(original, *arguments), original)
            setattr(pkgutil.resolve_name(owner), name, wrapper)

        return _patch(path, needed_by)(functools.update_wrapper(make, wrap))

    return decorate


@_patch("torch.utils.checkpoint", needed_by="activation checkpointing with calls")
def wrap_checkpoints(around_forward: AroundForward) -> None:
    """Runs each checkpoint's forward inside `around_forward`, which takes over its random state."""
    module: Any = torch.utils.checkpoint
    name = _stepwise_checkpoint()
    has_named_settings = name.endswith("_impl")
    stepwise = _find(f"{module.__name__}.{name}", *() if has_named_settings else ("fn", "preserve_rng_state"))
    inspect.signature(stepwise).bind_partial(None, preserve_rng_state=False)
    reentrant = _find(
        f"{module.__name__}.CheckpointFunction.forward", "ctx", "run_function", "preserve_rng_state"
    )
    _is_compiling()  # Its private names have to be there too.

    @functools.wraps(reentrant)
    def run_reentrant(ctx: Any, function: Any, preserve_rng_state: bool, *args: Any) -> Any:
        if _is_compiling():
            return reentrant(ctx, function, preserve_rng_state, *args)
        with around_forward(args, preserve_rng_state) as for_recomputing:
            outputs = reentrant(ctx, function, False, *args)
        ctx.run_function = for_recomputing(function)
        keep_alive(ctx, for_recomputing)
        return outputs

    @functools.wraps(stepwise)
    def run_stepwise(fn: Any, *args: Any, **kwargs: Any) -> Generator[Any]:
        if not torch.is_grad_enabled() or _is_compiling():
            yield from stepwise(fn, *args, **kwargs)
            return
        if args and not has_named_settings:
            preserves, args = args[0], (False, *args[1:])
        else:
            preserves, kwargs["preserve_rng_state"] = kwargs.get("preserve_rng_state", True), False
        with around_forward((args, kwargs), preserves) as for_recomputing:
            yield from stepwise(for_recomputing(fn), *args, **kwargs)

    module.CheckpointFunction.forward = staticmethod(run_reentrant)
    for user in module, sys.modules.get("torch.distributed._composable.checkpoint_activation"):
        if hasattr(user, name):
            setattr(user, name, run_stepwise)


def _stepwise_checkpoint() -> str:
    """The name of the generator behind a checkpoint. In a newer torch, the old one only calls that."""
    name = "_checkpoint_without_reentrant_generator"
    return name + "_impl" * hasattr(torch.utils.checkpoint, f"{name}_impl")


@_patch("torch.utils.checkpoint", needed_by="the pipeline of a split model")
def divert_checkpoints(find_block: Callable[[], Any]) -> None:
    """If `find_block()` gives a context manager, a checkpoint that is not reentrant only runs inside that."""
    stepwise = _find(f"torch.utils.checkpoint.{(name := _stepwise_checkpoint())}")

    @functools.wraps(stepwise)
    def run_stepwise(*args: Any, **kwargs: Any) -> Generator[Any]:
        if (block := find_block()) is None:
            yield from stepwise(*args, **kwargs)
        else:
            with block:
                yield

    setattr(torch.utils.checkpoint, name, run_stepwise)


def _pass_apply_through_bases() -> None:
    """From torch 2.16 on `Function.apply` is written in C, and asks no base class."""
    kind: Any = torch.autograd.Function
    if not isinstance(vars(kind)["apply"], classmethod):
        kind.apply = classmethod(lambda cls, /, *args, **kwargs: super(kind, cls).apply(*args, **kwargs))


@_patch("torch.autograd.Function.apply", needed_by="the pipeline of a split model")
def catch_opaque_calls(call: Callable[..., Any]) -> None:
    """Custom Functions, `vmap` and TorchScript's functions become `call(owner, run, args, kwargs)`."""
    base: Any = torch.autograd.function._SingleLevelFunction
    mapping: Any = pkgutil.resolve_name("torch._functorch.vmap")
    script: Any = torch.jit.ScriptFunction
    run_mapped, run_script = mapping._flat_vmap, script.__call__
    _pass_apply_through_bases()
    base.apply = classmethod(lambda cls, /, *args, **kwargs: call(cls, super(base, cls).apply, args, kwargs))
    mapping._flat_vmap = lambda *args, **kwargs: call(torch.vmap, run_mapped, args, kwargs)
    script.__call__ = lambda self, /, *args, **kwargs: call(
        script, functools.partial(run_script, self), args, kwargs
    )


@_patch("torch.ops.aten", needed_by="the random state of a checkpoint or a split model")
def wrap_random_operators(gate: Any) -> object:
    """While `gate.users`, each random operator is `gate.draw(run, operator, a tensor on its device)`.

    Otherwise it takes no lock, and only has an entry in the set `gate.unlocked` while it runs. The kernels
    stay, because removing one could crash a thread that is inside it.
    """
    keys = torch._C.DispatchKey
    below = torch._C._dispatch_keyset_full_after(keys.BackendSelect)

    def kernel(operator: Any, keyset: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not gate.users:
            entry = id(kwargs)
            try:
                gate.unlocked.add(entry)
                if not gate.users:  # A user that comes after this waits for the entry.
                    return operator.redispatch(keyset & below, *args, **kwargs)
            finally:
                gate.unlocked.discard(entry)
        return draw(operator, keyset, args, kwargs)

    @torch._disable_dynamo
    def draw(operator: Any, keyset: Any, args: Any, kwargs: Any) -> Any:
        run = functools.partial(operator.redispatch, keyset & below, *args, **kwargs)
        if keyset.has(keys.Meta) or _is_compiling():
            return run()
        tensor = next(each for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor))
        return gate.draw(run, operator, tensor)

    compiled.skip_frames(kernel)
    library = torch.library.Library("aten", "IMPL")
    for operator in list(_random_operators()):
        # Every tensor passes this key, last before the device's own kernel.
        library.impl(operator, functools.partial(kernel, operator), "BackendSelect", with_keyset=True)
    return library  # The kernels last as long as it does.


def _random_operators() -> Iterator[Any]:
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::") and name not in _NEVER_DRAW:
            if any(has_kernel(name, key) for key in _COMPOSITE):
                continue
            base, _, overload = name.removeprefix("aten::").partition(".")
            operator = getattr(getattr(torch.ops.aten, base), overload or "default")
            if torch.Tag.nondeterministic_seeded in operator.tags:
                yield operator


def _is_compiling() -> bool:
    """Whether this thread is. The compiler draws numbers of its own, and only in a function's first run."""
    guards = torch._guards
    return guards.CompileContext.try_get() is not None or guards.TracingContext.try_get() is not None


@_wrapping("torch.autograd._engine_run_backward", "t_outputs", needed_by="a gradient across calls")
def wrap_backward_passes(engine: Any, run: Callable[..., Any]) -> Any:
    """`torch.autograd.backward` and `grad` call `run(engine, ...)` in place of `engine(...)`."""
    return functools.partial(run, engine)


@_patch("torch.optim.Optimizer.step", needed_by="a gradient across calls")
def check_steps(check: Callable[..., Any]) -> None:
    """Every optimizer's `step` begins with `check(optimizer, args, kwargs)`, which may replace those."""
    _find("torch.optim.optimizer.register_optimizer_step_pre_hook")(check)


@_patch("torch.optim.Optimizer.step", needed_by="a gradient context")
def watch_steps(check: Callable[..., None]) -> None:
    """Every optimizer's `step` begins and ends with `check(optimizer, args, kwargs)`."""
    check_steps(check)
    _find("torch.optim.optimizer.register_optimizer_step_post_hook")(check)


def _telling_first(function: Any, tell: Callable[..., None], count: int | None = None) -> Any:
    """Wraps `function` so that `tell` first gets its arguments, or only the first `count`."""

    def tell_and_run(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            tell(*args[:count], **kwargs if count is None else {})
        return function(*args, **kwargs)

    return tell_and_run


@_wrapping("torch.nn.Module.zero_grad", "self", "set_to_none", needed_by="a gradient context")
def watch_zero_grad(zero_grad: Any, before: Callable[..., None]) -> Any:
    """`Module.zero_grad` begins by calling `before` with its arguments."""
    return _telling_first(zero_grad, before)


@_wrapping("torch.nn.utils.clip_grad._clip_grads_with_norm_", "parameters", needed_by="a gradient context")
def watch_clipping(scale: Any, before: Callable[[list[torch.Tensor]], None]) -> Any:
    """`clip_grad_norm_`, however it has been imported, calls `before(parameters)` before it scales."""
    return _telling_first(scale, before, 1)


@_patch("torch.optim.Optimizer.zero_grad", needed_by="a split model")
def divert_zero_grad(clear: Callable[[Any, bool], bool]) -> None:
    """An optimizer's `zero_grad`, and a module's, do nothing more if `clear(parameters, set_to_none)` has."""

    def divert(owner: Any, parameters_of: Callable[[Any], Any]) -> None:
        original = owner.zero_grad

        @functools.wraps(original)
        def zero_grad(self: Any, set_to_none: bool = True) -> None:
            if torch.compiler.is_compiling() or not clear(parameters_of(self), set_to_none):
                original(self, set_to_none)

        owner.zero_grad = zero_grad

    divert(
        torch.optim.Optimizer, lambda self: (each for group in self.param_groups for each in group["params"])
    )
    divert(torch.nn.Module, lambda self: self.parameters())


@_patch("torch.nn.utils.clip_grad_norm_", needed_by="a split model")
def divert_clipping(by_norm: Callable[..., Any], by_value: Callable[..., Any]) -> None:
    """That and `clip_grad_value_`, however imported, call these, with their own function first."""
    for wrapper, instead in (
        (torch.nn.utils.clip_grad_norm_, by_norm),
        (torch.nn.utils.clip_grad_value_, by_value),
    ):
        original = inspect.unwrap(wrapper)
        (cell,) = (each for each in wrapper.__closure__ or () if each.cell_contents is original)
        cell.cell_contents = functools.partial(instead, original)


@_wrapping("torch.nn.parallel.DistributedDataParallel.__init__", "self", needed_by="a gradient beside DDP")
def watch_new_data_parallel(init: Any, note: Callable[[Any], None]) -> Any:
    """Calls `note(module)` for each DDP module that has been made."""

    def init_and_note(module: Any, /, *args: Any, **kwargs: Any) -> None:
        init(module, *args, **kwargs)
        note(module)

    return init_and_note


@_wrapping(
    "torch.nn.parallel.DistributedDataParallel._pre_forward", "self", needed_by="a gradient beside DDP"
)
def watch_data_parallel_forwards(prepare: Any, note: Callable[[Any], None]) -> Any:
    """Calls `note(module)` before each forward of a DDP module."""

    def note_and_prepare(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            note(module)
        return prepare(module, *args, **kwargs)

    return compiled.skip_frames(note_and_prepare)


@_wrapping("torch.nn.Module._apply", "self", needed_by="a module in a call with gradients")
def wrap_conversions(convert: Any, on_replaced: Callable[[torch.Tensor, torch.Tensor], None]) -> Any:
    """Calls `on_replaced(old, new)` for each parameter that `Module.to` and its like replace."""

    def convert_and_tell(module: Any, *args: Any, **kwargs: Any) -> Any:
        before = dict(module._parameters)
        result = convert(module, *args, **kwargs)
        for name, old in before.items():
            if (new := module._parameters[name]) is not old:
                on_replaced(old, new)
        return result

    return convert_and_tell


@_wrapping(
    "torch.nn.Module._load_from_state_dict", "self", "state_dict", "prefix", needed_by="a module in a script"
)
def watch_loading(load: Any, on_loaded: Callable[[torch.Tensor, torch.Tensor], None]) -> Any:
    """Calls `on_loaded(tensor, source)` for each parameter and buffer that `load_state_dict` overwrites."""

    def load_and_tell(self: Any, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        load(self, state_dict, prefix, *args, **kwargs)
        for name, tensor in (*self._parameters.items(), *self._buffers.items()):
            source = state_dict.get(prefix + name)
            if isinstance(source, torch.Tensor) and name not in self._non_persistent_buffers_set:
                on_loaded(tensor, source)

    return load_and_tell


@_wrapping("torch.nn.Module.__setattr__", "self", "name", "value", needed_by="a remote model")
def check_assignments(assign: Any, kind: type, check: Callable[[str, Any], None]) -> Any:
    """Calls `check(name, value)` before a `kind` becomes a module's attribute.

    torch has hooks only for the assignment of modules and tensors.
    """

    def check_and_assign(self: torch.nn.Module, name: str, value: Any) -> None:
        if isinstance(value, kind):
            check(name, value)
        assign(self, name, value)

    return check_and_assign


@_patch("torch.autograd.profiler._disable_profiler", needed_by="a call under torch.profiler")
def profiler_stop_wrapper(stop: Callable[..., Any]) -> Callable[[], None]:
    """Returns a function that makes the running profiler stop by `stop(disable)`."""
    disable = _find("torch.autograd.profiler._disable_profiler")
    install = functools.partial(setattr, torch.autograd.profiler, "_disable_profiler")

    def unwrap_and_disable() -> Any:
        install(disable)
        return disable()

    return functools.partial(install, functools.partial(stop, unwrap_and_disable))


@_patch("torch.autograd.Function.apply", needed_by="a split model")
def replace_function_inputs(kind: type, replace: Callable[[Any], Any]) -> None:
    """In grad mode, a custom Function gets `replace(each)` for its inputs of exactly that class."""
    _pass_apply_through_bases()
    original = vars(torch.autograd.Function)["apply"].__func__

    @functools.wraps(original)
    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if kind in map(type, args) and torch.is_grad_enabled():
            args = tuple(replace(each) if type(each) is kind else each for each in args)
        return original(cls, *args, **kwargs)

    torch.autograd.Function.apply = classmethod(apply)  # type: ignore[method-assign, assignment]


@_patch("torch.ops.aten._has_compatible_shallow_copy_type", needed_by="a split model")
def refuse_data_that_is_elsewhere() -> object:
    """`tensor.data = other` does not ask `other`, and would leave a tensor that crashes its process."""
    operator = torch.ops.aten._has_compatible_shallow_copy_type.default

    def kernel(tensor: torch.Tensor, other: torch.Tensor) -> bool:
        if hasattr(type(other), "lacks_data") and not hasattr(type(tensor), "lacks_data"):
            raise TypeError("`.data =` cannot take a tensor that is on a worker; give it tensor.clone()")
        with torch._C.DisableTorchFunction():
            return operator.decompose(tensor, other)

    library = torch.library.Library("aten", "IMPL")
    library.impl(operator, kernel, "PythonTLSSnapshot")  # Only subclasses and modes pass this key.
    return library
