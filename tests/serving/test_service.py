import functools

import pytest
import torch

import aiorpc
from tests.support import TOKEN


class Base:
    def inherited(self):
        return "inherited"


class Account(Base):
    """Holds a balance."""

    class Inner:
        pass

    def __init__(self, balance=0):
        self.balance = balance
        self.callback = print

    def add(self, amount: int) -> int:
        """Returns the new balance."""
        self.balance += amount
        return self.balance

    def history(self):
        return [self.balance]

    def entries(self):
        yield self.balance

    @staticmethod
    def currency():
        return "EUR"

    @classmethod
    def kind(cls):
        return cls.__name__

    @property
    def secret(self):
        raise AssertionError("a property was read")

    def _reset(self):
        self.balance = 0


class Savings(Account):
    pass


class Bomb:
    exploded = False

    def __reduce__(self):
        return setattr, (Bomb, "exploded", True)


HIDDEN = [
    "_reset",
    "inherited",
    "secret",
    "callback",
    "Inner",
    "__init__",
    "__class__",
    "add.__call__",
    "absent",
]


@pytest.fixture
def service():
    service = aiorpc.Service()
    service.expose(Account)
    service.expose(Account(100), name="shared")
    service.expose(Account(), name="narrow", methods=["history", "inherited"])
    service.expose(torch.nn.Linear(2, 1), name="model")
    service.expose(lambda value: value, name="echo")
    service.expose(lambda: Savings(), name="savings")
    return service


@pytest.fixture
async def client(service):
    async with aiorpc.serve(service) as server, aiorpc.connect(server.address) as client:
        yield client


async def test_each_client_makes_its_own_instances_and_all_share_an_object(client):
    async with aiorpc.connect(client.address) as other:
        assert await client.remote("Account", 1).call("add", 1) == 2
        assert await other.remote("Account", balance=5).call("add", 1) == 6
        assert await client.call("shared.add", 1) == 101
        assert await other.ref("shared").call("add", 1) == 102


async def test_static_and_class_methods_and_generators_are_public_methods(client):
    account = client.remote("Account")
    assert (await account.call("currency"), await account.call("kind")) == ("EUR", "Account")
    assert [entry async for entry in client.stream("shared.entries")] == [100]


@pytest.mark.parametrize("name", HIDDEN)
async def test_only_the_public_methods_of_the_class_itself_run(client, name):
    account = client.remote("Account")
    for attempt in (
        account.call(name),
        account.remote(name).to_here(),
        anext(account.stream(name)),
        client.ref("shared").call(name),
        client.call(f"shared.{name}"),
    ):
        with pytest.raises(aiorpc.NotFound):
            await attempt


async def test_methods_replaces_the_default_even_if_the_class_is_exposed(client):
    assert await client.call("narrow.inherited") == "inherited"
    echoed = client.remote("echo", client.ref("narrow").by_value())
    for attempt in (client.call("narrow.add", 1), client.ref("narrow").call("add", 1), echoed.call("add", 1)):
        with pytest.raises(aiorpc.NotFound, match="history, inherited"):
            await attempt


async def test_a_module_is_callable_but_keeps_torchs_methods_to_itself(client):
    assert (await client.call("model", torch.ones(2))).shape == (1,)
    for name in ("state_dict", "load_state_dict", "train", "to", "register_forward_hook"):
        with pytest.raises(aiorpc.NotFound):
            await client.call(f"model.{name}")
    with pytest.raises(aiorpc.Unauthorized, match="cannot be fetched"):
        await client.ref("model").to_here()


async def test_no_method_of_an_ordinary_result_runs(client):
    for ref, method in [
        (client.remote("echo", torch.ones(1)), "sum"),
        (client.remote("shared.history"), "clear"),
        (client.remote("savings"), "history"),
    ]:
        with pytest.raises(aiorpc.Unauthorized, match="allow_code"):
            await ref.call(method)


async def test_names_lead_nowhere_else(client):
    for name in ("os.system", "Account.add", "echo.__globals__", "shared", ".", "shared.", "Echo"):
        with pytest.raises(aiorpc.NotFound):
            await client.call(name)
    with pytest.raises(aiorpc.NotFound, match="not an object"):
        await client.ref("echo").to_here()


async def test_a_worker_unpickles_nothing_whatever_its_client_believes(client):
    with pytest.raises(aiorpc.Unauthorized, match="allow_code"):
        await client.call(print)
    with pytest.raises(aiorpc.SerializationError, match=r"args\[0\]"):
        await client.call("echo", Bomb())
    client._dialer.connection()._set_options(peer_allows_code=True)
    for attempt in (client.call("echo", Bomb()), client.call(Bomb), client.ref("shared").call(Bomb)):
        with pytest.raises((aiorpc.Unauthorized, aiorpc.SerializationError)):
            await attempt
    assert not Bomb.exploded


async def test_where_code_is_allowed_a_ref_reaches_any_method(service):
    async with (
        aiorpc.serve(service, allow_code=True, token=TOKEN) as server,
        aiorpc.connect(server.address, token=TOKEN) as client,
    ):
        assert await client.ref("shared").call("inherited") == "inherited"
        assert await client.remote("echo", torch.ones(3)).call("sum") == 3


async def test_handlers_run_without_gradients_unless_exposed_with_grad(service, client):
    async def asynchronous():
        return torch.is_grad_enabled()

    class Probe:
        def look(self):
            return torch.is_grad_enabled()

    for grad in (False, True):
        service.expose(torch.is_grad_enabled, name=f"plain{grad}", grad=grad)
        service.expose(asynchronous, name=f"async{grad}", grad=grad)
        service.expose(Probe(), name=f"object{grad}", grad=grad)
        for name in (f"plain{grad}", f"async{grad}", f"object{grad}.look"):
            assert await client.call(name) is grad
            assert await client.with_options(grad=False).call(name) is False


async def test_wrapped_and_partial_functions_are_functions(service, client):
    async def add(a, b):
        return a + b

    assert service.expose(name="add")(add) is add
    service.expose(functools.partial(add, 1), name="partial")
    service.expose(functools.cache(abs), name="cached")
    service.expose(torch.no_grad()(add), name="decorated")
    service.expose(Account(1).add, name="bound.v2")
    assert await client.call("decorated", 1, 1) == 2
    assert [await client.call(name, 1) for name in ("partial", "cached", "bound.v2")] == [2, 1, 2]


async def test_a_module_that_wraps_a_function_is_still_an_object(service, client):
    module = torch.nn.Linear(1, 1)
    module.__wrapped__ = module.forward
    service.expose(module, name="wrapping", methods=["forward"])
    assert (await client.ref("wrapping").call("forward", torch.ones(1))).shape == (1,)


async def test_describe_gives_signatures_and_docstrings_of_what_is_offered(client):
    described = {entry["name"]: entry for entry in await client.describe()}
    account = described["Account"]
    assert (account["kind"], account["signature"], account["doc"]) == (
        "class",
        "(balance=0)",
        "Holds a balance.",
    )
    assert [each["name"] for each in account["methods"]] == ["add", "currency", "entries", "history", "kind"]
    add = {"name": "add", "signature": "(amount: int) -> int", "doc": "Returns the new balance."}
    assert account["methods"][0] == described["shared"]["methods"][0] == add
    assert described["model"]["signature"].startswith("(input")


@pytest.mark.parametrize(
    ("target", "options", "error", "text"),
    [
        (lambda: 0, {}, ValueError, "pass name="),
        (Account(), {}, ValueError, "pass name="),
        ("embed", {}, TypeError, "name='embed'"),
        (abs, {"name": "echo"}, ValueError, "already exposed"),
        *[(abs, {"name": name}, ValueError, "printable") for name in ("", "a\nb", "a" * 300, 7)],
        (abs, {"methods": ["x"]}, ValueError, "is a function"),
        (Savings, {"methods": "add"}, TypeError, r"\['add'\]"),
        (Savings, {"methods": ["absent"]}, ValueError, "no method 'absent'"),
        (Account, {"name": "again", "grad": True}, ValueError, "already exposed as 'Account'"),
    ],
)
def test_a_bad_exposure_is_refused_and_changes_nothing(service, target, options, error, text):
    before = repr(service)
    with pytest.raises(error, match=text):
        service.expose(target, **options)
    assert repr(service) == before
