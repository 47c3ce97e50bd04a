"""``npu-compat run``."""

import os
import pty
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

from support import card_environment, cli, laptop_environment

RUN = [sys.executable, "-m", "npu_compat", "run"]
COUNT_CARDS = "from npu_compat.core import hardware; print(hardware.driver_card_count())"
BOTH_WAYS = pytest.mark.parametrize("flags", [["--emulate"], []], ids=["emulated", "plain"])


def script(folder, source):
    path = folder / "job.py"
    path.write_text(textwrap.dedent(source))
    return path


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize(
    ("flags", "cards"),
    [(["--emulate"], 2), (["--emulate=8", "--"], 8), (["--emulate", "1"], 1), (["--emulate", "--"], 2)],
)
def test_the_number_of_cards(tmp_path, flags, cards):
    done = cli("run", *flags, script(tmp_path, COUNT_CARDS))
    assert done.stdout == f"{cards}\n"
    assert f"running on {cards} emulated card" in done.stderr


@BOTH_WAYS
def test_what_follows_the_command_is_its_own(tmp_path, flags):
    arguments = ["--emulate", "--report", "-h", "--", "two words", ""]
    done = cli("run", *flags, script(tmp_path, "import sys; print(sys.argv[1:], input())"), *arguments, input="typed")
    assert done.stdout == f"{arguments} typed\n"


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--emulate"], 2, "needs a script or a command"),
        (["--emulate=0", "true"], 2, "1 to 16 cards"),
        (["--emulate=many", "true"], 2, "invalid int value"),
        (["--report", "/no/such/folder/report.json", "true"], 2, "cannot write the report"),
        (["--emulate", "no-such-command"], 127, "cannot run no-such-command"),
        (["no-such-command"], 127, "cannot run no-such-command"),
        (["--emulate", "/"], 126, "cannot run /"),
        (["missing.py"], 2, "missing.py"),
    ],
)
def test_mistakes(arguments, status, message):
    errors = cli("run", *arguments, status=status).stderr
    assert message in errors
    assert "Traceback" not in errors


@BOTH_WAYS
def test_status_and_traceback_pass_through(tmp_path, flags):
    cli("run", *flags, "sh", "-c", "exit 7", status=7)
    cli("run", *flags, "sh", "-c", "kill -SEGV $$", status=-signal.SIGSEGV, cwd=tmp_path)
    errors = cli("run", *flags, script(tmp_path, "def train():\n    1 / 0\ntrain()"), status=1).stderr
    assert 'job.py", line 2, in train' in errors
    assert errors.count("  File ") == 2


@BOTH_WAYS
def test_python_is_this_environment_s_without_activating_it(flags):
    shell = "python -c 'import sys; print(sys.prefix)'"
    assert cli("run", *flags, "sh", "-c", shell, env=card_environment(PATH=os.defpath)).stdout == f"{sys.prefix}\n"


def test_the_report_keeps_its_place(tmp_path):
    done = cli("run", "--report", "out.json", "--emulate", "sh", "-c", "cd /; echo $NPU_COMPAT_REPORT", cwd=tmp_path)
    assert done.stdout == f"{tmp_path / 'out.json'}\n"


def test_without_cards_the_command_runs_and_the_user_is_told():
    done = cli("run", "echo", "ran", env=laptop_environment())
    assert done.stdout == "ran\n"
    assert "no Ascend card was found" in done.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_a_signal_ends_the_command_too(tmp_path, number):
    source = "import os, time; print(os.getpid(), flush=True); time.sleep(100)"
    with subprocess.Popen(
        [*RUN, "--emulate", "python", "-c", source],
        env=card_environment(TMPDIR=tmp_path),
        stdout=subprocess.PIPE,
        preexec_fn=lambda: [signal.signal(n, signal.SIG_DFL) for n in (signal.SIGINT, signal.SIGHUP)],
    ) as launcher:
        pid = int(launcher.stdout.readline())
        launcher.send_signal(number)
        assert launcher.wait(60) == -number
    deadline = time.monotonic() + 30
    while is_alive(pid):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    assert number == signal.SIGKILL or not list(tmp_path.iterdir())


def test_ctrl_c_reaches_the_command_once(tmp_path):
    source = """
        import signal, sys
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        print("ready", flush=True)
        signal.sigwait([signal.SIGINT])
        sys.exit(9 if signal.sigtimedwait([signal.SIGINT], 0.5) else 5)
    """
    keyboard, terminal = pty.openpty()
    with subprocess.Popen(
        [*RUN, "--emulate", script(tmp_path, source)],
        env=card_environment(),
        stdout=subprocess.PIPE,
        preexec_fn=lambda: (os.setsid(), os.open(os.ttyname(terminal), os.O_RDWR)),
    ) as launcher:
        launcher.stdout.readline()
        os.write(keyboard, b"\x03")
        assert launcher.wait(60) == 5
    os.close(keyboard), os.close(terminal)


def test_nothing_is_left_behind(tmp_path):
    source = "import subprocess; print(subprocess.Popen(['sleep', '100'], start_new_session=True).pid)"
    done = cli("run", "--emulate", "--", "-c", source, env=card_environment(TMPDIR=tmp_path), timeout=60)
    assert not is_alive(int(done.stdout))
    assert not list(tmp_path.iterdir())


def test_the_layer_is_on_and_the_summary_counts_every_process(tmp_path):
    source = """
        import os, signal, torch, torch_npu

        def attend(times):
            x = torch.ones(3, 2, 16, device="cuda")
            for _ in range(times):
                torch_npu.npu_fusion_attention(x, x, x, 2, "TND", actual_seq_qlen=[3], actual_seq_kvlen=[3])

        if os.fork() == 0:
            attend(2)
            os.kill(os.getpid(), signal.SIGKILL)
        os.wait()
        attend(3)
        os._exit(0)
    """
    errors = cli("run", "--emulate", script(tmp_path, source)).stderr
    assert "attention launches: npu_fusion_attention TND x 5\n" in errors
    assert "HCCL collectives: none" in errors
