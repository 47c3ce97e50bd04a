"""The xformers stand-in against dense attention, and the libraries that use it once it can be imported."""

import copy
import importlib.metadata
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from xformers import ops
from xformers.ops import fmha, memory_efficient_attention
from xformers.ops.fmha import attn_bias

from dense_attention import band, compare, dense, packed_mask, qkv, tensors
from npu_compat.emulator import counters
from support import close

pytestmark = pytest.mark.filterwarnings("ignore::npu_compat.FallbackWarning")


def top_left(queries, keys, window=99):
    return torch.ones(queries, keys, dtype=torch.bool).tril().triu(1 - window)


def agrees(bias, visible, batch=1):
    assert torch.equal(bias.materialize((1, 1, *visible.shape))[0, 0] == 0, visible)
    counters().reset()
    compare(
        lambda *inputs: memory_efficient_attention(*inputs, bias, scale=0.3),
        lambda *inputs: dense(*inputs, visible, scale=0.3),
        *qkv(*visible.shape, heads=(2, 2), batch=[batch]),
    )
    assert sum(launch.pairs for launch in counters().launches) == batch * visible.sum()


@given(st.integers(1, 7), st.integers(1, 7), st.integers(0, 3))
def test_causal_and_local_masks(queries, keys, kind):
    bottom_right = attn_bias.LowerTriangularFromBottomRightMask()
    bias, visible = [
        (ops.LowerTriangularMask(), top_left(queries, keys)),
        (bottom_right, band(queries, keys, True)),
        (bottom_right.make_local_attention(3), band(queries, keys, True, (2, 0))),
        (attn_bias.LocalAttentionFromBottomRightMask(1, 2), band(queries, keys, window=(1, 2))),
    ][kind]
    agrees(bias, visible, batch=2)


@given(st.lists(st.tuples(*[st.integers(1, 6)] * 2), min_size=1, max_size=3), st.integers(0, 4))
def test_block_diagonal_masks(lengths, kind):
    both = list(zip(*lengths, strict=True))
    blocks = fmha.BlockDiagonalMask.from_seqlens(*both).to("cuda")
    bias, visible = [
        (blocks, packed_mask(*both)),
        (blocks.make_causal(), torch.block_diag(*(top_left(*size) for size in lengths))),
        (blocks.make_local_attention(2), torch.block_diag(*(top_left(*size, 2) for size in lengths))),
        (blocks.make_causal_from_bottomright(), packed_mask(*both, True)),
        (blocks.make_local_attention_from_bottomright(2), packed_mask(*both, True, (1, 0))),
    ][kind]
    agrees(bias, visible)


def test_keys_in_a_padded_cache():
    bias = attn_bias.BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens([2, 1], 5, [4, 3])
    agrees(bias, torch.block_diag(F.pad(band(2, 4, True), (0, 1)), F.pad(band(1, 3), (0, 2))))
    assert bias.k_seqinfo.seqstart.tolist() == [0, 5, 10] and bias.k_seqinfo.max_seqlen == 4


def test_lists_of_tensors_are_packed_and_split_with_no_read():
    parts = tensors([(2, 5, 2, 16), (3, 2, 2, 16)], torch.float32)
    bias, packed = fmha.BlockDiagonalMask.from_tensor_list(parts)
    counters().reset()
    outs = bias.split(memory_efficient_attention(packed, packed, packed, attn_bias=bias))
    assert not counters().calls["host_sync"]
    for part, out in zip(parts, outs, strict=True):
        close(out, dense(*[part.cpu().double()] * 3, band(part.shape[1], part.shape[1])))


@pytest.mark.parametrize("causal", [False, True])
def test_a_tensor_bias_and_its_gradient(causal):
    def actual(q, k, v, bias):
        return memory_efficient_attention(q, k, v, ops.LowerTriangularMask().add_bias(bias) if causal else bias)

    visible = top_left(5, 7) if causal else band(5, 7)
    compare(
        actual, lambda *inputs: dense(*inputs[:3], visible, bias=inputs[3]), *qkv(5, 7, (2, 2), batch=[2]), (2, 2, 5, 7)
    )


def test_three_and_five_dimensions():
    hides = torch.zeros(2, 5, 7).index_fill(2, torch.tensor([6]), -math.inf)
    compare(
        lambda *inputs: memory_efficient_attention(*inputs, hides.cuda()),
        lambda *inputs: F.scaled_dot_product_attention(*inputs, hides.double()),
        *[(2, 5, 16), (2, 7, 16), (2, 7, 8)],
    )

    def grouped(q, k, v):
        k, v = (tensor[:, :, :, None].expand(-1, -1, -1, 2, -1) for tensor in (k, v))
        return memory_efficient_attention(q.unflatten(2, (2, 2)), k, v).view(q.shape)

    compare(grouped, lambda *inputs: dense(*inputs, band(5, 7)), *qkv(5, 7, batch=[2]))


def test_it_is_traced_as_a_whole_graph():
    def layers(q, k, v):
        return memory_efficient_attention(memory_efficient_attention(q, k, v, blocks), k, v, ops.LowerTriangularMask())

    blocks = fmha.BlockDiagonalMask.from_seqlens([2, 4])
    compare(
        torch.compile(layers, backend="aot_eager", fullgraph=True),
        lambda q, k, v: dense(dense(q, k, v, packed_mask([2, 4], [2, 4])), k, v, top_left(6, 6)),
        *qkv(6, batch=[1]),
    )


@pytest.mark.parametrize("packs", [True, False])
def test_swiglu_has_the_parameters_of_xformers_checkpoints(packs):
    layer, x = ops.SwiGLU(8, 6, 4, _pack_weights=packs), torch.randn(3, 8)
    weights = layer.state_dict()
    assert set(weights) == {f"w{n}.{kind}" for n in ((12, 3) if packs else (1, 2, 3)) for kind in ("weight", "bias")}
    gate, up = layer.w12(x).split(6, 1) if packs else (layer.w1(x), layer.w2(x))
    expected = layer.w3(gate * gate.sigmoid() * up)
    close(layer.cuda()(x.cuda()), expected)
    if not packs:
        close(ops.swiglu(x.cuda(), *layer.parameters()), expected)


def test_indexing():
    rows = torch.tensor([3, 0])
    spread = F.one_hot(rows, 4).double()

    def added(x, source, scaling):
        x = x.clone()
        assert ops.scaled_index_add(x, rows.cuda(), source, scaling, 0.5) is x
        return x

    compare(added, lambda x, y, s: x + 0.5 * torch.einsum("ab,amd->bmd", spread, y * s), (4, 3, 5), (2, 3, 5), (5,))
    compare(
        lambda x, y: ops.index_select_cat([x, *ops.unbind(y, 0)], [rows.cuda()] * 3),
        lambda x, y: torch.cat([(spread @ x).flatten(), (spread @ y).flatten()]),
        *[(4, 3), (2, 4, 5)],
    )


@pytest.mark.parametrize(
    "statement",
    [
        "import xformers.components.attention",
        "from xformers.ops import rope_padded",
        "from xformers.ops.fmha import merge_attentions",
        "from xformers.ops.fmha.attn_bias import PagedBlockDiagonalPaddedKeysMask",
        "from xformers import _is_triton_available",
    ],
)
def test_what_is_absent_says_so_at_import(statement):
    assert importlib.metadata.version("xformers") == "0.0.32"
    with pytest.raises(ImportError, match="not supplied by npu_compat's stand-in for xformers"):
        exec(statement, {})


def test_bad_input_is_named():
    q = torch.randn(1, 6, 2, 16).cuda()
    with pytest.raises(ValueError, match=r"is for \(batch, queries, keys\) = \(1, 5, 5\), not \(1, 6, 6\)"):
        memory_efficient_attention(q, q, q, fmha.BlockDiagonalMask.from_seqlens([2, 3]))
    with pytest.raises(ValueError, match="attn_bias must hold floats"):
        memory_efficient_attention(q, q, q, torch.ones(1, 2, 6, 6, dtype=torch.bool).cuda())
    with pytest.raises(NotImplementedError, match="attn_bias of type AttentionBias"):
        memory_efficient_attention(q, q, q, ops.AttentionBias())
    with pytest.raises(ValueError, match="3, 4 or 5 dimensions"):
        memory_efficient_attention(q, q[0], q)


@pytest.mark.frameworks
def test_diffusers_gives_the_same_results_with_it(monkeypatch):
    import diffusers

    # Otherwise diffusers calls npu_geglu, even for the reference on the CPU.
    monkeypatch.setattr("diffusers.models.activations.is_torch_npu_available", lambda: False)
    torch.manual_seed(0)
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(16,),
        down_block_types=["CrossAttnDownBlock2D"],
        up_block_types=["CrossAttnUpBlock2D"],
        layers_per_block=1,
        cross_attention_dim=8,
        attention_head_dim=2,
        norm_num_groups=4,
    )
    flux = diffusers.FluxTransformer2DModel(1, 4, None, 1, 1, 16, 2, 8, 8, axes_dims_rope=(4, 4, 8))
    text, is_text = torch.randn(2, 5, 8), torch.arange(5) < torch.tensor([[3], [5]])
    for model, inputs in (
        (unet, {"sample": torch.randn(2, 4, 8, 8), "encoder_attention_mask": is_text}),
        (flux, {"hidden_states": torch.randn(2, 6, 4), "pooled_projections": text[:, 0], "img_ids": torch.ones(6, 3)}),
    ):
        inputs |= {"timestep": torch.ones(2), "encoder_hidden_states": text}
        inputs |= {"txt_ids": torch.zeros(5, 3)} if model is flux else {}
        expected, on_card = model(**inputs)[0], copy.deepcopy(model).cuda()
        inputs = {name: tensor.cuda() for name, tensor in inputs.items()}
        close(on_card(**inputs)[0], expected, 1e-3)
        assert diffusers.utils.is_xformers_available()
        on_card.enable_xformers_memory_efficient_attention(ops.MemoryEfficientAttentionFlashAttentionOp)
        counters().reset()
        close(on_card(**inputs)[0], expected, 1e-3)
        assert {launch.layout for launch in counters().launches} == {"BSND"}
