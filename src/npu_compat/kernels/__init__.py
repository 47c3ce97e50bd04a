"""Fused layers on torch_npu's operators: one file for each, with the plain formula beside it."""

import torch
from torch import Tensor

from npu_compat.ascend import chips
from npu_compat.core import routes

# op-plugin's manuals give these dtypes for npu_rms_norm, npu_rotary_mul, npu_swiglu and npu_geglu.
DTYPES = (torch.float16, torch.bfloat16, torch.float32)
# A subclass such as DTensor needs a rule for each operator, and has none for torch_npu's.
PLAIN_TYPES = (Tensor, torch.nn.Parameter)
# A subclass of Parameter may define these, since they do not change what it computes.
_HARMLESS_NAMES = frozenset(
    """__module__ __doc__ __dict__ __weakref__ __new__ __init__ __repr__ __str__ __deepcopy__ __reduce_ex__ __reduce__
    __getstate__ __setstate__ __annotations__ __slots__ __firstlineno__ __static_attributes__""".split()  # noqa: SIM905
)


def is_plain(x: object) -> bool:
    """Whether torch's own operators compute on this tensor. Megatron and vLLM subclass Parameter only to label it."""
    return type(x) in PLAIN_TYPES or _only_labels(type(x))


def _only_labels(cls: type) -> bool:
    if not issubclass(cls, torch.nn.Parameter):
        return False
    added = {name for base in cls.__mro__ if base not in torch.nn.Parameter.__mro__ for name in vars(base)}
    return not any(hasattr(Tensor, name) for name in added - _HARMLESS_NAMES)


def is_fusable(x: Tensor) -> bool:
    """Whether the fused operators take this tensor. It is on the path of every fused call, so it avoids `x.device`."""
    return (
        (type(x) in PLAIN_TYPES or _only_labels(type(x)))
        and not (x.is_cpu or x.is_meta or x.is_nested)
        and x.dtype in DTYPES
        and x.numel() > 0
        and chips.has_fused_operators()
    )


def announce_unfused(operator: str, x: Tensor) -> None:
    """For a function that is one kernel on CUDA, and takes the plain formula here."""
    if x.numel() and not x.is_cpu and not torch.compiler.is_compiling():
        why = f"{operator} does not take this chip, dtype or shape, so several ordinary operators do its work."
        routes.fallback("unfused", operator, why)
