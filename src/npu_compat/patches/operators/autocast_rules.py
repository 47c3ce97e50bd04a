"""The autocast rules that torch has for CUDA and torch_npu lacks. The dispatcher says which operators those are."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._library.custom_ops import OPDEFS
from torch._library.utils import lookup_op

from npu_compat.core import routes
from npu_compat.core.edits import Edits
from npu_compat.torch_internals import registry, torch_private
from npu_compat.torch_internals.cards import on_card

_C: Any = torch._C
_AUTOCAST = _C.DispatchKeySet(_C.DispatchKey.AutocastPrivateUse1)

# A policy takes the dtypes of the arguments that autocast may cast, and gives the dtype to cast them to.
Policy = Callable[[list[torch.dtype]], torch.dtype]


def _float32(dtypes: list[torch.dtype]) -> torch.dtype:
    return torch.float32


def _lower_precision(dtypes: list[torch.dtype]) -> torch.dtype:
    return torch.get_autocast_dtype("npu")


def _widest(dtypes: list[torch.dtype]) -> torch.dtype:
    return functools.reduce(torch.promote_types, dtypes, torch.get_autocast_dtype("npu"))


def policy_of(name: str) -> Policy | None:
    """From the AT_FORALL_* lists in torch's ATen/autocast_mode.h. The dispatcher does not record a rule's policy."""
    if "upsample_" in name:
        return _float32
    return {"aten::rms_norm": _float32, "aten::linalg_vecdot": _lower_precision, "aten::vdot": _widest}.get(name)


def operators_without_a_rule() -> list[str]:
    registered = _C._dispatch_get_registrations_for_dispatch_key
    missing = set(registered("AutocastCUDA")) - set(registered("AutocastPrivateUse1"))
    return sorted(name for name in missing if name.startswith("aten::"))


def apply(edits: Edits) -> None:
    edits.defer(functools.partial(_add_rules, edits))
    if hasattr(torch.library, "register_autocast"):  # Compat: torch < 2.7. It lacks this function.
        for owner in (torch.library, torch.library.CustomOpDef):
            edits.wrap_with(owner, "register_autocast", functools.partial(_for_the_npu_too, edits))
    for earlier in list(OPDEFS.values()):  # These were defined before the layer was on.
        # Compat: torch < 2.13. It may keep CUDA's dtype in an attribute of its own.
        dtype = vars(earlier).get("_autocast_cuda_dtype") or vars(earlier).get("_autocast_dtype", {}).get("cuda")
        if dtype is not None:
            _add_custom_rule(edits, earlier._opoverload, dtype)


def _add_rules(edits: Edits) -> None:
    for name in operators_without_a_rule():
        operator = lookup_op(name)
        registry.add_kernel(edits, operator, registry.AUTOCAST, functools.partial(_autocast, operator, policy_of(name)))


def _for_the_npu_too(
    edits: Edits, original: Callable[..., Any], op: Any, device_type: str, cast_inputs: torch.dtype, **kwargs: Any
) -> Any:
    """A custom operator's autocast rule for "cuda" also holds on the NPU."""
    result = original(op, device_type, cast_inputs, **kwargs)
    if device_type == "cuda":
        _add_custom_rule(edits, lookup_op(op) if isinstance(op, str) else getattr(op, "_opoverload", op), cast_inputs)
    return result


def _add_custom_rule(edits: Edits, operator: Any, dtype: torch.dtype) -> None:
    if not registry.has_kernel(operator, registry.AUTOCAST):
        kernel = functools.partial(_autocast, operator, lambda dtypes: dtype)
        registry.add_kernel(edits, operator, registry.AUTOCAST, kernel)


def _is_eligible(value: Any) -> bool:
    return on_card(value) and value.is_floating_point() and value.dtype is not torch.float64


def _autocast(operator: Any, policy: Policy | None, *args: Any, **kwargs: Any) -> Any:
    with _C._ExcludeDispatchKeyGuard(_AUTOCAST):
        if policy is None:
            why = f"autocast has a rule for {operator.name()} on CUDA only, so it runs in the dtype of its inputs."
            routes.fallback("precision", f"autocast of {operator.name()}", why)
            return operator(*args, **kwargs)
        dtype = policy([value.dtype for value in torch_private.tree_leaves((args, kwargs)) if _is_eligible(value)])
        args, kwargs = torch_private.tree_map_only(_is_eligible, lambda tensor: tensor.to(dtype), (args, kwargs))
        return operator(*args, **kwargs)
