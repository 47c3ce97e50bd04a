"""The state dict of an FP8 checkpoint, whose tensors are read and dequantised when they are first needed."""

from __future__ import annotations

import copy
from pathlib import Path
from typing import Any

import torch
from transformers.integrations import is_deepspeed_zero3_enabled

from npu_compat.checkpoint import floats, fp8, shard
from npu_compat.checkpoint.errors import Refused
from npu_compat.core import routes

_LAYOUT = ("dim", "ndim", "size", "stride", "numel", "element_size", "is_floating_point")
_CODES = {name: code for code, name in floats.NAMES.items()}


class LazyTensor:
    """A weight that is read on demand. transformers 4.57 uses it as a tensor, and 5.x as a safetensors slice."""

    def __init__(self, weight: fp8.Weight, dequantised: torch.dtype, device: Any = "cpu") -> None:
        self._weight, self._device = weight, device
        self.shape = torch.Size(weight.tensor.shape)
        self.dtype = dequantised if weight.scale else getattr(torch, floats.NAMES[weight.tensor.dtype])

    def read(self) -> torch.Tensor:
        if not self.shape.numel():
            return torch.empty(self.shape, dtype=self.dtype, device="cpu")
        if self._weight.scale is None:
            return torch.from_numpy(self._weight.tensor.read()).view(self.dtype).reshape(self.shape)
        result = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        matrix = result.view(-1, *self.shape[-1:])
        for rows, values in self._weight.rows():
            matrix[rows] = torch.from_numpy(values)
        return result

    def __getitem__(self, index: Any) -> torch.Tensor:
        part = self.read()[index]
        return part.to(self._device, copy=part.shape != self.shape)  # A view would keep the whole weight alive.

    def to(self, device: Any) -> LazyTensor:
        """The result stays lazy, so that under tensor parallelism only this rank's slice reaches the card."""
        return LazyTensor(self._weight, self.dtype, device)

    def __getattr__(self, name: str) -> Any:
        if name not in _LAYOUT:
            raise AttributeError(f"npu_compat's stand-in for an FP8 checkpoint's tensor has no {name!r}")
        return getattr(torch.empty(self.shape, dtype=self.dtype, device="meta"), name)

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def get_dtype(self) -> str:
        return _CODES[str(self.dtype).removeprefix("torch.")]


def _scheme_of(settings: Any) -> fp8.Scheme | None:
    try:
        return fp8.read_scheme({"quantization_config": settings if isinstance(settings, dict) else settings.to_dict()})
    except Refused:
        return None


def _is_same_method(*configs: Any) -> bool:
    first, second = (each.get("quant_method") if isinstance(each, dict) else each.quant_method for each in configs)
    return bool(first == second)


def describe_as_bf16(settings: Any, arguments: dict[str, Any]) -> fp8.Scheme | None:
    """If the checkpoint is FP8, edits get_hf_quantizer's arguments to describe a bf16 one, and returns its scheme."""
    scheme, requested = _scheme_of(settings), arguments["quantization_config"]
    has_fp4_experts = getattr(arguments["config"], "expert_dtype", None) == "fp4"
    if scheme is None or has_fp4_experts or not (requested is None or _is_same_method(requested, settings)):
        return None
    config = arguments["config"] = copy.deepcopy(arguments["config"])
    fp8.forget_quantisation(config)
    arguments["quantization_config"] = None
    config.dtype = torch.bfloat16  # dtype="auto" reads this. A dtype that the caller named still wins.
    if "dtype" in arguments and arguments["dtype"] in (None, "auto"):
        arguments["dtype"] = torch.bfloat16
    return scheme


def supply_state_dict(arguments: dict[str, Any], scheme: fp8.Scheme, name: str) -> None:
    """Replaces the files among _load_pretrained_model's arguments by a state dict."""
    model, files, given = arguments["model"], arguments["checkpoint_files"], arguments["state_dict"]
    if given is not None and not any("float8" in str(tensor.dtype) for tensor in given.values()):
        return
    if given is not None or not all(str(file).endswith(".safetensors") for file in files):
        raise ValueError("npu_compat dequantises FP8 weights from safetensors files only, and these are not in any")
    tensors = {tensor.name: tensor for file in map(Path, files) for tensor in shard.read_tensors(file, file.name)}
    weights = fp8.pair_with_scales(tensors, scheme)
    dtype = model.config.dtype if isinstance(model.config.dtype, torch.dtype) else torch.float32
    state: dict[str, Any] = {key: LazyTensor(weight, dtype) for key, weight in weights.items()}
    if any(weight.scale for weight in weights.values()):
        _announce(model, name, dtype, sum(tensor.size for tensor in tensors.values()))
    if is_deepspeed_zero3_enabled():  # ZeRO-3's loader needs real tensors, and reads weights on rank 0 only.
        is_first = not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0
        state = {
            key: lazy.read() if is_first or not weights[key].scale else torch.empty(lazy.shape, device="meta")
            for key, lazy in state.items()
        }
    # The files are withheld, since disk offloading would read the raw FP8 from them.
    arguments.update(state_dict=state, checkpoint_files=None)
    if "sharded_metadata" in arguments:  # Compat: transformers < 5. The file name "" marks a given state dict.
        arguments.update(sharded_metadata=None, checkpoint_files=[""])


def _announce(model: torch.nn.Module, name: str, dtype: torch.dtype, stored: int) -> None:
    # Tied weights are still separate parameters at this point, and must be counted once.
    tied = getattr(model, "all_tied_weights_keys", None) or ()
    needed = sum(getattr(each, "ds_numel", each.numel()) for key, each in model.named_parameters() if key not in tied)
    spelling = "bf16" if dtype == torch.bfloat16 else str(dtype).removeprefix("torch.")
    routes.fallback(
        "precision",
        f"FP8 checkpoint {name}",
        f"{name} holds FP8 weights, which the NPU does not compute with, so they are dequantised to {spelling}. "
        f"They take {_size(needed * dtype.itemsize)} of memory, against {_size(stored)} on disk. "
        "`npu-compat checkpoint convert` does this once and for all, or writes int8 at half the size.",
    )


def _size(count: float) -> str:
    unit, name = next((each for each in ((1e9, "GB"), (1e6, "MB")) if count >= each[0]), (1e3, "kB"))
    return f"{count / unit:,.1f} {name}"
