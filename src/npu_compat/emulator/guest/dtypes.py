"""The operator and dtype pairs that a 910B refuses.

Only pairs with a source are listed. torch_npu's API tables omit dtypes that do work, so CANN's own lists
overrule them: softmax and log_softmax take float64, and index_select takes complex numbers.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

# No operator is known to refuse these.
USUAL = frozenset(
    {torch.float, torch.half, torch.bfloat16, torch.long, torch.int, torch.short, torch.int8, torch.uint8, torch.bool}
)
# torch_npu's native API tables; for repeat_interleave also huggingface/diffusers issue 10428.
_NO_FLOAT64 = {
    "mm", "bmm", "matmul", "mv", "dot", "vdot", "addmm", "_addmm_activation", "addmv", "addbmm",
    "baddbmm", "convolution", "_convolution", "convolution_backward", "native_layer_norm", "native_layer_norm_backward",
    "repeat_interleave",
}  # fmt: skip
# Reported for aclnnIndex (vllm-project/vllm-omni issue 4911), aclnnGather and aclnnIndexAdd.
_NO_COMPLEX = {"index", "gather", "index_add"}
# No table lists float8 for any other operator, and even zero_ is reported to refuse it.
_TAKES_FLOAT8 = {
    "copy_", "clone", "_local_scalar_dense", "_scaled_mm", "_scaled_mm_v2", "_scaled_grouped_mm",
    "_scaled_grouped_mm_v2", "npu_dtype_cast", "_npu_dtype_cast",
}  # fmt: skip


def check(name: str, dtype: torch.dtype, args: Sequence[Any]) -> None:
    family = name.removesuffix("_")
    # A copy to or from the host casts there, so it takes any dtype.
    casts = name == "copy_" and all(isinstance(t, torch.Tensor) and not t.is_cpu for t in args)
    casts = (casts and args[0].dtype != args[1].dtype) or (name.endswith("dtype_cast") and args[0].dtype != args[1])
    if (
        (dtype == torch.double and family in _NO_FLOAT64)
        or (dtype.is_complex and family in _NO_COMPLEX)
        or (str(dtype).startswith("torch.float8") and (casts or name not in _TAKES_FLOAT8))
    ):
        cann_name = "DOUBLE" if dtype == torch.double else str(dtype).removeprefix("torch.").upper()
        raise RuntimeError(
            f"{name}: NPU function error: call failed, error code is {561103 if casts else 161002}\n"
            f"AclNN_Parameter_Error(EZ1001): Tensor self not implemented for DT_{cann_name}, "
            "should be in dtype support list."
        )
