"""Patches for error explanations and the run report."""

from npu_compat.core.table import Patch

PATCHES: tuple[Patch, ...] = (
    Patch(
        "explain-errors",
        None,
        "diagnosis.errors.hooks:explain_uncaught_errors",
        "An uncaught Ascend error, in any thread, gains its cause and remedy under the traceback.",
    ),
    Patch(
        "explain-child-errors",
        "multiprocessing.process",
        "diagnosis.errors.hooks:explain_errors_of_child_processes",
        "An Ascend error that ends a multiprocessing.Process gains its cause and remedy too.",
    ),
    Patch(
        "explain-notebook-errors",
        "IPython.core.interactiveshell",
        "diagnosis.errors.hooks:explain_errors_in_ipython",
        "An Ascend error in IPython or Jupyter gains its cause and remedy under the cell's traceback.",
    ),
    Patch(
        "exit-summary",
        None,
        "diagnosis.report.summary:print_at_exit",
        "A process that took slower routes ends with a few lines on them, even if it ignores all warnings.",
    ),
    Patch(
        "run-report",
        None,
        "_layer:keep_report_file",
        "With NPU_COMPAT_REPORT=FILE, each process that uses a card writes its run report.",
    ),
    Patch(
        "run-report-operators",
        "torch_npu",
        "diagnosis.report:count_torch_npu_fallbacks",
        "With NPU_COMPAT_REPORT=FILE, the operators that torch_npu itself runs on the CPU are counted too.",
    ),
    Patch(
        "run-compare",
        "torch_npu",
        "diagnosis.compare:compare_with_the_cpu",
        "Under `npu-compat run --compare`, the first calls of each operator are recomputed on the CPU and compared.",
    ),
)
