"""Patches for jobs on several cards."""

from npu_compat.core.table import Patch

PATCHES: tuple[Patch, ...] = (
    Patch(
        "data-parallel",
        "torch",
        "patches.distributed.data_parallel:apply",
        "`DataParallel` and `torch.cuda.comm` copy between NPUs.",
    ),
    Patch(
        "nccl",
        "torch",
        "patches.distributed.process_groups:patch_backend",
        '`"nccl"` in any spelling makes an HCCL group, and application code reads `"nccl"` back.',
    ),
    Patch(
        "gather",
        "torch",
        "patches.distributed.gather:apply",
        "`gather` works as a method of an HCCL group too, and takes `group_dst`.",
    ),
    Patch(
        "gloo",
        "torch",
        "patches.distributed.gloo:apply",
        "Collectives in a gloo group take card tensors, through host memory.",
    ),
    Patch(
        "device-mesh",
        "torch",
        "patches.distributed.process_groups:patch_meshes",
        'A `"cuda"` device mesh is a mesh of NPUs, for DTensor and FSDP2.',
    ),
    Patch(
        "dtensor-dropout",
        "torch.distributed.tensor",
        "patches.distributed.dtensor:apply",
        "Dropout, `repeat_interleave` and `to(device, dtype)` take a DTensor.",
    ),
    Patch(
        "fsdp",
        "torch.distributed.fsdp",
        "patches.distributed.process_groups:patch_fsdp",
        "`FullyShardedDataParallel` takes a CUDA `device_id`, and `ShardedGradScaler` a device.",
    ),
    Patch(
        "float64-reductions",
        "torch",
        "patches.distributed.reductions:apply",
        "Collectives reduce float64 exactly, average integers and take other types that HCCL cannot reduce.",
        deferred=True,
    ),
    Patch(
        "scaled-reductions",
        "torch",
        "patches.distributed.scaling:apply",
        "`ReduceOp.AVG` and `PREMUL_SUM` scale inside the collective, unseen by autograd, as with NCCL.",
        deferred=True,
    ),
)
