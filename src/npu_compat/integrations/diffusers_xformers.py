"""Lets ``enable_xformers_memory_efficient_attention()`` work in diffusers.

Scripts call it whenever xformers can be imported, and it raises unless ``torch.cuda.is_available()``. diffusers is
told the truth about the card, so the modules that make this check are told "CUDA". They ask nothing else about it.
"""

from npu_compat.core import callers
from npu_compat.core.edits import Edits

_CHECKING_MODULES = ("diffusers.models.attention_processor", "diffusers.models.attention")


def apply(edits: Edits) -> None:
    for module in _CHECKING_MODULES:
        edits.set_item(callers.IS_APPLICATION, module, True)
