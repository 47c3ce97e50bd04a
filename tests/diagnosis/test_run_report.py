import json
import os
import signal
import subprocess
import sys
import textwrap

import pytest
import torch

import loopback
from npu_compat.core import routes
from npu_compat.core.edits import Edits
from npu_compat.diagnosis.report.files import variables_for_run
from support import card_environment, python, run, torchrun

# Counts a fallback as a patch would, without the seconds that importing torch takes.
PRELUDE = """\
import npu_compat, multiprocessing, os, signal, subprocess, sys, time
from npu_compat.core import routes
def work(what):
    routes.fallback("cpu", what, "it ran on the CPU.")
"""
WORK_LINE = 4


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


def script_in(folder, source, name="train.py"):
    (folder.parent / name).write_text(PRELUDE + textwrap.dedent(source))
    return folder.parent / name


def reporting(folder, **variables):
    return card_environment(NPU_COMPAT_REPORT=folder / "report.json", **variables)


def reports_in(folder):
    return {path.name: json.loads(path.read_text()) for path in folder.iterdir()}


def counts(report):
    return {fallback["what"]: fallback["count"] for fallback in report["fallbacks"]}


def reports_of(folder, source, status=0):
    run(sys.executable, script_in(folder, source), env=reporting(folder), status=status)
    return reports_in(folder)


@pytest.mark.parametrize(
    ("ending", "status"),
    [("", 0), ("1 / 0", 1), ("sys.exit(3)", 3), ("os._exit(4)", 4), ("npu_compat.deactivate(); work('late')", 0)],
)
def test_one_process_writes_exactly_the_file_however_it_ends(folder, ending, status):
    reports = reports_of(folder, f"work('a'); work('a'); {ending}", status)
    assert list(reports) == ["report.json"]
    report = reports["report.json"]
    assert report["version"] == 1 and report["process"]["finished"]
    assert report["patches"]["run-report"]["state"] == "applied"
    assert counts(report) == {"a": 2}
    assert report["fallbacks"][0]["places"] == [
        {"file": str(folder.parent / "train.py"), "line": WORK_LINE, "count": 2}
    ]


def test_a_later_run_replaces_the_report_even_if_it_does_nothing(folder):
    reports_of(folder, "work('a')")
    assert {name: counts(report) for name, report in reports_of(folder, "").items()} == {"report.json": {}}


def test_sigterm_still_kills_at_once_and_the_report_is_there(folder):
    source = (
        "assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL; work('a'); os.kill(os.getpid(), signal.SIGTERM)"
    )
    report = reports_of(folder, source, -signal.SIGTERM)["report.json"]
    assert counts(report) == {"a": 1} and not report["process"]["finished"]


def test_counts_reach_the_file_while_the_process_runs(folder):
    source = """
        work('a'); work('a'); routes.ATTENTION['TND'] += 7
        while '"TND": 7' not in open(os.environ['NPU_COMPAT_REPORT']).read():
            time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    assert counts(reports_of(folder, source, -signal.SIGKILL)["report.json"]) == {"a": 2}


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_children_that_work_write_their_own_counts_and_idle_ones_nothing(folder, method):
    source = f"""
        if __name__ == "__main__":
            work("parent")
            context = multiprocessing.get_context("{method}")
            for target, argument in ((work, "first"), (work, "second"), (len, "idle")):
                context.Process(target=target, args=(argument,)).start()
    """
    reports = reports_of(folder, source)
    assert counts(reports.pop("report.json")) == {"parent": 1}
    assert sorted(list(counts(report).items()) for report in reports.values()) == [[("first", 1)], [("second", 1)]]


def test_a_launcher_leaves_only_its_ranks_reports_and_a_restarted_rank_keeps_both(folder):
    rank = script_in(folder, "work(os.environ['RANK'])", "rank.py")
    source = f"""
        for rank in "011":
            subprocess.run([sys.executable, "{rank}"], env=dict(os.environ, RANK=rank, WORLD_SIZE="2"), check=True)
    """
    reports = reports_of(folder, source)
    assert counts(reports.pop("report.rank0.json")) == {"0": 1}
    assert counts(reports.pop("report.rank1.json")) == {"1": 1}
    (restarted,) = reports
    assert restarted.startswith(f"report.rank1.{os.uname().nodename}-")


def test_scripts_of_one_run_keep_each_others_reports(folder):
    environment = card_environment(**variables_for_run(str(folder / "report.json")))
    for source in ("", "work('first')", "", "work('second')"):
        run(sys.executable, script_in(folder, source), env=environment)
    reports = reports_in(folder)
    assert counts(reports.pop("report.json")) == {"first": 1}
    assert list(map(counts, reports.values())) == [{"second": 1}]


def test_unrelated_processes_that_overlap_keep_each_others_reports(folder):
    waiting = script_in(folder, "work('first'); print(flush=True); sys.stdin.read()", "first.py")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, waiting], env=reporting(folder), **pipes) as first:
        first.stdout.readline()
        reports_of(folder, "work('second')")
    assert sorted(next(iter(counts(report))) for report in reports_in(folder).values()) == ["first", "second"]


def test_a_relative_path_is_fixed_at_the_start(folder):
    script = script_in(folder, "os.chdir('/'); work('a')")
    run(sys.executable, script, cwd=folder, env=card_environment(NPU_COMPAT_REPORT="r"))
    assert list(reports_in(folder)) == ["r"]


def test_a_stream_gets_the_report_once(folder):
    done = run(sys.executable, script_in(folder, "work('a')"), env=card_environment(NPU_COMPAT_REPORT="/dev/stdout"))
    assert counts(json.loads(done.stdout)) == {"a": 1}


@pytest.mark.parametrize(("name", "reason"), [("absent/report.json", "No such file"), (".", "is a folder")])
def test_a_path_that_cannot_be_written_stops_the_run_at_its_start(folder, name, reason):
    environment = card_environment(NPU_COMPAT_REPORT=folder / name)
    done = python("import npu_compat; print('began')", env=environment, status=1)
    assert not done.stdout and "NPU_COMPAT_REPORT: " in done.stderr and reason in done.stderr


def test_without_the_variable_nothing_is_loaded_or_wrapped():
    python("""
        import os, sys, threading, npu_compat
        assert "npu_compat.diagnosis.report.recorder" not in sys.modules
        assert threading.active_count() == 1 and not hasattr(os._exit, "__wrapped__")
    """)


@pytest.mark.ranks
def test_ranks_report_their_routes_and_torch_npus_own_fallbacks(folder):
    source = """\
        import torch
        from flash_attn import flash_attn_func
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        q = torch.ones(1, 4, 2, 16, device="cuda", dtype=torch.bfloat16)
        flash_attn_func(q, q, q)
        for _ in range(2 + int(os.environ["RANK"])):
            result = torch.special.airy_ai(torch.ones(3, device="cuda"))
        assert result.is_cuda and torch.allclose(result.cpu(), torch.special.airy_ai(torch.ones(3)))
    """
    torchrun(script_in(folder, source), env=reporting(folder))
    reports = reports_in(folder)
    assert sorted(reports) == ["report.rank0.json", "report.rank1.json"]
    for rank in (0, 1):
        report = reports[f"report.rank{rank}.json"]
        assert sum(report["attention"].values()) == 1
        (fallback,) = report["fallbacks"]
        assert (fallback["kind"], fallback["what"]) == ("cpu", "aten::special_airy_ai.out")
        assert [(place["line"], place["count"]) for place in fallback["places"]] == [(WORK_LINE + 7, 2 + rank)]


@pytest.mark.parametrize("shape", [(), (3,)])
@pytest.mark.parametrize("dtype", ["float16", "float32", "int32"])
def test_counting_torch_npus_fallbacks_changes_no_result(shape, dtype):

    from npu_compat.diagnosis.report.operators import count_cpu_fallbacks

    def results():
        x = torch.full(shape, 2, dtype=getattr(torch, dtype)).to("cuda")
        special = torch.special
        return [torch.copysign(x, -1e-30), special.xlog1py(0.1, x), special.zeta(x.float(), 3), x.float().lgamma_()]

    expected, edits = results(), Edits()
    try:
        count_cpu_fallbacks(edits)
        with pytest.warns(routes.FallbackWarning, match="runs it on the CPU"):
            actual = results()
    finally:
        edits.undo()
    torch.testing.assert_close([each.cpu() for each in actual], [each.cpu() for each in expected], rtol=0, atol=0)
    counted = counts(routes.snapshot())
    assert counted["aten::special_zeta.out"] == 1
    results()
    assert counts(routes.snapshot()) == counted


def test_a_fallback_is_counted_in_a_namespace_that_comes_later_until_it_gets_an_npu_kernel():
    from npu_compat.diagnosis.report.operators import count_cpu_fallbacks

    edits, library = Edits(), torch.library.Library("latecomer", "DEF")
    try:
        count_cpu_fallbacks(edits)
        library.define("twice(Tensor x) -> Tensor")
        library.impl("twice", lambda x: x * 2, "CPU")
        assert torch.ops.latecomer.twice(torch.ones(1)).item() == 2
        with pytest.warns(routes.FallbackWarning, match="latecomer::twice"):
            assert torch.ops.latecomer.twice(torch.ones(1, device="cuda")).item() == 2
        library.impl("twice", lambda x: x + x, "PrivateUse1")
        assert torch.ops.latecomer.twice(torch.ones(1, device="cuda")).item() == 2
    finally:
        edits.undo()
        library._destroy()
    assert counts(routes.snapshot()) == {"latecomer::twice": 1}


@pytest.mark.frameworks
def test_ray_workers_that_compute_each_write_a_report_and_rays_other_processes_none(folder):
    source = """
        import ray

        @ray.remote(num_gpus=1)
        class Worker:
            def attend(self, times):
                import torch
                from flash_attn import flash_attn_func

                q = torch.ones(1, 4, 2, 16, device="cuda", dtype=torch.bfloat16)
                for _ in range(times):
                    flash_attn_func(q, q, q)

        ray.init(num_cpus=2, include_dashboard=False, object_store_memory=100 << 20)
        workers = [Worker.remote(), Worker.remote()]
        ray.get([worker.attend.remote(times) for worker, times in zip(workers, (1, 2))])
    """
    command = (sys.executable, "-m", "npu_compat", "run", "--report", folder / "report.json", script_in(folder, source))
    run(*loopback.only(*command), env=card_environment(**loopback.RAY_VARIABLES))
    assert sorted(sum(report["attention"].values()) for report in reports_in(folder).values()) == [1, 2]
