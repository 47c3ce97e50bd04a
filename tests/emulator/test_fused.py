"""The models of torch_npu's own operators, against PyTorch's on the CPU."""

import itertools

import pytest
import torch
import torch.nn.functional as F
import torch_npu
from hypothesis import given
from hypothesis import strategies as st

from npu_compat.emulator import counters
from support import close

HEADS, GROUPS, SIZE, SCALE = 4, 2, 16, 0.3
# From and to [B, N, S, D].
LAYOUTS = {
    "BNSD": (lambda t: t, lambda t: t),
    "BSND": (lambda t: t.transpose(1, 2), lambda t: t.transpose(1, 2)),
    "BSH": (lambda t: t.transpose(1, 2).flatten(2), lambda t: t.unflatten(2, (-1, SIZE)).transpose(1, 2)),
    "SBH": (lambda t: t.permute(2, 0, 1, 3).flatten(2), lambda t: t.unflatten(2, (-1, SIZE)).permute(1, 2, 0, 3)),
}


@pytest.fixture(scope="module")
def compressed():
    return torch.ones(2048, 2048, dtype=torch.bool).triu(1).npu()


def agree(on_card, on_host, *inputs):
    results = []
    for function, device in ((on_card, "npu"), (on_host, "cpu")):
        leaves = [tensor.detach().to(device).requires_grad_() for tensor in inputs]
        out = function(*leaves)
        results.append([out, *torch.autograd.grad(out.sin().sum(), leaves)])
    for actual, expected in zip(*results, strict=True):
        close(actual, expected)


def inputs(batch, sq, skv, size=SIZE):
    torch.manual_seed(0)
    return torch.randn(batch, HEADS, sq, size), *torch.randn(2, batch, GROUPS, skv, size)


def reference(q, k, v, seen=None):
    return F.scaled_dot_product_attention(q, k, v, seen, scale=SCALE, enable_gqa=True)


def seen_pairs(mode, sq, skv, before=0):
    everything = torch.ones(sq, skv, dtype=torch.bool)
    lower_right = everything.tril(skv - sq)
    return {0: everything, 2: everything.tril(), 3: lower_right, 4: lower_right.triu(skv - sq - before)}[mode]


def fused(q, k, v, layout, **options):
    return torch_npu.npu_fusion_attention(q, k, v, HEADS, layout, scale=SCALE, **options)[0]


@given(st.sampled_from(sorted(LAYOUTS)), st.sampled_from([0, 2, 3, 4]), st.integers(1, 5), st.integers(0, 3))
def test_dense_attention(compressed, layout, mode, sq, more_keys):
    into, back = LAYOUTS[layout]
    seen = seen_pairs(mode, sq, sq + more_keys, before=2)
    options = {"sparse_mode": mode, "atten_mask": compressed, "pre_tockens": 2, "next_tockens": 0} if mode else {}
    counters().reset()
    agree(
        lambda *qkv: back(fused(*(into(t).contiguous() for t in qkv), layout, **options)),
        lambda *qkv: reference(*qkv, seen),
        *inputs(2, sq, sq + more_keys),
    )
    assert counters().launches == [(layout, mode, 2 * int(seen.sum()))]


@given(st.lists(st.integers(1, 5), min_size=1, max_size=4))
def test_packed_attention(compressed, lengths):
    ends = list(itertools.accumulate(lengths))
    options = {"sparse_mode": 3, "atten_mask": compressed, "actual_seq_qlen": ends, "actual_seq_kvlen": ends}
    seen = torch.block_diag(*(seen_pairs(3, n, n) for n in lengths))
    agree(
        lambda *qkv: fused(*(t[0].transpose(0, 1).contiguous() for t in qkv), "TND", **options).transpose(0, 1)[None],
        lambda *qkv: reference(*qkv, seen),
        *inputs(1, ends[-1], ends[-1]),
    )


def test_a_mask_hides_where_it_is_true_and_a_bias_is_scaled():
    hidden, bias = torch.eye(3, 5, dtype=torch.bool), torch.randn(2, HEADS, 3, 5)
    agree(
        lambda *qkv: fused(*qkv, "BNSD", atten_mask=hidden.npu(), pse=bias.npu()),
        lambda *qkv: reference(*qkv, (bias * SCALE).masked_fill(hidden, -torch.inf)),
        *inputs(2, 3, 5),
    )


def test_a_sparse_mode_without_a_mask_is_full_attention():
    qkv = inputs(1, 4, 4)
    close(fused(*(t.npu() for t in qkv), "BNSD", sparse_mode=3), reference(*qkv))


def test_attention_dropout_is_the_same_going_back():
    torch.manual_seed(0)
    q, k = torch.randn(2, 1, HEADS, SIZE, SIZE, device="npu")
    v = torch.eye(SIZE).expand(1, HEADS, -1, -1).contiguous().npu().requires_grad_()
    weights = fused(q, k, v, "BNSD", keep_prob=0.5)
    weights.sum().backward()
    assert 0.4 < (weights == 0).float().mean() < 0.6
    close(weights, (q.cpu() @ k.cpu().mT * SCALE).softmax(-1) * 2 * (weights.cpu() != 0))
    close(v.grad[..., 0], weights.sum(-2))


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("compressed mask", {"sparse_mode": 3, "atten_mask": torch.ones(4, 4).bool().triu(1)}),
        ("compressed mask", {"sparse_mode": 3, "atten_mask": torch.ones(2048, 2048, dtype=torch.bool).triu(2)}),
        ("unsupported atten_mask shape", {"atten_mask": torch.zeros(2, 1, 1, 4).bool()}),
        ("bool or uint8", {"atten_mask": torch.zeros(4, 4)}),
        ("query's dtype", {"pse": torch.zeros(2, HEADS, 4, 4).half()}),
        ("for TND only", {"actual_seq_qlen": [4], "actual_seq_kvlen": [4]}),
    ],
)
def test_attention_outside_the_manual_is_refused(message, options):
    options = {name: value.npu() if torch.is_tensor(value) else value for name, value in options.items()}
    with pytest.raises(RuntimeError, match=message):
        fused(*(t.npu() for t in inputs(2, 4, 4)), "BNSD", **options)


def test_only_the_latest_launches_are_kept():
    qkv = [t.npu() for t in inputs(1, 1, 2)]
    counters().reset()
    counters().launches.extend([None] * 1024)
    fused(*qkv, "BNSD")
    assert len(counters().launches) == 1024
    assert counters().launches[-1].pairs == 2


def infer(q, k, v, **options):
    heads = {"num_heads": HEADS, "num_key_value_heads": GROUPS}
    tensors = (t.half().contiguous().npu() for t in (q, k, v))
    return torch_npu.npu_fused_infer_attention_score(*tensors, **heads, input_layout="BNSD", scale=SCALE, **options)[0]


def test_inference_attention_is_causal_from_the_lower_right(compressed):
    qkv = inputs(2, 3, 5)
    close(infer(*qkv, sparse_mode=3, atten_mask=compressed), reference(*qkv, seen_pairs(3, 3, 5)), 1e-2)


def test_inference_attention_reads_a_paged_cache():
    q, k, v = inputs(2, 1, 32)
    lengths, table = [20, 7], torch.tensor([[3, 0], [1, 2]])
    pages = [t.unflatten(2, (2, 16)).transpose(1, 2).flatten(0, 1)[table.flatten().argsort()] for t in (k, v)]
    out = infer(q, *pages, block_table=table.int().npu(), block_size=16, actual_seq_lengths_kv=lengths)
    close(out, reference(q, k, v, torch.arange(32) < torch.tensor(lengths).view(2, 1, 1, 1)), 1e-2)
    with pytest.raises(RuntimeError, match="points outside the cache"):
        infer(q, *pages, block_table=table.int().npu() + 1, block_size=16, actual_seq_lengths_kv=lengths)


def test_rms_norm():
    agree(
        lambda x, weight: torch_npu.npu_rms_norm(x, weight, 1e-5)[0],
        lambda x, weight: F.rms_norm(x, [8], weight, 1e-5),
        torch.randn(2, 3, 8),
        torch.randn(8),
    )


def test_rotary_mul_is_a_complex_product():
    angles = torch.randn(1, 1, 3, 8)
    cos, sin = (table.repeat(1, 1, 1, 2).npu() for table in (angles.cos(), angles.sin()))

    def turn(x):
        turned = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones(()), angles)
        return torch.cat([turned.real, turned.imag], -1)

    agree(lambda x: torch_npu.npu_rotary_mul(x, cos, sin), turn, torch.randn(2, 2, 3, 16))


def test_swiglu():
    agree(torch_npu.npu_swiglu, lambda x: F.silu(x[..., :4]) * x[..., 4:], torch.randn(2, 3, 8))
    with pytest.raises(RuntimeError, match="odd size"):
        torch_npu.npu_swiglu(torch.ones(2, 3, device="npu"))


@pytest.mark.parametrize(
    ("shape", "table", "words"),
    [
        ((2, 8, 1, 64), (1, 1, 1, 64), "B x N <= 8 x S"),
        ((2, 9, 2, 64), (2, 1, 2, 64), "B x N <= 8 x S"),
        ((2, 2, 3, 8), (1, 1, 3, 8), "aligned to 32 bytes"),
    ],
)
def test_rotary_mul_refuses_the_bnsd_inputs_that_cann_does(shape, table, words):
    x, table = torch.ones(shape, device="npu"), torch.ones(table, device="npu")
    with pytest.raises(RuntimeError, match=words):
        torch_npu.npu_rotary_mul(x, table, table)
    torch_npu.npu_rotary_mul(*(each.transpose(1, 2) for each in (x, table, table)))


def test_geglu():
    def geglu(*options):
        return lambda x: torch_npu.npu_geglu(x, *options)[0]

    agree(geglu(), lambda x: x[..., :4] * F.gelu(x[..., 4:], approximate="tanh"), torch.randn(2, 3, 8))
    agree(geglu(-1, 0, True), lambda x: F.gelu(x[..., :4]) * x[..., 4:], torch.randn(2, 3, 8))


@pytest.mark.parametrize("maximize", [False, True])
def test_adam_w_steps_like_torchs(maximize):
    expected = torch.randn(5, 3)
    optimizer = torch.optim.AdamW([expected], lr=0.1, betas=(0.8, 0.9), eps=1e-3, weight_decay=0.2, maximize=maximize)
    state = expected.npu(), torch.zeros(5, 3, device="npu"), torch.zeros(5, 3, device="npu")
    for step in range(3):
        expected.grad = torch.randn(5, 3)
        optimizer.step()
        settings = 0.8**step, 0.9**step, 0.1, 0.2, 0.8, 0.9, 1e-3
        torch_npu.npu_apply_adam_w(*settings, expected.grad.npu(), None, False, maximize, out=state)
        close(state[0], expected)
    with pytest.raises(RuntimeError, match="one float dtype"):
        torch_npu.npu_apply_adam_w(*settings, expected.grad.npu().half(), None, False, maximize, out=state)
