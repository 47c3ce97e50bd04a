"""diffusers' RMSNorm and GEGLU run the code that they run on CUDA, which the fusions then serve.

Their Ascend branches raise for a CPU tensor. The norm's also gives another dtype, and GEGLU's approximates the GELU.
https://github.com/huggingface/diffusers/blob/v0.43.0/src/diffusers/models/normalization.py#L506
https://github.com/huggingface/diffusers/blob/v0.43.0/src/diffusers/models/activations.py#L114
"""

import importlib

from npu_compat.core.edits import Edits
from npu_compat.core.table import Skip


def run_as_on_cuda(edits: Edits, module_name: str) -> None:
    module = importlib.import_module(module_name)
    if not hasattr(module, "is_torch_npu_available"):
        raise Skip("this diffusers has no Ascend branch here")
    edits.set_item(vars(module), "is_torch_npu_available", _never)


def _never() -> bool:
    return False
