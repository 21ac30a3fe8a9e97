"""Runs an optimizer's `step` without the profiler range that torch opens even if no profiler is on.

That range takes longer than the whole step of a small layer.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch.autograd import profiler
from torch.optim.optimizer import Optimizer, _global_optimizer_post_hooks, _global_optimizer_pre_hooks

F = TypeVar("F", bound=Callable[..., Any])

_WRAPPER_CODE = Optimizer.profile_hook_step(print).__code__


def step(optimizer: Any) -> None:
    """The same as `optimizer.step()`."""
    method = optimizer.step
    if getattr(method, "__code__", None) is _WRAPPER_CODE and hasattr(method, "__func__"):
        _run(method.__func__, method.__self__)
    else:
        method()


def with_step_hooks(method: F) -> F:
    """Decorates the `step` of an optimizer class, in place of the wrapper that torch would give it."""
    wrapped = Optimizer.profile_hook_step(method)

    @functools.wraps(method)
    def run(*args: Any, **kwargs: Any) -> Any:
        return _run(wrapped, *args, **kwargs)

    vars(run)["hooked"] = True
    return cast(F, run)


def _run(wrapped: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Leaves it to torch's wrapper if there is a profiler, or any hook but aiorpc's own checks."""
    checks = list(_global_optimizer_pre_hooks.values())
    is_observed = (
        profiler._is_profiler_enabled
        or optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_post_hooks
    )
    for check in checks:
        is_observed = is_observed or not str(getattr(check, "__module__", "")).startswith("aiorpc.")
    if is_observed:
        return wrapped(optimizer, *args, **kwargs)
    args = (optimizer, *args)
    for check in checks:
        args, kwargs = check(optimizer, args, kwargs) or (args, kwargs)
    return wrapped.__wrapped__(*args, **kwargs)


def has_state_dict_hook(optimizer: Any, hook: Any) -> bool:
    return hook in optimizer._optimizer_state_dict_post_hooks.values()
