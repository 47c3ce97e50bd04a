"""What ``import npu_compat`` does, in fresh processes."""

import json

import pytest

import npu_compat
from support import card_environment, laptop_environment, python

PRINT_STATUS = "import json, npu_compat; print(json.dumps(npu_compat.status()))"
# A server with cards, as far as its device files go.
WITH_DEVICE_FILES = """
import os, sys
os.environ["NPU_COMPAT"] = "0"
import npu_compat
from npu_compat.core import hardware
hardware.DEVICE_FOLDER = os.getcwd()
del os.environ["NPU_COMPAT"]
npu_compat.activate()
"""


def status(**options):
    return json.loads(python(PRINT_STATUS, **options).stdout)


def test_the_public_names():
    assert sorted(npu_compat.__all__) == [
        "FallbackWarning",
        "__version__",
        "activate",
        "deactivate",
        "report",
        "status",
    ]


def test_no_patch_failed_in_this_process():
    import torch  # noqa: F401

    patches = npu_compat.status()["patches"]
    assert {name: patch["reason"] for name, patch in patches.items() if patch["state"] == "failed"} == {}
    assert patches["moves"]["state"] == "applied"


def test_without_a_card_nothing_changes():
    done = python(
        """
        import os, sys, warnings
        before = dict(os.environ), list(sys.meta_path), list(sys.path), sys.excepthook, list(warnings.filters)
        import npu_compat
        assert before == (dict(os.environ), sys.meta_path, sys.path, sys.excepthook, warnings.filters)
        assert "no Ascend card" in npu_compat.status()["reason"] and not npu_compat.status()["active"]
        import importlib.util, torch
        assert not torch.cuda.is_available() and type(torch.zeros).__name__ == "builtin_function_or_method"
        assert importlib.util.find_spec("flash_attn") is None
        """,
        env=laptop_environment(),
    )
    assert done.stderr == ""


def test_the_import_loads_nothing_heavy():
    source = "import npu_compat as n, sys; print(n.status()['active'], {'torch', 'numpy'} & {*sys.modules})"
    assert python(source).stdout == "True set()\n"


def test_switches():
    off = status(env=card_environment(NPU_COMPAT="0", NPU_COMPAT_REQUIRE="1"))
    assert (off["version"], off["active"], off["reason"], off["emulated"]) == (1, False, "NPU_COMPAT=0", True)
    patches = status(env=card_environment(NPU_COMPAT_DISABLE=" moves,nccl ,flash_attn"))["patches"]
    assert {name for name, patch in patches.items() if patch["reason"] == "NPU_COMPAT_DISABLE"} == {
        "moves",
        "nccl",
        "flash-attn",
    }
    assert (patches["moves"]["state"], patches["factories"]["state"]) == ("skipped", "pending")


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"NPU_COMPAT_REQUIRE": "1"}, "NPU_COMPAT_REQUIRE=1, but no Ascend card"),
        ({"NPU_COMPAT_DISABLE": "moves,mvoes"}, "no such patch: mvoes"),
        ({"NPU_COMPAT": "maybe"}, "NPU_COMPAT must be 0 or 1"),
    ],
)
def test_errors_name_their_cause(variables, cause):
    assert cause in python("import npu_compat", env=laptop_environment(**variables), status=1).stderr


def test_cards_without_torch_npu_get_a_warning(tmp_path):
    (tmp_path / "davinci0").touch()
    done = python(
        WITH_DEVICE_FILES + "assert not npu_compat.status()['active']", env=laptop_environment(), cwd=tmp_path
    )
    assert "torch_npu is not installed" in done.stderr and "pip install torch_npu" in done.stderr


@pytest.mark.parametrize(("required", "exit_status"), [("0", 0), ("1", 1)])
def test_cards_with_a_torch_npu_that_does_not_load(tmp_path, required, exit_status):
    (tmp_path / "davinci0").touch()
    (tmp_path / "torch_npu.py").write_text("raise ImportError('libhccl.so: cannot open shared object file')")
    source = (
        WITH_DEVICE_FILES + "import torch; assert not npu_compat.status()['active'] and not torch.cuda.is_available()"
    )
    done = python(source, env=laptop_environment(NPU_COMPAT_REQUIRE=required), cwd=tmp_path, status=exit_status)
    assert "does not load (ImportError: libhccl.so" in done.stderr and "set_env.sh" in done.stderr


@pytest.mark.parametrize(("required", "exit_status"), [("0", 0), ("1", 1)])
def test_a_torch_that_is_too_old_gets_one_message(tmp_path, required, exit_status):
    (tmp_path / "torch").mkdir()
    for name in ("davinci0", "torch_npu.py", "torch/__init__.py"):
        (tmp_path / name).touch()
    (tmp_path / "torch/version.py").write_text("__version__ = '2.4.0+cpu'")
    source = WITH_DEVICE_FILES + "import torch; assert not npu_compat.status()['active']"
    done = python(source, env=laptop_environment(NPU_COMPAT_REQUIRE=required), cwd=tmp_path, status=exit_status)
    assert done.stderr.count("torch 2.4.0+cpu is too old: npu_compat needs torch 2.5.1") == 1


WORKS = """
import torch
assert torch.cuda.is_available() and not torch.npu.is_initialized()
assert torch.ones(1).cuda().is_npu and "failed" not in {p["state"] for p in npu_compat.status()["patches"].values()}
"""


def test_torch_npu_first_with_no_autoload():
    python("import npu_compat, torch_npu" + WORKS, env=card_environment(TORCH_DEVICE_BACKEND_AUTOLOAD="0"))


def test_threads_import_torch_at_once_with_no_autoload():
    source = """
import concurrent.futures, npu_compat
def use(_):
    import torch
    return torch.cuda.is_available()
with concurrent.futures.ThreadPoolExecutor(4) as threads:
    assert all(threads.map(use, range(4)))"""
    python(source + WORKS, env=card_environment(TORCH_DEVICE_BACKEND_AUTOLOAD="0"))


def test_transfer_to_npu_after_us_is_not_loaded():
    source = "import npu_compat\nfrom torch_npu.contrib import transfer_to_npu" + WORKS
    done = python(source + "assert torch.jit.script.__module__.startswith('torch.jit')")
    assert "Remove the line `from torch_npu.contrib import transfer_to_npu`" in done.stderr


def test_transfer_to_npu_before_us_names_the_line(tmp_path):
    (tmp_path / "port.py").write_text("from torch_npu.contrib import transfer_to_npu")
    error = python("import port, npu_compat", cwd=tmp_path, status=1).stderr
    assert f"Remove the line `from torch_npu.contrib import transfer_to_npu` from {tmp_path}/port.py" in error
