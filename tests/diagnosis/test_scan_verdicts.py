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


@pytest.mark.parametrize(
    ("script", "status", "summary"),
    [
        ("PYTHONPATH=$PWD/vendor:$PYTHONPATH python train.py", 1, "1 blocker"),
        ("python $SCRIPT", 0, "1 that may stop your job"),
        ("echo Now run train.py\npython -m pip install tqdm", 0, "nothing that the layer cannot fix"),
    ],
)
def test_what_a_shell_script_starts(script, status, summary, tmp_path, capsys):
    (tmp_path / "vendor").mkdir()
    (tmp_path / "vendor/kernels.py").write_text("import cupy")
    (tmp_path / "train.py").write_text("import kernels")
    (tmp_path / "run.sh").write_text(script)
    assert main(["scan", str(tmp_path / "run.sh")]) == status
    assert summary in capsys.readouterr().out


def test_an_option_too_deeply_nested_to_evaluate_is_unsure(tmp_path, capsys):
    (tmp_path / "train.py").write_text(f"fused = a{'.b()' * 400}\nif fused:\n    import cupy")
    assert main(["scan", str(tmp_path)]) == 0
    assert "1 that may stop your job" in capsys.readouterr().out


def test_a_shell_script_that_is_named_is_no_mere_example(tmp_path):
    (tmp_path / "pyproject.toml").touch()
    (tmp_path / "examples").mkdir()
    (tmp_path / "examples/run.sh").write_text("accelerate launch --mixed_precision fp8 $SCRIPT")
    assert main(["scan", str(tmp_path / "examples/run.sh")]) == 1
