"""Completes bitsandbytes' optimizers on the NPU. Its quantised layers need no patch."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from npu_compat.core import routes
from npu_compat.core.edits import Edits
from npu_compat.core.library_releases import predates
from npu_compat.core.table import Skip
from npu_compat.torch_internals import registry


def run_unpaged(edits: Edits) -> None:
    """Paged state lives in CUDA's unified memory, which bitsandbytes allocates through its CUDA library."""

    def unpaged(original: Callable[..., None]) -> Callable[..., None]:
        def construct(optimizer: Any, *args: Any, **kwargs: Any) -> None:
            original(optimizer, *args, **kwargs)
            if optimizer.is_paged:
                optimizer.is_paged = False
                why = (
                    "bitsandbytes pages optimizer state only on CUDA, so this optimizer runs unpaged. "
                    "The result is the same, but the state stays on the card when memory runs short."
                )
                routes.fallback("costly", "paged optimizer", why)

        return construct

    edits.wrap(sys.modules["bitsandbytes.optim.optimizer"].Optimizer8bit, "__init__", unpaged)


def update_8bit_state_on_the_card(edits: Edits) -> None:
    """bitsandbytes writes the 8-bit update in plain PyTorch, but registers it for the CPU alone.

    torch_npu would therefore copy each parameter, its gradient and its state to the host and back in every step.
    """
    if predates("bitsandbytes", (0, 50)):
        raise Skip("this bitsandbytes is older than 0.50")
    operator = torch.ops.bitsandbytes.optimizer_update_8bit_blockwise.default
    if registry.has_kernel(operator, registry.NPU):
        raise Skip("the 8-bit update already has a kernel for the NPU")
    from bitsandbytes.backends.cpu.ops import _optimizer_update_8bit_blockwise_cpu as update

    registry.add_kernel(edits, operator, registry.NPU, update)
