"""Linear attention, state-space scans, and the convolution and norm that go with them.

Each is built from batched products and elementwise operators, and never makes the host wait for the card. States and
decays are float32, or float64 if the inputs are. torch_npu's two operators for the gated delta rule are not used,
because on a 910B they keep the state in bfloat16.

Tensors are [batch, tokens, ...]. Packed samples are given in one of two ways:

- `samples` is [batch, tokens], and numbers each token's sample. There is one state for each row. The initial state
  belongs to the row's first sample, and the final state to its last.
- `bounds` is flash-attn's `cu_seqlens`, for a batch of one row. There is one state for each sample.
"""
