"""What the attention operators, HCCL and torch_npu's allocator accept. The layer keeps to these limits."""

# npu_fusion_attention, which trains. The source is its manual page in op-plugin, unless another is named.
ATTENTION_HEADS = 256
ATTENTION_HEAD_SIZE = 768
ATTENTION_PACKED_TRAINING_HEAD_SIZE = 512  # CANN ops-transformer, flash_attention_score_grad/docs.
ATTENTION_ALIBI_HEAD_SIZE = 512  # CANN ops-transformer, aclnnFlashAttentionScoreV2.md.
ATTENTION_BATCH = 2_000_000
ATTENTION_SEQUENCES = 1024  # The manual says both 1K and 2K.
ATTENTION_TOKENS = 1_000_000
COMPRESSED_MASK_SIZE = 2048  # A causal mask of this size stands for one of any length.

# npu_fused_infer_attention_score with one query, from its manual page in op-plugin.
DECODE_ALIGNMENT = 16
DECODE_HEAD_SIZE = 512
DECODE_PAGE_SIZE = 512
DECODE_PAGED_ELEMENTS = 2**31  # From the page of its v2: the count must fit an int32.
DECODE_HEADS_IN_A_GROUP = 64
DECODE_KEYS = 262_144
DECODE_BATCH = 65_536

# Beyond these, torch_npu's sdpa builds the score matrix.
# https://github.com/Ascend/op-plugin/blob/517f2e7/op_plugin/ops/opapi/ScaledDotProductAttentionKernelNpuOpApi.cpp#L29
SDPA_HEAD_SIZE = 512
SDPA_FLOAT32_ALIGNMENT = 4

# In seconds, from the HCCL user guide (docs/zh/user_guide/hccl_env in CANN's hccl repository).
HCCL_CONNECT_TIMEOUTS = range(120, 7200 + 1)
HCCL_DEFAULT_EXEC_TIMEOUT = 1836
HCCL_MAX_EXEC_TIMEOUT = 17340  # The limit of the first-generation 910. Later chips accept more.

# torch_npu raises on these beside expandable_segments:True.
# https://github.com/Ascend/pytorch/blob/9e73e70/torch_npu/csrc/core/npu/NPUAllocatorConfig.cpp#L310
NOT_WITH_EXPANDABLE_SEGMENTS = ("max_split_size_mb", "garbage_collection_threshold")
