import os
from datetime import timedelta
from unittest import mock

import pytest

from npu_compat.core.routes import FallbackWarning
from npu_compat.processes import allocator, derived
from support import card_environment, python


@pytest.mark.parametrize(
    ("source", "value", "target"),
    [
        ("NCCL_SOCKET_IFNAME", "^docker,lo", "HCCL_SOCKET_IFNAME"),
        ("CUDA_LAUNCH_BLOCKING", "1", "ASCEND_LAUNCH_BLOCKING"),
        ("NCCL_ASYNC_ERROR_HANDLING", "0", "TORCH_HCCL_ASYNC_ERROR_HANDLING"),
        ("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:128", "PYTORCH_NPU_ALLOC_CONF"),
    ],
)
def test_a_setting_is_carried_over_unless_the_ascend_one_is_set(monkeypatch, source, value, target):
    monkeypatch.delenv(target, raising=False)
    monkeypatch.setenv(source, value)
    assert os.environ[target] == value
    monkeypatch.delenv(source)
    assert target not in os.environ
    monkeypatch.setenv(target, "theirs")
    monkeypatch.setenv(source, value)
    assert os.environ[target] == "theirs"


def test_the_buffer_size_is_never_carried_over():
    source = "import npu_compat, os; print(os.getenv('HCCL_BUFFSIZE'), os.getenv('HCCL_SOCKET_IFNAME'))"
    assert python(source, env=card_environment(NCCL_BUFFSIZE=4194304, NCCL_SOCKET_IFNAME="lo")).stdout == "None lo\n"


def test_a_value_that_ascend_refuses_is_left_behind(monkeypatch):
    with pytest.warns(FallbackWarning, match="CUDA_LAUNCH_BLOCKING=yes is not carried over"):
        monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "yes")
    assert "ASCEND_LAUNCH_BLOCKING" not in os.environ


@pytest.mark.parametrize(
    ("value", "kept", "dropped"),
    [
        ("", "", 0),
        ("backend:native, max_split_size_mb : 64,", "max_split_size_mb:64", 0),
        ("backend:cudaMallocAsync,expandable_segments:True", "expandable_segments:True", 1),
        (
            "max_split_size_mb:64,expandable_segments:True,garbage_collection_threshold:0.6",
            "expandable_segments:True",
            2,
        ),
        ("expandable_segments:False,max_split_size_mb:64", "expandable_segments:False,max_split_size_mb:64", 0),
        ("roundup_power2_divisions:[256:1,>:4],x:1", "roundup_power2_divisions:[256:1,>:4]", 1),
    ],
)
def test_allocator_options_are_sifted(value, kept, dropped):
    options, reasons = allocator.sift(value, lambda key: key not in ("backend", "x"))
    assert (",".join(options.values()), len(reasons)) == (kept, dropped)


EVERY_CUDA_OPTION = (
    "backend:cudaMallocAsync,max_split_size_mb:128,garbage_collection_threshold:0.6,expandable_segments:True,"
    "roundup_power2_divisions:[256:1,512:2],max_non_split_rounding_mb:64,large_segment_size_mb:20,"
    "per_process_memory_fraction:0.9,release_lock_on_cudamalloc:True,pinned_use_cuda_host_register:True,"
    "pinned_num_register_threads:8,pinned_use_background_threads:False,pinned_reserve_segment_size_mb:1,"
    "pinned_max_round_threshold_mb:64,pinned_max_cached_size_mb:64,graph_capture_record_stream_reuse:True"
)


@pytest.mark.parametrize("variables", [["PYTORCH_CUDA_ALLOC_CONF"], ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"]])
def test_the_installed_torch_npu_starts_under_every_cuda_allocator_option(variables):
    source = f"""
        import npu_compat, os, torch
        assert torch.ones(3, device="cuda").sum().item() == 3
        assert os.environ["PYTORCH_CUDA_ALLOC_CONF"] == {EVERY_CUDA_OPTION!r}
    """
    done = python(source, env=card_environment(**dict.fromkeys(variables, EVERY_CUDA_OPTION)))
    assert "pinned_use_cuda_host_register:True (this torch_npu has no such option)" in done.stderr
    assert "max_split_size_mb:128 (torch_npu refuses it beside" in done.stderr


@pytest.fixture
def start_group():
    import torch.distributed as dist

    def start(**options):
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, **options)
        return dist

    yield start
    dist.destroy_process_group()
    for name in ("HCCL_CONNECT_TIMEOUT", "HCCL_EXEC_TIMEOUT"):
        derived.offer(name, None)


@pytest.mark.filterwarnings("ignore:npu_compat")
@pytest.mark.parametrize(
    ("seconds", "connect", "execute"), [(30, "120", None), (900, "900", None), (10800, "7200", "10740")]
)
def test_hccl_waits_as_long_as_the_group(start_group, seconds, connect, execute):
    start_group(timeout=timedelta(seconds=seconds))
    assert (os.environ["HCCL_CONNECT_TIMEOUT"], os.environ.get("HCCL_EXEC_TIMEOUT")) == (connect, execute)


def test_the_most_patient_group_counts(start_group):
    dist = start_group(timeout=timedelta(seconds=300))
    dist.new_group([0], timedelta(seconds=700))
    dist.new_group([0], timedelta(seconds=200))
    assert os.environ["HCCL_CONNECT_TIMEOUT"] == "700"


def test_the_users_connect_timeout_wins(start_group, monkeypatch):
    monkeypatch.setenv("HCCL_CONNECT_TIMEOUT", "150")
    start_group()
    assert os.environ["HCCL_CONNECT_TIMEOUT"] == "150"


@pytest.mark.parametrize(
    ("variables", "first_line", "use_tf"),
    [
        ({}, "", "0"),
        ({"USE_TF": "1"}, "", "1"),
        ({"FORCE_TF_AVAILABLE": "1"}, "", "None"),
        ({}, "import sys; sys.modules['tensorflow'] = sys", "None"),
    ],
)
def test_tensorflow_is_kept_out_unless_asked_for(variables, first_line, use_tf):
    source = f"{first_line}\nimport npu_compat, os; print(os.getenv('USE_TF'))"
    assert python(source, env=card_environment(**variables)).stdout == f"{use_tf}\n"


@pytest.mark.parametrize("imports", ["npu_compat, transformers", "transformers, npu_compat"])
def test_transformers_4_does_not_load_an_installed_tensorflow(tmp_path, imports):
    if not hasattr(pytest.importorskip("transformers").utils, "is_tf_available"):
        pytest.skip("transformers 5 has no TensorFlow support")
    (tmp_path / "tensorflow.py").write_text("raise SystemExit('TensorFlow was loaded')")
    (tmp_path / "tensorflow-2.16.0.dist-info").mkdir()
    (tmp_path / "tensorflow-2.16.0.dist-info" / "METADATA").write_text("Name: tensorflow\nVersion: 2.16.0\n")
    source = f"import {imports}, transformers.image_transforms"
    python(source, cwd=tmp_path)
    if imports.startswith("npu_compat"):
        assert "TensorFlow was loaded" in python(source, cwd=tmp_path, env=card_environment(USE_TF=1), status=1).stderr


@pytest.mark.parametrize(("value", "older"), [("0", "0"), ("1", "1"), ("2", "0"), ("3", "1")])
def test_error_handling_also_reaches_the_name_that_older_releases_read(monkeypatch, value, older):
    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", value)
    assert (os.environ["TORCH_HCCL_ASYNC_ERROR_HANDLING"], os.environ["HCCL_ASYNC_ERROR_HANDLING"]) == (value, older)
    monkeypatch.delenv("TORCH_NCCL_ASYNC_ERROR_HANDLING")
    assert "HCCL_ASYNC_ERROR_HANDLING" not in os.environ


def test_blocking_wait_is_set_under_the_name_that_this_release_reads(monkeypatch):
    import torch

    monkeypatch.setenv("TORCH_NCCL_BLOCKING_WAIT", "1")
    assert os.environ["TORCH_HCCL_BLOCKING_WAIT"] == "1"
    assert os.environ.get("HCCL_BLOCKING_WAIT") == ("1" if torch.__version__ < "2.11" else None)


@pytest.mark.parametrize(
    ("variables", "ranges"),
    [
        ({}, [None, None]),
        ({"RAY_RAYLET_PID": "1"}, ["auto", "auto"]),
        ({"RAY_RAYLET_PID": "1", "HCCL_IF_BASE_PORT": "50000", "HCCL_NPU_SOCKET_PORT_RANGE": "61000"}, [None, "61000"]),
        ({"RAY_RAYLET_PID": "1", "NPU_COMPAT_EMULATED_SOC": "Ascend910B"}, [None, None]),
        ({"RAY_RAYLET_PID": "1", "NPU_COMPAT_EMULATED_SOC": "Ascend310P3"}, [None, None]),
    ],
)
def test_only_rays_workers_take_free_ports(start_group, variables, ranges):
    import torch

    torch.cuda.init()  # torch_npu must read the chip's name before the test changes it.
    with mock.patch.dict(os.environ, variables):
        start_group()
        assert [os.getenv(f"HCCL_{side}_SOCKET_PORT_RANGE") for side in ("HOST", "NPU")] == ranges


def test_a_short_timeout_holds_and_gives_no_warning(start_group, capfd):
    import torch

    limit = timedelta(minutes=10)
    dist = start_group(timeout=limit)
    for group in (dist.group.WORLD, dist.new_group([0], timeout=limit)):
        assert group._get_backend(torch.device("cuda")).options._timeout == limit
    assert "watchdog" not in capfd.readouterr().err


def test_timeouts_of_later_groups():
    python("""
        import npu_compat, os, pytest, torch, torch.distributed as dist, warnings
        import torch.testing._internal.distributed.fake_pg
        from datetime import timedelta
        from torch.distributed.distributed_c10d import _set_pg_timeout

        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            gloo = dist.new_group(backend="gloo", timeout=timedelta(days=30))
            assert "HCCL_EXEC_TIMEOUT" not in os.environ
            for group in (gloo, dist.group.WORLD):
                _set_pg_timeout(timedelta(seconds=100), group)
                assert group._get_backend(torch.device("cuda")).options._timeout == timedelta(seconds=100)
        _set_pg_timeout(timedelta(seconds=100), dist.new_group(backend="fake"))
        with pytest.warns(UserWarning, match="waits 1836 s.*not the group's 7200 s.*before the first group"):
            dist.new_group(timeout=timedelta(hours=2))
    """)
