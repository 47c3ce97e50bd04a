"""The scaled softmax of [B, N, Sq, Skv] scores, under a mask in which True hides."""

from scaled_softmax_cuda import backward, of_visible
from torch import Tensor

__all__ = ["backward", "forward", "get_batch_per_block"]
_HIDDEN_SCORE = -10000.0


def forward(input: Tensor, mask: Tensor, scale_factor: float | Tensor) -> Tensor:
    """A query that sees no key gets zeros, as in apex's kernel."""
    hidden = mask.bool()
    return of_visible(input, hidden, scale_factor, _HIDDEN_SCORE).masked_fill_(hidden.all(-1, keepdim=True), 0)


def get_batch_per_block(query_seq_len: int, key_seq_len: int, batches: int, attn_heads: int) -> int:
    """Megatron takes the fused softmax if this divides its sizes, and its own softmax otherwise."""
    width = 1 << (key_seq_len - 1).bit_length()
    return 128 // min(width, 32) * (2 if width <= 128 else 1)
