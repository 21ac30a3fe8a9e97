import dataclasses
import inspect
import logging
import sys
from pathlib import Path

import pytest

import aiorpc
from aiorpc.cli import worker
from aiorpc.cli.parser import Parser, size
from aiorpc.config import ServeOptions

FLAGS = {
    "listen": "[::1]:9",
    "name": "w0",
    "allow-code": None,
    "insecure": None,
    "peers": "a=:1,localhost:2",
    "advertise": "w0.internal",
    "lanes": "grpc",
    "threads": "3",
    "tcp-port": "7071",
    "max-connection-age": "600",
    "profile-operators": None,
    "no-tracebacks": None,
    "access-log": None,
    "open-inference": None,
    "token-file": "token",
    "tls-cert": "c.pem",
    "tls-key": "k.pem",
    "tls-ca": "ca.pem",
    "tls-verify-clients": None,
    "tls-server-name": "peer",
    **{field.name.replace("_", "-"): "7" for field in dataclasses.fields(aiorpc.Limits)},
}
TLS = {"cert": "c.pem", "key": "k.pem", "ca": "ca.pem", "verify_clients": True, "server_name": "peer"}
SETTINGS = {
    "listen": "[::1]:9",
    "name": "w0",
    "allow_code": True,
    "insecure": True,
    "peers": {"a": ":1", "localhost:2": "localhost:2"},
    "advertise": "w0.internal",
    "lanes": ["grpc"],
    "threads": 3,
    "tcp_port": 7071,
    "max_connection_age": 600,
    "profile_operators": True,
    "tracebacks": False,
    "access_log": True,
    "open_inference": True,
    "token": Path("token"),
    "tls": aiorpc.Tls(**TLS),
    "limits": aiorpc.Limits(**{field.name: 7 for field in dataclasses.fields(aiorpc.Limits)}),
}


def settings(*argv):
    parser = Parser()
    worker.configure(parser)
    return worker.settings_of(parser.parse(argv))


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging, "basicConfig", lambda **_: None)
    (tmp_path / "token").write_text("secret\n")
    yield
    logging.getLogger("aiorpc").setLevel(logging.NOTSET)
    sys.modules.pop("sample", None)


def test_every_option_of_serve_has_a_flag():
    assert set(SETTINGS) == set(inspect.signature(aiorpc.serve).parameters) - {"service"}
    assert set(TLS) == {field.name for field in dataclasses.fields(aiorpc.Tls)}
    assert (
        settings(*(f"--{flag}={text}" if text else f"--{flag}" for flag, text in FLAGS.items())) == SETTINGS
    )


def test_every_flag_has_a_variable(monkeypatch):
    for flag, text in FLAGS.items():
        name = flag.removeprefix("no-")
        monkeypatch.setenv(f"AIORPC_{name.upper().replace('-', '_')}", text or str(name == flag))
    assert settings() == SETTINGS


def test_a_flag_overrides_its_variable_and_an_empty_variable_is_unset(monkeypatch):
    for name, text in {"THREADS": "many", "ALLOW_CODE": "1", "PEERS": "a=:1", "MAX_REFS": ""}.items():
        monkeypatch.setenv(f"AIORPC_{name}", text)
    chosen = settings("--threads", "2", "--no-allow-code", "--peers", "b=:2", "--peers", "c=:3")
    assert (chosen["threads"], chosen["allow_code"], chosen["peers"]) == (2, False, {"b": ":2", "c": ":3"})
    assert chosen["limits"] == aiorpc.Limits()


def test_a_bad_variable_is_named(monkeypatch, complaint):
    monkeypatch.setenv("AIORPC_INSECURE", "maybe")
    assert "AIORPC_INSECURE: expected true or false" in complaint(2, "worker", "tests.cli.app:service")


def test_sizes_are_read_as_people_write_them():
    texts = ["1000", "1k", "1 KB", "1Ki", "1.5GiB", "4g"]
    assert [size(text) for text in texts] == [1000, 1000, 1000, 1024, 3 << 29, 4 * 10**9]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["", "\n", "\r\n", " \n\n"])
def test_a_token_file_is_read_as_editors_save_it(tmp_path, encoding, ending):
    (tmp_path / "token").write_bytes(f"secret{ending}".encode(encoding))
    assert ServeOptions(**settings("--token-file", "token")).own_token() == "secret"


@pytest.mark.parametrize("text", ["", "\n", "secret\nother"])
def test_a_token_file_without_one_token_starts_no_worker(tmp_path, complaint, text):
    (tmp_path / "token").write_text(text)
    message = complaint(2, "worker", "tests.cli.app:service", "--token-file", "token")
    assert "token file" in message and "secret" not in message


@pytest.mark.parametrize(
    ("argv", "expected"),
    [
        ([], "MODULE:ATTR"),
        (["app"], "MODULE:ATTR"),
        (["--bogus"], "unrecognized arguments: --bogus"),
        (["--threads", "0"], "--threads: expected a whole number"),
        (["--max-message-bytes", "lots"], "expected a size"),
        (["--peer-timeout", "0"], "peer_timeout must be positive"),
        (["--listen", "localhost"], "has no port"),
        (["--lanes", "pigeon"], "lanes must be"),
        (["--peers", "a=nowhere"], "has no port"),
        (["--allow-code"], "needs a token"),
        (["--listen", "0.0.0.0:0"], "needs a token"),
        (["--tls-cert", "c.pem"], "--tls-key"),
        (["--token-file", "missing"], "cannot read missing"),
        (["--token", "secret"], "AIORPC_TOKEN"),
    ],
    ids=str,
)
def test_a_bad_setting_gets_one_line(complaint, argv, expected):
    message = complaint(2, "worker", *argv)
    assert expected in message and "secret" not in message


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (None, "No module named 'sample'"),
        ("\nimport not_installed", "sample.py, line 2"),
        ("def broken(:", "SyntaxError"),
        ("raise SystemExit(0)", "SystemExit"),
        ("", "no attribute 'service'"),
        ("service = 1", "not an aiorpc.Service"),
    ],
)
def test_a_module_that_does_not_load_gets_one_line(tmp_path, complaint, source, expected):
    if source is not None:
        (tmp_path / "sample.py").write_text(source)
    assert expected in complaint(1, "worker", "sample:service")


@pytest.mark.parametrize("flag", ["--listen", "--metrics"])
def test_a_port_in_use_gets_one_line(address, complaint, flag):
    message = complaint(1, "worker", "tests.cli.app:service", "--listen", ":0", flag, address)
    assert f"{address}: Address already in use" in message


def test_a_missing_certificate_gets_one_line(complaint):
    argv = ["worker", "tests.cli.app:service", "--listen", ":0", "--tls-cert", "c.pem", "--tls-key", "k.pem"]
    assert "c.pem: No such file" in complaint(1, *argv)


def test_help_explains_every_flag(cli):
    status, out, _ = cli("worker", "--help")
    assert status == 0 and all(f"--{flag}" in out for flag in FLAGS)
    assert "How deeply containers nest" in " ".join(out.split())
    assert all(cli(*command, "--help")[0] == 0 for command in ([], ["list"], ["call"], ["status"]))
