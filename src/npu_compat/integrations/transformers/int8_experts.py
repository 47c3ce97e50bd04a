"""Lets transformers 5 load the experts of a w8a8 checkpoint.

transformers stacks a layer's experts into one floating-point parameter, and dequantises FP8 and packed weights for
that. It drops plain int8 weights, which leaves the experts randomly initialised.
https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/integrations/compressed_tensors.py#L144
"""

from collections.abc import Callable
from typing import Any

from npu_compat.core import routes
from npu_compat.core.edits import Edits
from npu_compat.core.library_releases import require


def dequantise_experts(edits: Edits) -> None:
    operation = require("transformers.integrations.compressed_tensors", "DecompressExperts", since=(5, 13))
    edits.wrap_with(operation, "convert", _with_int8)


def _with_int8(
    original: Callable[..., dict[str, Any]], self: object, input_dict: dict[str, Any], *args: Any, **kwargs: Any
) -> dict[str, Any]:
    result = original(self, input_dict, *args, **kwargs)
    if result or any("zero_point" in key for key in input_dict):
        return result
    dtype = kwargs["model"].get_parameter(kwargs["full_layer_name"]).dtype
    for key, weights in input_dict.items():
        if not key.rstrip("$").endswith(".weight"):
            continue
        if (scales := input_dict.get(key.replace(".weight", ".weight_scale"))) is None:
            result[key] = [weight.to(dtype) for weight in weights]  # These experts were not quantised.
            continue
        result[key] = [(each.float() * scale.float()).to(dtype) for each, scale in zip(weights, scales, strict=True)]
        routes.fallback(
            "precision",
            "int8 experts",
            f"transformers has no int8 expert layers, so the experts are dequantised to {dtype} and take "
            f"{dtype.itemsize} times the memory that they do on disk.",
        )
    return result
