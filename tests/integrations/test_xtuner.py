"""The grouped matrix product that xtuner's Ascend path takes from MindSpeed."""

import sys

import torch

from npu_compat.core.edits import Edits
from npu_compat.integrations import xtuner
from support import close


def test_each_expert_multiplies_its_rows_without_mindspeed():
    edits = Edits()
    xtuner.supply_grouped_matmul(edits)
    multiply = sys.modules["xtuner.v1.ops.moe.npu.group_gemm"].npu_group_gemm
    edits.undo()
    torch.manual_seed(0)
    rows, weights, sizes = torch.randn(6, 16), torch.randn(3, 32, 16), [2, 0, 4]
    expected = torch.cat([part @ weight.T for part, weight in zip(rows.split(sizes), weights, strict=True)])
    close(multiply(rows.bfloat16().cuda(), weights.bfloat16().cuda(), torch.tensor(sizes).cuda()), expected, 3e-2)
