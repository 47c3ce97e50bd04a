"""Autocast and loss scaling."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from npu_compat.patches.operators import autocast_rules
from support import close, python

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


@pytest.mark.parametrize("shape", [(), (1,)])
def test_a_fused_optimizer_takes_a_scale_of_either_shape(shape):
    weight = torch.zeros(2, device="cuda", requires_grad=True)
    weight.grad = torch.full_like(weight, 8)
    optimizer = torch.optim.SGD([weight], lr=1, fused=True)
    optimizer.grad_scale, optimizer.found_inf = torch.full(shape, 4.0).cuda(), torch.zeros(shape).cuda()
    optimizer.step()
    assert weight.tolist() == [-2, -2]


def resized(rank, mode, **options):
    return lambda make: nn.functional.interpolate(make(*[2] * rank), scale_factor=2, mode=mode, **options)


CALLS = {
    **{f"{mode} {rank}": resized(rank, mode) for mode in ("nearest", "nearest-exact") for rank in (3, 4, 5)},
    **{mode: resized(rank, mode) for mode, rank in {"linear": 3, "bilinear": 4, "bicubic": 4, "trilinear": 5}.items()},
    **{f"{mode} antialiased": resized(4, mode, antialias=True) for mode in ("bilinear", "bicubic")},
    "rms_norm": lambda make: nn.functional.rms_norm(make(2, 4), [4], make(4)),
    "vecdot": lambda make: torch.linalg.vecdot(make(4).float(), make(4)),
    "vdot": lambda make: torch.vdot(make(4), make(4)),
    "mixed vdot": lambda make: torch.vdot(make(4).float(), make(4)),
}


class CudaTensor(torch.Tensor):
    """Has CUDA's dispatch keys but no data, so torch's own autocast rules for CUDA act on it."""

    def __new__(cls, meta):
        tensor = torch.Tensor._make_wrapper_subclass(cls, meta.shape, dtype=meta.dtype, device=torch.device("cuda", 0))
        tensor.meta = meta
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, operator, types, args, kwargs):
        args, kwargs = tree_map_only(cls, lambda tensor: tensor.meta, (args, kwargs))
        kwargs.pop("device", None)
        return tree_map_only(torch.Tensor, cls, operator(*args, **kwargs))


@pytest.mark.filterwarnings("ignore:npu_compat")
@pytest.mark.parametrize("name", CALLS)
def test_autocast_gives_the_dtype_that_it_gives_on_cuda(name):
    torch._C.set_autocast_enabled("cuda", True)
    try:
        with mock.patch.object(torch.cuda, "_lazy_init"), torch.no_grad():
            on_cuda = CALLS[name](lambda *shape: CudaTensor(torch.ones(shape, dtype=torch.half, device="meta")))
    finally:
        torch._C.set_autocast_enabled("cuda", False)
    with torch.autocast("cuda"):
        result = CALLS[name](lambda *shape: torch.ones(shape, dtype=torch.half, device="cuda", requires_grad=True))
    result.sum().backward()
    assert result.dtype == on_cuda.dtype
    close(result, CALLS[name](torch.ones), 1e-2)


def test_every_autocast_rule_of_cuda_has_a_known_policy_on_the_npu():
    on_cuda = torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA")
    # torch_npu registers its own rules in AutoCastOps.cpp.
    ours = [
        name for name in on_cuda if name.startswith("aten::") and "AutoCastOps" not in torch._C._dispatch_dump(name)
    ]
    assert autocast_rules.operators_without_a_rule() == []
    assert len(ours) >= 14 and [name for name in ours if not autocast_rules.policy_of(name)] == []


def hf32():
    return torch.npu.conv.allow_hf32, torch.npu.matmul.allow_hf32


def test_the_tf32_switches_set_hf32():
    torch.ones(1).cuda()
    assert hf32() == (True, False)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert hf32() == (False, False)
    torch.set_float32_matmul_precision("high")
    assert hf32() == (True, True)
    torch.backends.cuda.matmul.allow_tf32 = False
    assert hf32() == (True, False)
    assert torch.__version__ < "2.7" or torch.cuda.is_tf32_supported()


def test_tf32_switches_wait_for_the_card_and_yield_to_its_own():
    python("""
        import torch
        torch.backends.cudnn.allow_tf32 = False
        import npu_compat
        matmul = torch.backends.cuda.matmul
        if torch.__version__ >= "2.9":
            matmul.fp32_precision = "tf32"
        else:
            matmul.allow_tf32 = True
        assert not torch.npu.is_initialized()
        torch.ones(1).cuda()
        assert (torch.npu.conv.allow_hf32, torch.npu.matmul.allow_hf32) == (False, True)
        torch.npu.conv.allow_hf32 = True
        torch.backends.cudnn.benchmark = True
        assert torch.npu.conv.allow_hf32
    """)


@pytest.mark.skipif(not hasattr(torch.library, "register_autocast"), reason="this torch has no register_autocast")
@pytest.mark.parametrize("way", ["name", "method"])
def test_a_custom_operators_autocast_rule_for_cuda_holds(way):
    @torch.library.custom_op(f"npu_compat_test::cast_by_{way}", mutates_args=())
    def sine(x: torch.Tensor) -> torch.Tensor:
        return x.sin()

    if way == "name":
        torch.library.register_autocast("npu_compat_test::cast_by_name", "cuda", torch.bfloat16)
    else:
        sine.register_autocast("cuda", torch.bfloat16)
    x = torch.ones(1, device="cuda")
    with torch.autocast("cuda"):
        assert (sine(x).dtype, sine(x.cpu()).dtype) == (torch.bfloat16, torch.float)
    assert sine(x).dtype == torch.float


def test_a_custom_operator_from_before_the_layer_keeps_its_cuda_kernel_and_autocast_rule():
    python("""
        import npu_compat, torch
        npu_compat.deactivate()
        @torch.library.custom_op("early::twice", mutates_args=(), device_types="cuda")
        def twice(x: torch.Tensor) -> torch.Tensor:
            return x * 2
        if has_rule := hasattr(twice, "register_autocast"):
            twice.register_autocast("cuda", torch.bfloat16)
        npu_compat.activate()
        x = torch.ones(1, device="cuda")
        with torch.autocast("cuda"):
            assert (twice(x).item(), twice(x).dtype) == (2, torch.bfloat16 if has_rule else torch.float)
    """)
