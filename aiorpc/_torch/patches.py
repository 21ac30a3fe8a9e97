"""Where aiorpc steps into torch for the whole process, because gradients would be wrong otherwise.

Each patch is made when it is first needed, and leaves the results of a program without calls as they were.
"""

from __future__ import annotations

import functools
import gc
import threading
import traceback
from collections.abc import Callable, Generator, Iterator, MutableSet
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.utils.checkpoint
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from aiorpc._torch import keep_alive

_lock = threading.Lock()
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


def _once(patch: Callable[[Any], object]) -> Callable[[Any], None]:
    @functools.wraps(patch)
    def make(ours: Any) -> None:
        if patch not in _made:
            with _lock:
                if patch not in _made:
                    _made[patch] = patch(ours)

    return make


@_once
def wrap_checkpoints(forward: Callable[[Any], AbstractContextManager[Callable[[Any], Any]]]) -> None:
    """Takes over the random state of `torch.utils.checkpoint`.

    `forward(args)` surrounds the first run, and gives a decorator for the function that is run again.
    """
    module: Any = torch.utils.checkpoint
    name = "_checkpoint_without_reentrant_generator"
    has_named_settings = hasattr(module, f"{name}_impl")  # A newer torch, in which the other only calls this.
    name += "_impl" * has_named_settings
    reentrant, stepwise = module.CheckpointFunction.forward, getattr(module, name)

    @functools.wraps(reentrant)
    def run_reentrant(ctx: Any, function: Any, preserve_rng_state: bool, *args: Any) -> Any:
        if not preserve_rng_state or _is_compiling():
            return reentrant(ctx, function, preserve_rng_state, *args)
        with forward(args) as for_recomputing:
            outputs = reentrant(ctx, function, False, *args)
        ctx.run_function = for_recomputing(function)
        keep_alive(ctx, for_recomputing)
        return outputs

    def steps(start: Callable[[Any, bool], Any], fn: Any, preserves: bool, arguments: Any) -> Generator[Any]:
        if not preserves or not torch.is_grad_enabled() or _is_compiling():
            yield from start(fn, preserves)
            return
        with forward(arguments) as for_recomputing:
            yield from start(for_recomputing(fn), False)

    def by_position(fn: Any, preserve_rng_state: bool = True, *args: Any, **kwargs: Any) -> Generator[Any]:
        def start(fn: Any, preserves: bool) -> Any:
            return stepwise(fn, preserves, *args, **kwargs)

        return steps(start, fn, preserve_rng_state, (args, kwargs))

    def by_name(fn: Any, *arguments: Any, preserve_rng_state: bool = True, **settings: Any) -> Generator[Any]:
        def start(fn: Any, preserves: bool) -> Any:
            return stepwise(fn, *arguments, preserve_rng_state=preserves, **settings)

        return steps(start, fn, preserve_rng_state, arguments)

    module.CheckpointFunction.forward = staticmethod(run_reentrant)
    setattr(module, name, functools.update_wrapper(by_name if has_named_settings else by_position, stepwise))


@_once
def wrap_recomputations(wrap: Callable[[Any], Any]) -> None:
    """As a checkpoint's forward begins, `wrap(function)` gives the function that is to be run again."""
    module: Any = torch.utils.checkpoint
    reentrant, start_frame = module.CheckpointFunction.forward, module._CheckpointFrame.__init__

    @functools.wraps(reentrant)
    def run_reentrant(ctx: Any, function: Any, *args: Any) -> Any:
        again = wrap(lambda run, *args: run(*args))
        outputs = reentrant(ctx, function, *args)
        ctx.run_function = functools.partial(again, ctx.run_function)
        keep_alive(ctx, again)
        return outputs

    def start(frame: Any, recompute: Any, *args: Any, **kwargs: Any) -> None:
        start_frame(frame, recompute if _is_compiling() else wrap(recompute), *args, **kwargs)

    module.CheckpointFunction.forward = staticmethod(run_reentrant)
    module._CheckpointFrame.__init__ = start


def is_in_unwrapped_checkpoint() -> bool:
    module = torch.utils.checkpoint
    return not hasattr(module.CheckpointFunction.forward, "__wrapped__") and any(
        frame.f_globals is vars(module) for frame, _ in traceback.walk_stack(None)
    )


@_once
def wrap_random_operators(draw: Callable[[Callable[[], Any], object, torch.Tensor], Any]) -> object:
    """On every thread, such an operator becomes `draw(run, operator, a tensor on its device)`."""
    keys = torch._C.DispatchKey
    below = torch._C._dispatch_keyset_full_after(keys.BackendSelect)

    @torch._disable_dynamo
    def kernel(operator: Any, keyset: Any, /, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(operator.redispatch, keyset & below, *args, **kwargs)
        if keyset.has(keys.Meta) or _is_compiling():
            return run()
        tensor = next(each for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor))
        return draw(run, operator, tensor)

    library = torch.library.Library("aten", "IMPL")
    for operator in _random_operators():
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
    """On this thread. The compiler draws numbers of its own, and only in a function's first run."""
    return torch._guards.CompileContext.try_get() is not None or (
        torch._guards.TracingContext.try_get() is not None
    )


@_once
def wrap_backward_passes(run: Callable[..., Any]) -> None:
    """`torch.autograd.backward` and `grad` call `run(engine, ...)` in place of `engine(...)`."""
    module: Any = torch.autograd
    module._engine_run_backward = functools.partial(run, module._engine_run_backward)


@_once
def watch_steps(check: Callable[..., None]) -> None:
    """Every optimizer's `step` begins and ends with `check(optimizer, args, kwargs)`."""
    register_optimizer_step_pre_hook(check)
    register_optimizer_step_post_hook(check)


@_once
def watch_zero_grad(before: Callable[..., None]) -> None:
    """`Module.zero_grad` begins by calling `before` with its arguments."""
    module_class: Any = torch.nn.Module
    zero_grad = module_class.zero_grad

    @functools.wraps(zero_grad)
    def tell_and_zero(*args: Any, **kwargs: Any) -> None:
        if not torch.compiler.is_compiling():
            before(*args, **kwargs)
        zero_grad(*args, **kwargs)

    module_class.zero_grad = tell_and_zero


@_once
def watch_clipping(before: Callable[[list[torch.Tensor]], None]) -> None:
    """`clip_grad_norm_`, however it has been imported, calls `before(parameters)` before it scales."""
    module: Any = torch.nn.utils.clip_grad
    scale = module._clip_grads_with_norm_

    def tell_and_scale(parameters: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            before(parameters)
        return scale(parameters, *args, **kwargs)

    module._clip_grads_with_norm_ = tell_and_scale


@_once
def wrap_conversions(on_replaced: Callable[[torch.Tensor, torch.Tensor], None]) -> None:
    """Tells of each parameter that `Module.to` and its like replace."""
    module_class: Any = torch.nn.Module
    convert = module_class._apply

    @functools.wraps(convert)
    def convert_and_tell(module: Any, *args: Any, **kwargs: Any) -> Any:
        before = dict(module._parameters)
        result = convert(module, *args, **kwargs)
        for name, old in before.items():
            if (new := module._parameters[name]) is not old:
                on_replaced(old, new)
        return result

    module_class._apply = convert_and_tell


@_once
def find_data_parallel(found: MutableSet[Any]) -> None:
    """Adds every `DistributedDataParallel` to `found`: those that exist, and later ones as they are made."""
    kinds: list[type] = [torch.nn.parallel.DistributedDataParallel]
    for kind in kinds:
        kinds += kind.__subclasses__()

    def note(candidate: object, *_: object) -> None:
        if issubclass(type(candidate), kinds[0]):
            found.add(candidate)

    torch.nn.modules.module.register_module_module_registration_hook(note)
    gc.unfreeze()  # The collector does not search frozen objects.
    for referrer in gc.get_referrers(*kinds):
        note(referrer)
