"""The emulator's mixture-of-experts operators, as a hand port calls them."""

import pytest
import torch
import torch_npu

from support import close


def card(*shape, dtype=torch.bfloat16):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape))).to("cuda", dtype)


def groups(*sizes, dtype=torch.long):
    return torch.tensor(sizes, device="cuda", dtype=dtype)


def grouped(x, weights, group_list, **options):
    options = {"split_item": 2, "group_type": 0, "group_list_type": 1, **options}
    return torch_npu.npu_grouped_matmul([x], weights, group_list=group_list, **options)[0]


def test_permute_and_unpermute_with_their_gradients():
    x, probs, indices = card(3, 4, dtype=torch.float), card(3, 2, dtype=torch.float), groups([2, 0], [0, 1], [2, 1])
    rows, order = torch_npu.npu_moe_token_permute(x.requires_grad_(), indices)
    assert order.dtype == torch.int32 and order.tolist() == [4, 0, 1, 2, 5, 3]
    close(rows, x[[0, 1, 1, 2, 0, 2]], 0)
    out = torch_npu.npu_moe_token_unpermute(rows * groups(1, 1, 2, 2, 3, 3)[:, None], order, probs.requires_grad_())
    expected = x * (probs * (indices + 1)).sum(1, keepdim=True)
    for ours, theirs in zip(*(torch.autograd.grad(y.square().sum(), (x, probs)) for y in (out, expected)), strict=True):
        close(ours, theirs)


def test_unused_rows_are_unwritten_and_so_is_an_empty_group_of_k():
    x, weight = card(5, 4), card(3, 4, 2)
    out = grouped(x, [weight], groups(1, 0, 2))
    close(out[:3], torch.cat([x[:1] @ weight[0], x[1:3] @ weight[2]]), 0)
    assert out[3:].isnan().all()
    out = grouped(x.t(), [x], groups(2, 2, 5), group_type=2, group_list_type=0)
    close(out[::2], torch.stack([x[:2].t() @ x[:2], x[2:].t() @ x[2:]]), 0)
    assert out[1].isnan().all()


def test_a_backward_pass_without_tokens_is_refused():
    x, order = card(0, 4), groups(dtype=torch.int)
    with pytest.raises(RuntimeError, match="no K of 0"):
        grouped(x.t(), [x], groups(0, 0), group_type=2)
    with pytest.raises(RuntimeError, match="at least one token"):
        torch.ops.npu.npu_moe_token_unpermute_grad(x, x, order)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: grouped(card(4, 4).t(), [card(2, 4, 3)], groups(2, 2)), "must not be transposed"),
        (lambda: grouped(card(3, 4), [card(4, 3)], groups(2, 2), group_type=2), "must be transposed"),
        (lambda: grouped(card(4, 4), [card(2, 4, 3)], groups(2, 2, dtype=torch.int)), "int64"),
        (lambda: grouped(card(4, 4), [card(2, 4, 3)], groups(2, 3)), "end inside"),
        (lambda: grouped(card(4, 4), [card(1, 4, 3)], groups(4)), "length of 1"),
        (lambda: grouped(card(4, 4), [card(4, 3)] * 2, groups(2, 1)), "cover every row"),
        (lambda: grouped(card(4, 4), [card(4, 3)] * 129, groups(4, *[0] * 128)), "1 to 128"),
        (lambda: grouped(card(4, 4).float(), [card(4, 3).float()] * 2, groups(2, 2)), "float32"),
        (lambda: grouped(card(4, 4).half(), [card(2, 4, 3)], groups(2, 2)), "share"),
        (lambda: torch_npu.npu_moe_token_permute(card(2, 4), groups(0, -1)), "from 0"),
        (lambda: torch_npu.npu_moe_token_unpermute(card(2, 4), groups(0, 1)), "int32"),
    ],
)
def test_what_the_manuals_forbid_is_refused(call, message):
    with pytest.raises(RuntimeError, match=message):
        call()
