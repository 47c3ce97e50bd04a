"""apex's norms and extensions, and the optimizers that it shares with transformer_engine."""

import copy
import importlib
import inspect

import amp_C
import apex
import pytest
import torch
import transformer_engine.pytorch as te
from apex.multi_tensor_apply import multi_tensor_applier
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from gradient_check import on_both, on_cpu, same_with_gradients
from npu_compat.emulator import counters
from support import close

ADAMS = [apex.optimizers.FusedAdam, te.optimizers.FusedAdam]
SETTINGS = {"lr": 0.01, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.1}


def train(optimizer, steps, attribute="grad"):
    for step in steps:
        for weight in optimizer.param_groups[0]["params"]:
            values = torch.randn(weight.shape, generator=torch.Generator().manual_seed(step)).bfloat16()
            setattr(weight, attribute, values.to(weight.device, weight.dtype))
        optimizer.step()
    return optimizer.param_groups[0]["params"][0]


def weights(device, dtype=torch.float32):
    values = torch.randn(5, 8, generator=torch.Generator().manual_seed(99)).bfloat16()
    return [torch.nn.Parameter(values.to(device, dtype))]


@pytest.mark.parametrize("kind", ADAMS)
@pytest.mark.parametrize("adam_w_mode", [True, False])
def test_adam_is_torchs_with_the_step_in_the_group(kind, adam_w_mode):
    ours = kind(weights("cuda"), adam_w_mode=adam_w_mode, **SETTINGS)
    theirs = (torch.optim.AdamW if adam_w_mode else torch.optim.Adam)(weights("cpu", torch.float64), **SETTINGS)
    counters().reset()
    weight = train(ours, range(4))
    assert not adam_w_mode or counters().calls["_fused_adamw_"]
    close(weight, train(theirs, range(4)), 1e-6)
    assert ours.param_groups[0]["step"] == 4 and set(ours.state[weight]) == {"exp_avg", "exp_avg_sq"}
    ours.zero_grad()
    assert weight.grad is None


def test_adam_without_bias_correction():
    (before,) = weights("cpu")
    weight = train(ADAMS[0](weights("cuda"), bias_correction=False, **SETTINGS), [0])
    grad = weight.grad.cpu()
    close(weight, before - 0.01 * (0.2 * grad / ((0.1 * grad**2).sqrt() + 1e-3) + 0.1 * before), 1e-6)


@pytest.mark.parametrize("remainders", [False, True])
def test_master_weights_keep_float32_precision(remainders):
    options = {"master_weights": True, "use_decoupled_grad": True, "store_param_remainders": remainders}
    ours = te.optimizers.FusedAdam(weights("cuda", torch.bfloat16), **options, **SETTINGS)
    weight = train(ours, range(6), "decoupled_grad")
    expected = train(torch.optim.AdamW(weights("cpu"), **SETTINGS), range(6))
    master = ours.state_dict()["state"][0]["master_param"].cpu()
    if remainders:  # These are the low 16 bits of the float32 weight.
        high = weight.detach().cpu().view(torch.int16).int() - (master < 0).int()
        master = ((high << 16) | (master.int() & 0xFFFF)).view(torch.float32)
    close(master, expected, 1e-6)
    assert torch.equal(weight.cpu(), master.bfloat16())


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (ADAMS[0], {}),
        (ADAMS[1], {"exp_avg_dtype": torch.bfloat16}),
        (ADAMS[1], {"master_weights": True}),
        (ADAMS[1], {"master_weights": True, "store_param_remainders": True}),
    ],
)
def test_a_loaded_or_copied_adam_goes_on_exactly(kind, options):
    first = kind(weights("cuda", torch.bfloat16), **options, **SETTINGS)
    weight = train(first, range(3))
    loaded, copied = kind([torch.nn.Parameter(weight.detach().clone())], **options), copy.deepcopy(first)
    loaded.load_state_dict(first.state_dict())
    for each in first, loaded, copied:
        assert torch.equal(train(each, range(3, 6)), weight)
        torch.testing.assert_close(each.state_dict()["state"], first.state_dict()["state"], atol=0, rtol=0)


def test_loading_an_empty_state_adds_no_entry():
    """Megatron does that as it builds its optimizer. With an entry, it would resume without the saved moments."""
    optimizer = te.optimizers.FusedAdam(weights("cuda"))
    optimizer.load_state_dict(optimizer.state_dict())
    assert not optimizer.state


def test_a_state_that_torchs_adam_saved_loads():
    """Megatron used torch's before apex could be imported."""
    theirs = torch.optim.AdamW(weights("cpu"), **SETTINGS)
    ours = te.optimizers.FusedAdam([torch.nn.Parameter(train(theirs, range(3)).detach().cuda())])
    ours.load_state_dict(theirs.state_dict())
    close(train(ours, range(3, 5)), train(theirs, range(3, 5)), 1e-6)


@pytest.mark.parametrize("kind", [apex.optimizers.FusedSGD, te.optimizers.FusedSGD])
def test_sgd(kind):
    options = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}
    close(
        train(kind(weights("cuda"), **options), range(3)), train(torch.optim.SGD(weights("cpu"), **options), range(3))
    )


@settings(max_examples=20)
@given(
    st.lists(st.integers(0, 5), min_size=1, max_size=3),
    st.sampled_from([torch.float32, torch.float16]),
    st.sampled_from([1.0, 0.25, "on the card"]),
    st.booleans(),
)
def test_norm_and_scale_of_a_list(sizes, dtype, scale, in_place):
    given = [(300 * torch.randn(size)).to(dtype) for size in sizes]  # Their squares overflow float16.
    sources, flag = [each.cuda() for each in given], torch.zeros(1, dtype=torch.int32, device="cuda")
    total, norms = multi_tensor_applier(amp_C.multi_tensor_l2norm, flag, [sources], True)
    close(total, torch.cat(given).double().norm()[None])
    close(norms, torch.stack([each.double().norm() for each in given]))
    targets = sources if in_place else [torch.empty_like(each, dtype=torch.float32) for each in sources]
    factor = torch.tensor([0.25]).cuda() if isinstance(scale, str) else scale
    multi_tensor_applier(amp_C.multi_tensor_scale, flag, [sources, targets], factor)
    close(torch.cat(targets), torch.cat(given) * float(factor))
    assert not flag.item()


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_an_overflow_sets_the_flag(value):
    tensors = [torch.ones(3).cuda(), torch.tensor([1, value]).cuda()]
    for operation, lists, argument in (amp_C.multi_tensor_l2norm, 1, False), (amp_C.multi_tensor_scale, 2, 0.5):
        flag = torch.zeros(1, dtype=torch.int32, device="cuda")
        multi_tensor_applier(operation, flag, [tensors] * lists, argument)
        assert flag.item() == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("shape", [(16,), (2, 16)])
@pytest.mark.parametrize(
    ("name", "formula"), [("FusedLayerNorm", functional.layer_norm), ("FusedRMSNorm", functional.rms_norm)]
)
def test_norms(name, formula, shape, affine, dtype):
    torch.manual_seed(0)
    norm = getattr(apex.normalization, name)(shape, elementwise_affine=affine).to("cuda", dtype)
    for parameter in norm.parameters():
        parameter.data.copy_(torch.randn(shape))
    ((x,), (wide,)), parameters = on_both(torch.randn(3, 2, 16), dtype=dtype), on_cpu(norm)
    expected = formula(wide, shape, **parameters, eps=1e-5)
    same_with_gradients(norm(x), expected, [x, *norm.parameters()], [wide, *parameters.values()])


def test_the_dtypes_of_norms_and_their_use_on_the_cpu():
    x, norms = torch.randn(3, 16), apex.normalization
    assert norms.MixedFusedLayerNorm(16).cuda().half()(x.cuda()).dtype == torch.float16
    with torch.autocast("cuda", torch.bfloat16):
        assert norms.FusedLayerNorm(16).cuda()(x.cuda()).dtype == torch.bfloat16
    close(norms.FusedRMSNorm(16)(x), functional.rms_norm(x, [16], eps=1e-5))
    close(torch.jit.script(norms.FusedLayerNorm(16))(x), functional.layer_norm(x, [16]))


@pytest.mark.filterwarnings("ignore:npu_compat")
@pytest.mark.parametrize("kind", ["", "masked_", "upper_triang_masked_"])
def test_the_scaled_softmaxes(kind):
    extension = importlib.import_module(f"scaled_{kind}softmax_cuda")
    x, grad = torch.randn(2, 2, 4, 4).double().requires_grad_(), torch.randn(2, 2, 4, 4)
    hidden = torch.ones(4, 4).triu({"": 4, "masked_": 0, "upper_triang_masked_": 1}[kind]).bool()
    powers = (0.5 * x).exp() * ~hidden
    expected = powers / powers.sum(-1, keepdim=True).clamp(min=1e-9)
    actual = extension.forward(x.detach().float().cuda(), *[hidden.cuda()] * (kind == "masked_"), torch.tensor(0.5))
    close(actual, expected)
    close(extension.backward(grad.cuda(), actual, torch.tensor(0.5)), torch.autograd.grad(expected, x, grad)[0])


def test_the_weight_gradient_is_added():
    from fused_weight_gradient_mlp_cuda import wgrad_gemm_accum_fp32

    x, grad, total = torch.randn(3, 2, 8), torch.randn(3, 2, 4), torch.ones(4, 8).cuda()
    wgrad_gemm_accum_fp32(x.cuda(), grad.cuda(), total)
    close(total, 1 + torch.einsum("sbo,sbi->oi", grad, x))


def test_apex_keeps_no_moments_for_a_frozen_weight():
    optimizer = apex.optimizers.FusedAdam(weights("cuda"))
    optimizer.step()
    assert not optimizer.state


def test_the_optimizers_have_nvidias_modules_and_signatures():
    """Projects import from those modules, and pickles name them."""
    for package in "apex.optimizers", "transformer_engine.pytorch.optimizers":
        assert importlib.import_module(package).FusedAdam.__module__ == f"{package}.fused_adam"
    assert "momentum" in inspect.getfullargspec(apex.optimizers.fused_sgd.FusedSGD).args


@pytest.mark.filterwarnings("ignore")
def test_the_rms_norm_can_be_traced():
    norm, x = apex.normalization.FusedRMSNorm(16).cuda(), torch.randn(3, 16).cuda()
    close(torch.jit.trace(norm, x)(x + 1), norm(x + 1))


def test_autocast_leaves_a_norm_on_the_cpu_alone():
    with torch.autocast("cpu", torch.bfloat16):
        assert apex.normalization.FusedRMSNorm(16)(torch.randn(3, 16)).dtype == torch.float32
