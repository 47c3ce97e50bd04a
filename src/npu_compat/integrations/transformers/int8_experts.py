"""Lets transformers 5 load the experts of a w8a8 checkpoint.

It stacks a layer's experts into one wide parameter, and knows how to dequantise FP8 and packed weights for that.
Plain int8 ones are dropped, which leaves the experts randomly initialised.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from npu_compat.core import routes
from npu_compat.core.edits import Edits
from npu_compat.core.table import Skip


def dequantise_experts(edits: Edits) -> None:
    operation = getattr(sys.modules["transformers.integrations.compressed_tensors"], "DecompressExperts", None)
    if operation is None:
        raise Skip("this transformers does not stack compressed experts")
    edits.wrap(operation, "convert", _with_int8)


def _with_int8(original: Callable[..., dict[str, Any]]) -> Callable[..., dict[str, Any]]:
    def convert(self: object, input_dict: dict[str, Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
        result = original(self, input_dict, *args, **kwargs)
        if result or any("zero_point" in key for key in input_dict):
            return result
        dtype = kwargs["model"].get_parameter(kwargs["full_layer_name"]).dtype
        for key, weights in input_dict.items():
            if not key.rstrip("$").endswith(".weight"):
                continue
            if (scales := input_dict.get(key.replace(".weight", ".weight_scale"))) is None:
                result[key] = [weight.to(dtype) for weight in weights]  # Experts that the checkpoint left wide.
                continue
            result[key] = [
                (each.float() * scale.float()).to(dtype) for each, scale in zip(weights, scales, strict=True)
            ]
            routes.fallback(
                "precision",
                "int8 experts",
                f"transformers has no int8 expert layers, so the experts are dequantised to {dtype} and take "
                f"{dtype.itemsize} times the memory that they do on disk.",
            )
        return result

    return convert
