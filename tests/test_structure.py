"""The rules of docs/architecture.md, checked on the source."""

import ast
import graphlib

import pytest

from tests.support import ROOT

LAYERS = [
    "utils",
    "errors limits v1 lazy",
    "trees",
    "config _torch",
    "concurrency",
    "codec",
    "protocol",
    "transport",
    "runtime",
    "rref serving scripting",
    "client",
    "gateway lowlevel",
    "server order",
    "autograd profiler metrics telemetry",
    "cluster debugging nn",
    "optim",
    "__init__",
    "compat cli",
    "__main__",
]
HEIGHT = {name: height for height, layer in enumerate(LAYERS) for name in layer.split()}
# Its name for the package is for type checkers. At run time it imports on first use.
LAZY = ("aiorpc.lazy", "aiorpc._torch")
# Python gives these an underscore, but documents them.
DOCUMENTED = {
    "_current_frames",
    "_replace",
    "_exit",
    "_run_exitfuncs",
    "_get_running_loop",
    "_set_running_loop",
}
# torch RPC has these, so compat exports them.
EXPORTED = {"_get_current_rpc_agent", "_is_current_rpc_agent_set", "_set_rpc_timeout"}

MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text()
    )
    for path in (ROOT / "aiorpc").rglob("*.py")
    if "_pb2" not in path.name
}


def names_imported_by(tree):
    """Inside functions and under TYPE_CHECKING too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def imports(modules):
    """For each module, those of the package that it imports."""
    return {
        module: {
            found
            for name in names_imported_by(tree)
            if (found := name if name in modules else name.rpartition(".")[0]) in modules
            and (module, found) != LAZY
        }
        for module, tree in modules.items()
    }


def package_of(module):
    return f"{module}.__init__".split(".")[1]


def upward_imports(modules):
    return [
        (module, other)
        for module, others in imports(modules).items()
        for other in others
        if package_of(other) != package_of(module) and HEIGHT[package_of(other)] >= HEIGHT[package_of(module)]
    ]


def circle(modules):
    try:
        graphlib.TopologicalSorter(imports(modules)).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return []


def foreign_underscores(modules):
    """A module owns the names that it defines, or sets on `self`. `_torch` exists to use torch's."""
    found = []
    for module, tree in modules.items():
        own, used = set(), []
        for node in ast.walk(tree):
            match node:
                case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
                    own.add(name)
                case (
                    ast.Name(id=name, ctx=ast.Store())
                    | ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store())
                ):
                    own.add(name)
                case ast.Attribute(attr=name) if package_of(module) != "_torch":
                    used.append(name)
                case ast.ImportFrom(module=source) if source.startswith("aiorpc"):
                    found += [
                        (module, each.name)
                        for each in node.names
                        if each.name[0] == "_" and f"{source}.{each.name}" not in modules
                    ]
        found += [
            (module, name)
            for name in set(used) - own - DOCUMENTED
            if name[0] == "_" and not name.endswith("__")
        ]
    return [(module, name) for module, name in found if name not in EXPORTED]


@pytest.mark.parametrize("rule", [upward_imports, circle, foreign_underscores])
def test_the_source_keeps_the_rule(rule):
    assert rule(MODULES) == []


@pytest.mark.parametrize(
    ("rule", "module", "source"),
    [
        (upward_imports, "aiorpc.runtime.outgoing", "from aiorpc.autograd import passes"),
        (upward_imports, "aiorpc.server", "def f():\n import aiorpc.profiler.spans"),
        (circle, "aiorpc.runtime.hooks", "if TYPE_CHECKING:\n from aiorpc.runtime.outgoing import Call"),
        (foreign_underscores, "aiorpc.rref", "future._outcome"),
        (foreign_underscores, "aiorpc.rref", "from aiorpc.concurrency.future import _PENDING"),
    ],
)
def test_a_breach_is_caught(rule, module, source):
    assert rule(MODULES | {module: ast.parse(source)})


def test_the_upper_layers_reach_the_runtime_only_through_lowlevel():
    inner = {"runtime", "transport", "protocol"}
    upper = {
        module: others
        for module, others in imports(MODULES).items()
        if package_of(module) in ("nn", "optim", "compat", "cli")
    }
    assert [
        (module, other) for module, others in upper.items() for other in others if package_of(other) in inner
    ] == []


def inside_autograd(modules):
    return [
        (module, other)
        for module, others in imports(modules).items()
        for other in others
        if package_of(module) in ("nn", "optim") and other.startswith("aiorpc.autograd.")
    ]


def test_nn_and_optim_use_only_the_interface_of_autograd():
    assert inside_autograd(MODULES) == []
    assert inside_autograd(MODULES | {"aiorpc.optim.shard": ast.parse("from aiorpc.autograd import leaves")})


def test_the_protocol_has_no_io_and_no_clock():
    used = {
        name
        for module, tree in MODULES.items()
        if package_of(module) == "protocol"
        for name in names_imported_by(tree)
    }
    assert [
        name for name in used if name.startswith(("socket", "time", "grpc", "aiorpc.concurrency.loops"))
    ] == []


def test_nothing_depends_on_torch_rpc():
    retiring = ("torch.distributed.rpc", "torch.distributed.autograd")
    assert [
        module
        for module, tree in MODULES.items()
        for name in names_imported_by(tree)
        if name.startswith(retiring)
    ] == []
