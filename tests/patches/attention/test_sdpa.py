"""scaled_dot_product_attention against torch's own on the CPU, in float64."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

import npu_compat
from dense_attention import band, compare, in_one_pass, packed_mask, tensors
from npu_compat.emulator import counters
from support import close

pytestmark = pytest.mark.filterwarnings("ignore::npu_compat.FallbackWarning")
sdpa = F.scaled_dot_product_attention
SHAPE = (2, 4, 8, 16)
PADDING = (torch.arange(8) < torch.tensor([[5], [8]]))[:, None, None]


def additive(visible, low=-math.inf, dtype=torch.float32):
    return torch.zeros(visible.shape, dtype=dtype).masked_fill(~visible, low)


def agrees(shapes, mask=None, dtype=torch.float32, **options):
    def reference(q, k, v):
        bias = None if mask is None else (additive(mask) if mask.dtype == torch.bool else mask).double()
        return torch.ops.aten._scaled_dot_product_attention_math(q, k, v, bias, **options)[0]

    on_card = None if mask is None else mask.cuda()
    compare(lambda *qkv: sdpa(*qkv, on_card, **options), reference, *shapes, dtype=dtype)


def fused_launches():
    return len(counters().launches)


@st.composite
def calls(draw):
    batch = draw(st.sampled_from([(), (), (2,), (2,), (2,), (2, 3)]))
    queries, keys, size = draw(st.integers(1, 7)), draw(st.integers(1, 7)), draw(st.sampled_from([6, 16]))
    key_batch = tuple(draw(st.sampled_from([1, each])) for each in batch)
    groups, value_size = draw(st.sampled_from([1, 2, 4])), draw(st.sampled_from([size, 3, 24]))
    shapes = (*batch, 4, queries, size), (*key_batch, groups, keys, size), (*key_batch, groups, keys, value_size)
    full = (*batch, 4, queries, keys)
    mask_shape = [draw(st.sampled_from([1, each])) for each in full[draw(st.integers(0, len(full) - 2)) :]]
    random = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    visible = torch.rand(mask_shape, generator=random) < 0.6
    bias = torch.randn(mask_shape, generator=random) + additive(visible)
    mask = draw(st.sampled_from([None, visible, visible, additive(visible), additive(visible), bias]))
    return shapes, mask, mask is None and draw(st.booleans())


@settings(max_examples=100)
@given(calls())
def test_every_shape_and_mask_gives_torchs_answer(call):
    shapes, mask, is_causal = call
    agrees(shapes, mask, is_causal=is_causal, enable_gqa=True, scale=0.3)


@pytest.mark.parametrize(
    "shapes",
    [
        [(5, 16), (7, 16), (7, 16)],
        [(2, 1, 5, 16), (2, 3, 7, 16), (2, 3, 7, 16)],
        [(2, 3, 5, 16), (7, 16), (3, 7, 8)],
        [(300, 3, 8)] * 3,
        [(1, 1, 3, 520), (1, 1, 5, 520), (1, 1, 5, 520)],
        [(1, 2, 0, 16), (1, 2, 3, 16), (1, 2, 3, 16)],
    ],
    ids=str,
)
@pytest.mark.parametrize("is_causal", [False, True])
def test_unusual_shapes(shapes, is_causal):
    agrees(shapes, is_causal=is_causal)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("visible", [PADDING, band(8, 8, True) & PADDING, torch.eye(8).roll(1, 0).bool() | PADDING[0]])
def test_a_float_mask_that_only_hides_is_fused_for_one_read(visible, dtype):
    mask = additive(visible, torch.finfo(dtype).min, dtype)
    agrees([SHAPE] * 3, mask, dtype)
    q, mask = tensors([SHAPE], dtype)[0], mask.cuda()
    counters().reset()
    in_one_pass(lambda: [sdpa(q, q, q, mask[..., :8].expand(2, 4, 8, 8)) for _ in range(4)])
    assert (fused_launches(), counters().calls["host_sync"]) == (4, 1)
    assert not npu_compat.report()["fallbacks"]


def test_layers_share_the_read_under_autocast_too():
    q, mask = torch.randn(SHAPE).cuda(), additive(PADDING).cuda()
    counters().reset()
    with torch.autocast("cuda", torch.bfloat16):
        outs = in_one_pass(lambda: [sdpa(q, q, q, mask) for _ in range(3)])
    assert (fused_launches(), counters().calls["host_sync"], outs[0].dtype) == (3, 1, torch.bfloat16)
    close(outs[2], sdpa(*[q.cpu()] * 3, PADDING), 5e-2)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_refilled_mask_is_read_again(mode):
    with mode():
        q, mask = torch.randn(SHAPE), torch.zeros(2, 1, 1, 8).cuda()
        for values in (additive(PADDING), additive(PADDING.flip(0)), torch.randn(2, 1, 1, 8)):
            close(sdpa(*[q.cuda()] * 3, mask.copy_(values)), sdpa(q, q, q, values))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_row_of_the_lowest_value_is_not_a_row_of_minus_infinity(dtype):
    mask = additive(band(8, 8, True) & (torch.arange(8) > 2), torch.finfo(dtype).min, dtype)
    mask[0], mask[1, 4:] = -math.inf, -math.inf
    q, k, v = tensors([SHAPE] * 3, dtype)
    counters().reset()
    out = sdpa(q, k, v, mask.cuda())
    assert fused_launches() == 1
    close(out, sdpa(*(tensor.cpu().double() for tensor in (q, k, v, mask))), 3e-2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("queries", [1, 8])
def test_a_fully_masked_row_is_zero_and_needs_no_read(queries, dtype):
    visible = torch.ones(2, 1, queries, 8, dtype=torch.bool)
    visible[1, :, 0] = False
    q, k, v = tensors([(2, 4, queries, 16), SHAPE, SHAPE], dtype)
    visible = visible.cuda()
    counters().reset()
    out = sdpa(q, k, v, visible)
    assert (fused_launches(), counters().calls["host_sync"]) == (1, 0)
    assert not out[1, :, 0].any() and out[0].all()


def test_a_dense_float_mask_of_packed_samples_visits_only_their_pairs():
    visible = packed_mask([20, 9, 35], [20, 9, 35], causal=True)
    counters().reset()
    agrees([(1, 2, 64, 16)] * 3, additive(visible))
    assert sum(launch.pairs for launch in counters().launches) == visible.sum()


def test_a_long_padding_mask_is_not_repeated_for_each_query():
    q, visible = torch.randn(1, 1, 2100, 8), (torch.arange(2100) < 40)[None, None, None]
    on_card = q.cuda(), visible.cuda()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = sdpa(*[on_card[0]] * 3, on_card[1])
    assert torch.cuda.max_memory_allocated() - before < 2100**2 / 4
    close(out, sdpa(q, q[:, :, :40], q[:, :, :40]))


@pytest.mark.parametrize("length", [8, 40])
@pytest.mark.parametrize("is_causal", [False, True])
def test_a_trained_bias_gets_its_gradient(length, is_causal):
    causal = additive(band(length, length, is_causal)).double()
    compare(
        lambda q, k, v, bias: sdpa(q, k, v, bias, is_causal=is_causal),
        lambda q, k, v, bias: sdpa(q, k, v, bias + causal),
        *[(2, 2, length, 4)] * 3,
        (2, length, length),
    )


def test_a_bias_keeps_no_scores_for_backward():
    q, bias = torch.randn(1, 2, 256, 8, device="cuda", requires_grad=True), torch.randn(256, 256, device="cuda")
    with pytest.warns(npu_compat.FallbackWarning, match="additive mask"):
        sdpa(q, q, q, bias)
    before = torch.cuda.memory_allocated()
    out = sdpa(q, q, q, bias)
    assert torch.cuda.memory_allocated() - before <= 2 * out.nbytes


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_what_torch_npu_fuses_rightly_is_left_to_it(is_causal, mode):
    from npu_compat.patches.attention.sdpa_native import attend as native

    q, launched = tensors([SHAPE])[0], []
    for function in (native, sdpa):
        counters().reset()
        with mode():
            function(q, q, q, is_causal=is_causal)
        launched.append(dict(counters().calls))
    assert launched[0] == launched[1] and fused_launches() == 1


@pytest.mark.parametrize("mask", [None, PADDING])
def test_the_report_counts_each_launch(mask):
    q = tensors([SHAPE])[0]
    for _ in range(3):
        sdpa(q, q, q, None if mask is None else mask.cuda())
    assert npu_compat.report()["attention"] == {"npu_fusion_attention BNSD": 3}


def tangent(function, q):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(q, q))).tangent


TRANSFORMS = {
    "grad": lambda function, q: torch.func.grad(function)(q),
    "vmap": lambda function, q: torch.vmap(function)(q),
    "a gradient for each sample": lambda function, q: torch.vmap(torch.func.grad(function))(q[:, None]),
    "jvp": lambda function, q: torch.func.jvp(function, (q,), (q,))[1],
    "Hessian times a vector": lambda function, q: torch.func.jvp(torch.func.grad(function), (q,), (q,))[1],
    "dual tensors": tangent,
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("mask", [None, band(8, 8, True), additive(band(8, 8, True))])
def test_function_transforms(transform, mask):
    def loss(q):
        k, given = q[..., :2, :, :], None if mask is None else mask.to(q.device)
        return sdpa(q, k, 2 * k, given, is_causal=mask is None, enable_gqa=True).square().mean()

    q = torch.randn(SHAPE, generator=torch.Generator().manual_seed(0))
    with sdpa_kernel(SDPBackend.MATH):
        expected = TRANSFORMS[transform](loss, q)
    close(TRANSFORMS[transform](loss, q.cuda()), expected, 1e-5)


def test_flash_attn_refuses_a_tangent_as_on_cuda():
    from flash_attn import flash_attn_func

    with pytest.raises(RuntimeError, match="jvp"):
        tangent(lambda q: flash_attn_func(q, q, q), torch.ones(SHAPE, device="cuda"))


def test_cpu_tensors_are_left_alone_in_inference_mode():
    q = torch.randn(SHAPE)
    with torch.inference_mode():
        close(sdpa(q, q, q, PADDING), torch.softmax(q @ q.mT / 4 + additive(PADDING), -1) @ q)


def test_dropout_with_a_float_mask():
    q, v = torch.zeros(1, 2, 32, 32).cuda(), torch.eye(32).expand(1, 2, 32, 32).cuda()
    weights = sdpa(q, q, v, additive(torch.arange(32)[None] < 16).cuda(), 0.5)
    assert set(weights[..., :16].unique().tolist()) == {0, 1 / 8} and not weights[..., 16:].any()


def test_the_math_backend_is_honoured_where_gradients_are_needed():
    counters().reset()
    with sdpa_kernel(SDPBackend.MATH):
        agrees([SHAPE] * 3, is_causal=True)
    assert not fused_launches()


def test_callers_that_reach_it_indirectly():
    torch.manual_seed(0)
    layer, x, q = torch.nn.MultiheadAttention(32, 2, batch_first=True), torch.randn(2, 8, 32), torch.randn(SHAPE)
    options = {"need_weights": False}
    expected = layer(x, x, x, ~PADDING[:, 0, 0], **options)[0]
    counters().reset()
    close(layer.cuda()(*[x.cuda()] * 3, ~PADDING[:, 0, 0].cuda(), **options)[0], expected)
    assert fused_launches() == 1
    close(
        sdpa(q[:, :, 5:].cuda(), q.cuda(), q.cuda(), causal_lower_right(3, 8)),
        sdpa(q[:, :, 5:], q, q, band(3, 8, True)),
    )

    def loss(q, mask):
        return sdpa(q, q, q, mask).square().sum()

    mask = additive(PADDING)
    close(torch.func.grad(loss)(q.cuda(), mask.cuda()), torch.func.grad(loss)(q, mask), 1e-3)
    script = torch.jit.CompilationUnit(
        "def f(q, m):\n    return torch.ops.aten.scaled_dot_product_attention(q, q, q, m)\n"
    )
    close(script.f(q.cuda(), PADDING.cuda()), sdpa(q, q, q, PADDING))


def test_it_stays_fused_after_a_tensor_of_many_dimensions():
    torch.zeros([2] * 10, device="cuda")
    q = torch.randn(1, 2, 8, 16, device="cuda", requires_grad=True)
    counters().reset()
    F.scaled_dot_product_attention(q, q, q, torch.zeros(8, 8, device="cuda"))
    assert len(counters().launches) == 1


def test_it_is_traced_as_a_whole_graph():
    def layers(q, k, v, visible, added):
        return sdpa(sdpa(sdpa(q, k, v, visible), k, v, added), k, v, is_causal=True)

    compiled, masks = torch.compile(layers, backend="aot_eager", fullgraph=True), (PADDING, additive(PADDING))
    counters().reset()
    compare(
        lambda *qkv: compiled(*qkv, *(mask.cuda() for mask in masks)),
        lambda *qkv: layers(*qkv, PADDING, PADDING),
        *[SHAPE] * 3,
    )
    assert fused_launches() == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"attn_mask": torch.ones(3, 8, dtype=torch.bool)}, r"attn_mask is \[3, 8\], which does not broadcast"),
        ({"attn_mask": torch.ones(8, 8, dtype=torch.long)}, "attn_mask must be bool"),
        ({"key": torch.ones(2, 4, 7, 16)}, "same length"),
        ({"key": torch.ones(2, 3, 8, 16), "value": torch.ones(2, 3, 8, 16)}, "must divide the 4 heads"),
        ({"key": torch.ones(2, 4, 8, 8)}, "same head size"),
        ({"dropout_p": 1.5}, "dropout_p must be between 0 and 1"),
    ],
)
def test_bad_input_is_named(change, message):
    given = dict.fromkeys(("query", "key", "value"), torch.ones(SHAPE)) | change
    with pytest.raises(RuntimeError, match=message):
        sdpa(**{name: value.cuda() if torch.is_tensor(value) else value for name, value in given.items()})


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("key_lengths", [(3, 6, 2), (5, 4, 2)])
def test_jagged_tensors(key_lengths, is_causal):
    def jagged(values, lengths):
        return torch.nested.as_nested_tensor(list(values.split(lengths)), layout=torch.jagged).transpose(1, 2)

    def actual(q, k, v):
        out = sdpa(jagged(q, (3, 6, 2)), jagged(k, key_lengths), jagged(v, key_lengths), is_causal=is_causal)
        return out.transpose(1, 2).values()

    def expected(q, k, v):
        samples = zip(q.split((3, 6, 2)), k.split(key_lengths), v.split(key_lengths), strict=True)
        return torch.cat(
            [sdpa(*(t.transpose(0, 1) for t in each), is_causal=is_causal) for each in samples], 1
        ).transpose(0, 1)

    counters().reset()
    compare(actual, expected, *[(11, 2, 16)] * 3)
    assert [launch.layout for launch in counters().launches] == ["TND"]


def test_a_jagged_layer_with_gaps_between_its_samples():
    values, offsets, lengths = torch.randn(12, 32), torch.tensor([0, 6, 12]), torch.tensor([4, 5])
    x = torch.nested.nested_tensor_from_jagged(values.cuda(), offsets.cuda(), lengths.cuda())
    out = sdpa(x, x, x)
    assert out.shape == x.shape
    for rows in (slice(4), slice(6, 11)):
        close(out.values()[rows], sdpa(*[values[rows]] * 3))


def test_jagged_tensors_in_a_compiled_graph():
    values, offsets = torch.randn(7, 2, 16), torch.tensor([0, 3, 7]).cuda()
    x = torch.nested.nested_tensor_from_jagged(values.cuda(), offsets).transpose(1, 2)
    out = torch.compile(lambda x: sdpa(x, x, x, is_causal=True), backend="aot_eager", fullgraph=True)(x)
    heads = values.transpose(0, 1)
    close(out.values(), sdpa(heads, heads, heads, packed_mask([3, 4], [3, 4], causal=True)))
