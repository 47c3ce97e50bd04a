"""The lines with which a job ends. Only the last test needs torch, since a route is counted by one plain call."""

import sys
import textwrap

import pytest

from support import python, run

JOB = """
import npu_compat, warnings
from npu_compat.core import routes
{filters}
for _ in range(3):
    routes.fallback("cpu", "std", "std runs on the CPU.")
routes.fallback("unfused", "norm", "the norm is not fused.")
routes.fallback("changed", "variable", "a variable is carried over.")
"""


def summary_of(source, *options):
    lines = run(sys.executable, *options, "-c", textwrap.dedent(source)).stderr.splitlines()
    start = next((number for number, line in enumerate(lines) if "slower routes" in line), len(lines))
    return [line.strip() for line in lines[start + 1 :]]


@pytest.mark.parametrize(
    ("filters", "options"),
    [
        ("", ()),
        ("", ("-W", "ignore")),
        ("warnings.filterwarnings('ignore')", ()),
        ("warnings.filterwarnings('ignore', message='.*', category=UserWarning)", ()),
        ("warnings.warn = warnings.showwarning = lambda *args, **kwargs: None", ()),
    ],
)
def test_hiding_every_warning_does_not_hide_the_slower_routes(filters, options):
    expected = ["ran on the CPU: std x 3 (<string>:6)", "stayed unfused: norm x 1 (<string>:7)"]
    assert summary_of(JOB.format(filters=filters), *options) == expected


@pytest.mark.parametrize(
    ("filters", "options"),
    [
        ("", ("-W", "ignore:npu_compat")),
        ("warnings.simplefilter('ignore')", ("-W", "ignore:npu_compat")),
        ("warnings.simplefilter('ignore', npu_compat.FallbackWarning)", ()),
    ],
)
def test_a_filter_that_names_us_silences_everything(filters, options):
    assert run(sys.executable, *options, "-c", JOB.format(filters=filters)).stderr == ""


def test_a_filter_for_one_notice_hides_only_that_route():
    filters = "warnings.filterwarnings('ignore', message='npu_compat: std')"
    assert summary_of(JOB.format(filters=filters)) == ["stayed unfused: norm x 1 (<string>:7)"]


def test_a_job_with_nothing_to_report_prints_nothing():
    job = "import npu_compat.core.routes as routes; routes.fallback('changed', 'variable', 'it is carried over.')"
    assert run(sys.executable, "-W", "ignore", "-c", job).stderr == ""


def test_a_forked_child_reports_its_own_routes_only():
    child = """
import multiprocessing
child = multiprocessing.get_context("fork").Process(target=routes.fallback, args=("eager", "graph", "no graph."))
child.start(), child.join()
"""
    text = "\n".join(summary_of(JOB.format(filters="") + child, "-W", "ignore"))
    assert text.count("graph x 1") == text.count("std x 3") == 1


def test_a_route_in_the_backward_pass_names_the_line_that_started_it():
    job = """
        import npu_compat, torch
        from npu_compat.core import routes
        x = torch.ones(2, device="cuda", requires_grad=True)
        hook = eval("lambda gradient: routes.fallback('cpu', 'hook', 'why')", {"routes": routes, "__name__": "torch"})
        x.register_hook(hook)
        (x * 2).sum().backward()
    """
    assert "hook x 1 (<string>:7)" in python(job).stderr
