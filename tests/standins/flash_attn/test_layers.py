"""Rotary embedding, norms, swiglu and the loss, against float64 formulas."""

import pytest
import torch
import torch.nn.functional as F
from flash_attn.layers import rotary
from flash_attn.losses.cross_entropy import CrossEntropyLoss
from flash_attn.ops import layer_norm, rms_norm
from flash_attn.ops.activations import swiglu
from flash_attn.ops.triton import layer_norm as triton_norm
from flash_attn.ops.triton.rotary import apply_rotary
from hypothesis import given
from hypothesis import strategies as st

from dense_attention import boundaries, compare, rotary_tables, turned
from npu_compat.core import routes
from npu_compat.emulator import counters
from support import close, torchrun

DTYPES = st.sampled_from([torch.float32, torch.float16, torch.bfloat16])
DEVICES = st.sampled_from(["npu", "npu", "cpu"])


@given(
    st.booleans(),
    st.booleans(),
    st.sampled_from([2, 4]),
    st.sampled_from([0, 3, (2, 5)]),
    st.booleans(),
    DTYPES,
    DEVICES,
)
def test_rotary(interleaved, inplace, pairs, offsets, packed, dtype, device):
    cos, sin = rotary_tables(12, pairs, torch.float32 if inplace else dtype)
    lengths = [2, 4] if packed else [3, 3]
    firsts = [offsets] * 2 if isinstance(offsets, int) else offsets
    positions = torch.cat([first + torch.arange(n) for first, n in zip(firsts, lengths, strict=True)])
    given_offsets = offsets if isinstance(offsets, int) else torch.tensor(offsets, device=device)
    packing = {"cu_seqlens": boundaries(lengths, device), "max_seqlen": 4} if packed else {}

    def actual(x):
        x = x.clone()
        out = rotary.apply_rotary_emb(x, cos.to(device), sin.to(device), interleaved, inplace, given_offsets, **packing)
        assert (out.data_ptr() == x.data_ptr()) == inplace
        return out

    shape = (6,) if packed else (2, 3)
    expected = positions.view(shape)
    compare(actual, lambda x: turned(x, cos, sin, expected, interleaved), (*shape, 2, 8), dtype=dtype, device=device)


def test_conjugate_undoes_a_rotation_on_the_fused_operator_without_a_read():
    x, tables = torch.randn(7, 2, 8, device="cuda"), [t.cuda() for t in rotary_tables(5, 4)]
    options = {"cu_seqlens": boundaries([3, 0, 4], "cuda"), "max_seqlen": 4}
    counters().reset()
    out = apply_rotary(x, *tables, **options)
    apply_rotary(out, *tables, **options, inplace=True, conjugate=True)
    assert (counters().calls["npu_rotary_mul"], counters().calls["host_sync"]) == (2, 0)
    close(out, x)


@pytest.mark.parametrize("form", ["qkv", "grouped", "q and kv"])
@pytest.mark.parametrize("scale_base", [None, 16])
def test_rotary_module(form, scale_base):
    module = rotary.RotaryEmbedding(8, scale_base=scale_base, device="cuda")
    position, channel = torch.arange(7.0)[:, None], torch.arange(0, 8, 2)
    angles = position / 10000 ** (channel / 8)
    growth = ((channel + 3.2) / 11.2) ** ((position - 3) / scale_base) if scale_base else 1

    def actual(x):
        x = x.clone()
        if form == "q and kv":
            q, kv = module(x[:, :, 0], x[:, :, 1:], seqlen_offset=2)
            return torch.cat([q[:, :, None], kv], 2)
        return module(x if form == "qkv" else x.flatten(2, 3), seqlen_offset=2, num_heads_q=2).view(x.shape)

    def expected(x):
        q, k = (
            turned(x[:, :, n], angles.cos() * factor, angles.sin() * factor, torch.arange(2, 7))
            for n, factor in enumerate((growth, 1 / growth))
        )
        return torch.stack([q, k, x[:, :, 2]], 2)

    compare(actual, expected, (2, 5, 3, 2, 12))


def test_rotary_tables_that_are_too_short_are_refused():
    with pytest.raises(ValueError, match="cos and sin have 4 positions"):
        rotary.apply_rotary_emb(torch.zeros(1, 3, 1, 8), *rotary_tables(4, 4), seqlen_offsets=2)


def normed(x, weight, bias, is_rms, eps=1e-6):
    x = x if is_rms else x - x.mean(-1, keepdim=True)
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * weight + bias


@given(st.booleans(), st.booleans(), st.booleans(), st.sampled_from([0.0, 0.3]), DTYPES, DEVICES)
def test_norm_after_dropout_and_residual(is_rms, parallel, zero_centred, dropout, dtype, device):
    rowscale, masks = torch.tensor([[1.0, 0.5, 2.0]] * 2), []

    def actual(x, residual, weight, bias):
        extra = {"x1": x * 2, "weight1": bias, "bias1": weight} if parallel else {"rowscale": rowscale.to(device)}
        options = {"dropout_p": dropout, "zero_centered_weight": zero_centred, "return_dropout_mask": True}
        function = triton_norm.rms_norm_fn if is_rms else triton_norm.layer_norm_fn
        *outs, mask, mask1 = function(x, weight, bias, residual, prenorm=True, **options, **extra)
        masks.extend(1 if each is None else each.cpu() / (1 - dropout) for each in (mask, mask1))
        return torch.stack(outs)

    def expected(x, residual, weight, bias):
        total = residual + x * (masks[0] + 2 * masks[1] if parallel else masks[0] * rowscale[..., None])
        pairs = [(weight, bias), (bias, weight)][: 1 + parallel]
        return torch.stack([*(normed(total, w + zero_centred, b, is_rms) for w, b in pairs), total])

    compare(actual, expected, (2, 3, 16), (2, 3, 16), (16,), (16,), dtype=dtype, device=device)


def test_norm_modules_and_plain_functions():
    counters().reset()
    for module in (rms_norm.RMSNorm, rms_norm.DropoutAddRMSNorm, triton_norm.RMSNorm, layer_norm.DropoutAddLayerNorm):
        is_rms = module is not layer_norm.DropoutAddLayerNorm
        compare(module(8, device="cuda"), lambda x: normed(x, 1, 0, is_rms, 1e-5), (3, 8), dtype=torch.float16)  # noqa: B023
        assert list(module(8).state_dict()) == ["weight", "bias"][: 2 - is_rms]
    assert counters().calls["npu_rms_norm"] == 3
    compare(lambda *t: layer_norm.layer_norm(*t, 1e-6), lambda *t: normed(*t, False), (3, 8), (8,), (8,))
    compare(
        lambda x, r, w, s: rms_norm.dropout_add_rms_norm(x, r, w, None, 0.0, 1e-6, layerscale=s),
        lambda x, r, w, s: normed(x * s + r, w, 0, True),
        *((3, 8), (3, 8), (8,), (8,)),
    )
    compare(
        lambda x, w, b, linear: triton_norm.layer_norm_linear_fn(x, w, b, linear, None),
        lambda x, w, b, linear: normed(x, w, b, False) @ linear.T,
        *((3, 8), (8,), (8,), (5, 8)),
    )
    assert not routes.snapshot()["fallbacks"]


def test_norm_dtypes_and_buffers():
    x, weight = torch.randn(3, 8, device="cuda").half(), torch.ones(8, device="cuda")
    buffer = torch.empty_like(x)
    with torch.autocast("cuda"):
        out, stream = triton_norm.layer_norm_fn(x, weight, None, prenorm=True, residual_in_fp32=True, out=buffer)
    assert (out.dtype, stream.dtype) == (torch.float16, torch.float32)
    close(buffer, out, 0)
    assert triton_norm.rms_norm_fn(x, weight, None, out_dtype=torch.float32).dtype == torch.float32


@pytest.mark.parametrize("device", ["npu", "cpu"])
def test_swiglu(device):
    compare(swiglu, lambda x, y: x * x.sigmoid() * y, (3, 8), (3, 8), dtype=torch.float16, device=device)


@given(st.sampled_from(["mean", "sum", "none"]), st.booleans(), st.booleans(), st.booleans(), st.booleans())
def test_cross_entropy(reduction, smooth, scaled, with_z, inplace):
    labels, scale = torch.tensor([3, -100, 0, 10, 7]), 0.7 if scaled else 1.0
    loss = CrossEntropyLoss(-100, reduction, 0.2 * smooth, scale, 0.1 * with_z, inplace)

    def expected(logits):
        rows = F.cross_entropy(logits * scale, labels, reduction="none", label_smoothing=0.2 * smooth)
        rows = rows + 0.1 * with_z * (logits * scale).logsumexp(1).square() * (labels >= 0)
        return {"mean": rows.sum() / 4, "sum": rows.sum(), "none": rows}[reduction]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("npu_compat.kernels.loss._CHUNK_LOGITS", 25)
        compare(lambda logits: loss(logits.clone(), labels.cuda()), expected, (5, 11))


@pytest.mark.ranks
def test_cross_entropy_over_a_split_vocabulary(tmp_path):
    script = tmp_path / "split.py"
    script.write_text("""
import npu_compat, os, torch, torch.distributed as dist
from flash_attn import flash_attn_varlen_func
from flash_attn.losses.cross_entropy import CrossEntropyLoss
from support import close

rank = int(os.environ["RANK"])
torch.cuda.set_device(rank)
dist.init_process_group("nccl")
torch.manual_seed(0)
logits, labels = torch.randn(4, 10, requires_grad=True), torch.tensor([1, 9, -100, 5])
part = logits.detach().chunk(2, 1)[rank].cuda().requires_grad_()
actual = CrossEntropyLoss(label_smoothing=0.1, process_group=dist.group.WORLD)(part, labels.cuda())
expected = torch.nn.functional.cross_entropy(logits, labels, label_smoothing=0.1)
close(actual, expected)
close(torch.autograd.grad(actual, part)[0], torch.autograd.grad(expected, logits)[0].chunk(2, 1)[rank])

# Boundaries that a collective rewrites in place are read again.
q, ends = torch.randn(8, 1, 16).cuda(), torch.tensor([0, 3 + rank, 8], dtype=torch.int32).cuda()
flash_attn_varlen_func(q, q, q, ends, ends, 5, 5)
dist.broadcast(ends, 0)
close(flash_attn_varlen_func(q, q, q, ends, ends, 5, 5), flash_attn_varlen_func(q, q, q, [0, 3, 8], [0, 3, 8], 5, 5), 0)
dist.destroy_process_group()
""")
    torchrun(script)
