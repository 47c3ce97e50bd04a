"""Ranks, indices, packed sequences and casts: where the card's result has another form than CUDA's."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import npu_compat
from npu_compat.emulator import counters
from opinfo_comparison import differentiate
from support import close, on_card, python

pytestmark = pytest.mark.filterwarnings("ignore:npu_compat")


def agree(function, *inputs):
    """`function` returns a sequence of tensors, which are compared with their gradients."""
    outcomes = []
    for device in ("cuda", "cpu"):
        leaves = [tensor.detach().to(device).requires_grad_() for tensor in inputs]
        results = list(function(*leaves))
        outcomes.append([*results, *differentiate(leaves, results)])
    on_card(outcomes[0][0])
    for actual, expected in zip(*outcomes, strict=True):
        torch.testing.assert_close(actual.cpu(), expected, rtol=1e-4, atol=1e-4)


@settings(max_examples=15)
@given(st.permutations(range(10)), st.lists(st.sampled_from([1, 2, 2, 3]), min_size=10, max_size=10))
def test_a_permutation_of_ten_dimensions_stays_on_the_card(order, shape):
    x = torch.randn(shape).flatten()
    agree(lambda x: [x.view(shape).permute(order).reshape(-1)], x)
    assert not npu_compat.report()["fallbacks"]


HIGH_RANK = {
    "element-wise": lambda x: (x * x.transpose(0, 8) + 1).tanh(),
    "in place": lambda x: x.clone().mul_(x.detach()[0]),
    "matmul": lambda x: x @ x.mT,
    "sum": lambda x: x.sum((0, 3)),
    "cat": lambda x: torch.cat([x, x], 4),
}


@pytest.mark.parametrize("name", HIGH_RANK)
def test_nine_dimensions(name):
    agree(lambda x: [HIGH_RANK[name](x)], torch.randn([2] * 9))


def test_a_high_rank_works_however_it_arose():
    source = """
        import npu_compat, torch, recorder
        def total(expression):
            flat = torch.ones(512, device="cuda")
            return eval(expression).transpose(0, 8).contiguous().mul(2).cpu().sum().item()
        for expression in (
            "flat.view([2] * 9)", "flat.reshape(*[2] * 9)", "torch.reshape(flat, [2] * 9)",
            "torch.ones([2] * 9, device='cuda')", "torch.ones([2] * 9).cuda()", "flat[0].expand([2] * 9)",
            "flat.view([4] + [2] * 7)[None]", "flat.view([4] + [2] * 7).unsqueeze(0)", "flat.unflatten(0, [2] * 9)",
        ):
            if recorder.each_in_a_child(total, [expression]) != [1024]:
                print(expression)
    """
    assert python(source).stdout == ""


POOLS = {
    "1d": (F.max_pool1d, (2, 3, 9), {"kernel_size": 3, "stride": 2}),
    "2d": (F.max_pool2d, (2, 3, 7, 8), {"kernel_size": (3, 2), "padding": 1, "ceil_mode": True}),
    "2d unbatched": (F.max_pool2d, (3, 6, 6), {"kernel_size": 2}),
    "2d dilated": (F.max_pool2d, (1, 2, 7, 7), {"kernel_size": 2, "dilation": 2}),
    "3d": (F.max_pool3d, (1, 2, 4, 5, 6), {"kernel_size": 2}),
    "3d adaptive": (F.adaptive_max_pool3d, (1, 2, 4, 5, 6), {"output_size": 2}),
}


@pytest.mark.parametrize("name", POOLS)
def test_pooling_indices(name):
    pool, shape, options = POOLS[name]
    agree(lambda x: [*pool(x, **options, return_indices=True), pool(x, **options)], torch.randn(shape))


def test_a_pool_without_indices_keeps_the_cards_own_kernel():
    x = torch.randn(1, 2, 4, 4).cuda()
    counters().reset()
    F.max_pool2d(x, 2)
    assert dict(counters().calls) == {"max_pool2d_with_indices": 1}


@settings(max_examples=12)
@given(
    st.sampled_from([torch.nn.LSTM, torch.nn.GRU]),
    st.lists(st.integers(1, 4), min_size=1, max_size=4),
    st.integers(1, 3),
    st.booleans(),
    st.booleans(),
)
def test_packed_sequences(kind, lengths, layers, bidirectional, batch_first):
    torch.manual_seed(0)
    model = kind(3, 4, layers, bidirectional=bidirectional, bias=batch_first)

    def run(x):
        packed = pack_padded_sequence(x if batch_first else x.transpose(0, 1), lengths, batch_first, False)
        output, state = copy.deepcopy(model).to(x.device)(packed)
        padded = pad_packed_sequence(output, batch_first, padding_value=-1, total_length=6)
        return packed.data, output.data, *padded, *(state if kind is torch.nn.LSTM else [state])

    agree(run, torch.randn(len(lengths), 5, 3))


def test_a_packed_lstm_takes_one_kernel_for_each_layer_and_direction():
    model = torch.nn.LSTM(3, 4, 2, bidirectional=True).cuda()

    def launches(lengths):
        packed = pack_padded_sequence(torch.randn(16, 16, 3, device="cuda"), lengths)
        counters().reset()
        model(packed)
        return dict(counters().calls)

    assert launches([*range(16, 0, -1)]) == launches([16] * 16)
    assert launches([16] * 16)["lstm"] == 4


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16], ids=str)
def test_out_dtype_keeps_the_float32_sum(dtype):
    a, b = torch.randint(-99, 99, (3, 50)), torch.randint(-99, 99, (50, 4))
    left, right, wide = a.cuda().to(dtype), b.cuda().to(dtype), {"out_dtype": torch.float32}
    total = torch.ones(3, 4, device="cuda")
    products = [
        torch.mm(left, right, **wide),
        torch.bmm(left[None], right[None], **wide)[0],
        torch.baddbmm(total[None], left[None], right[None], **wide, beta=0)[0],
        torch.addmm(total, left, right, **wide, out=total) - 1,
    ]
    for product in products:
        assert product.dtype == torch.float32 and torch.equal(product.cpu(), (a @ b).float())
    close(total, a @ b + 1, 0)


def test_a_cast_copies_when_asked_and_takes_pythons_float():
    x = torch.ones(2, device="cuda")
    for made in (x.to(torch.float32, copy=True), x.to(torch.float32, False, True), x.to(dtype=x.dtype, copy=True)):
        made.zero_()
    assert x.tolist() == [1, 1]
    assert x.to(float).dtype == x.to(dtype=float).dtype == torch.float64


def test_mode_with_out():
    out = torch.empty(0, device="cuda"), torch.empty(0, dtype=torch.long, device="cuda")
    torch.mode(torch.tensor([[1.0, 5, 5], [2, 2, 7]]).cuda(), out=out)
    assert [each.tolist() for each in out] == [[5, 2], [2, 1]]


def test_a_cast_method_takes_channels_last():
    x = torch.randn(2, 3, 4, 5)
    made, expected = (each.half(memory_format=torch.channels_last) for each in (x.cuda(), x))
    assert made.stride() == expected.stride() and torch.equal(made.cpu(), expected)
    agree(lambda x: [x.float(memory_format=torch.channels_last)], x)


def test_a_channels_last_weight_keeps_its_layout_in_its_gradient_and_its_clone():
    conv = torch.nn.Conv2d(4, 8, 3).cuda().to(memory_format=torch.channels_last)
    conv(torch.randn(2, 4, 8, 8, device="cuda")).sum().backward()
    assert conv.weight.grad.stride() == conv.weight.stride() == (36, 1, 12, 4)
    for made in (conv.weight, conv.weight.contiguous()):
        clone = made.clone(memory_format=torch.channels_last)
        assert clone.stride() == (36, 1, 12, 4) and clone.data_ptr() != made.data_ptr() and clone.grad_fn


@pytest.mark.parametrize("shape", [(0, 4), (3,)])
def test_complex_ones_are_made_on_the_card(shape):
    made = torch.ones(shape, dtype=torch.complex128, device="cuda")
    assert torch.equal(made.cpu(), torch.ones(shape, dtype=torch.complex128))
    assert npu_compat.report()["fallbacks"] == []
