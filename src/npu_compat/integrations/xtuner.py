"""Lets xtuner take its Ascend path without MindSpeed, which it imports for one function, even for a dense model."""
# https://github.com/InternLM/xtuner/blob/b934f46/xtuner/v1/ops/moe/npu/group_gemm.py#L2

from __future__ import annotations

import importlib.util
import sys
from types import ModuleType

from torch import Tensor

from npu_compat.core.edits import Edits
from npu_compat.core.table import Skip
from npu_compat.standins.grouped_gemm import ops

_MODULE = "xtuner.v1.ops.moe.npu.group_gemm"


def supply_grouped_matmul(edits: Edits) -> None:
    if importlib.util.find_spec("mindspeed") is not None:
        raise Skip("MindSpeed is installed")
    module = ModuleType(_MODULE)
    vars(module)["npu_group_gemm"] = _grouped_matmul
    edits.set_item(sys.modules, _MODULE, module)


def _grouped_matmul(x: Tensor, weights: Tensor, split_sizes: Tensor) -> Tensor:
    """`weights` is [experts, outputs, inputs], and each expert takes the next `split_sizes` rows of `x`."""
    return ops.gmm(x, weights, split_sizes, trans_b=True)
