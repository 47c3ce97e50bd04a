"""Warnings and memory snapshots name the user's line, and a healthy job's log is quiet and holds no secret."""

import sys
import warnings

import pytest
import torch

from support import card_environment, python


def test_each_line_gets_torchs_warning_once():
    x = torch.ones(1)
    torch.set_warn_always(True)
    try:
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("default")
            for _ in range(2):
                first = sys._getframe().f_lineno + 1
                torch.tensor(x)
                torch.tensor(x, device="cuda")
            warnings.filterwarnings("error", module=__name__)
            with pytest.raises(UserWarning, match="To copy construct"):
                torch.tensor(x)
    finally:
        torch.set_warn_always(False)
    assert [(warning.filename, warning.lineno) for warning in said] == [(__file__, first), (__file__, first + 1)]


def test_a_warning_of_a_wrapped_python_function_names_the_caller():
    with pytest.warns(UserWarning, match="dtype is not supported") as said:
        torch.autocast("cuda", dtype=torch.int8)
    assert "npu_compat/patches" not in said[0].filename


def test_a_memory_snapshot_names_the_users_line():
    torch.cuda.memory._record_memory_history(stacks="python")
    try:
        line, held = sys._getframe().f_lineno, torch.empty(123_456, dtype=torch.uint8, device="cuda")
        snapshot = torch.cuda.memory._snapshot()
    finally:
        torch.cuda.memory._record_memory_history(None)
    blocks = [block for segment in snapshot["segments"] for block in segment["blocks"]]
    (block,) = [
        block for block in blocks if block["state"] == "active_allocated" and block["address"] == held.data_ptr()
    ]
    event = [event for event in snapshot["device_traces"][0] if event["action"] == "alloc"][-1]
    assert {(entry["frames"][0]["filename"], entry["frames"][0]["line"]) for entry in (block, event)} == {
        (__file__, line)
    }


def test_a_healthy_job_logs_no_warning_and_no_secret():
    source = """
        import copy, logging, os, warnings
        logging.basicConfig(level=logging.INFO)
        import npu_compat, torch
        os.getenv("MADE_UP_TOKEN"), os.environ.get("OTHER_TOKEN")
        x = torch.ones(2, 3, device="cuda")
        torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
        torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 3).cuda())
        torch.set_warn_always(True)
        with warnings.catch_warnings(record=True) as said:
            for _ in ("with the default filters", "with all warnings on"):
                torch.zeros_like(x), torch.randn_like(x), copy.deepcopy(x)
                warnings.simplefilter("always")
            assert not said, said[0]
            warnings.warn("Cannot create tensor for another reason")
        assert "another reason" in str(said[0].message)
        logging.getLogger("torch_npu.env").warning("a message of its own")
    """
    log = python(source, env=card_environment(MADE_UP_TOKEN="made-up-value", OTHER_TOKEN="made-up-value")).stderr
    assert "made-up-value" not in log and "get env" not in log and "a message of its own" in log
    assert "Cannot create tensor with" not in log
