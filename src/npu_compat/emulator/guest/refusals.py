"""Refuses the dtypes and ranks that ascend/card_rules.tsv names, in CANN's words."""

from __future__ import annotations

import importlib
import os
import sys
import types
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from npu_compat.ascend import rules as rules
else:
    # Importing npu_compat would switch the layer on, so its ascend folder becomes a package of its own here.
    _ascend = sys.modules[f"{__package__}.ascend"] = types.ModuleType(f"{__package__}.ascend")
    _ascend.__path__ = [os.path.normpath(os.path.join(__file__, "../../../ascend"))]
    rules = importlib.import_module(".ascend.rules", __package__)

_CANN_NAMES = {torch.float64: "DOUBLE", torch.float32: "FLOAT"}


def check(name: str, own: rules.OperatorRules, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    if dtype := own.refused_dtype(args, kwargs):
        cann_name = _CANN_NAMES.get(dtype) or str(dtype).removeprefix("torch.").upper()
        reason = f"Tensor self not implemented for DT_{cann_name}, should be in dtype support list."
        code = 561103 if own.name in rules.CASTS else 161002
    elif own.has_too_many_dimensions(args, kwargs):
        reason, code = f"The self tensor cannot be larger than {own.most_dimensions} dimensions.", 161002
    else:
        return
    raise RuntimeError(
        f"{name}: NPU function error: call failed, error code is {code}\nAclNN_Parameter_Error(EZ1001): {reason}"
    )
