"""Runs checks on one card, with the layer on, and sends each result as it comes."""

from __future__ import annotations

import importlib
import json
import traceback
from pathlib import Path

import npu_compat
from npu_compat.diagnosis import isolation
from npu_compat.diagnosis.isolation import Message
from npu_compat.selftest.results import Figure, Measure, NotApplicable


def _failure(error: BaseException) -> Message:
    return {"error": isolation.described(error), "log": traceback.format_exc()}


def _start(job: Message) -> None:
    import torch

    if not (status := npu_compat.status())["active"]:
        raise RuntimeError(f"npu_compat is off: {status['reason']}")
    torch.cuda.set_device(job["card"])
    _touch_the_card()
    if job["store"]:
        torch.distributed.init_process_group(
            "nccl", init_method=f"file://{job['store']}", rank=job["card"], world_size=job["ranks"]
        )
        torch.distributed.barrier()


def _touch_the_card() -> None:
    import torch

    torch.ones(1, device="cuda").cpu()


def _run(check: str, job: Message) -> Message:
    import torch

    from npu_compat.selftest.checks.common import Setting

    group, _, name = check.partition(".")
    outcome: Message = {"measures": [], "figures": [], "notes": []}
    torch.manual_seed(0)
    try:
        function = getattr(importlib.import_module(f"npu_compat.selftest.checks.{group}"), name)
        for item in function(Setting(job["emulated"], Path(job["folder"]))):
            if isinstance(item, Figure):
                outcome["figures"].append(item._replace(value=None) if job["emulated"] else item)
            else:
                outcome["measures" if isinstance(item, Measure) else "notes"].append(item)
        torch.cuda.synchronize()  # A failure in the card's queue belongs to this check.
    except NotApplicable as reason:
        outcome["skip"] = str(reason)
    except Exception as error:
        outcome.update(_failure(error))
    return outcome


def main() -> None:
    send, (argument,) = isolation.connect_to_parent()
    job = json.loads(argument)
    try:
        _start(job)
    except Exception as error:
        send(_failure(error))
        return
    send({})
    import torch

    for check in job["checks"]:
        outcome = _run(check, job)
        if "error" in outcome:
            try:
                _touch_the_card()
            except Exception:  # After some faults every operator fails, until the process is replaced.
                outcome["spoilt"] = True
        send(outcome)
        if job["store"] and "error" not in outcome:
            torch.distributed.barrier()  # So that a death is laid to the right check.
    if job["store"]:
        torch.distributed.destroy_process_group()
