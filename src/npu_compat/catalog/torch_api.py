"""Patches for torch itself."""

from npu_compat.core.table import Patch

PATCHES: tuple[Patch, ...] = (
    Patch(
        "transfer-to-npu",
        None,
        "patches.cuda.transfer_to_npu:apply",
        "A later import of `transfer_to_npu` does nothing; an earlier one is an error that names the line to remove.",
    ),
    Patch(
        "factories",
        "torch",
        "patches.devices.factories:apply",
        'Every function that makes a tensor takes `device="cuda"`.',
    ),
    Patch(
        "moves",
        "torch",
        "patches.devices.moves:apply",
        '`.to("cuda")` and `.cuda()` move tensors, modules and storages to the NPU, in `channels_last` too.',
    ),
    Patch(
        "device-parameters",
        "torch",
        "patches.devices.device_parameters:apply",
        "The default device, generators, `fork_rng` and generic streams take CUDA devices.",
    ),
    Patch(
        "custom-operators",
        "torch",
        "patches.operators.custom_operators:apply",
        "A Python kernel that is registered for CUDA through `torch.library` serves the NPU too.",
    ),
    Patch(
        "is-cuda",
        "torch",
        "patches.devices.identity:patch_tensors",
        "`is_cuda` is true for a tensor on the NPU, when application code asks.",
    ),
    Patch(
        "device-names",
        "torch",
        "patches.devices.identity:patch_devices",
        'A card\'s type and name read "cuda" to application code; `cuda:N` and `npu:N` are equal and hash alike.',
    ),
    Patch(
        "torch-cuda",
        "torch",
        "patches.cuda.api:apply",
        "`torch.cuda` and its submodules reach the NPU: memory, streams, events, random numbers, graphs, NVTX.",
    ),
    Patch(
        "streams",
        "torch",
        "patches.cuda.streams:apply",
        "Streams report their priority, and a card that is not yet in use has a current and a default stream.",
    ),
    Patch(
        "out-of-memory",
        "torch",
        "patches.cuda.out_of_memory:apply",
        "Running out of memory raises `torch.cuda.OutOfMemoryError`.",
        deferred=True,
    ),
    Patch(
        "cuda-version",
        "torch",
        "patches.cuda.build:patch_version",
        "`torch.version.cuda` is a version for application code, unless that code builds or loads binaries.",
    ),
    Patch(
        "cuda-runtime-errors",
        "torch",
        "patches.cuda.build:explain_missing_functions",
        "The error for a `torch._C._cuda_*` function names the package that wants it, and `NPU_COMPAT_NATIVE`.",
    ),
    Patch(
        "tensor-types",
        "torch",
        "patches.devices.legacy_types:apply",
        "`torch.cuda.FloatTensor` and its kin construct, cast and test tensors on the NPU.",
    ),
    Patch(
        "autocast",
        "torch",
        "patches.cuda.amp:patch_autocast",
        "Autocast for CUDA, its queries, `custom_fwd` and `custom_bwd` act on the NPU.",
    ),
    Patch(
        "autocast-rules",
        "torch",
        "patches.operators.autocast_rules:apply",
        "Autocast casts the inputs of interpolation, `rms_norm` and dot products as it does on CUDA.",
    ),
    Patch(
        "tf32",
        "torch",
        "patches.cuda.tf32:apply",
        "The TF32 switches set the NPU's HF32 mode for convolutions and matrix products.",
    ),
    Patch(
        "transformer-layers",
        "torch",
        "patches.operators.transformer_layers:apply",
        "`nn.TransformerEncoder` and `nn.MultiheadAttention` stay on the card in evaluation mode.",
    ),
    Patch(
        "loss-scaling",
        "torch",
        "patches.cuda.amp:patch_loss_scaling",
        "`GradScaler` stays on, and fused optimizers unscale gradients and skip a step that overflowed.",
    ),
    Patch(
        "torch-load",
        "torch",
        "patches.devices.serialization:apply",
        "`torch.load` takes CUDA in `map_location`, and opens checkpoints written on a GPU; tensors on a card pickle.",
    ),
    Patch(
        "torchscript",
        "torch",
        "patches.compile.torchscript:apply",
        "In TorchScript too, a CUDA device means the NPU, `is_cuda` is true there, and float64 stays float64.",
    ),
    Patch(
        "portable-files",
        "torch",
        "patches.devices.serialization:patch_saving",
        "Saved tensors and devices open without torch_npu, given a `map_location`.",
    ),
    Patch(
        "profiler",
        "torch",
        "patches.cuda.profiler:apply",
        "`torch.profiler` records CUDA activity with torch_npu's profiler.",
    ),
    Patch(
        "users-line",
        "torch",
        "patches.cuda.logs:name_the_users_line",
        "torch's warnings and memory snapshots name the caller's line, not one of the layer's wrappers.",
    ),
    Patch(
        "quiet-warnings",
        "torch",
        "patches.cuda.logs:drop_unactionable_warnings",
        "torch_npu's warnings about internal formats and about gather, on which no user can act, are not shown.",
    ),
    Patch(
        "environment-log",
        "logging",
        "patches.cuda.logs:hide_environment_values",
        "torch_npu does not log the values of environment variables, which may be tokens.",
    ),
)
# This follows every patch that wraps one of torch's functions or methods.
TORCH_FUNCTION = Patch(
    "torch-function",
    "torch",
    "patches.devices.torch_function:apply",
    "`__torch_function__` handlers and fx recognise the functions that the layer wraps, in any order of imports.",
)
