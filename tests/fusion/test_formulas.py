"""What is recognised, and what is not. The reference is the same module on the CPU, where nothing is fused."""

import functools
import itertools
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from fusion_support import (
    WIDTH,
    GatedMLP,
    RMSNorm,
    card_calls,
    entry,
    fused_calls,
    own_copy,
    rotate_half,
    same_as_on_cpu,
)
from npu_compat.core import routes
from npu_compat.fusion import questions
from support import close

NORM = {"npu_rms_norm": 1}
HALVES = (torch.bfloat16, torch.float16)


@pytest.fixture(autouse=True)
def _no_fusion_is_switched_off():
    torch.manual_seed(0)
    routes.FUSIONS.clear()
    yield
    assert not [each["why"] for each in routes.snapshot()["fallbacks"] if "switched off" in each["why"]]


def norm_of(body):
    class Norm(RMSNorm):
        forward = body

    return Norm()


def mean_square(x):
    return x.pow(2).mean(-1, keepdim=True)


NORMS = {
    "division": lambda m, x: x / (x.square().mean(-1, keepdim=True) + m.eps).sqrt() * m.weight,
    "weight first": lambda m, x: m.weight * x * torch.rsqrt(m.eps + torch.mean(x * x, dim=2, keepdim=True)),
    "power": lambda m, x: x * (mean_square(x) + m.eps) ** -0.5 * m.weight,
    "reciprocal": lambda m, x: x * (1 / torch.sqrt(mean_square(x) + 1e-3)) * m.weight,
    "sum": lambda m, x: x * ((x**2).sum(-1, keepdim=True) / x.shape[-1] + m.eps).rsqrt() * m.weight,
    "1 + weight": lambda m, x: x * (mean_square(x) + m.eps).rsqrt() * (1 + m.weight),
    "no weight": lambda m, x: x * (mean_square(x) + m.eps).rsqrt(),
    "a bias": lambda m, x: x * (mean_square(x) + m.eps).rsqrt() * m.weight + m.weight,
    "a scale": lambda m, x: x * (mean_square(x) + m.eps).rsqrt() * math.sqrt(x.size(-1)),
    "centred": lambda m, x: (y := x - x.mean(-1, keepdim=True)) * (mean_square(y) + m.eps).rsqrt() * m.weight,
    "groups": lambda m, x: ((y := x.view(*x.shape[:-1], 4, -1)) * (mean_square(y) + m.eps).rsqrt()).flatten(-2),
    "torch's": lambda m, x: F.rms_norm(x, m.weight.shape, m.weight, m.eps),
}
LOOKALIKES = {
    "epsilon outside the root": lambda m, x: x / (mean_square(x).sqrt() + 1e-9) * m.weight,
    "detached variance": lambda m, x: x * (mean_square(x).detach() + m.eps).rsqrt() * m.weight,
    "clamp": lambda m, x: (y := x.clamp(-1e4, 1e4)) * (mean_square(y) + m.eps).rsqrt() * m.weight,
    "branch on a value": lambda m, x: x if x.sum() > 1e4 else x * (mean_square(x) + m.eps).rsqrt(),
    "another dimension": lambda m, x: x * (x.pow(2).mean(1, keepdim=True) + m.eps).rsqrt() * m.weight,
    "sum": lambda m, x: x * (x.pow(2).sum(-1, keepdim=True) + m.eps).rsqrt() * m.weight,
    "unbiased": lambda m, x: x * (x.pow(2).sum(-1, keepdim=True) / (WIDTH - 1) + m.eps).rsqrt(),
    "another power": lambda m, x: x * (mean_square(x) + m.eps) ** -0.500001,
    "another tensor's variance": lambda m, x: x * (mean_square(x + 1e-7) + m.eps).rsqrt(),
    "variance in bf16": lambda m, x: x * (mean_square(x.bfloat16()).float() + m.eps).rsqrt(),
    "float64": lambda m, x: (x.double() * (mean_square(x.double()) + m.eps).rsqrt()).float(),
    "scaled epsilon": lambda m, x: x * torch.add(mean_square(x), m.eps, alpha=2).rsqrt(),
    "random": lambda m, x: x * (mean_square(x) + m.eps).rsqrt() if torch.rand(()) < 2 else x,
}


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_is_one_launch_however_it_is_spelt(name):
    assert same_as_on_cpu(norm_of(NORMS[name])) == NORM


@pytest.mark.filterwarnings("ignore::npu_compat.FallbackWarning")
@pytest.mark.parametrize("name", LOOKALIKES)
def test_a_lookalike_keeps_its_own_code(name):
    module = norm_of(LOOKALIKES[name])
    assert same_as_on_cpu(module, tolerance=1e-2 if "bf16" in name else 1e-4) == {}
    assert entry(type(module))["fused"] is False
    assert entry(type(module))["why"]


def test_a_branch_on_a_length_is_followed_at_every_call():
    module = norm_of(lambda m, x: 2 * x if x.size(1) > 4 else x * (mean_square(x) + m.eps).rsqrt())
    for length in (3, 5, 4, 6):
        assert same_as_on_cpu(module, torch.randn(2, length, WIDTH)) == (NORM if length <= 4 else {})


def test_a_deliberate_rounding_stays():
    module = norm_of(lambda m, x: (x * (mean_square(x) + m.eps).rsqrt()).bfloat16().float() * m.weight).cuda()
    nn.init.ones_(module.weight)
    result = module(torch.randn(2, WIDTH, device="cuda"))
    assert torch.equal(result, result.bfloat16().float())


DTYPE_STYLES = {
    "llama": own_copy(RMSNorm.forward),
    "gemma": lambda m, x: (x.float() * (mean_square(x.float()) + m.eps).rsqrt() * (1 + m.weight.float())).type_as(x),
    "t5": lambda m, x: m.weight * (x * (mean_square(x.float()) + m.eps).rsqrt()).to(m.weight.dtype),
    "torch": NORMS["torch's"],
}


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize("style", DTYPE_STYLES)
def test_each_definition_keeps_its_result_dtype(style):
    module = norm_of(DTYPE_STYLES[style])
    for of_x, of_weight in itertools.product((torch.float32, *HALVES), repeat=2):
        assert same_as_on_cpu(module.to(of_weight), torch.randn(2, 3, WIDTH).to(of_x), tolerance=3e-2) == NORM


def test_one_plus_weight_is_added_in_float32():
    module = norm_of(DTYPE_STYLES["gemma"]).bfloat16()
    nn.init.constant_(module.weight, 0.0035)  # In bf16, 1 + 0.0035 is 1.
    x = torch.randn(64, WIDTH).bfloat16()
    expected = module(x)
    assert (module.cuda()(x.cuda()).cpu() != expected).float().mean() < 0.01


def test_autocast_decides_the_dtype_as_it_does_unfused():
    body = NORMS["division"]
    module, x = norm_of(body).bfloat16().cuda(), torch.randn(2, WIDTH).bfloat16().cuda()
    for enabled in (False, True, False):
        with torch.autocast("cuda", torch.bfloat16, enabled=enabled):
            assert module(x).dtype == body(module, x).dtype
            assert fused_calls(module, x) == NORM


@pytest.mark.parametrize("shape", [(WIDTH,), (0, WIDTH), (5, 1, 7, WIDTH)])
def test_other_ranks_and_empty_inputs(shape):
    module, x = RMSNorm(), torch.randn(shape)
    expected = module(x)
    close(module.cuda()(x.cuda()), expected)


@pytest.mark.parametrize("options", [{}, {"elementwise_affine": False}, {"eps": 0.1}])
@pytest.mark.parametrize("shape", [(WIDTH,), (3, WIDTH)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_torchs_own_norm(options, shape, dtype):
    module, x = nn.RMSNorm(shape, **options).to(dtype), 0.02 * torch.randn(2, 3, WIDTH).to(dtype)
    assert same_as_on_cpu(module, x, tolerance=1e-4 if dtype == torch.float32 else 2e-2) == NORM
    module.cuda()
    with torch.inference_mode():
        assert fused_calls(module, x.cuda()) == NORM


def test_torchs_own_norm_still_names_a_wrong_shape():
    with pytest.raises(RuntimeError, match="normalized_shape"):
        F.rms_norm(torch.ones(2, 3, device="cuda"), (4,))


def mlp_of(body):
    class MLP(GatedMLP):
        forward = body

    module = MLP()
    module.both = nn.Linear(WIDTH, 96)
    return module


def gate_first(m, x):
    gate, up = m.both(x).chunk(2, dim=-1)
    return m.down(up * F.silu(gate))


def gate_second(m, x):
    up, gate = m.both(x).chunk(2, dim=-1)
    return m.down(F.silu(gate) * up)


def split_by_width(m, x):
    gate, up = m.both(x).split(48, dim=-1)
    return m.down(F.silu(gate) * up)


def test_a_split_into_more_parts_than_are_unpacked_still_raises():
    module = mlp_of(split_by_width)
    module.both = nn.Linear(WIDTH, 3 * 48)
    with pytest.raises(ValueError, match="too many values to unpack"):
        module.cuda()(torch.randn(2, 3, WIDTH, device="cuda"))


def parameters_only(m, x):
    gate = F.linear(x, m.gate.weight)
    return F.dropout(gate * gate.sigmoid() * (x @ m.up.weight.T), 0.0) @ m.down.weight.T


@pytest.mark.parametrize(
    ("body", "copies"), [(gate_first, 0), (gate_second, 1), (split_by_width, 1), (parameters_only, 1)]
)
def test_gated_mlps(body, copies):
    module = mlp_of(body)
    assert same_as_on_cpu(module) == {"npu_swiglu": 1}
    module.cuda()
    for _ in range(2):
        with card_calls() as calls:
            module(torch.randn(2, 3, WIDTH, device="cuda"))
    assert calls["cat"] == copies


@pytest.mark.parametrize(
    ("act", "expected"),
    [
        (F.silu, {"npu_swiglu": 1}),
        (nn.GELU(), {"npu_geglu": 1}),
        (nn.GELU("tanh"), {"npu_geglu": 1}),
        (functools.partial(F.gelu, approximate="tanh"), {"npu_geglu": 1}),
        (nn.ReLU(), {}),
        (nn.SiLU(inplace=True), {}),
        (lambda x: F.silu(x.clamp(max=1e4)), {}),
        (lambda x: x * torch.sigmoid(1.702 * x), {}),
    ],
)
def test_the_activation_decides(act, expected):
    module = mlp_of(own_copy(GatedMLP.forward))
    del module.act
    module.act = act
    assert same_as_on_cpu(module, 3 * torch.randn(2, 3, WIDTH), tolerance=1e-5) == expected
    assert questions.is_silu(act) == ("npu_swiglu" in expected)


def test_the_projections_of_a_plain_swiglu_are_found():
    assert questions.swiglu_projections(GatedMLP()) == ["gate", "up", "down"]
    assert questions.swiglu_projections(GatedMLP(nn.GELU())) is None
    assert questions.swiglu_projections(mlp_of(lambda m, x: m.down(m.act(m.gate(x)) * m.up(2 * x)))) is None


def test_a_gate_that_broadcasts_takes_the_plain_formula():
    module = mlp_of(lambda m, x: F.silu(m.one(x)) * m.up(x))
    module.one = nn.Linear(WIDTH, 1)
    assert same_as_on_cpu(module) == {}


def test_a_submodule_that_changes_the_gate_in_place_is_not_overtaken():
    def body(m, x):
        gate = m.gate(x)
        return F.silu(gate) * m.relu(gate)

    module, x = mlp_of(body).requires_grad_(False), torch.randn(2, WIDTH)
    module.relu = nn.Hardtanh(inplace=True)
    expected = module(3 * x)
    close(module.cuda()(3 * x.cuda()), expected)


def every_two(x):
    return torch.stack((-x[..., 1::2], x[..., ::2]), dim=-1).flatten(-2)


def by_unbind(x):
    a, b = x.reshape(*x.shape[:-1], -1, 2).unbind(-1)
    return torch.stack([-b, a], -1).reshape(x.shape)


def half_tables(x, cos, sin):
    a, b = x.chunk(2, -1)
    cos, sin = cos[..., : WIDTH // 2], sin[..., : WIDTH // 2]
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


def pairs_to_halves(x, cos, sin):
    a, b, cos, sin = x[..., ::2], x[..., 1::2], cos[..., ::2], sin[..., ::2]
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def partial(x, cos, sin):
    turned, kept = x[..., :16], x[..., 16:]
    return torch.cat([turned * cos[..., :16] + rotate_half(turned) * sin[..., :16], kept], -1)


ROTARIES = {
    "half": lambda x, cos, sin: x * cos + rotate_half(x) * sin,
    "reordered": lambda x, cos, sin: sin * rotate_half(x) + cos * x,
    "float32": lambda x, cos, sin: (x.float() * cos.float() + rotate_half(x).float() * sin.float()).to(x.dtype),
    "interleaved": lambda x, cos, sin: x * cos + every_two(x) * sin,
    "unbind": lambda x, cos, sin: x * cos + by_unbind(x) * sin,
    "half tables": half_tables,
    "pairs to halves": pairs_to_halves,
    "partial": partial,
}
NOT_ROTARIES = {
    "other way": lambda x, cos, sin: x * cos + torch.cat([x[..., 16:], -x[..., :16]], -1) * sin,
    "uneven": lambda x, cos, sin: x * cos + torch.cat([-x[..., 8:], x[..., :8]], -1) * sin,
    "minus": lambda x, cos, sin: x * cos - rotate_half(x) * sin,
    "another tensor": lambda x, cos, sin: x * cos + rotate_half(x + cos) * sin,
}


def rotary_of(function):
    class Attention(nn.Module):
        def forward(self, x, angles):
            return function(x, angles.detach().cos(), angles.detach().sin())

    return Attention()


@pytest.mark.parametrize("name", [*ROTARIES, *NOT_ROTARIES])
def test_rotary_functions(name):
    module = rotary_of({**ROTARIES, **NOT_ROTARIES}[name])
    expected = {"npu_rotary_mul": 1} if name in ROTARIES else {}
    for length, dtype, tolerance in ((5, torch.float32, 1e-5), (1, torch.float32, 1e-5), (5, torch.bfloat16, 2e-2)):
        x, angles = torch.randn(2, length, 12, WIDTH).transpose(1, 2), torch.randn(2, 1, length, WIDTH)
        assert same_as_on_cpu(module, x.to(dtype), angles.to(dtype), tolerance=tolerance) == expected
    assert module(x.cuda(), angles.cuda()).stride() == module(x, angles).stride() or name in NOT_ROTARIES


def test_float32_tables_are_not_rounded():
    module, x, angles = rotary_of(ROTARIES["float32"]), torch.randn(9, 4, WIDTH).bfloat16(), torch.randn(9, 1, WIDTH)
    assert fused_calls(module, x.cuda(), angles.cuda())
    assert (module(x.cuda(), angles.cuda()).cpu() != module(x, angles)).float().mean() < 0.01


def test_a_rotary_function_further_down_the_file_is_found():
    space = {"__name__": "remote_code", "torch": torch, "rotate_half": rotate_half, "RMSNorm": RMSNorm}
    exec(
        "class Attention(torch.nn.Module):\n"
        "    def forward(self, x): return apply_rotary_pos_emb(x, x.cos(), x.sin())\n"
        "def apply_rotary_pos_emb(x, c, s): return x * c + rotate_half(x) * s",
        space,
    )
    model = nn.Sequential(norm_of(NORMS["power"]), space["Attention"]())
    assert same_as_on_cpu(model) == {**NORM, "npu_rotary_mul": 1}
