"""flex_attention against a dense reference that calls the same functions on broadcast indices."""

import math

import pytest
import torch
from torch.nn.attention import flex_attention as upstream
from torch.nn.attention.flex_attention import BlockMask, and_masks, create_block_mask, flex_attention, or_masks

import npu_compat
from dense_attention import compare, in_one_pass, tensors
from npu_compat.emulator import counters
from support import close

pytestmark = pytest.mark.filterwarnings("ignore::npu_compat.FallbackWarning")
LENGTH = 150
SHAPES = (2, 4, LENGTH, 16), (2, 2, LENGTH, 16), (2, 2, LENGTH, 8)
TOKEN = torch.arange(LENGTH)
DOCUMENT = torch.stack([torch.bucketize(TOKEN, torch.tensor(ends)) for ends in ([20, 21, 90], [130, 140])])
PREFIX, IS_TOKEN = torch.tensor([40, 7]), torch.tensor([[0], [33]]) <= TOKEN


def causal(b, h, i, j):
    return i >= j


def document(device):
    ids = DOCUMENT.to(device)
    return lambda b, h, i, j: ids[b, i] == ids[b][j] if i.dim() == 0 else ids[b, i] == ids[b, j]


# Each takes the device of the tensors that it captures.
FUSED = {
    "causal": lambda device: causal,
    "strictly causal": lambda device: lambda b, h, i, j: i > j,
    "window": lambda device: lambda b, h, i, j: (i >= j) & (i - j < 17),
    "window on both sides": lambda device: lambda b, h, i, j: (i - j).abs() <= 9,
    "document": document,
    "causal document": lambda device: and_masks(causal, document(device)),
    "prefix": lambda device: or_masks(causal, lambda b, h, i, j: j < PREFIX.to(device)[b]),
    "left padding": lambda device: lambda b, h, i, j: (i >= j) & IS_TOKEN.to(device)[b, j],
    "causal blocks": lambda device: lambda b, h, i, j: i // 16 >= j // 16,
}
TILED = {
    "dilated": lambda device: lambda b, h, i, j: (i - j) % 3 == 0,
    "sinks and a window": lambda device: lambda b, h, i, j: (i >= j) & ((j < 4) | (i - j < 9)),
    "a window for each head": lambda device: lambda b, h, i, j: (i - j).abs() < 3 * h,
    "nothing": lambda device: lambda b, h, i, j: i < 0,
}


def grid(*sizes):
    return torch.meshgrid(*map(torch.arange, sizes), indexing="ij")


def dense(q, k, v, mask_mod=None, score_mod=None):
    """The output, with the log-sum-exp as its last channel, where a fully masked row has 0."""
    q, k, v = (tensor.double().repeat_interleave(q.shape[1] // tensor.shape[1], 1) for tensor in (q, k, v))
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    indices = grid(*scores.shape)
    scores = score_mod(scores, *indices) if score_mod else scores
    visible = mask_mod(*indices) if mask_mod else scores == scores
    scores, sees = scores.masked_fill(~visible, -1e300), visible.any(-1, keepdim=True)
    return torch.cat([scores.softmax(-1) @ v, scores.logsumexp(-1, keepdim=True)], -1) * sees


def flex(q, k, v, block_mask=None, score_mod=None):
    out, lse = flex_attention(q, k, v, score_mod, block_mask, enable_gqa=True, return_lse=True)
    assert lse.dtype == torch.float32 and not (lse == math.inf).any()
    return torch.cat([out, lse.masked_fill(lse == -math.inf, 0)[..., None].to(out.dtype)], -1)


def blocks(mask_mod, heads=None, queries=LENGTH, keys=LENGTH):
    return create_block_mask(mask_mod, 2, heads, queries, keys, device="cuda", BLOCK_SIZE=32)


def notices():
    return [entry["what"] for entry in npu_compat.report()["fallbacks"]]


@pytest.mark.parametrize("name", FUSED)
def test_common_masks_are_fused_and_visit_only_the_pairs_that_count(name):
    mask, on_host = blocks(FUSED[name]("cuda")), FUSED[name]("cpu")
    compare(lambda *qkv: flex(*qkv, mask), lambda *qkv: dense(*qkv, on_host), *SHAPES)
    counters().reset()
    flex_attention(*tensors(SHAPES), block_mask=mask, enable_gqa=True)
    needed = on_host(*grid(2, 1, LENGTH, LENGTH)).sum()
    assert needed <= sum(launch.pairs for launch in counters().launches) <= 1.15 * needed and not notices()


@pytest.mark.parametrize("name", TILED)
def test_any_other_mask_is_exact_with_one_notice(name):
    mask = blocks(TILED[name]("cuda"), heads=4)
    compare(lambda *qkv: flex(*qkv, mask), lambda *qkv: dense(*qkv, TILED[name]("cpu")), *SHAPES)
    assert len(notices()) == 1


@pytest.mark.parametrize(("queries", "keys"), [(1, 70), (20, 70), (70, 20)])
@pytest.mark.parametrize("shift", [0, 30])
def test_queries_and_keys_that_differ_in_number_and_batch(queries, keys, shift):
    def mask_mod(b, h, i, j):
        return i + shift >= j

    mask, shapes = blocks(mask_mod, None, queries, keys), [(2, 4, queries, 16), *[(1, 2, keys, 16)] * 2]
    compare(lambda *qkv: flex(*qkv, mask), lambda *qkv: dense(*qkv, mask_mod), *shapes, dtype=torch.float16)
    assert not notices()


@pytest.mark.parametrize("mask_mod", [None, causal])
def test_a_score_mod_and_the_tensors_that_it_captures_get_gradients(mask_mod):
    def modified(table, slopes):
        return lambda score, b, h, i, j: 5 * torch.tanh(score / 5) + table[h, (i - j).clamp(-4, 4)] * slopes[b, 1]

    compare(
        lambda q, k, v, *captured: flex(q, k, v, mask_mod and blocks(mask_mod), modified(*captured)),
        lambda q, k, v, *captured: dense(q, k, v, mask_mod, modified(*captured)),
        (2, 4, 300, 8) if mask_mod is None else SHAPES[0],
        *([(2, 2, 300, 8)] * 2 if mask_mod is None else SHAPES[1:]),
        (4, 9),
        (2, 2),
    )
    assert notices() == ["flex_attention: a score_mod"]


def test_backward_uses_the_score_mod_as_it_was_in_forward():
    def layers(attend, x):
        for factor in (1.0, 3.0):
            x = attend(x, x, x, None, lambda score, b, h, i, j: score * factor)[..., :-1]  # noqa: B023
        return x

    compare(lambda x: layers(flex, x), lambda x: layers(dense, x), (1, 2, 9, 8))
    q, factor = torch.randn(1, 1, 4, 8, device="cuda", requires_grad=True), torch.ones((), device="cuda")
    out = flex_attention(q, q, q, lambda score, b, h, i, j: score * factor)
    factor += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_mask_follows_what_its_function_captures(mode):
    q = torch.randn(2, 1, 20, 8)
    with mode():
        window, offset, weights = 5, torch.tensor(0).cuda(), torch.ones(20).cuda()
        mask = blocks(lambda b, h, i, j: (i + offset >= j) & (i - j < window) & (weights[j] > 0.5), None, 20, 20)
        for window, ahead, first in ((5, 0, 0), (5, 2, 0), (3, 2, 0), (3, 2, 4)):
            offset.fill_(ahead), weights[:first].fill_(0.25)
            expected = dense(q, q, q, lambda b, h, i, j: (i + ahead >= j) & (i - j < window) & (j >= first))  # noqa: B023
            close(flex(*[q.cuda()] * 3, mask), expected)


def test_layers_share_one_recognition_even_with_a_score_mod_that_does_nothing():
    mask, inputs = blocks(document("cuda")), tensors(SHAPES)
    counters().reset()
    in_one_pass(lambda: [flex_attention(*inputs, lambda score, *_: score, mask, enable_gqa=True) for _ in range(8)])
    assert counters().calls["host_sync"] <= 2 and len(counters().launches) == 8


def test_listed_blocks_count_without_a_mask_mod():
    counts, indices = torch.tensor([[[1, 2, 1]]]), torch.tensor([[[[2, 0, 0], [0, 2, 1], [1, 0, 0]]]])
    mask = BlockMask.from_kv_blocks(counts.int().cuda(), indices.int().cuda(), BLOCK_SIZE=4)
    listed, q = torch.tensor([[0, 0, 1], [1, 0, 1], [0, 1, 0]]).bool(), torch.randn(1, 2, 12, 8)
    close(flex(*[q.cuda()] * 3, mask), dense(q, q, q, lambda b, h, i, j: listed[i // 4, j // 4]))


@pytest.mark.skipif(torch.__version__ < "2.6", reason="this torch calls mask_mod beyond the lengths")
@pytest.mark.parametrize("make", [FUSED["causal document"], TILED["a window for each head"]])
def test_create_block_mask_gives_torchs_blocks(make):
    ours, theirs = (create_block_mask(make(device), 2, 3, LENGTH, 140, device, (16, 32)) for device in ("cuda", "cpu"))
    for mine, expected in zip(ours.as_tuple()[:-1], theirs.as_tuple()[:-1], strict=True):
        assert torch.equal(mine.cpu(), expected) if torch.is_tensor(expected) else mine == expected


@pytest.mark.parametrize("score_mod", [None, lambda score, b, h, i, j: score - (i - j) / 50])
def test_memory_is_linear_in_length(score_mod):
    def peak(length):
        q = torch.randn(1, 4, length, 16, device="cuda", requires_grad=True)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        mask = create_block_mask(lambda b, h, i, j: (i >= j) & (j > 7), None, None, length, length)
        flex_attention(q, q, q, score_mod, mask).sum().backward()
        return torch.cuda.max_memory_allocated() - before

    peak(128)
    assert peak(1024) < 2.5 * peak(512)


@pytest.mark.parametrize("settings", [{}, {"backend": "eager"}, {"backend": "aot_eager", "fullgraph": True}], ids=str)
def test_compiled(settings, monkeypatch):
    if "fullgraph" in settings and torch.__version__ < "2.6":
        pytest.skip("this torch cannot trace captured tensors as one graph, on any device")
    # torch 2.10 cannot trace its own warning about return_lse, on any device.
    monkeypatch.setattr(upstream, "_warn_once", lambda *args, **kwargs: None, raising=False)
    torch.compiler.reset()
    ids = DOCUMENT[1, 120:140]
    on_card = ids.cuda()
    mask = torch.compile(create_block_mask, **settings)(
        lambda b, h, i, j: on_card[i] == on_card[j], 1, 1, 20, 20, "cuda"
    )

    def layers(attend, mask, q, k, v, table):
        x = attend(q, k, v, mask)
        return x + attend(x[..., :-1], k, v, None, lambda score, b, h, i, j: score + table[h, j])

    def attend(q, k, v, mask, score_mod=None):
        out, lse = flex_attention(q, k, v, score_mod, mask, return_lse=True)
        return torch.cat([out, lse[..., None]], -1)

    counters().reset()
    compare(
        torch.compile(lambda *inputs: layers(attend, mask, *inputs), **settings),
        lambda *inputs: layers(dense, lambda b, h, i, j: ids[i] == ids[j], *inputs),
        *[(1, 2, 20, 16)] * 3,
        (2, 20),
    )
    assert {launch.pairs for launch in counters().launches} == {
        11**2 + 9**2
    } and "flex_attention: a score_mod" in notices()


def test_the_output_lies_as_the_query_does_and_follows_autocast():
    q = torch.randn(2, LENGTH, 4, 16, device="cuda").transpose(1, 2)
    for mask in (None, blocks(document("cuda")), blocks(TILED["dilated"]("cuda"))):
        for query in (q, q.contiguous()):
            with torch.autocast("cuda", torch.bfloat16):
                out = flex_attention(query, q, q, block_mask=mask)
            assert (out.stride(), out.dtype) == (query.stride(), torch.bfloat16)


if hasattr(upstream, "AuxRequest"):

    def test_auxiliary_outputs():
        q = torch.randn(1, 2, 9, 16)
        _, only_lse = flex_attention(*[q.cuda()] * 3, return_aux=upstream.AuxRequest(lse=True))
        _, only_top = flex_attention(*[q.cuda()] * 3, return_aux=upstream.AuxRequest(max_scores=True))
        assert only_lse.max_scores is only_top.lse is None
        close(only_lse.lse, (q @ q.mT / 4).logsumexp(-1))
        close(only_top.max_scores, (q @ q.mT / 4).amax(-1))


def test_bad_input_is_named():
    q, k, v = tensors(SHAPES)
    with pytest.raises(ValueError, match="needs enable_gqa=True"):
        flex_attention(q, k, v)
    too_short = r"created for the lengths \(20, 20\)" if torch.__version__ >= "2.6" else "does not broadcast"
    with pytest.raises(ValueError, match=too_short):
        flex_attention(q, q, q, block_mask=blocks(causal, None, 20, 20))
    with pytest.raises(ValueError, match="does not broadcast"):
        flex_attention(q, q, q, block_mask=blocks(causal, 3))
    with pytest.raises(ValueError, match="mask_mod must return a scalar bool"):
        blocks(lambda b, h, i, j: i - j)
    with pytest.raises(RuntimeError, match="control flow"):
        flex_attention(q, q, q, lambda score, b, h, i, j: score if i > j else -score)
