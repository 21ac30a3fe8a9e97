"""The manual's command lines, run as they are written."""

import re
import shlex

import numpy as np

from aiorpc.cli import main
from tests.languages.conftest import ROOT, require_programs, run
from tests.support import TOKEN


def transcript(page, start):
    """Each command that begins with `start`, and the output shown under it. Indented lines continue one."""
    text = (ROOT / "docs" / page).read_text()
    return re.findall(rf"^\$ ({start}.*\n(?: .*\n)*)((?:[^$`].*\n)*)", text, re.MULTILINE)


def test_the_grpcurl_lines_print_what_the_manual_shows(tour):
    require_programs("grpcurl")
    commands = transcript("protocol.md", "grpcurl")
    assert len(commands) == 4
    for command, shown in commands:
        printed = run("bash", "-c", command.replace("127.0.0.1:7070", tour))
        assert "".join(printed.split()) == "".join(shown.split())


def test_the_call_lines_print_what_the_manual_shows(tour, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AIORPC_TOKEN", TOKEN)
    np.save("x.npy", np.array([2.0, 4.0]))
    for command, shown in transcript("cli.md", "aiorpc call"):
        assert main(shlex.split(command.replace(":7070", tour))[1:]) == 0
        assert capsys.readouterr().out == shown
    assert np.load("y.npy").tolist() == [1, 2]
