"""Patches for the operators that a card refuses, or computes differently from CUDA."""

from npu_compat.core.table import Patch

PATCHES: tuple[Patch, ...] = (
    Patch(
        "wide-dtypes",
        "torch",
        "patches.operators.sources:apply",
        "An operator that the card refuses in some dtype or rank goes another way. A cast to float64 gives float64.",
    ),
    Patch(
        "direct-calls",
        "torch",
        "patches.operators.direct_calls:apply",
        'A direct call of `torch.ops.aten`, as in an exported program, takes `device="cuda"` and every dtype.',
    ),
    Patch(
        "pooling-indices",
        "torch",
        "patches.operators.pooling:apply",
        "Max pools return CUDA's int64 indices, so `max_unpool` works.",
        deferred=True,
    ),
    Patch(
        "packed-sequences",
        "torch",
        "patches.operators.sequences:apply",
        "A `PackedSequence` holds no padding, as on CUDA, and LSTM and GRU take it.",
        deferred=True,
    ),
    Patch(
        "missing-kernels",
        "torch",
        "patches.operators.missing:apply",
        "`conj_physical_` works, and `mode` and `nanmean` take `out=`.",
        deferred=True,
    ),
    Patch(
        "sparse-tensors",
        "torch",
        "patches.operators.sparse:apply",
        "A sparse matrix times a dense one runs on the card, and other sparse operators run on the CPU.",
        deferred=True,
    ),
    Patch(
        "function-transforms",
        "torch",
        "patches.operators.transforms:apply",
        "`torch.func.grad`, `jvp` and forward-mode AD pass through the operators that torch_npu differentiates itself.",
        deferred=True,
    ),
    Patch(
        "flop-counter",
        "torch.utils.flop_counter",
        "patches.operators.flop_counter:apply",
        "`FlopCounterMode` counts the backward pass of `matmul` and `linear`.",
    ),
    Patch(
        "out-dtype",
        "torch",
        "patches.operators.out_dtype:apply",
        "`mm`, `bmm`, `addmm` and `baddbmm` take `out_dtype` where torch_npu has no kernel for it.",
    ),
)
