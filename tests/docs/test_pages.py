"""The docs' examples run, their commands parse, and their links lead somewhere."""

import importlib
import re
import shlex
import sys

import pytest

from npu_compat import cli
from npu_compat.ascend import releases
from support import REPOSITORY, run, torchrun

PAGES = sorted([*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/*.md"), REPOSITORY / "benchmarks/README.md"])


def blocks(language):
    """Each distinct block, with the first page that has it. A translation changes only the comments."""
    found = {}
    for page in PAGES:
        for block in re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE):
            found.setdefault(re.sub(r"  # .*", "", block), page.name)
    return found


def example(source, page):
    return pytest.param(source, id=page, marks=[pytest.mark.ranks] * source.startswith("# torchrun"))


@pytest.mark.slow
@pytest.mark.parametrize("source", [example(*each) for each in blocks("python").items()])
def test_an_example_runs(source, tmp_path):
    assert "assert" in source, "an example shows its result by asserting it"
    script = tmp_path / "example.py"
    script.write_text(source)
    if source.startswith("# torchrun"):
        torchrun(script, cwd=tmp_path)
    else:
        run(sys.executable, script, cwd=tmp_path)


COMMANDS = sorted({line.partition(" > ")[0] for block in blocks("sh") for line in block.splitlines()})


@pytest.mark.parametrize("command", [line for line in COMMANDS if line.startswith("npu-compat ")])
def test_a_command_parses(command, monkeypatch):
    arguments = shlex.split(command)[1:]
    monkeypatch.setattr(importlib.import_module(f"npu_compat.cli.{arguments[0]}"), "run", lambda options: 42)
    assert cli.main(arguments) == 42


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_files_exist(page):
    text = page.read_text()
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / (file or page.name)
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"
    for path in re.findall(r"(?<![\w/])((?:scripts|examples|benchmarks)/[\w/.]*\w)", text):
        assert (REPOSITORY / path).exists(), path


def test_every_variable_is_in_the_manual():
    sources = [file for pattern in ("*.py", "*.cpp") for file in (REPOSITORY / "src").rglob(pattern)]
    used = {name for file in sources for name in re.findall(r'"(NPU_COMPAT(?:\w*[A-Z])?)"', file.read_text())}
    internal = {"NPU_COMPAT_EMULAT", "NPU_COMPAT_EMULATED_CACHE", "NPU_COMPAT_EMULATED_FOLDER"}
    assert used - internal == set(re.findall(r"`(NPU_COMPAT\w*)", (REPOSITORY / "docs" / "commands.md").read_text()))


def test_the_table_of_versions_is_the_doctors():
    rows = re.findall(r"^\| (CANN|\d[\w.]+) \|(.*)\|$", (REPOSITORY / "docs" / "setup.md").read_text(), re.MULTILINE)
    torches = re.findall(r"torch (\S+)", rows[0][1])
    for cann, cells in rows[1:]:
        known = [releases.release_for(torch, cann) or "" for torch in torches]
        assert [cell.strip() for cell in cells.split("|")] == [release * ("rc" not in release) for release in known]
    assert len(rows) > 3


def commands_of(page):
    """The page's code blocks without their comments, then the commands and variables in its text."""
    text = page.read_text()
    blocks = [re.sub(r" +# .*", "", block) for block in re.findall(r"^```.*?^```$", text, re.DOTALL | re.MULTILINE)]
    return blocks, set(re.findall(r"`((?:npu-compat |python -m |-W |--|[A-Z]+_[A-Z])[^`]*)`", text))


@pytest.mark.parametrize("name", ["README", "docs/porting", "docs/diagnosis", "docs/distributed"])
def test_a_chinese_page_has_the_english_ones_commands(name):
    assert commands_of(REPOSITORY / f"{name}.zh-CN.md") == commands_of(REPOSITORY / f"{name}.md")
