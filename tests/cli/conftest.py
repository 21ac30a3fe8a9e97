import signal
import sys

import pytest

import aiorpc
from aiorpc.cli import main
from tests.cli import app


@pytest.fixture
def address():
    with aiorpc.serve(app.service) as server:
        yield server.address


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Runs the command in this process, in an empty folder. Returns its status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*argv):
        handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            status = main(argv)
        except SystemExit as exit:
            status = exit.code
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def complaint(cli):
    """Runs a command that must fail with one line, and returns that."""

    def run(status, *argv):
        actual, out, err = cli(*argv)
        assert (actual, out, err.count("\n")) == (status, "", 1), err
        return err

    return run
