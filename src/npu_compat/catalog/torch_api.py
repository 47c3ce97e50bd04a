"""Patches for torch itself."""

from npu_compat.core.table import Patch

PATCHES: tuple[Patch, ...] = (
    Patch(
        "transfer-to-npu",
        None,
        "patches.transfer_to_npu:apply",
        "A later import of `transfer_to_npu` does nothing; an earlier one is an error that names the line to remove.",
    ),
    Patch(
        "factories",
        "torch",
        "patches.factories:apply",
        'Every function that makes a tensor takes `device="cuda"`.',
    ),
    Patch(
        "moves",
        "torch",
        "patches.moves:apply",
        '`.to("cuda")` and `.cuda()` move tensors, modules and storages to the NPU, in `channels_last` too.',
    ),
    Patch(
        "device-parameters",
        "torch",
        "patches.device_parameters:apply",
        "The default device, generators, `fork_rng` and generic streams take CUDA devices.",
    ),
    Patch(
        "custom-operators",
        "torch",
        "patches.custom_operators:apply",
        "A Python kernel that is registered for CUDA through `torch.library` serves the NPU too.",
    ),
    Patch(
        "is-cuda",
        "torch",
        "patches.questions:patch_tensors",
        "`is_cuda` is true for a tensor on the NPU, when application code asks.",
    ),
    Patch(
        "device-names",
        "torch",
        "patches.questions:patch_devices",
        'A card\'s type and name read "cuda" to application code; `cuda:N` and `npu:N` are equal and hash alike.',
    ),
    Patch(
        "torch-cuda",
        "torch",
        "patches.cuda_api:apply",
        "`torch.cuda` and its submodules reach the NPU: memory, streams, events, random numbers, graphs, NVTX.",
    ),
    Patch(
        "tensor-types",
        "torch",
        "patches.legacy_types:apply",
        "`torch.cuda.FloatTensor` and its kin construct, cast and test tensors on the NPU.",
    ),
    Patch(
        "autocast",
        "torch",
        "patches.amp:patch_autocast",
        "Autocast for CUDA, its queries, `custom_fwd` and `custom_bwd` act on the NPU.",
    ),
    Patch(
        "loss-scaling",
        "torch",
        "patches.amp:patch_loss_scaling",
        "`GradScaler` stays on, and fused optimizers unscale gradients and skip a step that overflowed.",
    ),
    Patch(
        "torch-load",
        "torch",
        "patches.serialization:apply",
        "`torch.load` takes CUDA in `map_location`, and opens checkpoints written on a GPU; tensors on a card pickle.",
    ),
    Patch(
        "torchscript",
        "torch",
        "patches.torchscript:apply",
        "A CUDA device that is written into scripted code, or into a model traced on a GPU, means the NPU.",
    ),
    Patch(
        "profiler",
        "torch",
        "patches.profiler:apply",
        "`torch.profiler` records CUDA activity with torch_npu's profiler.",
    ),
    Patch(
        "data-parallel",
        "torch",
        "patches.data_parallel:apply",
        "`DataParallel` and `torch.cuda.comm` copy between NPUs.",
    ),
    Patch(
        "nccl",
        "torch",
        "patches.distributed:patch_backend",
        '`"nccl"` in any spelling makes an HCCL group, and application code reads `"nccl"` back.',
    ),
    Patch(
        "device-mesh",
        "torch",
        "patches.distributed:patch_meshes",
        'A `"cuda"` device mesh is a mesh of NPUs, for DTensor and FSDP2.',
    ),
    Patch(
        "fsdp",
        "torch.distributed.fsdp",
        "patches.distributed:patch_fsdp",
        "`FullyShardedDataParallel` takes a CUDA `device_id`.",
    ),
    Patch(
        "float64-reductions",
        "torch",
        "patches.reductions:apply",
        "Collectives reduce float64 exactly, though HCCL cannot.",
    ),
)
