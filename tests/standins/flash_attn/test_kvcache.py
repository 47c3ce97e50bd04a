"""flash_attn_with_kvcache, against a row-by-row reference."""

import pytest
import torch
from flash_attn import flash_attn_with_kvcache
from hypothesis import given, settings
from hypothesis import strategies as st

from attention_cases import WINDOWS
from dense_attention import ahead, band, dense, in_one_pass, qkv, rotary_tables, scores, tensors, turned
from npu_compat.core import routes
from npu_compat.emulator import counters
from support import close

pytestmark = pytest.mark.filterwarnings("ignore::npu_compat.core.routes.FallbackWarning")

CAPACITY, PAGE = 32, 16
TABLE = torch.tensor([[4, 1], [0, 5], [3, 2]])


def ints(values):
    return torch.as_tensor(values, dtype=torch.int32).cuda()


def paged(cache):
    pages = cache.new_empty(6, PAGE, *cache.shape[2:])
    pages[TABLE.flatten()] = cache.view(pages.shape)
    return pages


@settings(max_examples=100)
@given(
    st.data(),
    st.sampled_from([1, 1, 3]),
    st.sampled_from([0, 1, 3]),
    st.sampled_from(["rows", "chosen rows", "strided", "pages"]),
    st.sampled_from([None, "half", "interleaved"]),
    st.booleans(),
    st.none() | WINDOWS,
    st.sampled_from([False, False, True]),
)
def test_every_option(data, queries, added, storage, rotary, causal, window, with_slopes):
    used = data.draw(st.lists(st.integers(0, CAPACITY - 3), min_size=2, max_size=2))
    leftpad = data.draw(st.just([0, 0]) | st.tuples(*(st.integers(0, n) for n in used)))
    rows = [2, 0] if storage in ("chosen rows", "pages") else [0, 1]
    q, k, v, *caches = tensors([*qkv(queries, added, batch=[2]), *qkv(0, CAPACITY, batch=[3])[1:]], device="cpu")
    for cache in caches:  # What lies outside a row's keys must never be read.
        for row, first, end in zip(rows, leftpad, used, strict=True):
            cache[row, :first] = cache[row, end:] = torch.nan
    stored = [(paged(cache) if storage == "pages" else cache).cuda() for cache in caches]
    if storage == "strided":
        stored = torch.stack(stored, 2).unbind(2)
    cos, sin = rotary_tables(CAPACITY, 4, torch.float16)
    slopes, rotary = torch.rand(2, 4, generator=torch.Generator().manual_seed(0)), added and rotary
    out, lse = flash_attn_with_kvcache(
        q.cuda(),
        *stored,
        *([k.cuda(), v.cuda()] if added else [None, None]),
        *([cos.cuda(), sin.cuda()] if rotary else [None, None]),
        cache_seqlens=used[0] if used[0] == used[1] else ints(used),
        cache_batch_idx=ints(rows) if storage == "chosen rows" else None,
        cache_leftpad=ints(leftpad) if any(leftpad) else None,
        block_table=ints(TABLE[rows]) if storage == "pages" else None,
        causal=causal,
        window_size=window or (-1, -1),
        rotary_interleaved=rotary == "interleaved",
        alibi_slopes=slopes.cuda() if with_slopes else None,
        return_softmax_lse=True,
    )
    for n, (row, first, end) in enumerate(zip(rows, leftpad, used, strict=True)):
        query, key = q[n].double(), k[n].double()
        if rotary:
            advance = causal or window not in (None, (-1, -1))
            query = turned(query, cos, sin, end + torch.arange(queries) * advance, rotary == "interleaved")
            key = turned(key, cos, sin, end + torch.arange(added), rotary == "interleaved")
        caches[0][row, end : end + added], caches[1][row, end : end + added] = key, v[n]
        keys, values = (cache[row, first : end + added].double() for cache in caches)
        visible = band(queries, len(keys), causal, window)
        bias = -slopes[n, :, None, None] * ahead(queries, len(keys)).abs() * with_slopes
        close(out[n], dense(query, keys, values, visible, bias=bias), 1e-2)
        expected = scores(query, keys, bias=bias).masked_fill(~visible, -torch.inf).logsumexp(-1)
        close(lse[n], expected.nan_to_num(neginf=torch.inf), 1e-2)
    for actual, cache in zip(stored, caches, strict=True):
        close(actual.cpu().nan_to_num(9), (paged(cache) if storage == "pages" else cache).nan_to_num(9), 2e-3)


@pytest.mark.parametrize("is_paged", [False, True])
def test_decoding_reads_the_cache_in_place(is_paged):
    q, k, v, *caches = tensors([*qkv(1, batch=[3]), *qkv(0, CAPACITY, batch=[3])[1:]], device="cpu")
    inputs = [t.cuda() for t in (q, *(map(paged, caches) if is_paged else caches), k, v)]
    options = {"cache_seqlens": ints([3, 20, 9]), "block_table": ints(TABLE) if is_paged else None, "causal": True}
    counters().reset()
    in_one_pass(lambda: [flash_attn_with_kvcache(*inputs, **options) for _ in range(4)])
    assert dict(routes.ATTENTION) == {"npu_fused_infer_attention_score BSND": 4}
    assert (counters().calls["host_sync"], counters().calls["index_select"]) == (1 + is_paged, 0)


@pytest.mark.parametrize(
    ("message", "change"),
    [
        ("cache_seqlens has 8", lambda: {"cache_seqlens": ints([1, 8])}),
        ("cache_seqlens must have one entry", lambda: {"cache_seqlens": ints([1])}),
        ("need cache_seqlens", lambda: {"cache_seqlens": None}),
        ("k and v go together", lambda: {"v": None}),
        ("cache_batch_idx has 2", lambda: {"cache_batch_idx": ints([0, 2])}),
        ("cache_leftpad", lambda: {"cache_leftpad": ints([0, 6])}),
        ("block_table points outside", lambda: {"block_table": ints([[0], [2]])}),
        ("rotary_cos has 2 positions", lambda: dict.fromkeys(["rotary_cos", "rotary_sin"], torch.ones(2, 8).cuda())),
    ],
)
def test_bad_input_leaves_the_cache_alone(message, change):
    q, k, v = tensors(qkv(1, batch=[2]))
    cache = torch.zeros(2, 8, 2, 16, dtype=torch.float16, device="cuda")
    with pytest.raises(ValueError, match=message):
        flash_attn_with_kvcache(q, cache, cache, **{"k": k, "v": v, "cache_seqlens": 3, **change()})
    assert not cache.any()
