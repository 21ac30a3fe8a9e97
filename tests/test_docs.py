"""Runs the manual. A ```python block is a whole program; a ```py block runs in its setting."""

import ast
import re
import textwrap

import pytest

from tests.docs_settings import SETTINGS
from tests.runtime.processes import running
from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def programs_in(page, mark="python"):
    return re.findall(rf"^```{mark}\n(.*?)^```", page.read_text(), re.M | re.S)


def fragments_in_their_settings(page):
    for fragment, setting in zip(programs_in(page, "py"), SETTINGS.get(page.stem, []), strict=True):
        before, indent, after = re.split(r"^( *)FRAGMENT\n", setting, flags=re.M)
        yield before + textwrap.indent(fragment, indent) + after


def insisting_on_errors(source):
    """Makes each `try` with an `except` fail unless its block raises."""
    lines = source.splitlines()
    blocks = [each for each in ast.walk(ast.parse(source)) if isinstance(each, ast.Try) and each.handlers]
    for block in sorted(blocks, key=lambda each: -each.handlers[-1].end_lineno):
        lines.insert(
            block.handlers[-1].end_lineno, f"{' ' * block.col_offset}else: assert 0, 'it did not raise'"
        )
    return "\n".join(lines)


PROGRAMS = [
    pytest.param(source, id=f"{page.stem}-{index}", marks=[pytest.mark.heavy] * ("transformers" in source))
    for page in PAGES
    for index, source in enumerate([*programs_in(page), *fragments_in_their_settings(page)], 1)
]

# Forked workers behave the same, and need not import torch again.
_PRELUDE = """
import runpy
if {forks}:
    aiorpc.spawn.__kwdefaults__["start_method"] = "fork"
os.chdir({folder!r})
sys.argv = ["program.py"]
runpy.run_path("program.py", run_name="__main__")
"""


async def run_program(source, tmp_path):
    (tmp_path / "program.py").write_text(source)
    spawns_first = len(re.findall(r"aiorpc\.(spawn|serve|connect|join|pool)\(", source)) == 1
    async with running(_PRELUDE.format(forks=spawns_first, folder=str(tmp_path))) as process:
        assert await process.ended() == 0, process.stderr
        assert "Traceback" not in process.stderr and "Error" not in process.stderr


@pytest.mark.parametrize("source", PROGRAMS)
async def test_a_program_in_the_manual_runs(source, tmp_path):
    if "tritonclient" in source:
        pytest.importorskip("tritonclient.grpc")
    await run_program(insisting_on_errors(source), tmp_path)


def test_a_program_that_expects_an_error_fails_without_it():
    source = "try:\n    int(text)\nexcept ValueError:\n    pass"
    exec(insisting_on_errors(source), {"text": "seven"})
    with pytest.raises(AssertionError, match="did not raise"):
        exec(insisting_on_errors(source), {"text": "7"})


def test_every_setting_has_a_page():
    assert set(SETTINGS) <= {page.stem for page in PAGES}


@pytest.mark.parametrize("source", programs_in(PAGES[0]))
async def test_a_program_in_the_readme_can_be_pasted_into_a_prompt(source, tmp_path):
    pasting = f"""
import code, types
sys.modules["__main__"] = main = types.ModuleType("__main__")
console = code.InteractiveConsole(vars(main))
assert not [console.push(line) for line in {source.splitlines()!r}][-1], "it waits for more"
"""
    await run_program("import sys" + pasting, tmp_path)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "protos/README.md"], ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / (path or page.name)
        assert target.exists() and (not anchor or anchor in anchors_in(target)), f"{path}#{anchor}"


def anchors_in(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []
