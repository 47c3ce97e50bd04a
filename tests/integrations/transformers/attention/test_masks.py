"""The mask functions, on masks that no stock model makes, against dense float64 attention."""

import types

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import masking_utils as parts

from dense_attention import boundaries, dense, packed_mask
from npu_compat.core import routes
from support import close
from tiny_transformers import IS_VERSION_4, TEXT, both_names, causal_twins, padding, text, took_a_dense_mask, twins

LAYER = types.SimpleNamespace(is_causal=True)


def mask_of(function, shape, device, name="npu_fused", keep=None, first_query=0, first_key=0):
    batch, queries, keys = shape
    if IS_VERSION_4:
        place = {"cache_position": torch.arange(first_query, first_query + queries, device=device)}
    else:
        place = {"q_length": queries, "q_offset": first_query, "device": device}
    return transformers.AttentionMaskInterface()[name](
        batch_size=batch,
        kv_length=keys,
        kv_offset=first_key,
        mask_function=function,
        attention_mask=None if keep is None else keep.bool().to(device),
        allow_is_causal_skip=False,
        dtype=torch.float32,
        **place,
    )


def check(mask, visible, asked=None, **options):
    """Attention under `mask` equals dense attention under `visible`, at the queries in `asked`."""
    batch, _, queries, keys = visible.shape
    generator = torch.Generator().manual_seed(0)
    host = [torch.randn(batch, n, 2, 8, generator=generator).double().requires_grad_() for n in (queries, keys, keys)]
    card = [tensor.detach().float().to("cuda").requires_grad_() for tensor in host]
    attend = transformers.AttentionInterface()["npu_fused"]
    actual, _ = attend(LAYER, *(tensor.transpose(1, 2) for tensor in card), mask, **options)
    expected = dense(*host, visible)
    asked = torch.ones(batch, queries) if asked is None else asked
    weights = torch.randn(expected.shape, generator=generator) * asked[..., None, None]
    close(actual.cpu() * weights, expected * weights)
    got, wanted = torch.autograd.grad(actual, card, weights.to("cuda")), torch.autograd.grad(expected, host, weights)
    for pair in zip(got, wanted, strict=True):
        close(*pair)


def recipes(batch, length):
    """Mask functions made of transformers' own parts, as functions of a device."""

    def rows(values):
        return st.lists(st.lists(values, min_size=length, max_size=length), min_size=batch, max_size=batch)

    def with_tensor(part, tensors):
        return tensors.map(lambda tensor: lambda device: part(tensor.to(device)))

    def with_size(part):
        return st.integers(1, 6).map(lambda size: lambda device: part(size))

    def joined(join, inner):
        return st.tuples(inner, inner).map(lambda both: lambda device: join(*(make(device) for make in both)))

    runs = rows(st.sampled_from([0, 0, 0, 1])).map(lambda marks: torch.tensor(marks).cumsum(1))
    causal = st.just(lambda device: parts.causal_mask_function)
    leaves = [
        causal,
        with_size(parts.sliding_window_overlay),
        with_tensor(parts.packed_sequence_mask_function, runs),
        with_tensor(parts.packed_sequence_mask_function, rows(st.integers(0, 1)).map(torch.tensor)),
        with_tensor(lambda pads: parts.chunked_overlay(3, pads), runs.map(lambda ids: ids[:, -1])),
    ]
    if not IS_VERSION_4:
        blocks = with_tensor(parts.blockwise_overlay, runs.map(lambda ids: ids.masked_fill(ids % 3 == 0, -1)))
        leaves += [
            joined(parts.or_masks, st.one_of(causal, blocks)),
            with_size(parts.sliding_window_bidirectional_overlay),
        ]
    return st.recursive(
        st.one_of(leaves), lambda inner: joined(parts.and_masks, inner) | joined(parts.or_masks, inner), max_leaves=4
    )


@settings(max_examples=150)
@given(st.data())
def test_any_combination_of_parts_padding_and_cache(data):
    batch, length = data.draw(st.integers(1, 2)), data.draw(st.integers(1, 10))
    recipe = data.draw(recipes(batch, length))
    first_query = data.draw(st.just(0) | st.integers(0, length - 1))
    first_key = data.draw(st.integers(0, first_query))
    queries = data.draw(st.just(length - first_query) | st.integers(1, length - first_query))
    marks = st.lists(st.sampled_from([1, 1, 1, 0]), min_size=batch * length, max_size=batch * length)
    keep = data.draw(st.none() | marks.map(lambda marks: torch.tensor(marks).view(batch, length)))

    shape, cache = (batch, queries, length - first_key), {"first_query": first_query, "first_key": first_key}
    visible = mask_of(recipe("cpu"), shape, "cpu", "sdpa", keep, **cache)
    asked = None if keep is None else keep[:, first_query : first_query + queries]
    check(mask_of(recipe("cuda"), shape, "cuda", "npu_fused", keep, **cache), visible, asked)


@both_names
def test_an_unknown_overlay_goes_through_a_dense_mask(name):
    function = parts.and_masks(parts.causal_mask_function, lambda batch, head, query, key: (query - key) % 2 == 0)
    keep = padding("11111111", "..111111")
    check(mask_of(function, (2, 8, 8), "cuda", name, keep), mask_of(function, (2, 8, 8), "cpu", "sdpa", keep), keep)
    assert took_a_dense_mask()
    assert "chunked" not in routes.ATTENTION


def test_a_known_name_with_a_new_meaning_is_not_trusted():
    namespace = {"__name__": "transformers.masking_utils"}
    exec(
        "def sliding_window_overlay(sliding_window):\n"
        "    def inner_mask(batch_idx, head_idx, q_idx, kv_idx):\n"
        "        return kv_idx >= q_idx - sliding_window\n"
        "    return inner_mask",
        namespace,
    )
    function = parts.and_masks(namespace["sliding_window_overlay"](2), parts.causal_mask_function)
    check(mask_of(function, (1, 8, 8), "cuda"), torch.ones(1, 1, 8, 8).tril().triu(-2).bool())
    assert took_a_dense_mask()


def test_other_code_sees_the_mask_of_eager_attention():
    keep = padding("111111", "..1111")
    mask = mask_of(parts.causal_mask_function, (2, 6, 6), "cuda", keep=keep)
    expected = mask_of(parts.causal_mask_function, (2, 6, 6), "cpu", "eager", keep)
    assert (mask.shape, mask.dtype, mask.ndim) == (expected.shape, expected.dtype, 4)
    for use in (lambda m: m + 1, lambda m: m[:, 0, -1], lambda m: m.mT, lambda m: torch.cat([m, m]), lambda m: m.data):
        assert torch.equal(use(mask).cpu(), use(expected))
    assert torch.equal(mask.to("cpu"), expected)
    check(mask.to(torch.bfloat16).contiguous().detach(), expected == 0, keep)
    assert set(routes.ATTENTION) == {"npu_fusion_attention TND"}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_mask_that_the_model_edits_in_place(mode):
    with mode():
        mask = mask_of(parts.causal_mask_function, (1, 6, 6), "cuda")
        mask[:, :, :3][..., :3] = 0
    visible = torch.ones(1, 1, 6, 6).tril().bool()
    visible[..., :3, :3] = True
    check(mask, visible)


def test_flash_attention_gets_the_masks_that_its_callers_expect():
    def flash(keep):
        return mask_of(parts.causal_mask_function, (2, 4, 4), "cuda", "flash_attention_2", keep)

    assert flash(None) is None
    assert flash(padding("1111", "1111")) is None
    assert flash(padding("1111", ".111")).tolist() == [[True] * 4, [False, True, True, True]]


def test_boundaries_cut_a_causal_mask_that_the_model_built():
    causal = mask_of(parts.causal_mask_function, (1, 7, 7), "cpu", "eager").to("cuda")
    given = boundaries((3, 4), "cuda")
    check(causal, packed_mask((3, 4), (3, 4), causal=True)[None, None], cu_seq_lens_q=given, cu_seq_lens_k=given)


def test_a_compiled_model_passes_the_mask_through():
    eager, fused = causal_twins("Llama", "npu_fused", num_hidden_layers=1)
    keep = padding("1" * 16, "..." + "1" * 13)
    with torch.no_grad():
        compiled = torch._dynamo.optimize("eager")(fused)  # torch.compile may be switched to eager on this card.
        actual = compiled(text(2).to("cuda"), attention_mask=keep.to("cuda"), use_cache=False).logits.cpu()
    close(actual[keep.bool()], eager(text(2), attention_mask=keep).logits[keep.bool()], 2e-4)
    assert set(routes.ATTENTION) == {"npu_fusion_attention TND"}


def test_a_sink_for_each_token():
    q, k, v = torch.randn(3, 1, 2, 5, 8)
    sinks = torch.randn(1, 2, 5, 1)
    scores = (q @ k.mT / 8**0.5).masked_fill(~torch.ones(5, 5).tril().bool(), -torch.inf)
    expected = torch.cat([scores, sinks], -1).softmax(-1)[..., :-1] @ v
    attend = transformers.AttentionInterface()["npu_fused"]
    actual, _ = attend(LAYER, q.to("cuda"), k.to("cuda"), v.to("cuda"), None, sinks=sinks.to("cuda"))
    close(actual, expected.transpose(1, 2))


def test_keys_picked_by_index_are_refused():
    with pytest.raises(NotImplementedError, match="block_indices"):
        check(None, torch.ones(1, 1, 4, 4).bool(), block_indices=torch.zeros(1))


def test_chunked_attention():
    layers = {"attention_chunk_size": 4, "no_rope_layers": [1, 0], "moe_layers": [], "intermediate_size_mlp": 32}
    eager, fused = twins(transformers.Llama4ForCausalLM, transformers.Llama4TextConfig(**TEXT, **layers), "npu_fused")
    keep = padding("1" * 16, "..." + "1" * 13)
    actual = fused(text(2).to("cuda"), attention_mask=keep.to("cuda")).logits.cpu()
    close(actual[keep.bool()], eager(text(2), attention_mask=keep).logits[keep.bool()], 2e-4)
    assert not took_a_dense_mask()
