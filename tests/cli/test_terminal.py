import contextlib
import io
import os
import pty
import subprocess
import sys
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from npu_compat.cli import main, output, terminal
from support import laptop_environment

pytestmark = pytest.mark.torch_free

NAME = "a\x1b]0;title\x07\x9b2J\r\u202eb"
SHOWN = r"a\x1b]0;title\x07\x9b2J\r\u202eb"


def printed_by(function):
    with contextlib.redirect_stdout(io.StringIO(newline="")) as stream, terminal.control_codes_escaped():
        function()
    return stream.getvalue()


@given(st.text())
def test_no_text_is_printed_as_a_control_code(text):
    assert {each for each in printed_by(lambda: print(text)) if unicodedata.category(each) == "Cc"} <= {"\n", "\t"}


def test_ordinary_text_is_unchanged_and_a_cell_stays_in_its_row():
    assert printed_by(lambda: print("模型\tnaïve C:\\new")) == "模型\tnaïve C:\\new\n"
    assert printed_by(lambda: output.print_table([("a\nb", 1), ("c", 2)])) == "a\\nb  1\nc     2\n"


@pytest.mark.parametrize(
    "arguments",
    [
        ["scan", NAME],
        ["explain", NAME],
        ["checkpoint", "verify", NAME],
        ["run", "--report", f"/dev/null/{NAME}", "true"],
        ["doctor", NAME],
        ["devices", NAME],
    ],
    ids=lambda arguments: arguments[0],
)
def test_each_command_shows_a_name_as_text(arguments, capsys):
    streams = sys.stdout, sys.stderr
    with contextlib.suppress(SystemExit):
        main(arguments)
    message = capsys.readouterr().err
    assert "\x1b" not in message and SHOWN in message
    assert (sys.stdout, sys.stderr) == streams


def test_a_terminal_gets_our_colours_and_none_from_a_file(tmp_path):
    (tmp_path / "\x1b[31m.py").write_text("import cupy  # \x1b[32m\x9b33m")
    reader, writer = pty.openpty()
    environment = laptop_environment(NO_COLOR=None)
    subprocess.run([sys.executable, "-m", "npu_compat", "scan", tmp_path], stdout=writer, env=environment, timeout=60)
    shown = os.read(reader, 9999).decode()
    os.close(reader), os.close(writer)
    assert "\x1b[1mCuPy\x1b[0m" in shown and r"\x1b[31m.py" in shown
    assert "\x1b[32m" not in shown and "\x9b" not in shown
