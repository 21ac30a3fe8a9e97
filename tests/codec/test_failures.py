"""What a handler raised, as its caller sees it."""

import asyncio
import dataclasses
import json
import threading

import pytest
import torch

import aiorpc
from aiorpc import RemoteError, RpcError, errors
from aiorpc.codec import failures
from aiorpc.v1 import exchange_pb2 as pb
from tests.codec.support import encode

either_way = pytest.mark.parametrize("allow_code", [False, True])


class Formatting(Exception):
    def __init__(self, name):
        super().__init__(f"no layer called {name}")
        self.name = name


class Demanding(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


class Mute(Exception):
    def __str__(self):
        raise RuntimeError("no text")


class Delegating(Exception):
    def __getattr__(self, name):
        raise KeyError(name)


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    code: int

    def __reduce__(self):
        return Frozen, (self.code,)


def handler(error):
    raise error


def failure_of(error, allow_code=True):
    try:
        handler(error)
    except BaseException as raised:
        return failures.of_handler(raised, "worker7", with_pickle=allow_code)


def at_the_caller(error, allow_code):
    sent = failure_of(error, allow_code).SerializeToString()
    return failures.to_error(pb.Failure.FromString(sent), allow_code=allow_code)


@either_way
def test_builtin_and_torch_errors_keep_their_type_and_arguments(allow_code):
    for error in [
        ValueError(),
        ValueError("bad", 3, {"a": [1]}),
        KeyError("name"),
        FileNotFoundError(2, "No such file", "weights.pt"),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid start byte"),
        SyntaxError("bad", ("file.py", 1, 2, "text")),
        TimeoutError("the handler's own"),
        RuntimeError("a lone \ud800"),
        torch.OutOfMemoryError("full"),
        torch.linalg.LinAlgError("singular"),
    ]:
        arrived = at_the_caller(error, allow_code)
        assert (type(arrived), arrived.args, str(arrived)) == (type(error), error.args, str(error))


@either_way
def test_the_cause_names_the_worker_and_holds_the_traceback(allow_code):
    error = ValueError("outer")
    error.__cause__ = KeyError("inner")
    cause = at_the_caller(error, allow_code).__cause__
    assert type(cause) is RemoteError and cause.maybe_ran
    assert (cause.worker, cause.remote_type) == ("worker7", "ValueError")
    assert all(part in str(cause) for part in ("worker7", "in handler", "KeyError: 'inner'", "outer"))


@either_way
@pytest.mark.parametrize(
    "error",
    [
        SystemExit(3),
        KeyboardInterrupt(),
        asyncio.CancelledError(),
        StopIteration(1),
        StopAsyncIteration(),
        aiorpc.Disconnected("of a nested call"),
        Demanding(1, 2),
    ],
    ids=lambda error: type(error).__name__,
)
def test_errors_that_would_mislead_or_cannot_be_rebuilt_arrive_as_remote_error(error, allow_code):
    arrived = at_the_caller(error, allow_code)
    assert type(arrived) is RemoteError and arrived.maybe_ran
    assert arrived.remote_type.endswith(type(error).__name__)


@pytest.mark.parametrize(
    "error",
    [Formatting("fc"), json.JSONDecodeError("bad", "text", 2), Frozen(3)],
    ids=lambda e: type(e).__name__,
)
def test_other_types_need_code(error):
    arrived = at_the_caller(error, True)
    assert (type(arrived), str(arrived), vars(arrived)) == (type(error), str(error), vars(error))
    assert type(arrived.__cause__) is RemoteError
    refused = failures.to_error(failure_of(error), allow_code=False)
    assert type(refused) is RemoteError and str(error) in str(refused)


@either_way
@pytest.mark.parametrize("error", [Mute(), Delegating()], ids=["mute", "delegating"])
def test_an_error_that_resists_being_described_still_arrives(error, allow_code):
    arrived = at_the_caller(error, allow_code)
    remote = arrived if type(arrived) is RemoteError else arrived.__cause__
    assert remote.remote_type.endswith(type(error).__name__) and "in handler" in remote.remote_traceback


@either_way
def test_an_argument_that_cannot_travel_gives_way_to_the_message(allow_code):
    error = ValueError("held", threading.Lock())
    arrived = at_the_caller(error, allow_code)
    assert type(arrived) is ValueError and str(arrived) == str(error)


@either_way
@pytest.mark.parametrize("argument", ["a" * 5_000_000 + "z", torch.ones(5_000_000)], ids=["text", "tensor"])
def test_a_huge_error_is_cut_to_fit_a_frame(argument, allow_code):
    assert failure_of(ValueError(argument), allow_code).ByteSize() < 1 << 20
    arrived = at_the_caller(ValueError(argument), allow_code)
    assert type(arrived) is ValueError and str(arrived)[-5:] == str(argument)[-5:]


def test_an_errors_tensors_and_modules_follow_the_rules_for_values():
    layer = torch.nn.Identity()
    layer.register_forward_hook(lambda *_: "hooked")
    view, layer = at_the_caller(ValueError(torch.arange(1_000_000)[5:7], layer), True).args
    assert view.tolist() == [5, 6] and layer("plain") == "hooked"


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("builtins", "print"),
        ("builtins", "dict"),
        ("builtins", "SystemExit"),
        ("torch", "ones"),
        ("this", "s"),
    ],
)
def test_a_failure_cannot_name_anything_but_an_exception(module, name, capsys):
    failure = pb.Failure(kind=pb.FAILURE_KIND_REMOTE, type_module=module, type_name=name, message="text")
    assert type(failures.to_error(failure, allow_code=False)) is RemoteError
    assert not capsys.readouterr().out


def test_a_constructor_is_not_handed_a_tensor_to_iterate_over():
    failure = failure_of(SyntaxError("bad"), False)
    failure.arguments = encode(("bad", torch.ones(1).expand(4))).payload
    assert failures.to_error(failure, allow_code=False).args == ("bad",)


@pytest.mark.parametrize("maybe_ran", [False, True])
def test_aiorpcs_own_errors_keep_their_type(maybe_ran):
    kinds = {each for each in vars(errors).values() if isinstance(each, type)} - {
        RemoteError,
        errors.Rejected,
    }
    assert len(kinds) >= 10 and RpcError in kinds
    for kind in kinds:
        arrived = failures.to_error(failures.of_runtime(kind("why", maybe_ran=maybe_ran)), allow_code=False)
        assert (type(arrived), str(arrived), arrived.maybe_ran) == (kind, "why", maybe_ran)
