"""The settings that HCCL and torch_npu's allocator accept. The patches keep to them, and the doctor checks them."""

# In seconds, from the HCCL user guide (docs/zh/user_guide/hccl_env in CANN's hccl repository).
HCCL_CONNECT_TIMEOUTS = range(120, 7200 + 1)
HCCL_DEFAULT_EXEC_TIMEOUT = 1836
HCCL_MAX_EXEC_TIMEOUT = 17340  # The limit of the first-generation 910. Later chips accept more.

# torch_npu raises on these beside expandable_segments:True (parseArgs in its NPUCachingAllocator.cpp).
NOT_WITH_EXPANDABLE_SEGMENTS = ("max_split_size_mb", "garbage_collection_threshold")
