"""Imports point one way, as docs/architecture.md describes."""

import ast

from tests.support import ROOT

PACKAGE = ROOT / "aiorpc"
LAYERS = [
    "errors limits containers leases fair_queue heaps addresses tls v1 "
    "_torch _torch_distributed _torch_patches",
    "loops executor modes",
    "listeners",
    "future",
    "jobs gathering opening",
    "codec",
    "transport refs autograd profiler",
    "runtime",
    "batching",
    "service",
    "rref",
    "client",
    "gateway",
    "server",
    "loading metrics",
    "cluster nn",
    "optim",
    "__init__",
    "compat cli",
    "__main__",
]
HEIGHT = {name: height for height, layer in enumerate(LAYERS) for name in layer.split()}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_a_module_imports_only_from_layers_below_it():
    upward = []
    for path in PACKAGE.rglob("*.py"):
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for name in imports_of(path):
            package, _, rest = name.partition(".")
            other = rest.partition(".")[0]
            if (
                package == "aiorpc"
                and other
                and other != own
                and HEIGHT.get(other, HEIGHT["__init__"]) >= HEIGHT[own]
            ):
                upward.append(f"{path.relative_to(ROOT)}: {name}")
    assert upward == []


def test_nothing_depends_on_torch_rpc():
    retiring = ("torch.distributed.rpc", "torch.distributed.autograd")
    assert [
        path for path in PACKAGE.rglob("*.py") for name in imports_of(path) if name.startswith(retiring)
    ] == []
