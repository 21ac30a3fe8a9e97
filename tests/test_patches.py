"""aiorpc's patches of torch: the manual lists them, and one that does not fit stops only its own feature."""

import ast
import re
import threading

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import aiorpc
from aiorpc._torch import generators, patches
from tests.support import PATIENCE, ROOT, run_python

# Runs `change(owner, name)` on every private name that is patched, or that a patch is made with.
_WITH_ANOTHER_TORCH = """
import inspect, pkgutil, pytest, torch, torch._dynamo, torch.utils.checkpoint, aiorpc

def rename_parameters(owner, name):
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: original(*args, **kwargs))
    getattr(owner, name).__signature__ = inspect.signature(lambda *others: None)

for path in {paths}:
    owner, _, name = path.rpartition(".")
    {change}(pkgutil.resolve_name(owner), name)

service, x = aiorpc.Service(), torch.ones(2, requires_grad=True)
service.expose(torch.neg, name="neg", grad=True)
service.expose(
    lambda x: torch.utils.checkpoint.checkpoint(torch.sin, x, use_reentrant=False), name="saving", grad=True
)
with aiorpc.serve(service) as server, aiorpc.connect(server.address) as client:
    assert client.call("neg", torch.ones(1)).wait().item() == -1
    for _ in range(2):
        for use in {uses}:
            with pytest.raises(aiorpc.RpcError, match="does not fit torch") as raised:
                eval(use)
            print(type(raised.value).__name__)
    assert client.call("neg", torch.ones(1)).wait().item() == -1
"""

_PRIVATE = [name for name in patches.TARGETS if "._" in name and not re.search(r"__$|\.ops\.", name)]
_OLD_STEPWISE = "torch.utils.checkpoint._checkpoint_without_reentrant_generator"
_STEPWISE = f"torch.utils.checkpoint.{patches._stepwise_checkpoint()}"
_CALL_IN_CHECKPOINT = (
    "torch.utils.checkpoint.checkpoint(lambda x: client.call('neg', x).wait(), x, use_reentrant=True)"
)
_CONTEXT = "aiorpc.autograd.context().__enter__()"


def run_with(change, paths, uses):
    return run_python(_WITH_ANOTHER_TORCH.format(change=change, paths=paths, uses=uses)).split()


@pytest.mark.parametrize("change", ["delattr", "rename_parameters"])
def test_plain_calls_work_where_no_patch_fits(change):
    paths = [*_PRIVATE, *{_OLD_STEPWISE, _STEPWISE}, "torch._C._dynamo.eval_frame._FrameExecStrategy"]
    paths = paths if torch.__version__ >= "2.7" else paths[:-1]
    errors = run_with(change, paths, [_CALL_IN_CHECKPOINT, _CONTEXT, "client.call('neg', x).wait()"])
    assert errors[:2] == errors[3:5] == ["UnsupportedTorch"] * 2


def test_training_works_without_the_patch_of_checkpoints_unless_it_has_one():
    trains = "aiorpc.backward(client.call('neg', x).wait().sum()).wait()"
    uses = [f"{trains}, {trains.replace('neg', 'saving')}"]
    assert len(run_with("rename_parameters", [_STEPWISE], uses)) == 2


def test_a_checkpoint_raises_if_random_operators_cannot_be_patched():
    paths = ["torch._C._dispatch_get_all_op_names"]
    assert run_with("delattr", paths, [_CALL_IN_CHECKPOINT]) == ["UnsupportedTorch"] * 2


def test_a_checkpoint_that_began_before_the_first_connection_refuses_only_its_own_calls():
    script = """
        import pytest, torch, aiorpc
        from torch.utils.checkpoint import checkpoint

        def connect_and_call(x):
            global server, client
            (service := aiorpc.Service()).expose(torch.neg, name="neg", grad=True)
            client = aiorpc.connect((server := aiorpc.serve(service).wait()).address).wait()
            with pytest.raises(aiorpc.RpcError, match="began before aiorpc's first connection"):
                client.call("neg", x).wait()
            return x.sin()

        checkpoint(connect_and_call, x := torch.ones(1, requires_grad=True), use_reentrant=False)
        checkpoint(lambda x: client.call("neg", x).wait(), x, use_reentrant=False).backward()
        print(x.grad.item())
        client.close().wait(), server.close().wait()
    """
    assert float(run_python(script)) == -1


def test_the_manual_lists_every_patch():
    manual = (ROOT / "docs/guarantees.md").read_text()
    rows = manual.partition("| From the first |")[2].partition("\n\n")[0].splitlines()[2:]
    listed = {name for row in rows for name in re.findall(r"`(torch\.[\w.]+)`", row.split("|")[2])}
    assert listed == set(patches.TARGETS)


def test_torch_is_changed_only_by_listed_patches():
    """The manual has these too. The first two last only for a while, and the third is a counter."""
    known = {"torch.Tensor", "torch.futures.wait_all", "torch.utils.hooks.RemovableHandle.next_id"}
    changed, scans = set(), []
    for path in (ROOT / "aiorpc").rglob("*.py"):
        text = path.read_text()
        scans += re.findall(r"gc\.(?:get_objects|get_referrers|unfreeze)", text)
        if path.name != "patches.py":
            changed.update(
                re.findall(r"setattr[(,] ?(torch[\w.]*),|register_(?:optimizer|module)_\w+_hook", text)
            )
            stores = (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Attribute))
            changed.update(ast.unparse(node) for node in stores if isinstance(node.ctx, ast.Store))
    assert {name for name in changed if not name or name.startswith(("torch.", "nn."))} == known
    assert not scans


def test_a_random_operator_takes_no_lock_outside_a_checkpoint():
    with aiorpc.serve(aiorpc.Service()):
        checkpoint(torch.rand_like, torch.ones(1), use_reentrant=False)
    assert not generators.gate.users
    with generators.lock:
        (thread := threading.Thread(target=torch.rand, args=(4,))).start()
        thread.join(PATIENCE)
        assert not thread.is_alive()


def test_a_checkpoint_gets_its_own_numbers_while_a_handler_never_stops_drawing():
    stop, service = threading.Event(), aiorpc.Service()

    def draw():
        while not stop.is_set():
            torch.rand(1 << 14)

    service.expose(draw, name="draw")
    with aiorpc.serve(service) as server, aiorpc.connect(server.address) as client:
        drawing = client.call("draw")
        try:
            for _ in range(100):
                x = torch.ones(64, requires_grad=True)
                (y := checkpoint(torch.dropout, x, 0.5, True, use_reentrant=False)).sum().backward()
                assert torch.equal(x.grad, y)
        finally:
            stop.set()
            drawing.wait()
