"""Completes bitsandbytes' optimizers on the NPU. Its quantised layers need no patch."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from npu_compat.core import routes
from npu_compat.core.edits import Edits
from npu_compat.core.library_releases import predates
from npu_compat.core.table import Skip
from npu_compat.torch_internals import registry

_FEWEST_TO_SEARCH = 4096  # bitsandbytes keeps the state of a smaller parameter in 32 bits.


def run_unpaged(edits: Edits) -> None:
    """Paged state lives in CUDA's unified memory, which bitsandbytes allocates through its CUDA library."""

    def unpaged(original: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        if optimizer.is_paged:
            optimizer.is_paged = False
            why = (
                "bitsandbytes pages optimizer state only on CUDA, so this optimizer runs unpaged. "
                "The result is the same, but the state stays on the card when memory runs short."
            )
            routes.fallback("costly", "paged optimizer", why)

    edits.wrap_with(sys.modules["bitsandbytes.optim.optimizer"].Optimizer8bit, "__init__", unpaged)


def update_8bit_state_on_the_card(edits: Edits) -> None:
    """bitsandbytes writes the 8-bit update in plain PyTorch, but registers it for the CPU alone.

    torch_npu would therefore copy each parameter, its gradient and its state to the host and back in every step.
    https://github.com/bitsandbytes-foundation/bitsandbytes/blob/0.50.2/bitsandbytes/backends/cpu/ops.py#L580
    """
    if predates("bitsandbytes", (0, 50)):
        raise Skip("this bitsandbytes is older than 0.50")
    operator = torch.ops.bitsandbytes.optimizer_update_8bit_blockwise.default
    if registry.has_kernel(operator, registry.NPU):
        raise Skip("the 8-bit update already has a kernel for the NPU")
    from bitsandbytes.backends.cpu.ops import _optimizer_update_8bit_blockwise_cpu as update

    registry.add_kernel(edits, operator, registry.NPU, update)
    registry.wrap_kernel(edits, torch.ops.aten.bucketize.Tensor, _bucketize)


def _bucketize(proceed: Callable[..., Tensor], /, values: Tensor, bounds: Tensor, **options: Any) -> Tensor:
    """Quantisation looks up every element in a short table, and CANN's search runs only on the card's AI CPU.

    This binary search takes four operators of the AI cores for each bit of the result.
    """
    is_quantisation = values.dtype is bounds.dtype is torch.float32 and bounds.dim() == 1 and 0 < len(bounds) < 256
    if not is_quantisation or values.numel() < _FEWEST_TO_SEARCH or options.get("right") or bounds.is_cpu:
        return proceed(values, bounds, **options)
    bits, flat = len(bounds).bit_length(), values.reshape(-1)
    padded = torch.nn.functional.pad(bounds, (0, 2**bits - 1 - len(bounds)), value=torch.inf)
    places = torch.zeros_like(flat, dtype=torch.int32)
    for step in (2**bit for bit in reversed(range(bits))):
        places = torch.where(padded[step - 1 :].index_select(0, places) >= flat, places, places + step)
    places = places.clamp_(max=len(bounds)).view(values.shape)  # NaN comes after every bound, as in torch.
    return places if options.get("out_int32") else places.long()
