"""Scaled FP8: which schemes are read, which scale belongs to which weight, and the values that they stand for."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from npu_compat.checkpoint import floats
from npu_compat.checkpoint.errors import Damaged, Problem, Refused
from npu_compat.checkpoint.floats import Array
from npu_compat.checkpoint.shard import Tensor

_PIECE_ELEMENTS = 1 << 17  # Small enough for the float32 steps to stay in the processor's cache.
_WHOLE = 1 << 62  # A block side that covers any matrix.
_SCALE_DTYPES = (*floats.WIDE, "F8_E8M0", "U8")
_EXCLUSION_KEYS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules")
_ACTIVATION_SCALES = ("activation_scale", "input_scale", "k_scale", "v_scale", "kv_scale")


class Scheme(NamedTuple):
    block: tuple[int, int]
    excluded: tuple[str, ...]


class Weight(NamedTuple):
    """A tensor as the model sees it: with its scales, if it is stored in FP8."""

    tensor: Tensor
    scale: Tensor | None = None
    block: tuple[int, int] = (_WHOLE, _WHOLE)

    def rows(self) -> Iterator[tuple[slice, Array]]:
        """The values in float32, a few rows at a time. All dimensions but the last count as rows."""
        tensor = self.tensor
        if not tensor.elements:
            return
        height, width = (1, 1, *tensor.shape)[-2:]
        step = max(1, _PIECE_ELEMENTS // width)
        block_height, block_width = min(self.block[0], height), min(self.block[1], width)
        if self.scale is not None:
            scales = floats.to_float32(self.scale.read(), self.scale.dtype).reshape(-1, -(-width // block_width))
            if not np.isfinite(scales).all():
                raise Damaged(self.scale.problem("it holds NaN or infinite values"))
        for number, raw in enumerate(tensor.pieces(step * width * tensor.size // tensor.elements)):
            values = floats.to_float32(raw, tensor.dtype).reshape(-1, width)
            rows = slice(number * step, number * step + len(values))
            if self.scale is not None:
                matrix, row = np.divmod(np.arange(rows.start, rows.stop), height)
                # One scale may serve a whole stack of matrices, hence the clipping.
                grid_rows = matrix * -(-height // block_height) + row // block_height
                _scale_blocks(values, scales.take(grid_rows, axis=0, mode="clip"), block_width)
            yield rows, values


def _scale_blocks(values: Array, scales: Array, block_width: int) -> None:
    with np.errstate(over="ignore", invalid="ignore"):
        if values.shape[1] % block_width:
            values *= scales.repeat(block_width, axis=1)[:, : values.shape[1]]
        else:
            blocks = values.reshape(len(values), -1, block_width)
            blocks *= scales[:, :, None]


def quantization_configs(config: Mapping[str, Any]) -> list[Any]:
    """The top-level one, then those of nested configurations such as text_config."""
    own = [config[key] for key in ("quantization_config", "compression_config") if config.get(key)]
    return own + [found for part in config.values() if isinstance(part, dict) for found in quantization_configs(part)]


def forget_quantisation(config: Any) -> None:
    """Makes a transformers configuration object, and those inside it, describe an unquantised model."""
    vars(config).pop("quantization_config", None)
    for part in vars(config).values():
        if hasattr(part, "model_type"):
            forget_quantisation(part)


def read_scheme(config: Mapping[str, Any]) -> Scheme | None:
    """None if the checkpoint is not quantised. Raises Refused if it is, but not to FP8."""
    schemes = [_parse(settings) for settings in quantization_configs(config)]
    if len({scheme.block for scheme in schemes}) > 1:
        raise _unknown("the parts of the model have different block sizes")
    return Scheme(schemes[0].block, tuple(name for each in schemes for name in each.excluded)) if schemes else None


def _unknown(what: str) -> Refused:
    return Refused(f"unknown quantisation scheme: {what}. Scaled FP8 and unquantised checkpoints are read")


def _parse(settings: Any) -> Scheme:
    if not isinstance(settings, dict):
        raise _unknown(f"quantization_config is {settings!r}")
    method = settings.get("quant_method")
    if method == "compressed-tensors":
        block = _compressed_tensors_block(settings)
    elif method in ("fp8", "mxfp8"):
        known = {"fmt": ("e4m3", "e4m3fn", "e5m2"), "scale_fmt": ("float", "ue8m0"), "expert_dtype": ("fp8",)}
        for key, values in known.items():
            if settings.get(key) not in (None, *values):
                raise _unknown(f"{key} is {settings[key]!r}")
        block = settings.get("weight_block_size", (128, 128))
    else:
        raise _unknown(f"quant_method is {method!r}")
    block = (_WHOLE, _WHOLE) if block is None else block
    if not (isinstance(block, list | tuple) and len(block) == 2 and all(type(n) is int and n > 0 for n in block)):
        raise _unknown(f"the block size is {block!r}")
    lists = [settings.get(key) or [] for key in _EXCLUSION_KEYS]
    excluded = [str(name) for names in lists for name in (names if isinstance(names, list | tuple) else [names])]
    return Scheme((block[0], block[1]), tuple(excluded))


def _compressed_tensors_block(settings: Mapping[str, Any]) -> Any:
    try:
        groups = [group["weights"] for group in settings["config_groups"].values()]
        kinds = {(group["type"], group["num_bits"], group.get("symmetric", True)) for group in groups}
        (strategy,) = {group["strategy"] for group in groups}
        block = {"tensor": None, "channel": (1, _WHOLE), "block": groups[0].get("block_structure", ())}[strategy]
    except (KeyError, TypeError, ValueError, AttributeError):
        kinds = set()
    if kinds != {("float", 8, True)} or settings.get("sparsity_config") or settings.get("transform_config"):
        raise _unknown(f"this is compressed-tensors in the format {settings.get('format')!r}")
    return block


def _scale_names(name: str) -> list[str]:
    module_scale = [name.removesuffix("weight") + "scale"] if name.endswith(".weight") else []
    return [f"{name}_scale_inv", f"{name}_scale", *module_scale]


def pair_with_scales(tensors: Mapping[str, Tensor], scheme: Scheme | None) -> dict[str, Weight]:
    """The model's tensors, without the scales of weights and activations as entries of their own."""
    weights = {name: Weight(tensor) for name, tensor in tensors.items()}
    problems: list[Problem] = []
    for name, tensor in tensors.items():
        if tensor.dtype.endswith("FNUZ"):
            raise _unknown(f"{name} is {tensor.dtype}")
        if tensor.dtype not in floats.FP8:
            continue
        if scheme is None:
            raise _unknown(f"{name} is {tensor.dtype}, but config.json has no quantization_config")
        scale = next((tensors[each] for each in _scale_names(name) if each in tensors), None)
        if scale is None:
            problems.append(tensor.problem(f"its scale, {name}_scale_inv, is missing"))
            continue
        weights.pop(scale.name, None)
        weights[name] = Weight(tensor, scale) if scale.elements == 1 else Weight(tensor, scale, scheme.block)
        problems += _check_scale(tensor, scale, scheme.block)
    for name, weight in list(weights.items()):
        scaled = tensors.get(name.removesuffix("_scale_inv").removesuffix("_scale"))
        if scheme is not None and name.endswith(_ACTIVATION_SCALES):
            del weights[name]
        elif name.endswith("_scale_inv") and scaled is None:
            problems.append(weight.tensor.problem("the weight that this scale belongs to is missing"))
        elif name.endswith(("_scale_inv", ".weight_scale")) and scaled is not None:
            raise _unknown(f"{name} scales a tensor of type {scaled.dtype}")
        elif name.endswith((".weight", ".qweight", ".weight_packed")) and weight.tensor.dtype[0] in "IU":
            raise _unknown(f"{name} is {weight.tensor.dtype}")
    if problems:
        raise Damaged(*problems)
    return weights


def _check_scale(tensor: Tensor, scale: Tensor, block: tuple[int, int]) -> list[Problem]:
    if scale.dtype not in _SCALE_DTYPES:
        raise _unknown(f"{scale.name} is {scale.dtype}")
    grid = (*tensor.shape[:-2], *(-(-size // side) for size, side in zip(tensor.shape[-2:], block, strict=False)))
    if len(tensor.shape) > 1 and scale.shape == grid:
        return []
    # A scale for each tensor, row or expert may be stored without its sides of length one.
    if block[1] == _WHOLE and len(tensor.shape) > 1 and scale.elements in (1, math.prod(grid)):
        return []
    if scale.elements == math.prod(grid) == 1:
        return []
    return [scale.problem(f"its shape is {list(scale.shape)}, but a weight of {list(tensor.shape)} needs {list(grid)}")]
