"""Small projects, each with the verdict that its file in scan_cases is named after. The first file is the script."""

import json
import re
from pathlib import Path

import pytest

from npu_compat.cli import main

pytestmark = pytest.mark.torch_free

CASES = [
    pytest.param(file.stem, text, id=f"{file.stem}: {name}")
    for file in sorted(Path(__file__).with_name("scan_cases").glob("*.txt"))
    for name, text in re.findall(r"^==== ([^\n]*)\n(.*?)(?=^====|\Z)", file.read_text(), re.MULTILINE | re.DOTALL)
]


@pytest.mark.parametrize(("verdict", "text"), CASES)
def test_the_verdict_from_the_script_and_from_the_folder(verdict, text, tmp_path, capsys):
    files = re.findall(r"^-- ([^\n]*)\n(.*?)(?=^-- |\Z)", text, re.MULTILINE | re.DOTALL)
    for name, source in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(source)
    for start in str(tmp_path / files[0][0]), str(tmp_path):
        assert main(["scan", start]) == (verdict == "blocked")
        summary = capsys.readouterr().out.splitlines()[-1]
        main(["scan", start, "--json"])
        report = json.loads(capsys.readouterr().out)
        is_unsure = any(each["unsure"] for each in report["findings"] + report["unfollowed"])
        if verdict != "blocked":
            assert is_unsure == ("may stop your job" in summary) == (verdict == "unsure"), start


def test_a_script_named_like_a_test_is_a_job(tmp_path):
    (tmp_path / "train.py").write_text("print()")
    (tmp_path / "test_net.py").write_text("import cupy")
    assert main(["scan", str(tmp_path)]) == 1
    (tmp_path / "test_net.py").write_text("import cupy\ndef test_it(): pass")
    assert main(["scan", str(tmp_path)]) == 0
