"""Kimi Delta Attention, under the name of fla's kernel for training."""

from ..gated_delta_rule.chunk import chunk_gated_delta_rule

# The two take the same arguments. The shape of `g` says whether the decay is for each head or for each channel.
chunk_kda = chunk_gated_delta_rule
