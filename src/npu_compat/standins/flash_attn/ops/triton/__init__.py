"""What flash-attn writes in Triton. Nothing here needs Triton."""
