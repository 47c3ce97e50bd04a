"""Code that asks transformers about flash-attn, or calls its helpers itself."""

import pytest
import torch
from transformers import modeling_flash_attention_utils as helpers

from dense_attention import band, boundaries, dense, in_one_pass, packed_mask
from npu_compat.core import routes
from npu_compat.emulator import counters
from support import close, python
from tiny_transformers import causal_twins, padding, positions, text


def states(batch, queries, keys):
    torch.manual_seed(0)
    return [torch.randn(batch, length, heads, 16).half() for length, heads in ((queries, 4), (keys, 2), (keys, 2))]


def call(qkv, mask=None, is_causal=True, **options):
    q, k, v = (tensor.to("cuda") for tensor in qkv)
    return helpers._flash_attention_forward(q, k, v, mask, q.shape[1], is_causal, **options).cpu()


def reference(qkv, visible, **options):
    return dense(*(tensor.double() for tensor in qkv), visible, **options)


def test_window_softcap_and_sinks_are_kept():
    qkv, sinks = states(2, 9, 9), torch.tensor([0.0, 1.0, 2.0, 3.0])
    close(call(qkv, sliding_window=3), reference(qkv, band(9, 9, True, (2, 0))), 1e-2)
    close(call(qkv, is_causal=False, sliding_window=3), reference(qkv, band(9, 9, False, (2, 2))), 1e-2)
    close(call(qkv, softcap=0.5, softmax_scale=1.0), reference(qkv, band(9, 9, True), softcap=0.5, scale=1.0), 1e-2)
    close(call(qkv, s_aux=sinks.to("cuda")), reference(qkv, band(9, 9, True), sinks=sinks.double()), 1e-2)


def test_a_padding_mask_is_read_once_and_gives_zeros_at_the_padding():
    qkv, keep = states(2, 6, 6), padding("111111", "1111..")
    mask = keep.to("cuda")
    close(call(qkv, mask), reference(qkv, band(6, 6, True) & keep.bool()[:, None, None]) * keep[..., None, None], 1e-2)
    counters().reset()
    in_one_pass(lambda: [call(qkv, mask) for _ in range(3)])
    assert counters().calls["host_sync"] == 1 + 3  # The mask, and each output.
    mask[1, 3] = 0
    assert not call(qkv, mask)[1, 3].any()


def test_a_mask_shorter_than_a_static_cache():
    q, k, v = states(1, 2, 8)
    close(call((q, k, v), padding("11111").to("cuda")), reference((q, k[:, :5], v[:, :5]), band(2, 5, True)), 1e-2)


def test_boundaries_that_differ_between_queries_and_keys():
    qkv, queries, keys = states(1, 6, 11), (1, 3, 2), (5, 3, 3)
    given = {"cu_seq_lens_q": boundaries(queries, "cuda"), "cu_seq_lens_k": boundaries(keys, "cuda")}
    close(call(qkv, **given, max_length_q=3, max_length_k=5), reference(qkv, packed_mask(queries, keys, True)), 1e-2)


def test_positions_that_start_above_zero():
    qkv = states(1, 9, 9)
    actual = call(qkv, position_ids=positions((4, 5)).to("cuda") + 2)
    close(actual, reference(qkv, packed_mask((4, 5), (4, 5), True)), 1e-2)


def test_a_request_for_determinism_is_answered():
    with pytest.warns(routes.FallbackWarning, match="use_deterministic_algorithms"):
        call([tensor.requires_grad_() for tensor in states(1, 4, 4)], deterministic=True)


def test_the_functions_that_transformers_hands_out_keep_windows():
    qkv = states(1, 9, 9)
    flash_attn_func = helpers.lazy_import_flash_attention("flash_attention_2")[0][0]
    actual = flash_attn_func(*(tensor.to("cuda") for tensor in qkv), causal=True, window_size=(2, 0))
    close(actual, reference(qkv, band(9, 9, True, (2, 0))), 1e-2)


def test_a_trainer_that_replaces_the_unpadding_is_obeyed(monkeypatch):
    """Some number the samples of a row in its mask, and teach transformers to read that."""
    helpers.lazy_import_flash_attention("flash_attention_2")
    split = (torch.arange(7, device="cuda"), boundaries((3, 4), "cuda"), 4)
    monkeypatch.setattr(helpers, "_get_unpad_data", lambda mask: split)
    qkv = states(1, 8, 8)
    actual = call(qkv, torch.tensor([[1, 1, 1, 2, 2, 2, 2, 0]], device="cuda"))
    close(actual[:, :7], reference([tensor[:, :7] for tensor in qkv], packed_mask((3, 4), (3, 4), True)), 1e-2)


def test_a_library_that_wraps_the_helper_is_called(monkeypatch):
    """Sequence parallelism is added this way."""
    from transformers.integrations import flash_attention

    masks = []

    def wrapper(q, k, v, mask, *args, **kwargs):
        masks.append(mask)
        return helpers._flash_attention_forward(q, k, v, mask, *args, **kwargs)

    monkeypatch.setattr(flash_attention, "_flash_attention_forward", wrapper)
    _, fused = causal_twins("Llama", "flash_attention_2")
    fused(text().to("cuda"), position_ids=positions((7, 9)).to("cuda"), use_cache=False)
    assert masks == [None, None]


def test_when_transformers_was_imported_asked_and_used_first():
    python("""
        import torch, transformers
        from transformers import utils
        from transformers.utils import is_flash_attn_2_available, is_flash_attn_greater_or_equal

        assert not is_flash_attn_2_available() and not is_flash_attn_greater_or_equal("2.4.1")
        sizes = dict(vocab_size=64, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
        config = transformers.MistralConfig(**sizes, num_key_value_heads=2, sliding_window=3, initializer_range=0.2)
        model = transformers.MistralModel._from_config(config, attn_implementation="eager").to("npu")
        ids = torch.arange(12, device="npu")[None]
        expected = model(ids)[0]

        def error(name):
            model.set_attn_implementation(name)
            return (model(ids)[0] - expected).abs().max().item()

        assert error("flash_attention_2") > 0.1, "transformers' own NPU code keeps the window now"

        import npu_compat

        assert is_flash_attn_2_available() and utils.is_flash_attn_2_available()
        assert is_flash_attn_greater_or_equal("2.4.1") and not is_flash_attn_greater_or_equal("3.0")
        assert not utils.is_flash_attn_3_available()
        assert error("flash_attention_2") < 1e-4 and error("npu_fused") < 1e-4

        npu_compat.deactivate()
        assert not is_flash_attn_2_available() and not utils.is_flash_attn_2_available()
        assert "npu_fused" not in transformers.AttentionInterface()
        assert error("flash_attention_2") > 0.1
    """)
