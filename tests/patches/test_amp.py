"""Autocast and loss scaling."""

import copy

import pytest
import torch
from torch import nn

from support import close

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")

AUTOCASTS = {
    "autocast": lambda **options: torch.autocast("cuda", **options),
    "amp": lambda **options: torch.amp.autocast(device_type="cuda", **options),
    "cuda.amp": lambda **options: torch.cuda.amp.autocast(**options),
    "read back": lambda **options: torch.autocast(torch.ones(1).cuda().device.type, **options),
}


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16])
@pytest.mark.parametrize("spelling", AUTOCASTS)
def test_autocast_and_its_queries(spelling, dtype):
    x = torch.ones(2, 2, device="cuda")
    with AUTOCASTS[spelling](dtype=dtype):
        assert (x @ x).dtype == torch.get_autocast_dtype("cuda") == torch.get_autocast_gpu_dtype() == dtype
        assert torch.is_autocast_enabled() and torch.is_autocast_enabled("cuda")
        assert not torch.is_autocast_enabled("cpu") and (x.cpu() @ x.cpu()).dtype == torch.float
        with AUTOCASTS[spelling](enabled=False):
            assert (x @ x).dtype == torch.float
        with AUTOCASTS[spelling](dtype=torch.float):
            assert (x.to(dtype) @ x).dtype == torch.float
    assert not torch.is_autocast_enabled() and (x @ x).dtype == torch.float


def test_autocast_setters():
    x = torch.ones(2, 2, device="cuda")
    torch.set_autocast_enabled(True)
    torch.set_autocast_gpu_dtype(torch.bfloat16)
    try:
        assert (x @ x).dtype == torch.bfloat16
    finally:
        torch.set_autocast_enabled("cuda", False)
        torch.set_autocast_dtype("cuda", torch.half)
    assert (x @ x).dtype == torch.float


@pytest.mark.parametrize(
    ("fwd", "bwd", "options"),
    [
        (torch.amp.custom_fwd, torch.amp.custom_bwd, {"device_type": "cuda"}),
        (torch.cuda.amp.custom_fwd, lambda: torch.cuda.amp.custom_bwd, {}),
    ],
)
@pytest.mark.parametrize(("cast", "expected"), [(torch.float, torch.float), (None, torch.bfloat16)])
def test_custom_functions(fwd, bwd, options, cast, expected):
    seen = []

    class Square(torch.autograd.Function):
        @staticmethod
        @fwd(cast_inputs=cast, **options)
        def forward(ctx, x):
            return x @ x

        @staticmethod
        @bwd(**options)
        def backward(ctx, grad):
            seen.append((grad.float() @ grad.float()).dtype)
            return grad

    with torch.autocast("cuda", dtype=torch.bfloat16):
        out = Square.apply(torch.ones(2, 2, device="cuda", dtype=torch.half, requires_grad=True))
    out.sum().backward()
    assert [out.dtype, *seen] == [expected, expected]


SCALERS = {"default": torch.amp.GradScaler, "cuda.amp": torch.cuda.amp.GradScaler}
OPTIMIZERS = {
    # A large epsilon, or Adam would hide a gradient that was never unscaled.
    "AdamW": lambda weights, **options: torch.optim.AdamW(weights, lr=0.1, eps=1.0, **options),
    "SGD": lambda weights, **options: torch.optim.SGD(weights, lr=0.1, momentum=0.5, **options),
}


@pytest.mark.parametrize("clip", [False, True])
@pytest.mark.parametrize(("optimizer", "fused"), [("AdamW", False), ("AdamW", True), ("SGD", False)])
@pytest.mark.parametrize("scaler", SCALERS)
def test_scaled_training_skips_overflows_and_matches_the_cpu(scaler, optimizer, fused, clip):
    host, x = nn.Linear(3, 2), torch.randn(4, 3)
    card = copy.deepcopy(host).cuda()
    scaling = SCALERS[scaler]()
    on_host, on_card = OPTIMIZERS[optimizer](host.parameters()), OPTIMIZERS[optimizer](card.parameters(), fused=fused)
    for factor in (torch.inf, 1.0, torch.nan, 1.0):
        on_card.zero_grad()
        scaling.scale(card(x.cuda()).square().sum() * factor).backward()
        if clip:
            scaling.unscale_(on_card)
        scaling.step(on_card)
        scaling.update()
        if factor == 1:
            on_host.zero_grad()
            host(x).square().sum().backward()
            on_host.step()
        close(card.weight, host.weight)
    assert scaling.get_scale() == 2.0**14


def test_checkpointing_replays_dropout_and_autocast():
    def gradient(run):
        torch.manual_seed(0)
        x = torch.ones(8, 8, device="cuda", requires_grad=True)
        with torch.autocast("cuda", dtype=torch.bfloat16):
            out = run(lambda t: nn.functional.dropout(t @ t, 0.5).square(), x)
        out.sum().backward()
        return x.grad

    for reentrant in (True, False):
        checkpointed = gradient(lambda f, x, r=reentrant: torch.utils.checkpoint.checkpoint(f, x, use_reentrant=r))
        close(checkpointed, gradient(lambda f, x: f(x)), 0)
