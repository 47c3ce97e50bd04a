"""Every layout is handed to npu_rotary_mul in a form that it takes. The reference is a complex product."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from npu_compat.kernels.rotary import fused_rotary
from support import close


def turned(x, angles, interleaved):
    pairs = x.unflatten(-1, (-1, 2)) if interleaved else x.unflatten(-1, (2, -1)).mT
    product = torch.complex(*pairs.unbind(-1)) * torch.polar(torch.ones(()), angles)
    return torch.stack([product.real, product.imag], -1 if interleaved else -2).flatten(-2)


@settings(max_examples=120)
@given(
    sizes=st.lists(st.tuples(st.sampled_from([1, 2, 3, 17]), st.booleans()), max_size=3),
    width=st.sampled_from([2, 12, 16]),
    interleaved=st.booleans(),
    transposed=st.booleans(),
    tables_learn=st.booleans(),
)
@example([(1200, True), (2, False), (1, True)], 16, False, False, False)  # Decoding a large batch.
@example([(3, True), (2, False), (2, True)], 16, False, False, False)  # No fewer rows than positions.
@example([(40, False), (3, True), (32, False)], 16, True, False, False)
@example([(40, False), (3, True), (32, False)], 16, False, False, True)
def test_any_table_that_broadcasts(sizes, width, interleaved, transposed, tables_learn):
    x = torch.randn(*(size for size, _ in sizes), width)
    if transposed and x.dim() == 4:
        x = x.transpose(1, 2).contiguous().transpose(1, 2)
    angles = torch.randn(*(size if varies else 1 for size, varies in sizes), width // 2)
    theirs = [x.requires_grad_(), angles.requires_grad_(tables_learn)]
    ours = [each.detach().cuda().requires_grad_(each.requires_grad) for each in theirs]
    wide = torch.stack([ours[1]] * 2, -1 if interleaved else -2).flatten(-2)
    actual = fused_rotary(ours[0], wide.cos(), wide.sin(), interleaved=interleaved, dtype=torch.float32)
    expected, cotangent = turned(x, angles, interleaved), torch.randn(x.shape)
    close(actual, expected)
    actual.backward(cotangent.cuda()), expected.backward(cotangent)
    for our, their in list(zip(ours, theirs, strict=True))[: 1 + tables_learn]:
        close(our.grad, their.grad, 1e-3)


@pytest.mark.parametrize(
    ("shape", "table"),
    [((1, 2, 2, 896), (896,)), ((1, 2, 2, 7), (7,)), ((2, 1, 2, 2, 8), (8,)), ((1, 2, 2, 8), (3, 2, 2, 8))],
)
def test_what_the_operator_refuses_is_declined(shape, table):
    x, table = torch.ones(shape, device="cuda"), torch.ones(table, device="cuda")
    assert fused_rotary(x, table, table, interleaved=False, dtype=x.dtype) is None


def test_the_emulator_refuses_backward_with_the_heads_first_unless_the_batch_is_shorter_than_the_sequence():
    def backward(length):
        x, table = torch.ones(2, 2, length, 16, device="cuda"), torch.ones(2, 1, length, 16, device="cuda")
        return torch.ops.npu.npu_rotary_mul_backward(x, x, table, table)

    backward(3)
    with pytest.raises(RuntimeError, match="needs B < S"):
        backward(2)
