"""Mixed precision, spelt as for CUDA."""

from __future__ import annotations

import math

import torch

from npu_compat.selftest.checks.common import TOLERANCES, Setting, Yields, half_dtype, holds, measure, random


def autocast(setting: Setting) -> Yields:
    x, weight = random(16, 64, dtype=torch.float32), random(32, 64, dtype=torch.float32)
    for dtype in dict.fromkeys((torch.float16, half_dtype())):
        with torch.autocast("cuda", dtype=dtype):
            out = torch.nn.functional.linear(x.to("cuda"), weight.to("cuda"))
            loss = torch.nn.functional.mse_loss(out, torch.zeros_like(out))
        yield measure(f"linear in {dtype}", out, x.double() @ weight.double().T, TOLERANCES[dtype])
        yield holds(f"linear gives {dtype}, and its loss float32", (out.dtype, loss.dtype) == (dtype, torch.float32))


def gradscaler(setting: Setting) -> Yields:
    """With a large eps, Adam's step depends on the gradient's size, so a scale left in it shows."""
    x, start = random(16, 64, dtype=torch.float32), random(64, 8, dtype=torch.float32)
    expected = start.double().requires_grad_()
    (x.double() @ expected).square().mean().backward()
    torch.optim.AdamW([expected], lr=0.1, eps=1.0).step()
    for fused in (None, True):
        label = "fused AdamW" if fused else "AdamW"
        weight = start.to("cuda").requires_grad_()
        optimizer = torch.optim.AdamW([weight], lr=0.1, eps=1.0, fused=fused)
        scaler = torch.amp.GradScaler("cuda", init_scale=256.0)
        for factor, what in ((1.0, "a scaled step"), (math.inf, "a step that overflows changes nothing")):
            optimizer.zero_grad()
            with torch.autocast("cuda", dtype=torch.float16):
                loss = (x.to("cuda") @ weight).float().square().mean() * factor
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            yield measure(f"{label}: {what}", weight.detach().cpu() - start, expected - start, 1e-2)
        yield holds(f"{label}: the overflow halves the scale", scaler.get_scale() == 128)
