"""``torch.profiler`` over torch_npu's. The emulator has no device side to record."""

import gc
import gzip
import json

import pytest
import torch
from torch.profiler import ProfilerActivity, profile, record_function, schedule, tensorboard_trace_handler

import npu_compat

pytestmark = pytest.mark.filterwarnings("ignore:npu_compat")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_table_counts_each_range():
    x = torch.ones(3, device="cuda")
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA], record_shapes=True) as profiled:
        for _ in range(3):
            with record_function("mine"):
                x.mul(x)
    averages = profiled.key_averages()
    assert {row.key: row.count for row in averages}["mine"] == 3
    assert "aten::mul" in averages.table(sort_by="cuda_time_total")
    assert [fallback["what"] for fallback in npu_compat.report()["fallbacks"]] == ["profiler table"]


def test_a_schedule_writes_the_active_steps(tmp_path):
    handler = tensorboard_trace_handler("traces", use_gzip=True)
    with profile(schedule=schedule(wait=1, warmup=1, active=1, repeat=1), on_trace_ready=handler) as profiled:
        for step in range(4):
            with record_function(f"mine {step}"):
                torch.ones(1, device="cuda")
            profiled.step()
    (trace,) = (tmp_path / "traces").iterdir()
    names = {row.get("name", "") for row in json.loads(gzip.decompress(trace.read_bytes()))}
    assert {name for name in names if name.startswith("mine")} == {"mine 2"}


def test_freeing_one_profile_takes_only_its_own_data(tmp_path):
    profiles = []
    for name in ("first", "second"):
        with profile() as profiled, record_function(name):
            profiles.append(profiled)
    del profiles[0]
    gc.collect()
    assert "second" in {row.key for row in profiled.key_averages()}
    del profiles, profiled
    gc.collect()
    assert not list(tmp_path.iterdir())


def test_a_cpu_profile_is_torchs_own():
    with profile(activities=[ProfilerActivity.CPU]) as profiled:
        torch.ones(1)
    assert profiled.profiler.kineto_results and not npu_compat.report()["fallbacks"]
