"""Pins the public API. After adding to it, write the record again with `python -m tests.test_api`."""

import dataclasses
import importlib
import inspect
import re
from pathlib import Path

from tests.support import ROOT

RECORD = Path(__file__).with_name("api.txt")
NATIVE = ["aiorpc", "aiorpc.autograd", "aiorpc.nn", "aiorpc.optim", "aiorpc.profiler", "aiorpc.metrics"]
NATIVE += ["aiorpc.telemetry"]
COMPAT = [f"aiorpc.compat.{name}" for name in ("rpc", "autograd", "optim", "nn")]

# Users get these from a function, and never construct them.
MADE_FOR_YOU = {"Client", "Server", "Stream", "Workers", "Group", "Pool", "Metrics", "Current", "Opening"}
MADE_FOR_YOU |= {"DataParallel", "DistributedOptimizer", "Event", "Operator", "Results"}
UNEXPORTED = {"aiorpc.runtime.scope": "Current", "aiorpc.concurrency.opening": "Opening"}
UNEXPORTED |= {"aiorpc.cluster.mapping": "Results"}


def signature(function):
    """Names, kinds and defaults: what a caller depends on. Annotations print differently in each Python."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self" and not parameter.name.startswith("_")
    ]
    return re.sub(r"<[^>]*>+", "...", str(inspect.Signature(parameters)))


def describe(name, thing):
    if not inspect.isclass(thing):
        yield name + (signature(thing) if inspect.isroutine(thing) else "")
        return
    own = [base for base in thing.__mro__ if base.__module__.startswith("aiorpc")]
    constructs = any("__init__" in vars(base) for base in own) and thing.__name__ not in MADE_FOR_YOU
    yield name + (signature(thing.__init__) if constructs else "")
    if issubclass(thing, Exception):
        yield from (f"{name} is a {base.__name__}" for base in thing.__bases__)
    fields = {field.name for field in dataclasses.fields(thing)} if dataclasses.is_dataclass(thing) else set()
    for member in fields | {member for base in own for member in vars(base)}:
        if not member.startswith("_") or member in ("__call__", "__getitem__"):
            value = getattr(thing, member, None)
            is_method = inspect.isfunction(value) or inspect.ismethod(value)
            yield f"{name}.{member}{signature(value) if is_method else ''}"


def public_api(modules):
    for module in map(importlib.import_module, modules):
        for name in module.__all__:
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))


def everything():
    lines = set(public_api(NATIVE + COMPAT))
    for module, name in UNEXPORTED.items():
        lines.update(describe(name, getattr(importlib.import_module(module), name)))
    return sorted(lines)


def test_the_public_api_is_as_recorded():
    assert everything() == RECORD.read_text().splitlines()


def test_the_reference_mentions_every_native_name():
    words = set(re.findall(r"\w+", (ROOT / "docs" / "api.md").read_text()))
    exported = {name for module in NATIVE for name in importlib.import_module(module).__all__}
    assert exported - words == set()


if __name__ == "__main__":
    RECORD.write_text("\n".join(everything()) + "\n")
