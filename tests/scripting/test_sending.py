"""Which code can be sent, and what is said of the rest."""

import logging
import sys
import threading
import traceback

import pytest
import torch

import aiorpc
from aiorpc import codec
from tests.scripting.conftest import Notebook
from tests.support import TOKEN

SENDABLE = {
    "backends": "def f(x): return torch.backends.cudnn.benchmark, torch.backends.mkldnn.enabled",
    "backend in a global": "from torch.backends import cudnn\ndef f(x): return cudnn.deterministic",
    "config": "import torch._dynamo.config as config\ndef f(x): return config.verbose",
    "operators": "aten = torch.ops.aten\ndef f(x): return aten.add(torch.ones(()), x).item()",
    "submodule": "import xml.dom.minidom\ndef f(x): return xml.dom.minidom.__name__",
    "compiled": """
        @torch.compile(backend="eager", fullgraph=True)
        def g(x): return x + torch.compiler.is_compiling()
        def f(x): return g(torch.tensor(x)).item()
    """,
    "compiled module": """
        model = torch.compile(torch.nn.Softplus(), backend="eager")
        def f(x): return model(torch.ones(())).item()
    """,
    "never compiled": "@torch.compiler.disable\ndef f(x): return x",
    "singledispatch": """
        @functools.singledispatch
        def f(x): return "other"
        @f.register
        def _(x: int): return f(str(x)), "int"
    """,
    "singledispatchmethod": """
        class C:
            @functools.singledispatchmethod
            def f(self, x): return "other"
            @f.register
            def _(self, x: int): return "int"
        def f(x): return C().f(x), C().f("")
    """,
    "lru_cache": """
        @functools.lru_cache(7, typed=True)
        def f(x): return x and f(x - 1) or f.cache_parameters()
    """,
    "local cache": """
        def make():
            @functools.cache
            def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
            return fib
        f = make()
    """,
    "generic abstract class": """
        import abc, typing
        class Base(abc.ABC, typing.Generic[typing.TypeVar("T")]):
            @abc.abstractmethod
            def f(self): ...
        Base.register(int)
        def f(x: typing.Optional[Base]): return isinstance(x, Base)
    """,
}


@pytest.mark.parametrize("source", SENDABLE.values(), ids=SENDABLE)
async def test_ordinary_functions_can_be_sent(run, worker, source):
    f = run(source).f
    assert await worker.call(f, 5) == await worker.call(f, 5) == f(5)
    options = codec.Options(allow_code=True)  # As a result travels.
    encoded = codec.encode(f, options)
    assert codec.Decoder(encoded.payload, encoded.buffers, options).value(())(5) == f(5)


async def test_a_function_of_random_draws_from_the_workers_generator(run, workers):
    run("from random import random\nfrom numpy.random import rand\ndef f(): return random(), rand()")
    first, second = await workers[0].call(run.f), await workers[1].call(run.f)
    assert len({*first, *second}) == 4


UNSENDABLE = {
    "def f(): return lock": "fn -> f's global lock",
    "f = (lambda held: lambda: held)({'a': [lock]})": "fn -> <lambda>'s captured variable held['a'][0]",
    "def f(a, b=lock): pass": "fn -> f's default b",
    "def f(): return f, g\ndef g(): return f, lock": "fn -> f's global g -> g's global lock",
    "class C:\n def m(self): return lock\nf = C().m": "fn.__func__ -> m's global lock",
    "class C: guard = lock\ndef f(): C": "fn -> f's global C.guard",
    "class C: pass\nc = C(); c.guard = lock\ndef f(): c": "fn -> f's global c.guard",
    "f = functools.partial(functools.cache(lambda: lock))": "fn.func.__wrapped__ -> <lambda>'s global lock",
}


@pytest.mark.parametrize(("source", "path"), UNSENDABLE.items())
async def test_what_cannot_be_sent_is_named_by_its_path(run, worker, source, path):
    run.lock = threading.Lock()
    with pytest.raises(aiorpc.SerializationError) as caught:
        await worker.call(run(source).f)
    assert str(caught.value) == f"cannot send {path}: cannot pickle '_thread.lock' object"


async def test_code_of_another_python_is_refused_before_it_is_loaded(run, worker, monkeypatch):
    ours = "{}.{}".format(*sys.version_info)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "version_info", (3, 99, 0))
        call = worker.call(run("def f(): pass").f)
    with pytest.raises(
        aiorpc.SerializationError, match=f"by Python 3.99, and its receiver runs Python {ours}"
    ):
        await call
    assert await worker.call(abs, -1) == 1


async def remote_traceback(call):
    with pytest.raises(ZeroDivisionError) as caught:
        await call
    return caught.value.__cause__.remote_traceback


async def test_a_traceback_has_the_lines_of_each_version_of_a_cell(worker):
    source = "def f():\n    def inner():\n        return {} / 0\n    return inner()"
    functions = [Notebook()(source.format(1), "<same name>").f]
    assert "return 1 / 0" in await remote_traceback(worker.call(functions[0]))
    functions.append(Notebook()(source.format(2), "<same name>").f)
    assert "return 2 / 0" in await remote_traceback(worker.call(functions[1]))
    assert "return 1 / 0" in await remote_traceback(worker.call(functions[0]))


async def test_a_function_can_read_its_own_source_on_the_worker(run, worker):
    run("import inspect\n\n@functools.cache\ndef f():\n    return inspect.getsource(f)")
    assert await worker.call(run.f) == run.f()


async def test_a_traceback_names_a_file_that_the_worker_has_as_it_is(worker):
    line = traceback.extract_stack()[-1].lineno + 1
    text = await remote_traceback(worker.call(lambda: 1 / 0))
    assert f'File "{__file__}", line {line}' in text


def test_compiling_around_a_call_is_quiet_and_right(plain_workers, recwarn, caplog):
    worker, scale = plain_workers[0], 3

    def step(x):
        ref = worker.remote(lambda y: y * scale, x + 1)
        return (
            worker.call(torch.sin, x * 2).wait().sum() + ref.call("sum").wait() + ref.to_here().wait().sum()
        )

    compiled = torch.compile(step, backend="aot_eager")
    for _ in range(10):
        x = torch.zeros(2, requires_grad=True)
        compiled(x).backward()
        assert x.grad.tolist() == [8, 8]
    assert not [
        each for each in recwarn if each.category is UserWarning and "not a leaf" not in str(each.message)
    ]
    assert not [each for each in caplog.records if each.levelno >= logging.WARNING]


async def test_a_worker_keeps_only_so_many_objects_for_a_script(run, worker, monkeypatch):
    async with aiorpc.connect(worker.address, token=TOKEN, allow_code=True) as client:
        monkeypatch.setattr("aiorpc.scripting.bundles._MAX_KEPT", 50)
        run("many = [lambda n=n: n for n in range(60)]\ndef f(): return len(many)\ndef g(): return 1")
        with pytest.raises(aiorpc.LimitExceeded, match="over 50 objects"):
            await client.call(run.f)
        assert await client.call(run.g) == 1
