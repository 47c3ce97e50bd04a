"""What this chip, CANN and torch_npu can run."""

import torch

from npu_compat.torch_internals import compiler, dispatcher
from npu_compat.torch_internals.cards import on_card


@compiler.cached_constant
def has_fused_operators() -> bool:
    import torch_npu

    # In torch_npu's NpuVariables.h the first-generation 910 is below 200, the 310P from 200 and the 310B from 240.
    chip = torch_npu.npu.utils.get_soc_version()
    return (220 <= chip < 240 or chip >= 250) and hasattr(torch.ops.npu, "npu_fusion_attention")


def is_on_fusing_card(tensor: torch.Tensor) -> bool:
    return on_card(tensor) and has_fused_operators()


@compiler.cached_constant
def takes(operator: str, argument: str) -> bool:
    found = dispatcher.find(f"npu::{operator}")
    return found is not None and argument in dispatcher.argument_names(found)
