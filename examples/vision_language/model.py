"""A small vision-language decoder whose attention calls flash-attn itself, as HY-Embodied's does."""

from typing import NamedTuple

import torch
from flash_attn import flash_attn_varlen_func
from torch import nn
from transformers import PretrainedConfig, PreTrainedModel


class PackedVLConfig(PretrainedConfig):
    model_type = "packed_vl"

    def __init__(self, words=(), hidden_size=128, num_hidden_layers=2, head_dim=32, patch_size=8, dropout=0.05, **more):
        super().__init__(**more | {"tie_word_embeddings": False})  # transformers 4 ties them by default.
        if hidden_size % (2 * head_dim):
            raise ValueError(f"the width must be a multiple of {2 * head_dim}, not {hidden_size}")
        self.words, self.hidden_size, self.num_hidden_layers = list(words), hidden_size, num_hidden_layers
        self.head_dim, self.patch_size, self.dropout = head_dim, patch_size, dropout


class Layout(NamedTuple):
    """Where the samples and the images lie in a packed sequence."""

    positions: torch.Tensor
    cu_queries: torch.Tensor
    cu_keys: torch.Tensor
    longest: int
    vision_rows: torch.Tensor | None = None
    cu_spans: torch.Tensor | None = None
    cache_order: torch.Tensor | None = None  # While decoding: puts each new key after its own sample's old ones.


def rotate(heads, positions):
    half = heads.shape[-1] // 2
    angles = positions[:, None, None] * 10_000 ** (-torch.arange(half, device=heads.device) / half)
    first, second = heads.float().chunk(2, dim=-1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(heads.dtype)


def attend(q, k, v, layout):
    """Causal within each sample. Then each image's rows are replaced by attention over that image alone, both ways."""
    longest = layout.longest
    out = flash_attn_varlen_func(q, k, v, layout.cu_queries, layout.cu_keys, longest, longest, causal=True)
    if layout.vision_rows is None:
        return out
    rows, spans = layout.vision_rows, layout.cu_spans
    seen = flash_attn_varlen_func(q[rows], k[rows], v[rows], spans, spans, longest, longest, causal=False)
    return out.index_copy(0, rows, seen)


class Layer(nn.Module):
    def __init__(self, config):
        super().__init__()
        width, self.head_dim = config.hidden_size, config.head_dim
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.q_proj, self.o_proj = nn.Linear(width, width, bias=False), nn.Linear(width, width, bias=False)
        # Two query heads share each key head.
        self.k_proj, self.v_proj = nn.Linear(width, width // 2, bias=False), nn.Linear(width, width // 2, bias=False)
        self.up_proj, self.down_proj = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, hidden, layout, cache=None):
        normed = self.attention_norm(hidden)
        q, k, v = (each(normed).unflatten(1, (-1, self.head_dim)) for each in (self.q_proj, self.k_proj, self.v_proj))
        q, k = rotate(q, layout.positions), rotate(k, layout.positions)
        if cache is not None:
            if self in cache:
                k, v = (torch.cat(parts)[layout.cache_order] for parts in zip(cache[self], (k, v), strict=True))
            cache[self] = k, v
        hidden = hidden + self.o_proj(attend(q, k, v, layout).flatten(1))
        return hidden + self.dropout(self.down_proj(nn.functional.silu(self.up_proj(self.mlp_norm(hidden)))))


class PackedVLModel(PreTrainedModel):
    config_class = PackedVLConfig
    supports_gradient_checkpointing = True

    def __init__(self, config):
        super().__init__(config)
        width = config.hidden_size
        self.embed_tokens = nn.Embedding(len(config.words), width)
        self.embed_patches = nn.Linear(3 * config.patch_size**2 + 2, width)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.num_hidden_layers))
        self.norm = nn.LayerNorm(width)
        self.lm_head = nn.Linear(width, len(config.words), bias=False)
        self.gradient_checkpointing = False
        self.post_init()

    def get_input_embeddings(self):
        return self.embed_tokens

    def forward(self, input_ids, position_ids, cu_seqlens, patches, vision_rows, cu_spans, labels=None, cache=None):
        hidden = self.embed_tokens(input_ids).index_copy(0, vision_rows, self.embed_patches(patches.to(self.dtype)))
        layout = Layout(position_ids, cu_seqlens, cu_seqlens, int(position_ids.max()) + 1, vision_rows, cu_spans)
        logits = self._decode(hidden, layout, cache)
        if labels is None:
            return {"logits": logits}
        # A sample's first token has no label, so the shift never crosses into the next sample.
        return {"loss": nn.functional.cross_entropy(logits[:-1], labels[1:]), "logits": logits}

    def _decode(self, hidden, layout, cache):
        for layer in self.layers:
            if self.gradient_checkpointing and self.training:
                hidden = self._gradient_checkpointing_func(layer.__call__, hidden, layout)
            else:
                hidden = layer(hidden, layout, cache)
        return self.lm_head(self.norm(hidden)).float()

    @torch.no_grad()
    def answer(self, prompts, end_token, most_tokens=4):
        """Greedy decoding of packed prompts, with a packed cache. Returns each one's tokens."""
        cache, ends = {}, prompts["cu_seqlens"]
        logits = self(**{**prompts, "labels": None}, cache=cache)["logits"]
        tokens = [logits[ends[1:].long() - 1].argmax(-1)]
        one_each = torch.arange(len(ends), dtype=torch.int32, device=ends.device)
        while len(tokens) < most_tokens and not (torch.stack(tokens) == end_token).any(0).all():
            bounds = ends.tolist()
            order = [row for n in range(len(bounds) - 1) for row in (*range(*bounds[n : n + 2]), bounds[-1] + n)]
            lengths = ends[1:] - ends[:-1]
            ends = ends + one_each
            layout = Layout(lengths, one_each, ends, int(lengths.max()) + 1, cache_order=torch.tensor(order).cuda())
            tokens.append(self._decode(self.embed_tokens(tokens[-1]), layout, cache).argmax(-1))
        rows = torch.stack(tokens, dim=1).tolist()
        return [row[: row.index(end_token)] if end_token in row else row for row in rows]
