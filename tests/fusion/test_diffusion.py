"""The rotary forms of diffusion models and of Llama's reference code, against the same function on the CPU."""

import pytest
import torch
from torch import nn

from fusion_support import card_calls, fused_calls, own_copy, same_as_on_cpu
from npu_compat.core import routes
from support import close

BATCH, LENGTH, HEADS, WIDTH = 2, 12, 3, 16


def module_of(function):
    """A module that calls a fresh copy of the function, which it finds in its closure."""
    function = own_copy(function)

    class Attention(nn.Module):
        def forward(self, *args):
            return function(*args)

    return Attention()


def turns_of(*shape, dtype=torch.float32):
    angles = 1000 * torch.rand(*shape, WIDTH // 2, dtype=dtype)
    return torch.polar(torch.ones_like(angles), angles)


def for_broadcast(turns, numbers):
    assert turns.shape == (numbers.shape[1], numbers.shape[-1])
    return turns.view(*[size if at in (1, numbers.ndim - 1) else 1 for at, size in enumerate(numbers.shape)])


def llama_rope(x, turns):
    numbers = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(numbers * for_broadcast(turns, numbers)).flatten(3).type_as(x)


def heads_first_rope(x, turns):
    numbers = torch.view_as_complex(x.transpose(1, 2).to(torch.float64).unflatten(3, (-1, 2)))
    return torch.view_as_real(numbers * turns.unsqueeze(1).to(numbers.device)).flatten(3, 4).type_as(x)


def wan_rope(x, grids, turns):
    parts, samples = turns.split([4, 2, 2], dim=1), []
    for number, (f, h, w) in enumerate(grids.tolist()):
        length = f * h * w
        numbers = torch.view_as_complex(x[number, :length].to(torch.float64).reshape(length, x.size(2), -1, 2))
        axes = parts[0][:f].view(f, 1, 1, -1), parts[1][:h].view(1, h, 1, -1), parts[2][:w].view(1, 1, w, -1)
        table = torch.cat([each.expand(f, h, w, -1) for each in axes], dim=-1).reshape(length, 1, -1)
        samples.append(torch.cat([torch.view_as_real(numbers * table).flatten(2), x[number, length:]]))
    return torch.stack(samples).float()


def flux_rope(x, matrices):
    pairs = x.float().reshape(*x.shape[:-1], -1, 1, 2)
    return (matrices[..., 0] * pairs[..., 0] + matrices[..., 1] * pairs[..., 1]).reshape(*x.shape).type_as(x)


def filling_rope(x, cos, sin):
    a, b = x.unflatten(-1, (-1, 2)).unbind(-1)
    out = torch.empty_like(x)
    out[..., 0::2] = a * cos - b * sin
    out[..., 1::2] = a * sin + b * cos
    return out


FORMS = {
    "Llama": (llama_rope, lambda: [turns_of(LENGTH)], 1),
    "a table for each row": (heads_first_rope, lambda: [turns_of(BATCH, LENGTH, dtype=torch.float64)], 1),
    "Wan": (wan_rope, lambda: [torch.tensor([[2, 3, 2], [1, 2, 5]]), turns_of(8, dtype=torch.float64)], BATCH),
    "FLUX, with any matrices": (flux_rope, lambda: [torch.randn(1, LENGTH, 1, WIDTH // 2, 2, 2)], 1),
    "diffusers' Wan": (filling_rope, lambda: list(torch.randn(2, 1, LENGTH, 1, WIDTH // 2).double()), 1),
}


@pytest.mark.filterwarnings("error:.*switched off", "ignore::npu_compat.FallbackWarning")
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_fused_within_its_rounding(form, dtype, tolerance):
    function, tables, launches = FORMS[form]
    x = torch.randn(BATCH, LENGTH, HEADS, WIDTH).to(dtype)
    assert same_as_on_cpu(module_of(function), x, *tables(), tolerance=tolerance) == {"npu_rotary_mul": launches}


def test_wans_trace_serves_every_grid_and_widens_nothing():
    module, turns = module_of(wan_rope), turns_of(8, dtype=torch.float64)
    for number, grids in enumerate([[[2, 3, 2], [1, 2, 5]], [[1, 1, 3], [3, 2, 2]]]):
        x, grids = torch.randn(BATCH, LENGTH, HEADS, WIDTH).bfloat16(), torch.tensor(grids)
        there = x.cuda(), grids, turns.cuda()
        with card_calls() as calls:
            result = module(*there)
        assert bool(calls["host_sync"]) == (number == 0)
        close(result, module(x, grids, turns), 1e-6)
    assert not routes.snapshot()["fallbacks"]
    assert calls["npu_rotary_mul"] == BATCH and not any(name.startswith("mul") for name in calls)


def test_the_blocks_of_one_pass_share_their_tables_until_the_matrices_change():
    class Blocks(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = module_of(flux_rope)

        def forward(self, x, matrices, write=lambda matrices: None):
            x = self.block(self.block(x, matrices), matrices)
            write(matrices)
            return self.block(x, matrices)

    model, x, matrices = Blocks(), torch.randn(1, LENGTH, HEADS, WIDTH), torch.randn(1, LENGTH, 1, WIDTH // 2, 2, 2)
    there = x.cuda(), matrices.cuda()
    model(*there)
    with card_calls() as calls:
        model(*there)
    assert (calls["npu_rotary_mul"], calls["stack"]) == (3, 1)
    for write in (torch.Tensor.neg_, lambda matrices: matrices.data.mul_(0.5)):
        close(model(*there, write), model(x, matrices, write), 1e-4)
        write(there[1]), write(matrices)
        close(model(*there), model(x, matrices), 1e-4)


def test_only_the_float64_that_remains_is_in_the_run_report():
    x, turns = torch.randn(1, 512, 4, WIDTH, device="cuda"), turns_of(1, 512, dtype=torch.float64).cuda()
    module_of(heads_first_rope)(x, turns)
    assert not routes.snapshot()["fallbacks"]
    with pytest.warns(routes.FallbackWarning, match="large (float64|complex128)"):
        module_of(stays_wide_rope)(x, turns.unsqueeze(2))


def stays_wide_rope(x, turns):
    return torch.view_as_real(torch.view_as_complex(x.double().unflatten(-1, (-1, 2))) * turns).flatten(-2)


def subtracts_in_float64_rope(x, turns):
    turned = torch.view_as_real(torch.view_as_complex(x.double().unflatten(-1, (-1, 2))) * turns).flatten(-2)
    return ((turned - x) * 1e9).float()


@pytest.mark.filterwarnings("ignore::npu_compat.FallbackWarning")
@pytest.mark.parametrize("function", [stays_wide_rope, subtracts_in_float64_rope])
def test_float64_stays_where_its_precision_can_show(function):
    module, x = module_of(function), torch.randn(LENGTH, WIDTH)
    turns = torch.polar(torch.ones(()).double(), torch.full((LENGTH, WIDTH // 2), 1e-9).double())
    assert fused_calls(module, x.cuda(), turns.cuda()) == {}
    torch.testing.assert_close(module(x.cuda(), turns.cuda()).cpu(), module(x, turns), atol=1e-6, rtol=1e-9 + 1e-6)


def test_a_reshape_that_only_happened_to_keep_the_rows_is_not_trusted():
    def apply_rope(x, cos, sin):
        a, b = x.reshape(x.shape[1], x.shape[0], -1, 2).unbind(-1)
        return x * cos + torch.stack([-b, a], -1).flatten(-2) * sin

    module, table = module_of(apply_rope), torch.randn(WIDTH)
    for shape in ((3, 3, WIDTH), (1, 3, WIDTH)):
        x = torch.randn(shape)
        close(module(x.cuda(), table.cuda(), table.cuda()), module(x, table, table))


@pytest.mark.frameworks
@pytest.mark.parametrize("name", ["wan", "flux"])
def test_the_attention_of_diffusers(name):
    from diffusers.models.transformers import transformer_flux, transformer_wan

    x, angles = torch.randn(BATCH, LENGTH, 2 * WIDTH), torch.randn(LENGTH, WIDTH // 2).repeat_interleave(2, -1)
    if name == "wan":
        attention = transformer_wan.WanAttention(2 * WIDTH, 2, WIDTH, processor=transformer_wan.WanAttnProcessor())
        angles = angles[None, :, None].double()
    else:
        attention = transformer_flux.FluxAttention(2 * WIDTH, 2, WIDTH, pre_only=True)
    expected = attention(x, None, None, (angles.cos(), angles.sin()))
    arguments = x.cuda(), None, None, (angles.cos().cuda(), angles.sin().cuda())
    assert fused_calls(attention.cuda(), *arguments) == {"npu_rms_norm": 2, "npu_rotary_mul": 2}
    close(attention(*arguments), expected)


@pytest.mark.frameworks
def test_the_norm_and_geglu_of_diffusers_are_cudas():
    from diffusers.models import activations, normalization

    norm, x = normalization.RMSNorm(WIDTH, 1e-6), torch.randn(2, 3, WIDTH)
    assert norm(x.bfloat16()).dtype == torch.float32
    assert same_as_on_cpu(norm, x.bfloat16(), tolerance=1e-2) == {"npu_rms_norm": 1}
    assert same_as_on_cpu(activations.GEGLU(WIDTH, WIDTH), 3 * x, tolerance=1e-5) == {"npu_geglu": 1}
    assert not routes.snapshot()["fallbacks"]
