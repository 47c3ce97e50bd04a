"""The list of checks. "group.name" is the function `name` in checks/<group>.py. No torch here."""

from __future__ import annotations

from collections.abc import Sequence

_ON_EACH_CARD = {
    "layer": "patches",
    "matmul": "float32 float16 bfloat16",
    "amp": "autocast gradscaler",
    "attention": "full causal rows_without_keys window packed many_samples spans_prefix spans_itself many_spans "
    "batch_spans boolean_mask additive_mask softcap alibi sinks dropout decode flash_attn flash_attn_varlen kv_cache",
    "torch_attention": "sdpa_shapes sdpa_boolean_mask sdpa_float_mask sdpa_bias flex_fused flex_tiles aten_operators "
    "varlen jagged xformers",
    "operators": "no_mask causal_mode long_causal band_mode full_mask packed_limits odd_inputs statistics "
    "trusted_statistics alibi_slopes sink dropout_replay",
    "inference": "key_lengths key_mask pages",
    "layers": "rms_norm rotary swiglu",
    "experts": "stacked_weights listed_weights unused_rows",
    "recurrent": "gated_delta_rule state_spaces short_convolution",
    "graphs": "replay changing_lengths",
    "rules": "table",
    "training": "save_and_reload",
    "model": "llama mixtral",
    "video": "frames",
}
_OVER_ALL_CARDS = {"collectives": "all_reduce float64_sum broadcast all_gather reduce_scatter all_to_all send_recv ddp"}


def _names(groups: dict[str, str]) -> tuple[str, ...]:
    return tuple(f"{group}.{name}" for group, names in groups.items() for name in names.split())


CHECKS = _names(_ON_EACH_CARD) + _names(_OVER_ALL_CARDS)
BENCHMARKS = _names({"bench": "matmul_speed attention_speed dense_step_speed experts_step_speed all_reduce_speed"})
GROUPS = (*_ON_EACH_CARD, *_OVER_ALL_CARDS)


def group_of(check: str) -> str:
    return check.partition(".")[0]


def needs_all_cards(check: str) -> bool:
    return group_of(check) in _OVER_ALL_CARDS or check == "bench.all_reduce_speed"


def chosen(only: Sequence[str], bench: bool) -> list[str]:
    """Each word of `only` is a group, a name, or both with a dot. Raises ValueError for one that is none."""
    words = [word.strip().lower().replace("-", "_") for entry in only for word in entry.split(",")]
    named = {word: [check for check in CHECKS + BENCHMARKS if word in (check, *check.split("."))] for word in words}
    if unknown := [word for word, checks in named.items() if not checks]:
        raise ValueError(
            f"--only names no check: {', '.join(map(repr, unknown))}. "
            f"The groups are {', '.join(GROUPS)} and bench; --help lists their checks."
        )
    wanted = {check for checks in named.values() for check in checks} if words else set(CHECKS)
    if bench and wanted.isdisjoint(BENCHMARKS):
        wanted.update(BENCHMARKS)
    return [check for check in CHECKS + BENCHMARKS if check in wanted]
