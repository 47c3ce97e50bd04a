"""Makes sure that no keyword which changes a model's attention is dropped in silence."""

from __future__ import annotations

import inspect
import sys
from typing import Any

from torch import Tensor

from npu_compat.core import routes

_FOLLOWED = (
    "query key value query_states key_states value_states attention_mask is_causal dropout softmax_scale softcap "
    "sliding_window s_aux sinks position_bias head_mask position_ids cu_seq_lens_q cu_seq_lens_k deterministic "
    "output_attentions scaling"
)
# Models pass on all that they are given, and these are meant for other parts.
_FOR_OTHER_PARTS = (
    "max_length_q max_length_k cu_seqlens cache_position position_embeddings rotary_pos_emb hidden_states seq_idx "
    "labels shift_labels num_items_in_batch logits_to_keep input_ids inputs_embeds token_type_ids mm_token_type_ids "
    "pixel_values pixel_values_videos image_sizes image_grid_thw video_grid_thw second_per_grid_ts rope_deltas "
    "encoder_hidden_states encoder_attention_mask"
)
_KNOWN, _HARMLESS = frozenset(_FOLLOWED.split()), frozenset(_FOR_OTHER_PARTS.split())
CHOOSE_KEYS = ("indices", "block_indices", "block_table")


def are_known(arguments: dict[str, Any]) -> bool:
    """A stricter form of `check`, which dynamo can trace."""
    unknown = [value for name, value in arguments.items() if name not in _KNOWN and name not in _HARMLESS]
    return all(value is None or isinstance(value, bool) for value in unknown)


def check(layer: object, arguments: dict[str, Any], has_dense_mask: bool) -> None:
    """A model that picks its keys by index may also put them in a dense mask, which is followed."""
    for name in arguments.keys() - _KNOWN:
        value = arguments[name]
        if value is None or (has_dense_mask and name in CHOOSE_KEYS):
            continue
        read = _read_by_eager_attention(layer)
        if name in CHOOSE_KEYS or (value is not False and name in read):
            raise NotImplementedError(
                f'this model\'s attention depends on `{name}`, which fused attention cannot follow. Use "sdpa" or '
                '"eager" as attn_implementation.'
            )
        # A keyword is harmless if the model's eager attention ignores it too, or if flash-attn's helper was called.
        is_ignored_on_cuda = bool(read) or layer is None
        if isinstance(value, Tensor) and value.ndim and name not in _HARMLESS and not is_ignored_on_cuda:
            routes.fallback(
                "wrong",
                f"attention keyword {name}",
                f"fused attention does not know the tensor `{name}`, and ignores it. If it is meant to change the "
                'attention, use attn_implementation="eager".',
            )


def _read_by_eager_attention(layer: object) -> tuple[object, ...]:
    """The parameters of the eager attention in a layer's module, and the keys that it may look up in its kwargs."""
    eager = getattr(sys.modules.get(type(layer).__module__), "eager_attention_forward", None)
    code = getattr(eager and inspect.unwrap(eager), "__code__", None)
    return () if code is None else code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] + code.co_consts
