"""CI cannot lose a test in silence, through a skip or through a file that no run collects."""

import shutil
import sys

import pytest

from support import REPOSITORY, laptop_environment, run

pytestmark = pytest.mark.torch_free
HEADER = "import pytest\npytestmark = pytest.mark.torch_free\n"


def test_plain_pytest_runs_the_marked_files_and_fails_an_unexpected_skip(tmp_path):
    shutil.copy(REPOSITORY / "tests" / "conftest.py", tmp_path)
    (tmp_path / "expected_skips.txt").write_text("2.7,2.8,2.10,2.13  is known\n2.1  is new\n")
    (tmp_path / "test_needs_a_card.py").write_text("raise SystemExit('imported')")
    (tmp_path / "test_whole_file.py").write_text(HEADER + "pytest.importorskip('absent_library')")
    tests = "def test_known(): pytest.skip('this is known')\ndef test_new(): pytest.skip('this is new')"
    (tmp_path / "test_each.py").write_text(HEADER + tests)
    options = ["--strict-skips", "--continue-on-collection-errors", "-W", "ignore"]
    said = run(sys.executable, "-m", "pytest", *options, cwd=tmp_path, env=laptop_environment(), status=1).stdout
    assert "1 failed, 1 skipped, 1 error" in said
    assert "this is new" in said and "absent_library" in said
