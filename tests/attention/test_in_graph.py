"""Attention in a captured or compiled graph gives what it gives on the CPU outside one, as its lengths change."""

import pytest
import torch
from flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from flash_attn.layers.rotary import apply_rotary_emb
from flash_attn.losses.cross_entropy import CrossEntropyLoss
from flash_attn.ops.activations import swiglu
from flash_attn.ops.triton.layer_norm import rms_norm_fn
from torch.utils._pytree import tree_leaves, tree_map_only

from graph_support import captured
from npu_compat.attention import fused_attention
from npu_compat.emulator import counters
from support import close

pytestmark = pytest.mark.filterwarnings("ignore:npu_compat")


def halves(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape))).half().cuda()


def ints(*values):
    return torch.tensor(values, dtype=torch.int32, device="cuda")


def on_cpu(values):
    return tree_map_only(torch.Tensor, lambda t: t.detach().cpu().requires_grad_(t.requires_grad), values)


def agree(actual, expected):
    for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        close(ours, theirs, 1e-2)


def one_graph(function, **options):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True, **options)


def decoding(queries=1, pages=False, appends=False, rotary=False, **options):
    shape = (6, 16, 2, 16) if pages else (3, 32, 2, 16)
    arguments = {"q": halves(2, queries, 4, 16), "k_cache": halves(*shape), "v_cache": halves(*shape).flip(1)}
    arguments["cache_seqlens"] = ints(0, 9)
    if pages:
        arguments["block_table"] = ints([4, 1], [0, 5])
    if appends:
        arguments.update(k=halves(2, queries, 2, 16), v=halves(2, queries, 2, 16).flip(-1))
    if rotary:
        arguments.update(rotary_cos=halves(32, 4).cos(), rotary_sin=halves(32, 4).sin())
    return arguments | options


DECODING = {
    "plain": lambda: decoding(return_softmax_lse=True),
    "pages": lambda: decoding(pages=True, appends=True),
    "draft tokens": lambda: decoding(3, appends=True, rotary=True, causal=True, window_size=(5, 0)),
    "rows": lambda: decoding(2, appends=True, rotary=True, cache_batch_idx=ints(2, 0), cache_leftpad=ints(0, 4)),
    "alibi": lambda: decoding(2, alibi_slopes=halves(2, 4).abs().float(), softcap=2.0),
}


@pytest.mark.parametrize("case", DECODING)
def test_a_captured_decoding_step_follows_its_lengths_and_pages(case):
    arguments = DECODING[case]()
    graph, out = captured(flash_attn_with_kvcache, **arguments)
    for _ in range(3):
        reference = on_cpu(arguments)
        graph.replay()
        agree((out, arguments["k_cache"]), (flash_attn_with_kvcache(**reference), reference["k_cache"]))
        arguments["cache_seqlens"].add_(7)
        for name in {"block_table", "cache_batch_idx"} & set(arguments):
            arguments[name].copy_(arguments[name].flip(0))


def test_the_unused_part_of_a_cache_may_hold_nan():
    arguments = decoding()
    expected = flash_attn_with_kvcache(**on_cpu(arguments))
    for cache in (arguments["k_cache"], arguments["v_cache"]):
        cache[0] = cache[1, 9:] = torch.nan
    graph, out = captured(flash_attn_with_kvcache, **arguments)
    graph.replay()
    agree(out, expected)


def test_lengths_that_a_replay_advances_are_read_again():
    arguments = decoding()
    graph, _ = captured(arguments["cache_seqlens"].add_, 5)
    flash_attn_with_kvcache(**arguments)
    graph.replay()
    agree(flash_attn_with_kvcache(**arguments), flash_attn_with_kvcache(**on_cpu(arguments)))


@pytest.mark.parametrize("options", [{"causal": True}, {"window_size": (2, 1)}])
def test_captured_packed_training_follows_its_boundaries(options):
    def step(q, k, q_bounds, k_bounds):
        out = flash_attn_varlen_func(q, k, k, q_bounds, k_bounds, 12, 14, **options)
        return out, torch.autograd.grad(out.square().sum(), (q, k))

    arguments = halves(12, 2, 16).requires_grad_(), halves(14, 1, 16).requires_grad_(), ints(0, 4, 12), ints(0, 6, 14)
    graph, results = captured(step, *arguments)
    for q_bounds, k_bounds in (((0, 4, 12), (0, 6, 14)), ((0, 9, 12), (0, 5, 14)), ((0, 0, 12), (0, 1, 14))):
        arguments[2].copy_(ints(*q_bounds)), arguments[3].copy_(ints(*k_bounds))
        graph.replay()
        agree(results, step(*on_cpu(arguments)))


def test_a_pattern_given_on_the_host_is_captured_without_a_warm_up():
    q, options = halves(21, 2, 16), {"cu_seqlens": [0, 8, 21], "spans": [(2, 5), (10, 17)], "causal": True}
    graph, out = captured(fused_attention, q, q, q, **options)
    q.mul_(-0.5)
    agree(fused_attention(q, q, q, **options), fused_attention(*on_cpu((q, q, q)), **options))
    graph.replay()
    agree(out, fused_attention(*on_cpu((q, q, q)), **options))


def test_what_cannot_be_followed_raises_during_the_capture():
    q, spans = halves(1, 2, 8, 16), ints([[2, 5]])
    fused_attention(q, q, q, spans=spans, causal=True)
    with pytest.raises(RuntimeError, match="captur"):
        captured(fused_attention, q, q, q, spans=spans, causal=True)
    long, bounds = torch.empty(9000, 1, 16, device="cuda"), ints(0, 9000)
    with pytest.raises(RuntimeError, match="9,000 queries"):
        captured(fused_attention, long, long, long, cu_seqlens=bounds)


def test_attention_and_the_fused_kernels_train_as_one_graph():
    def step(x, weight, cos, bounds, labels):
        x = apply_rotary_emb(rms_norm_fn(x, weight, None), cos, cos.flip(-1))
        x, lse, _ = flash_attn_func(x, x, x, causal=True, return_attn_probs=True)
        x = x.flatten(0, 1)
        x = flash_attn_varlen_func(x, x, x, bounds, bounds, 16, 16, window_size=(3, 3))
        x = fused_attention(x, x, x, cu_seqlens=bounds, spans=[(0, 2)], causal=True)
        return CrossEntropyLoss()(swiglu(x, x + 1).flatten(1), labels), lse

    def run(function, *arguments):
        loss, lse = function(*arguments)
        return loss, lse, torch.autograd.grad(loss * 100, arguments[:2])

    compiled, bounds = one_graph(step), ints(0, 5, 16)
    arguments = *(halves(*shape).float().requires_grad_() for shape in ((2, 8, 2, 16), (16,))), halves(8, 4), bounds
    for _ in range(2):
        labels = torch.arange(16, device="cuda")
        counters().reset()
        agree(run(compiled, *arguments, labels), run(step, *on_cpu((*arguments, labels))))
        assert all(counters().calls[name] for name in ("npu_rms_norm", "npu_rotary_mul", "npu_swiglu"))
        bounds[1] = 11


def test_one_graph_serves_any_length_under_autocast():
    def step(q):
        with torch.autocast("cuda", torch.float16):
            return flash_attn_func(q, q, q, softmax_scale=0.3, window_size=(q.shape[1] // 2, 0))

    compiled = one_graph(step, dynamic=True)
    for length in (6, 9):
        q = halves(2, length, 3, 16).float()
        assert compiled(q).dtype == torch.float16
        agree(compiled(q), step(q))


def test_backward_in_one_graph_drops_the_weights_that_forward_dropped():
    q, v = halves(1, 16, 1, 16), torch.eye(16, device="cuda").half().view(1, 16, 1, 16).requires_grad_()
    compiled = one_graph(lambda v: flash_attn_func(q, q * 0.1, v, dropout_p=0.5))
    weights = compiled(v)
    weights.sum().backward()
    agree(v.grad[0, :, 0, 0], weights[0, :, 0].sum(0))
    assert not torch.equal(weights, compiled(v))


@pytest.mark.parametrize("case", ["pages", "draft tokens"])
def test_a_decoding_step_compiles_as_one_graph(case):
    arguments, compiled = DECODING[case](), one_graph(lambda **arguments: flash_attn_with_kvcache(**arguments))
    for _ in range(2):
        reference = on_cpu(arguments)
        agree(
            (compiled(**arguments), arguments["v_cache"]), (flash_attn_with_kvcache(**reference), reference["v_cache"])
        )
        arguments["cache_seqlens"].add_(7)


def test_without_fullgraph_training_runs_forward_once():
    q = halves(1, 8, 2, 16).requires_grad_()
    torch.compiler.reset()
    counters().reset()
    torch.compile(lambda q: flash_attn_func(q * 2, q, q).sum(), backend="aot_eager")(q).backward()
    assert counters().calls["npu_fusion_attention"] == 1
