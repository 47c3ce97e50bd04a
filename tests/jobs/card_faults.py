"""Fails one operator call of a small job at a time, with torch_npu's task queue on, and writes down how the job ended.

It runs over tests/helpers/recorder/failing.cpp, which computes nothing. Each job takes its step twice, so that a fault
meets first-call checks as well as later calls. The arguments are the file to write, the most calls to fail in each job
(0 for all of them), and the names of the jobs.
"""

import collections
import contextlib
import ctypes
import importlib
import json
import os
import random
import sys
import tempfile
import time
import traceback
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import npu_compat
import recorder
from npu_compat.core.edits import Edits
from npu_compat.kernels import checked

CANN = ctypes.CDLL(os.environ[recorder.VARIABLE])


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype).cuda().requires_grad_()


def after_own_work(x):
    """The queue's thread meets a failure during the pause, so the next operator raises it, whoever calls that."""
    x = x * 2
    time.sleep(0.003)
    return x


class Norm(nn.Module):
    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


class SwiGLU(nn.Module):
    def forward(self, x):
        gate, up = x.chunk(2, dim=-1)
        return F.silu(gate) * up


def rotate_half(x):
    first, second = x.chunk(2, dim=-1)
    return torch.cat((-second, first), dim=-1)


def apply_rotary(x, cos, sin):
    return x * cos + rotate_half(x) * sin


class Rotary(nn.Module):
    def forward(self, x, cos, sin):
        return apply_rotary(x, cos, sin)


class Expert(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(16, 16, bias=False) for _ in range(3))

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(Expert() for _ in range(2))

    def forward(self, x, chosen, weights):
        total = torch.zeros_like(x)
        mask = F.one_hot(chosen, len(self.experts)).permute(2, 1, 0)
        for number in range(len(self.experts)):
            place, token = torch.where(mask[number])
            if token.numel() > 0:
                total.index_add_(0, token, self.experts[number](x[token]) * weights[token, place, None])
        return total


def dense():
    norm, activation = Norm(), SwiGLU()
    return lambda: activation(after_own_work(norm(after_own_work(ones(4, 64))))).sum().backward()


def rotary():
    layer, table = Rotary(), torch.ones(8, 32).cuda()
    return lambda: layer(after_own_work(ones(2, 4, 8, 32)), table, table).sum().backward()


def experts():
    layer, chosen = Mixture().bfloat16().cuda(), torch.ones(4, 1, dtype=torch.long).cuda()
    x, weights = (ones(4, width, dtype=torch.bfloat16) for width in (16, 1))
    return lambda: layer(after_own_work(x), chosen, weights).sum().backward()


def attention():
    from flash_attn import flash_attn_func

    def step():
        q = ones(1, 8, 8, 16, dtype=torch.bfloat16)
        out = flash_attn_func(after_own_work(q), q, q, causal=True)
        mask = torch.ones(8, 8, dtype=torch.bool).tril().cuda()
        F.scaled_dot_product_attention(after_own_work(out), q, q, mask).sum().backward()

    return step


def capture():
    compiled, x = torch.compile(lambda x: x.sin() + x, mode="reduce-overhead"), torch.ones(4).cuda()
    return lambda: compiled(after_own_work(x))


def compare():
    from npu_compat.diagnosis.compare import results, sampler

    sampler.Sampler(results.Results(f"{FOLDER}/compare.json")).start(Edits())
    return lambda: after_own_work(ones(4, 4).t()).sin().sum().backward()


def swallowing():
    """This is the fault itself, to show that it would be seen."""

    def step():
        x = after_own_work(ones(4))
        with contextlib.suppress(RuntimeError):
            x.sin()
            torch.cuda.synchronize()

    return step


def run(job, check, launch):
    CANN.failAt(check, launch)
    try:
        step = job()
        step(), step()
        torch.cuda.synchronize()
    except RuntimeError:
        return {"outcome": "raised", "error": traceback.format_exc()}
    calls = CANN.launchCount()
    CANN.failAt(0, 0)
    torch.ones(4).cuda().sin()
    torch.cuda.synchronize()
    outcome = "recovered" if CANN.launchCount() > calls else "went on with no kernels"
    return {"outcome": outcome, "calls": calls, "fusions": npu_compat.report()["fusions"], "modules": list(sys.modules)}


def in_a_child(job, check=0, launch=0):
    [result] = recorder.each_in_a_child(lambda _: run(job, check, launch), [None], seconds=120)
    return result or {"outcome": "crashed or hung"}


def sweep(job, most):
    clean = in_a_child(job)
    assert clean["outcome"] == "recovered", clean
    for name in clean["modules"]:  # Each later child is spared these imports.
        if name.startswith(("npu_compat.", "torch._dynamo", "torch._inductor", "sympy")):
            with contextlib.suppress(ImportError):
                importlib.import_module(name)
    faults = [fault for call in range(1, clean["calls"] + 1) for fault in ((call, 0), (0, call))]
    outcomes = collections.defaultdict(list)
    is_sampled = most and job is not swallowing
    # The last call always fails once, since that error is met while the step's graph is being freed.
    if is_sampled:
        faults = [*random.Random(0).sample(faults[:-1], min(most, len(faults)) - 1), faults[-1]]
    for fault in faults:
        outcomes[in_a_child(job, *fault)["outcome"]].append(fault)
    return {"fused": sorted(each["kind"] for each in clean["fusions"].values() if each["fused"]), "outcomes": outcomes}


if __name__ == "__main__":
    file, most, *names = sys.argv[1:]
    checked.MOST_CHECKS = 1  # Every result is zeros here, which would have each check repeated.
    with tempfile.TemporaryDirectory() as FOLDER:
        Path(file).write_text(json.dumps({name: sweep(globals()[name], int(most)) for name in names}))
