import json
import os
import sys
import textwrap
from importlib.metadata import version

import pytest

from npu_compat.cli import main, selftest
from npu_compat.core.versions import release_of
from npu_compat.selftest import plan
from npu_compat.selftest.results import Figure, Measure, Result
from support import card_environment, laptop_environment, run


def selftest_with(*options, status, **variables):
    command = (sys.executable, "-m", "npu_compat.selftest", "--json", *options)
    done = run(*command, env=card_environment(**variables), status=status, timeout=550)
    document = json.loads(done.stdout)
    assert (document["version"], document["emulated"], document["ok"]) == (1, True, status == 0)
    assert "These cards are emulated" in done.stderr
    return document, done.stderr


@pytest.fixture
def planted(tmp_path):
    """The variables under which each worker runs this source before its checks."""

    def plant(source):
        start = "import ctypes, os, time, npu_compat, torch, torch.distributed as dist\n" + textwrap.dedent(source)
        (tmp_path / "sitecustomize.py").write_text(
            f"import sys\nif 'npu_compat.selftest.worker' in sys.orig_argv:\n{textwrap.indent(start, '    ')}"
        )
        return {"PYTHONPATH": os.pathsep.join([str(tmp_path), card_environment()["PYTHONPATH"]])}

    return plant


@pytest.mark.ranks
@pytest.mark.slow
def test_everything_passes_on_emulated_cards_and_no_speed_is_given(tmp_path):
    document, printed = selftest_with(
        "--emulate", "--bench", status=0, NPU_COMPAT_EMULATED_CANN="9.1.0", TMPDIR=tmp_path
    )
    results = document["results"]
    assert {result["check"] for result in results} == {*plan.CHECKS, *plan.BENCHMARKS}
    # Compat: torch < 2.8. Its torch_npu has no sinks, so that check is skipped.
    lacking = {("operators.sink", "skip")} if release_of(version("torch")) < (2, 8) else set()
    assert {(result["check"], result["status"]) for result in results if result["status"] != "pass"} == lacking
    assert [result["card"] for result in results if result["check"] == "matmul.float16"] == [0, 1]
    assert {figure["value"] for result in results for figure in result["figures"]} == {None}
    assert not any(unit in printed for unit in ("TFLOP", "GB/s", " ms"))
    assert not list(tmp_path.glob("npu-compat-*"))


@pytest.mark.slow
def test_a_crash_a_hang_and_a_wrong_mask_each_cost_one_check(planted):
    variables = planted("""
        matmul, attention = torch.matmul, torch.ops.npu.npu_fusion_attention
        def faulty_matmul(a, b):
            if a.dtype == torch.float32:
                ctypes.string_at(0)
            if a.dtype == torch.float16:
                time.sleep(600)
            return matmul(a, b)
        def without_mask(*args, atten_mask=None, **options):
            return attention(*args, **options)
        def out_of_memory(*args):
            raise RuntimeError("NPU out of memory. Tried to allocate 9.00 GiB")
        without_mask.default = attention.default
        torch.matmul, torch.ops.npu.npu_fusion_attention = faulty_matmul, without_mask
        torch.ops.npu.npu_swiglu = out_of_memory
    """)
    only = ("--only", "matmul,causal", "swiglu", "video", "--only", "collectives.broadcast")
    document, printed = selftest_with("--emulate=1", "--timeout", "10", *only, status=1, **variables)
    assert {result["check"]: (result["status"], (result["reason"] or "")[:33]) for result in document["results"]} == {
        "matmul.float32": ("fail", "the process was killed by SIGSEGV"),
        "matmul.float16": ("fail", "the process gave no answer in 10 "),
        "matmul.bfloat16": ("pass", ""),
        "attention.causal": ("fail", "beyond the tolerance: 37 x 37 out"),
        "layers.swiglu": ("fail", "RuntimeError: NPU out of memory. "),
        "video.frames": ("pass", ""),
        "collectives.broadcast": ("skip", "it takes two cards, and one is vi"),
    }
    assert "expandable_segments" in printed and "2 passed, 4 failed, 1 skipped" in printed


@pytest.mark.ranks
@pytest.mark.slow
def test_a_dead_rank_is_named_and_the_other_collectives_still_run(planted):
    variables = planted("""
        if os.environ["RANK"] == "1":
            dist.broadcast = lambda *args: os.kill(os.getpid(), 9)
            all_gather = dist.all_gather
            dist.all_gather = lambda parts, ours: all_gather(parts, ours + 1)
    """)
    document, _ = selftest_with("--only", "all_reduce,broadcast,all_gather,send_recv", status=1, **variables)
    assert [result["reason"] for result in document["results"]] == [
        None,
        "rank 1 was killed by SIGKILL",
        "beyond the tolerance: parts, rank 0; parts, rank 1",
        None,
    ]


def test_an_unknown_chip_fails_with_its_remedy():
    document, printed = selftest_with(
        "--emulate", "--only", "matmul", status=1, NPU_COMPAT_EMULATED_SOC="Ascend990_1234"
    )
    assert "Ascend990_1234, emulated: the chip is newer than torch_npu" in printed
    assert {result["status"] for result in document["results"]} == {"skip"}


def test_without_a_card_it_says_so_and_exits_2():
    done = run(sys.executable, "-m", "npu_compat.selftest", env=laptop_environment(), status=2)
    assert "no Ascend card" in done.stderr and "--emulate" in done.stderr


@pytest.mark.parametrize(("options", "words"), [(["--only", "matmull"], "'matmull'"), (["--emulate=0"], "not 0")])
def test_bad_options_exit_2(options, words, capsys):
    assert main(["selftest", *options]) == 2
    assert words in capsys.readouterr().err


def test_only_takes_groups_and_names():
    assert plan.chosen(["amp", "Matmul.float16,autocast"], False) == [
        "matmul.float16",
        "amp.autocast",
        "amp.gradscaler",
    ]
    assert plan.chosen(["video"], True) == ["video.frames", *plan.BENCHMARKS]
    assert plan.chosen(["matmul_speed"], True) == ["bench.matmul_speed"]


def test_a_row_gives_the_worst_card_and_the_spread_of_figures(capsys):
    results = [
        Result(
            "bench.x", card, "pass", measures=(Measure("m", error, 0.1),), figures=(Figure("size", speed, "TFLOP/s"),)
        )
        for card, error, speed in ((0, 0.01, 250.0), (1, 0.05, 125.0))
    ]
    selftest._print_check("[1/1]", 7, results)
    printed = capsys.readouterr().out
    assert "error 5.0e-02, tolerance 1.0e-01" in printed and "size: 125.0 to 250.0 TFLOP/s" in printed
