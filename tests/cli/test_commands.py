import io
import json
import os
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import aiorpc
from aiorpc.cli import main, status
from tests.cli import app
from tests.support import TOKEN, free_port, run_python


@pytest.fixture
def result(cli, address):
    def run(*argv):
        code, out, err = cli("call", address, *argv)
        assert (code, err) == (0, "")
        return json.loads(out) if out else None

    return run


def test_list_shows_names_signatures_and_docstrings(cli, address):
    code, out, _ = cli("list", address)
    assert code == 0
    assert "echo(value=None)\n    Returns its argument.\n\n    Nothing more.\n" in out
    assert "class Tally()\n    Adds things up.\n    .add(" in out
    assert "object tally\n    Adds things up.\n    .add(n: int) -> int\n        Adds n.\n" in out
    assert json.loads(cli("list", address, "--json")[1])[0]["name"] == "echo"


@pytest.mark.parametrize("form", ["localhost:{}", ":{}", "grpc://127.0.0.1:{}", " 127.0.0.1:{} "])
def test_addresses_are_taken_as_people_type_them(cli, address, form):
    code, out, _ = cli("status", form.format(address.rpartition(":")[2]), "--json")
    assert (code, json.loads(out)["pid"]) == (0, os.getpid())


def test_status_is_a_table(cli, address):
    rows = dict(line.split(maxsplit=1) for line in cli("status", address)[1].splitlines())
    assert (rows["pid"], rows["draining"], rows["calls_in_flight"]) == (str(os.getpid()), "no", "0")


def test_watch_outlives_a_restart(cli, monkeypatch):
    def steps():
        yield first.close().wait()
        with aiorpc.serve(None, first.address, name="second"):
            yield
        raise KeyboardInterrupt

    with aiorpc.serve(None, name="first") as first:
        pauses = steps()
        monkeypatch.setattr(status, "time", types.SimpleNamespace(sleep=lambda _: next(pauses)))
        code, out, _ = cli("status", first.address, "--watch", "--json")
    assert (code, [json.loads(line).get("name") for line in out.splitlines()]) == (
        0,
        ["first", None, "second"],
    )


def test_arguments_are_json_or_text(result):
    argv = ["1", "-1e-3", "--timeout", "30", "null", "some text", '"2"', '{"a": [true]}', "-k", "n=a=b"]
    assert result("show", *argv) == repr(((1, -0.001, None, "some text", "2", {"a": [True]}), {"n": "a=b"}))
    assert result("echo", "--", "--text") == "--text"
    assert result("tally.add", "2") == 2


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("[1, 2", "not valid JSON"),
        ("False", "write False as false"),
        (".5", "0.5"),
        ("@missing.npy", "cannot read missing.npy"),
        ("@missing.safetensors", "cannot read missing.safetensors"),
        ("@junk.npy", "not a .npy file"),
        ("@junk.safetensors", "not a safetensors file"),
        ("@junk.json", "not UTF-8"),
        ("@pickled.npy", "plain data"),
        ("@model.pt", ".npy, .safetensors"),
        ("-kvalue", "NAME=ARG"),
    ],
)
def test_a_bad_argument_is_refused_before_anything_is_called(complaint, argument, expected):
    for name in ("junk.npy", "junk.safetensors", "junk.json"):
        Path(name).write_bytes(b"\xe9junk")
    np.save("pickled.npy", np.array([{}]))
    assert expected in complaint(2, "call", f":{free_port()}", "echo", argument)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_files_are_read_as_editors_save_them(result, monkeypatch, encoding):
    data = '{\r\n  "a": "é"\r\n}\r\n'.encode(encoding)
    Path("in.json").write_bytes(data)
    Path("in.txt").write_bytes("one\r\ntwo\r\n".encode(encoding))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    assert result("show", "@in.json", "@-", "@in.txt") == repr((({"a": "é"}, {"a": "é"}, "one\ntwo"), {}))


@pytest.mark.parametrize("dtype", ["<f4", ">i2", "?"])
def test_npy_goes_there_as_a_tensor_and_back(result, dtype):
    array = np.asfortranarray(np.arange(6).reshape(2, 3).astype(dtype))
    np.save("in.npy", array)
    assert result("show", "@in.npy").startswith("((tensor(")
    assert result("echo", "@in.npy") == array.tolist()
    result("echo", "@in.npy", "--output", "out.npy")
    saved = np.load("out.npy")
    assert (saved.tolist(), saved.dtype.name) == (array.tolist(), array.dtype.name)


def test_safetensors_go_there_and_back(result, complaint, address):
    tensors = {"w": torch.rand(2, 2).bfloat16(), "b": torch.arange(3)}
    save_file(tensors, "in.safetensors")
    result("echo", "@in.safetensors", "-o", "out.safetensors")
    torch.testing.assert_close(load_file("out.safetensors"), tensors, rtol=0, atol=0)
    assert result("echo", "@in.safetensors:b") == [0, 1, 2]
    assert "no tensor 'x'" in complaint(2, "call", address, "echo", "@in.safetensors:x")


def test_any_result_is_printed_as_strict_json(result):
    expected = {"0": [[1, 0], [0, 1]], "z": [[0, 1], "aGk=", "-Infinity", "é\ud800", "torch.int8"]}
    assert result("assorted") == expected
    result("assorted", "-o", "out.json")
    assert json.loads(Path("out.json").read_bytes()) == expected


def test_output_is_utf8_whatever_the_locale(address, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), encoding="ascii"))
    assert main(["call", address, "echo", "é"]) == 0
    assert written.getvalue() == '"é"\n'.encode()


@pytest.mark.parametrize("name", ["out.csv", "missing/out.npy"])
def test_a_bad_destination_is_refused_before_the_call(complaint, name):
    assert name in complaint(2, "call", f":{free_port()}", "echo", "-o", name)


@pytest.mark.parametrize("name", ["out.npy", "out.safetensors"])
def test_a_result_that_does_not_fit_its_file_is_not_lost(cli, address, name):
    Path(name).write_text("older")
    code, out, err = cli("call", address, "echo", '{"a": "b"}', "-o", name)
    assert (code, out, Path(name).read_text(), os.listdir()) == (1, '{"a": "b"}\n', "older", [name])
    assert ".json" in err


def test_a_stream_prints_its_items_and_then_the_handlers_error(cli, address):
    code, out, err = cli("call", address, "count", "3", "--stream")
    assert (code, out) == (1, "0\n1\n2\n")
    assert err.startswith("aiorpc: ValueError on worker") and 'raise ValueError("no more")' in err


def test_failures_have_one_line_and_status_1(complaint, address):
    assert "no name 'nothing'" in complaint(1, "call", address, "nothing")
    assert "timed out" in complaint(1, "call", address, "wait_for_file", "never", "--timeout", "0.05")
    assert "cannot reach" in complaint(1, "list", f":{free_port()}")
    assert "no port" in complaint(2, "status", "localhost")
    assert "invalid choice" in complaint(2, "stats")


def test_the_token_comes_from_the_environment(cli, complaint, monkeypatch):
    with aiorpc.serve(app.service, token=TOKEN) as server:
        assert "needs a token" in complaint(1, "status", server.address)
        monkeypatch.setenv("AIORPC_TOKEN", TOKEN)
        assert cli("call", server.address, "echo", "1") == (0, "1\n", "")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_call_imports_torch_only_for_a_result_that_needs_it(dtype, tmp_path):
    service = aiorpc.Service()
    service.expose(lambda x, name: {"doubled": 2 * x.to(getattr(torch, name))}, name="double")
    np.save(tmp_path / "x.npy", np.arange(2.0))
    script = "import sys; from aiorpc.cli import main; main(sys.argv[1:]); print(bool(sys.modules['torch']))"
    with aiorpc.serve(service) as server:
        printed = run_python(script, "call", server.address, "double", f"@{tmp_path / 'x.npy'}", dtype)
    assert printed.splitlines() == ['{"doubled": [0.0, 2.0]}', str(dtype == "bfloat16")]
