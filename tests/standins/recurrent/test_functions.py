"""The layouts and options of the stand-ins for fla, causal_conv1d and mamba_ssm."""

import importlib.metadata

import pytest
import torch
from torch.nn import functional

import recurrent_formulas as formulas
from graph_support import captured
from support import close


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def cuda(*tensors):
    return [each.cuda() for each in tensors]


def rms(x, eps):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt()


def test_a_name_that_is_lacking_fails_at_import_with_a_message():
    with pytest.raises(ImportError, match=r"fla\.layers is not supplied.*gated delta rule"):
        import fla.layers  # noqa: F401
    with pytest.raises(ImportError, match=r"mamba_ssm\.Mamba2 is not supplied"):
        from mamba_ssm import Mamba2  # noqa: F401
    assert importlib.metadata.version("causal-conv1d") == importlib.import_module("causal_conv1d").__version__


@pytest.mark.parametrize(
    "name", ["chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule", "chunk_kda", "fused_recurrent_kda"]
)
def test_the_delta_rules_with_gates_inside_and_transposed_states(name):
    import fla.ops

    channels = (6,) if "kda" in name else ()
    q, k, v, g, beta = (torch.randn(9, *shape) for shape in ((2, 6), (2, 6), (4, 5), (4, *channels), (4,)))
    A_log, dt_bias, initial = torch.randn(4), torch.randn(4, *channels), torch.randn(2, 4, 6, 5)
    log_decay = -A_log.exp().view(4, *[1] * len(channels)) * functional.softplus(g + dt_bias)
    options = {"g": g[None], "beta": beta[None], "A_log": A_log, "dt_bias": dt_bias.flatten()}
    options = {name: value.cuda() for name, value in (options | {"cu_seqlens": torch.tensor([0, 2, 9])}).items()}
    options |= dict.fromkeys(["use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel"], True)
    rule, inputs = getattr(fla.ops, name), cuda(q[None], k[None], v[None])

    out, final = rule(*inputs, **options, initial_state=initial.mT.cuda(), output_final_state=True, state_v_first=True)
    expected, last = formulas.delta_rule(q, k, v, log_decay, beta.sigmoid(), initial, [2, 7])
    close(out[0], expected), close(final.mT, last)
    out, final = rule(*inputs, **options, allow_neg_eigval=True)
    close(out[0], formulas.delta_rule(q, k, v, log_decay, 2 * beta.sigmoid(), initial * 0, [2, 7])[0])
    assert final is None
    with pytest.raises(NotImplementedError, match="context parallelism"):
        rule(*inputs, **options, cp_context=object())


def test_the_kda_gate_in_both_its_forms():
    from fla.ops.kda.gate import fused_kda_gate

    g, A_log, bias = cuda(torch.randn(1, 3, 2, 4), torch.randn(1, 1, 2, 1), torch.randn(8))
    expected = -A_log.exp() * functional.softplus(g + bias.view(2, 4))
    close(fused_kda_gate(g, A_log, dt_bias=bias), expected)
    close(fused_kda_gate(g.flatten(2), A_log, 4, g_bias=bias), expected)
    close(fused_kda_gate(g, A_log, bias, lower_bound=-5.0), -5 * torch.sigmoid(A_log.exp() * (g + bias.view(2, 4))))


def test_a_short_convolution_goes_on_from_its_packed_prefill():
    from fla.modules import ShortConvolution

    layer, x = ShortConvolution(5, 4, bias=True), torch.randn(10, 5)
    expected, _ = formulas.convolution(x, layer.weight[:, 0], layer.bias, torch.zeros(2, 5, 4), [3, 7])
    prompt, last = [0, 1, 3, 4, 5, 6, 7, 8], [2, 9]
    bounds, one_each = cuda(torch.tensor([0, 2, 8]), torch.arange(3))
    out, cache = layer.cuda()(x[None, prompt].cuda(), output_final_state=True, cu_seqlens=bounds)
    close(out[0], expected[prompt]), close(layer(x[None, prompt].cuda(), cu_seqlens=bounds)[0], out)
    close(layer(x[None, last].cuda(), cache=cache, cu_seqlens=one_each)[0][0], expected[last])


@pytest.mark.parametrize("activation", ["swish", "sigmoid"])
def test_the_norms_of_fla(activation):
    from fla.modules import FusedRMSNormGated
    from fla.modules.l2norm import l2norm

    x, gate, residual = torch.randn(3, 2, 3, 8)
    norm = FusedRMSNormGated(8, activation=activation)
    torch.nn.init.normal_(norm.weight)
    expected = rms(x + residual, 1e-5) * norm.weight * gate.sigmoid() * (gate if activation == "swish" else 1)
    out, total = norm.cuda()(*cuda(x, gate, residual), prenorm=True)
    close(out, expected), close(total, x + residual)
    close(l2norm(x.cuda()), functional.normalize(x, dim=-1))


def test_causal_conv1d_with_padding_and_with_states():
    from causal_conv1d import causal_conv1d_fn

    x, weight, bias, initial = torch.randn(7, 5), torch.randn(5, 4), torch.randn(5), torch.randn(1, 5, 4)
    given, kept = cuda(x.T[None], weight, bias), torch.empty(1, 5, 3).cuda()
    out = causal_conv1d_fn(*given, seq_idx=torch.tensor([[0, 0, 1, 1, 1, -1, -1]]).cuda(), activation="silu")
    expected, _ = formulas.convolution(x, weight, bias, torch.zeros(2, 5, 4), [2, 3])
    close(out[0].T, functional.pad(expected, (0, 0, 0, 2)))
    out, _ = causal_conv1d_fn(*given, None, initial[..., 1:].cuda(), True, kept, "silu")
    expected, final = formulas.convolution(x, weight, bias, initial, [7])
    close(out[0].T, expected), close(kept, final[..., 1:])
    assert causal_conv1d_fn(given[0].contiguous(), given[1]).is_contiguous()
    assert causal_conv1d_fn(x.cuda()[None].mT, given[1]).mT.is_contiguous()


def test_causal_conv1d_update_with_rings_slots_and_a_padding_row():
    from causal_conv1d import causal_conv1d_update

    x, weight, bias, history = torch.randn(3, 5, 2), torch.randn(5, 4), torch.randn(5), torch.randn(3, 5, 6)
    rings = history.roll(2, -1).cuda()
    counts, slots = cuda(torch.tensor([0, 8, 2]), torch.tensor([-1, 2, 0], dtype=torch.int32))
    out = causal_conv1d_update(x.cuda(), rings, *cuda(weight, bias), "silu", counts, slots)
    expected, _ = formulas.convolution(x[1:].mT.flatten(0, 1), weight, bias, history[[2, 0], :, 2:], [2, 2])
    close(out[1:].mT.flatten(0, 1), expected), close(out[0], torch.zeros(5, 2))
    history[[2, 0], :, :2] = x[1:]
    close(rings, history.roll(2, -1))


@pytest.mark.parametrize("norm_before_gate", [False, True])
def test_the_whole_mamba_2_layer(norm_before_gate):
    from mamba_ssm.ops.triton.ssd_combined import mamba_split_conv1d_scan_combined

    projected, filters, bias, dt_bias = torch.randn(9, 12 + 32 + 4), torch.randn(32, 4), torch.randn(32), torch.randn(4)
    A, D, scales, out_weight = -torch.rand(4), torch.randn(4), torch.randn(12), torch.randn(3, 12)
    gate, mixed, dt = projected.split([12, 32, 4], -1)
    x, B, C = formulas.convolution(mixed, filters, bias, torch.zeros(2, 32, 4), [2, 7])[0].split([12, 10, 10], -1)
    x, B, C, dt = x.view(9, 4, 3), B.view(9, 2, 5), C.view(9, 2, 5), functional.softplus(dt + dt_bias).clamp(0.3, 1)
    y = (
        formulas.mamba_2(x, dt, A, B, C, D, torch.full_like(x, 30), torch.zeros(2, 4, 3, 5), [2, 7])[0].view(9, 2, 6)
        / 30
    )
    gate = functional.silu(gate).view(9, 2, 6)
    expected = (rms(y, 1e-6) * gate if norm_before_gate else rms(y * gate, 1e-6)).flatten(1) * scales @ out_weight.T
    out = mamba_split_conv1d_scan_combined(
        *cuda(projected[None], filters, bias, dt_bias, A, D),
        256,
        seq_idx=torch.tensor([[0] * 2 + [1] * 7]).cuda(),
        dt_limit=(0.3, 1),
        rmsnorm_weight=scales.cuda(),
        outproj_weight=out_weight.cuda(),
        headdim=3,
        ngroups=2,
        norm_before_gate=norm_before_gate,
    )
    close(out[0], expected, 1e-3)


def test_the_whole_mamba_1_layer():
    from mamba_ssm import mamba_inner_fn

    x, gate = torch.randn(2, 9, 6)
    filters, bias, x_weight, dt_weight = torch.randn(6, 4), torch.randn(6), torch.randn(8, 6), torch.randn(6, 2)
    out_weight, A, D, dt_bias = torch.randn(3, 6), -torch.rand(6, 3), torch.randn(6), torch.randn(6)
    mixed, _ = formulas.convolution(x, filters, bias, torch.zeros(1, 6, 4), [9])
    dt, B, C = (mixed @ x_weight.T).split([2, 3, 3], -1)
    dt = functional.softplus(dt @ dt_weight.T + dt_bias)
    y, _ = formulas.mamba_1(mixed, dt, A, B[:, None], C[:, None], D, gate, torch.zeros(1, 6, 3), [9])
    given = cuda(torch.cat([x, gate], 1).T[None], filters[:, None], bias, x_weight, dt_weight, out_weight)
    close(mamba_inner_fn(*given, None, A.cuda(), D=D.cuda(), delta_bias=dt_bias.cuda())[0], y @ out_weight.T, 1e-3)


def decoding_steps():
    """By kernel: its state, and a step from a token of [2, 4, 6] that updates the state in place."""
    from causal_conv1d import causal_conv1d_update
    from fla.ops import fused_recurrent_gated_delta_rule, fused_recurrent_kda
    from mamba_ssm.ops.triton.selective_state_update import selective_state_update

    def delta(rule, decay_of):
        def step(x, state):
            x = x[:, None]
            options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
            out, after = rule(x, x.cos(), x, g=-decay_of(x).abs(), beta=x[..., 0].sigmoid(), **options)
            state.copy_(after)
            return out

        return torch.randn(2, 4, 6, 6), step

    def mamba(x, state):
        A = -torch.ones_like(state[0])
        return selective_state_update(state, x, x, A, x[:, :2, :5], x[:, 2:, :5], z=x, dt_softplus=True)

    def convolution(x, state):
        return causal_conv1d_update(x.flatten(1), state, torch.ones_like(state[0]).cumsum(1), activation="silu")

    return {
        "delta": delta(fused_recurrent_gated_delta_rule, lambda x: x[..., 1]),
        "kda": delta(fused_recurrent_kda, lambda x: x),
        "mamba": (torch.randn(2, 4, 6, 5), mamba),
        "convolution": (torch.randn(2, 24, 4), convolution),
    }


@pytest.mark.parametrize("name", ["delta", "kda", "mamba", "convolution"])
def test_a_graph_captures_each_decoding_step(name):
    state, step = decoding_steps()[name]
    token, on_card = cuda(torch.zeros(2, 4, 6), state)
    graph, out = captured(step, token, on_card)
    for x in torch.randn(3, 2, 4, 6):
        token.copy_(x)
        graph.replay()
        close(out, step(x, state))
    close(on_card, state)
