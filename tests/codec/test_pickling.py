"""What travels only where code is allowed: subclasses, functions, classes and whole modules."""

import threading

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.hooks import RemovableHandle, unserializable_hook

from aiorpc import SerializationError, borrow
from tests.codec.support import assert_same, decode, encode, with_code
from tests.support import TOKEN, run_python


class Tagged(torch.Tensor):
    pass


class TaggedParameter(nn.Parameter):
    pass


class Opaque(torch.Tensor):
    """Like subclasses that allow only a few operations."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        raise NotImplementedError(function)


@pytest.mark.parametrize("make", [lambda x: x.as_subclass(Tagged), TaggedParameter])
@pytest.mark.parametrize("size", [4, 100_000])
def test_a_subclass_keeps_its_type_and_attributes(make, size):
    tensor = make(torch.rand(size, 2).t())
    tensor.tag = {"scale": torch.ones(1), "owner": tensor}
    arrived = with_code(tensor)
    assert_same(arrived, tensor)
    assert arrived.tag["owner"] is arrived and arrived.tag["scale"] == 1


@pytest.mark.parametrize("wrap", [lambda tensor: tensor, borrow])
def test_a_subclass_is_sent_without_its_own_operations(wrap):
    arrived = with_code(wrap(torch.arange(3.0).as_subclass(Opaque)))
    assert type(arrived) is Opaque
    arrived.__class__ = torch.Tensor
    assert arrived.tolist() == [0, 1, 2]


class Slotted(torch.Tensor):
    __slots__ = ("scale",)


class Selective(torch.Tensor):
    def __getstate__(self):
        return (self.scale,)

    def __setstate__(self, state):
        (self.scale,) = state


def test_a_subclass_may_have_slots_or_choose_its_own_state():
    slotted, selective = torch.ones(2).as_subclass(Slotted), torch.ones(2).as_subclass(Selective)
    slotted.scale, selective.scale, selective.lock = 2, 3, threading.Lock()
    arrived = with_code([slotted, selective])
    assert_same(arrived, [slotted, selective])
    assert [each.scale for each in arrived] == [2, 3]


def test_a_subclass_still_shares_memory_with_its_base():
    base = torch.zeros(4)
    base, tagged = with_code((base, base[2:].as_subclass(Tagged)))
    base += 1
    assert tagged.tolist() == [1, 1]


def test_a_subclass_needs_code():
    with pytest.raises(SerializationError, match="Tagged needs pickle"):
        encode(torch.ones(1).as_subclass(Tagged))


@pytest.mark.parametrize("wrap", [lambda tensor: tensor, borrow])
def test_a_subclass_that_wraps_other_tensors_travels_as_its_parts(wrap):
    arrived = with_code(wrap(TwoTensor(torch.ones(2), torch.zeros(2))))
    assert type(arrived) is TwoTensor
    assert (arrived.a.tolist(), arrived.b.tolist()) == ([1, 1], [0, 0])


def test_a_wrapper_that_would_lose_its_gradient_is_refused():
    with pytest.raises(SerializationError, match="detach"):
        encode(TwoTensor(torch.ones(2), torch.zeros(2)).requires_grad_(), allow_code=True)


def test_a_jagged_tensor_keeps_its_rows():
    rows = [torch.rand(2, 3), torch.rand(4, 3)]
    arrived = with_code(torch.nested.nested_tensor(rows, layout=torch.jagged))
    assert arrived.layout is torch.jagged
    assert_same(list((arrived * 1).unbind()), rows)


def test_a_closure_takes_a_snapshot_of_what_it_holds():
    offset = torch.ones(2)
    arrived = with_code(lambda x: x + offset)
    offset += 1
    assert arrived(1).tolist() == [2, 2]


def test_a_small_view_in_a_closure_does_not_drag_its_storage_along():
    view = torch.ones(1_000_000)[:2]
    assert encode(lambda: view, allow_code=True).size < 5000


def test_a_class_that_comes_home_is_left_as_it_was():
    class Local:
        made = 0

        def method(self):
            pass

    method = Local.method
    assert type(with_code(Local())) is Local
    assert Local.method is method


def test_functions_classes_and_errors_from_main_travel_both_ways(plain_workers):
    script = """
        import sys, torch, aiorpc

        FACTOR = 2

        class Net(torch.nn.Linear):
            def forward(self, x):
                return FACTOR * super().forward(x)

        class Refusal(Exception):
            pass

        def run(net, x):
            return net, net(x)

        def refuse():
            raise Refusal("no")

        net, x = Net(2, 2), torch.ones(2)
        with aiorpc.connect(sys.argv[1], token=sys.argv[2], allow_code=True) as client, torch.no_grad():
            for FACTOR in (2, 3):
                returned, y = client.call(run, net, x).wait()
                assert type(returned) is Net and torch.equal(y, FACTOR * (net.weight @ x + net.bias))
                assert torch.equal(returned(x), y)
            try:
                client.call(refuse).wait()
            except Refusal as error:
                print(error)
    """
    assert run_python(script, plain_workers[0].address, TOKEN) == "no\n"


# Modules.


def test_a_module_keeps_its_state_and_its_ties():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)).eval()
    model[2].weight = model[0].weight
    model[0].bias.requires_grad_(False)
    arrived, x = with_code(model), torch.rand(3, 4)
    assert arrived[2].weight is arrived[0].weight and not arrived.training
    assert_same(dict(arrived.state_dict(keep_vars=True)), dict(model.state_dict(keep_vars=True)))
    assert torch.equal(arrived(x), model(x))


def test_an_optimizer_still_steps_the_module_that_it_came_with():
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    arrived, optimizer = with_code((model, optimizer))
    arrived(torch.ones(2)).backward()
    optimizer.step()
    assert torch.equal(arrived.bias, model.bias - 1)


@pytest.mark.parametrize("handles_first", [False, True])
def test_a_modules_hooks_stay_home_if_they_are_marked(handles_first):
    lock, fired = threading.Lock(), []

    @unserializable_hook
    def hook(*args, **kwargs):
        with lock:
            fired.append(args)

    model = nn.Sequential(nn.Linear(2, 2))
    kinds = ["forward", "forward_pre", "full_backward", "full_backward_pre", "state_dict_pre"]
    kinds += ["state_dict_post", "load_state_dict_pre", "load_state_dict_post"]
    handles = [getattr(model[0], f"register_{kind}_hook")(hook) for kind in kinds]
    arrived = with_code([handles, model] if handles_first else [model, handles])[handles_first]
    arrived(torch.ones(2, requires_grad=True)).sum().backward()
    arrived.load_state_dict(arrived.state_dict())
    assert not fired
    model(torch.ones(2))
    assert len(fired) == 2


def test_a_hooks_options_stay_home_with_it(monkeypatch):
    model, seen = nn.Identity(), []
    handle = model.register_forward_hook(unserializable_hook(lambda *_: None), with_kwargs=True)
    arrived = with_code(model)
    monkeypatch.setattr(RemovableHandle, "next_id", handle.id)  # As in another process.
    arrived.register_forward_hook(lambda module, args, result: seen.append(result))
    arrived(5)
    assert seen == [5]


@pytest.mark.filterwarnings("ignore:.*is copied with it")
@pytest.mark.parametrize("handles_first", [False, True])
def test_a_modules_hooks_come_along_with_their_options_and_handles(handles_first):
    model, x = nn.Linear(2, 1), torch.full((2,), 3.0)
    handles = [
        model.register_forward_hook(lambda module, args, kwargs, result: 2 * result, with_kwargs=True),
        model.weight.register_hook(lambda grad: grad.clamp(max=1)),
        model.bias.register_post_accumulate_grad_hook(lambda bias: setattr(bias, "grad", -bias.grad)),
    ]
    sent = with_code([handles, model] if handles_first else [model, handles])
    arrived, handles = sent[::-1] if handles_first else sent
    arrived(x).backward()
    assert (arrived.weight.grad.tolist(), arrived.bias.grad.tolist()) == ([[1, 1]], [-2])
    for handle in handles:
        handle.remove()
    arrived.zero_grad()
    arrived(x).backward()
    assert (arrived.weight.grad.tolist(), arrived.bias.grad.tolist()) == ([[3, 3]], [1])


@pytest.mark.filterwarnings("ignore:.*is copied with it")
@pytest.mark.parametrize("owner", ["module", "parameter"])
def test_a_hook_that_cannot_be_pickled_raises_where_it_would_run(owner):
    model, lock = nn.Linear(2, 1), threading.Lock()
    register = model.register_forward_hook if owner == "module" else model.weight.register_hook
    register(lambda *_: lock.locked() or None)
    arrived = with_code(with_code(model))
    assert_same(dict(arrived.state_dict()), dict(model.state_dict()))
    with pytest.raises(RuntimeError, match=r"cannot pickle.*unserializable_hook"):
        arrived(torch.ones(2)).backward()


def pruned(layer):
    return prune.l1_unstructured(layer, "weight", 0.5)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("wrap", [nn.utils.weight_norm, nn.utils.spectral_norm, pruned])
def test_hooks_that_torch_builds_a_layer_from_come_along(wrap, monkeypatch):
    monkeypatch.setattr(RemovableHandle, "next_id", 0)
    layer, x = wrap(nn.Linear(3, 3)).eval(), torch.ones(3)
    encoded = encode(layer, allow_code=True)
    RemovableHandle.next_id = 0  # As in another process.
    arrived = decode(encoded, allow_code=True)
    arrived.register_forward_pre_hook(lambda *_: None)
    with torch.no_grad():
        for parameter in (*layer.parameters(), *arrived.parameters()):
            parameter += 1
        assert torch.equal(arrived(x), layer(x))


def test_a_lazy_module_takes_its_shape_where_it_arrives():
    layer = nn.LazyLinear(2)
    arrived = with_code(layer)
    assert arrived(torch.ones(5)).shape == (2,) and type(arrived) is nn.Linear
    assert layer.has_uninitialized_params()


def test_a_module_that_torch_will_not_pickle_says_what_to_send():
    with pytest.raises(SerializationError, match="state_dict"):
        encode(nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)), allow_code=True)


def test_an_instances_own_getstate_is_used_after_others_of_its_class():
    first, second = OnlyAttributes(), OnlyAttributes()
    second.secret, second.__getstate__ = 1, dict
    assert [vars(each) for each in with_code([first, second])] == [{}, {}]


class OnlyAttributes:
    pass
