import pytest

from support import card_environment, python

FAIL = "raise RuntimeError('NPU out of memory. Tried to allocate 3.00 GiB')"
CAUSE = "npu_compat: cause: The card is out of memory"


def stderr_of(source, status=1, **options):
    return python(f"import npu_compat, sys, threading\n{source}", status=status, **options).stderr


def test_the_traceback_is_kept_and_the_explanation_follows_it():
    explained = stderr_of(FAIL)
    plain = stderr_of(FAIL, env=card_environment(NPU_COMPAT_DISABLE="explain_errors"))
    cause, remedy = explained.removeprefix(plain).splitlines()
    assert cause.startswith(CAUSE) and "3.00 GiB" in cause
    assert "expandable_segments" in remedy


@pytest.mark.parametrize(
    ("source", "status"),
    [
        (f"def work(): {FAIL}\nthreading.Thread(target=work).start()", 0),
        (f"try: {FAIL}\nexcept RuntimeError as error: raise ValueError('step failed') from error", 1),
        (f"try: {FAIL}\nfinally: {{}}['key']", 1),
        (f"sys.excepthook = lambda *failure: print('a hook that calls no other')\n{FAIL}", 1),
        (f"import multiprocessing as mp\ndef work(): {FAIL}\nmp.get_context('fork').Process(target=work).start()", 0),
    ],
    ids=["thread", "cause", "context", "replaced hook", "child process"],
)
def test_it_is_explained_once_wherever_it_surfaces(source, status):
    assert stderr_of(source, status).count(CAUSE) == 1


@pytest.mark.parametrize(
    "source",
    [
        "raise ValueError('step 507015 failed')",
        f"try: {FAIL}\nexcept RuntimeError: raise ValueError('hidden') from None",
        "class Odd(Exception):\n  def __str__(self): raise TypeError\nraise Odd",
        f"npu_compat.deactivate()\nassert sys.excepthook is sys.__excepthook__\n{FAIL}",
    ],
    ids=["ordinary", "suppressed", "unprintable", "deactivated"],
)
def test_other_errors_are_left_alone(source):
    printed = stderr_of(source)
    assert printed.count("Traceback") == 1
    assert "npu_compat" not in printed and "AssertionError" not in printed


def test_deactivate_keeps_a_hook_that_was_put_over_ours():
    later = "ours = sys.excepthook\nsys.excepthook = lambda *failure: (ours(*failure), sys.stderr.write('later'))"
    printed = stderr_of(f"{later}\nnpu_compat.deactivate()\n{FAIL}")
    assert printed.endswith("GiB\nlater")


def test_a_real_error_is_explained_under_the_hooks_of_torch_npu_and_distributed():
    printed = stderr_of(
        "import torch, torch.distributed as dist\n"
        "from torch.distributed.elastic.multiprocessing.errors import record\n"
        "dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)\n"
        "record(lambda: torch.ops.custom.npu_sparse_attn)()",
        env=card_environment(GLOO_SOCKET_IFNAME="lo"),
    )
    assert printed.count("[rank0]: npu_compat: cause: A custom operator (npu_sparse_attn)") == 1


def test_a_torch_npu_that_does_not_load_is_explained_though_the_layer_goes_off(tmp_path):
    (tmp_path / "torch.py").write_text("import torch_npu")
    (tmp_path / "torch_npu.py").write_text("raise ImportError('libhccl.so: cannot open shared object file')")
    printed = stderr_of("import torch", cwd=tmp_path)
    assert "npu_compat is off" in printed
    assert printed.count("npu_compat: cause: CANN is not installed") == 1


@pytest.mark.frameworks
def test_ipython_explains_a_cell_once_and_leaves_other_cells_alone():
    printed = stderr_of(
        "from IPython import InteractiveShell\n"
        "from traitlets.config import Config\n"
        "shell = InteractiveShell.instance(config=Config(HistoryManager={'enabled': False}))\n"
        f"for cell in ['1 / 0', {FAIL!r}, '1 +', '2', {FAIL!r}]: shell.run_cell(cell)",
        status=0,
    )
    assert printed.count("npu_compat: cause") == printed.count(CAUSE) == 2


@pytest.mark.frameworks
def test_jupyter_shows_the_explanation_in_the_cell(tmp_path):
    source = f"""
        from jupyter_client.manager import KernelManager
        manager = KernelManager(transport="ipc", ip="kernel")
        manager.start_kernel()
        try:
            client = manager.blocking_client()
            client.start_channels()
            client.wait_for_ready(120)
            for cell in ("import npu_compat", {FAIL!r}):
                client.execute_interactive(cell, timeout=120, output_hook=lambda message: print(message["content"]))
        finally:
            manager.shutdown_kernel(now=True)
    """
    shown = python(source, cwd=tmp_path, env=card_environment(IPYTHONDIR=tmp_path, JUPYTER_DATA_DIR=tmp_path)).stdout
    assert shown.index("'ename': 'RuntimeError'") < shown.index(CAUSE)


def test_an_operator_with_a_kernel_for_another_device_only_is_explained():
    printed = stderr_of(
        "import torch\n"
        "torch.library.define('ops::double', '(Tensor x) -> Tensor')\n"
        "torch.library.impl('ops::double', 'XPU', lambda x: x * 2)\n"
        "torch.ops.ops.double(torch.ones(1, device='cuda'))"
    )
    assert "'CPU' backend" in printed and "npu_compat: cause: ops::double has no kernel for the NPU" in printed


def test_a_job_that_dies_in_its_own_extension_is_told_which_package_to_name():
    source = "exec('def attend(x): return _C.attend(x)\\nattend(1)', {'__name__': 'detector.layers.ops'})"
    assert "NPU_COMPAT_NATIVE=detector," in stderr_of(source)
