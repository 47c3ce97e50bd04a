"""grouped_gemm.ops against loops over experts and tokens on the CPU."""

import pytest
import torch
from grouped_gemm import ops
from hypothesis import given, settings
from hypothesis import strategies as st

from gradient_check import on_both, same_with_gradients
from npu_compat.emulator import counters
from support import close


@settings(max_examples=20)
@given(
    st.lists(st.integers(0, 5), min_size=1, max_size=4), st.booleans(), st.sampled_from([torch.float32, torch.bfloat16])
)
def test_gmm_is_one_product_for_each_expert(sizes, trans_b, dtype):
    torch.manual_seed(0)
    weights = torch.randn(len(sizes), *((8, 16) if trans_b else (16, 8)))
    ours, (rows, matrices) = on_both(torch.randn(sum(sizes), 16), weights, dtype=dtype)
    expected = torch.cat([x @ (w.T if trans_b else w) for x, w in zip(rows.split(sizes), matrices, strict=True)])
    actual = ops.gmm(*ours, torch.tensor(sizes), trans_b)
    same_with_gradients(actual, expected, ours, (rows, matrices))


def test_gmm_is_one_launch_and_no_wait():
    arguments = torch.randn(9, 16).cuda(), torch.randn(3, 16, 8).cuda(), torch.tensor([4, 0, 5])
    ops.gmm(*arguments)
    counters().reset()
    ops.gmm(*arguments)
    assert counters().calls["npu_grouped_matmul"] == 1 and not counters().calls.get("host_sync")


@pytest.mark.parametrize("sizes", [[4, 4], [9], [10, -1]])
def test_sizes_must_cover_the_rows(sizes):
    with pytest.raises(ValueError, match="batch_sizes must share the 9 rows among 2 experts"):
        ops.gmm(torch.randn(9, 16).cuda(), torch.randn(2, 16, 8).cuda(), torch.tensor(sizes))


@pytest.mark.parametrize(("top_k", "kept"), [(1, None), (3, None), (2, 7)])
def test_tokens_are_sorted_by_expert_and_summed_again(top_k, kept):
    torch.manual_seed(0)
    indices = torch.rand(6, 4).topk(top_k).indices.int()
    ours, (x, probs) = on_both(torch.randn(6, 8), torch.rand(6, top_k))
    copies = sorted((int(indices[token, k]), token, k) for token in range(6) for k in range(top_k))[:kept]
    rows, row_id_map = ops.permute(ours[0], indices.cuda(), kept)
    close(rows, x[[token for _, token, _ in copies]])
    expected = torch.zeros_like(x)
    for row, (_, token, k) in enumerate(copies):
        expected[token] += row * x[token] * probs[token, k]
    actual = ops.unpermute(rows * torch.arange(len(rows)).cuda()[:, None], row_id_map, ours[1])
    same_with_gradients(actual, expected, ours, (x, probs))
