"""What the layers share: their extra state, the making of their parameters, and their tensor-parallel group."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from npu_compat.kernels.precision import autocast_dtype
from npu_compat.standins.absent import refusal, refuse_unless_default
from npu_compat.standins.norms import normalised

from ..distributed import get_distributed_world_size

_DEFAULT_INIT = functools.partial(nn.init.normal_, mean=0.0, std=0.023)
_dummy_wgrads: dict[tuple[Any, ...], Tensor] = {}  # verl clears this by name, to free the card for generation.


def initialize_ub(*args: Any, **kwargs: Any) -> None:
    raise refusal("Transformer Engine's userbuffers", "--tp-comm-overlap")


class UserBufferQuantizationMode:
    """Megatron reads these on its way to `initialize_ub`."""

    NONE, FP8 = "none", "fp8"


def get_dummy_wgrad(shape: Sequence[int], dtype: torch.dtype, zero: bool = False, device: Any = None) -> Tensor:
    """A shared gradient whose values mean nothing. Megatron's hooks run only for a weight that gets one."""
    device = device or torch.device("npu", torch.cuda.current_device())
    key = *shape, dtype, device
    if (dummy := _dummy_wgrads.get(key)) is None:
        dummy = _dummy_wgrads[key] = torch.zeros(tuple(shape), dtype=dtype, device=device)
    return (dummy.zero_() if zero else dummy).detach()


class WithExtraState(nn.Module):
    """Transformer Engine saves its FP8 scales as `_extra_state`, which is an empty tensor while FP8 is off.

    Saved scales are passed over, as they have no bearing on 16-bit work. So is the lack of the key, since a model that
    was saved without Transformer Engine has none.
    """

    def get_extra_state(self) -> Tensor:
        return torch.empty(0, dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: Any) -> None:
        pass

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        # torch hands each module a copy of the state dict.
        state_dict.setdefault(f"{prefix}_extra_state", None)
        state_dict.pop(f"{prefix}fused_attention._extra_state", None)  # Transformer Engine 1.6 and 1.7 saved this.
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class _Recipe(NamedTuple):
    """How a parameter is filled, and the attributes by which Megatron knows how it is shared among ranks."""

    fill: Callable[[Tensor], Any]
    is_random: bool
    attributes: dict[str, Any]


def sharded_on(dim: int) -> dict[str, Any]:
    return {"tensor_model_parallel": True, "partition_dim": dim, "partition_stride": 1}


class TransformerEngineBaseModule(WithExtraState):
    def __init__(self) -> None:
        super().__init__()
        self.fp8 = self.fp8_calibration = self.fp8_initialized = self.primary_weights_in_fp8 = False
        self.fp8_meta: dict[str, Any] = {"fp8_checkpoint": False, "fp8_group": None}
        self.tp_group, self.tp_size, self.tp_group_initialized, self.sequence_parallel = None, 1, False, False
        self.get_rng_state_tracker: Callable[[], Any] | None = None
        self.rng_tracker_name: str | None = getattr(self, "rng_tracker_name", None)
        self.param_init_meta: dict[str, _Recipe] = {}

    def init_fp8_metadata(self, num_gemms: int = 1) -> None:
        """Megatron calls this as it loads grouped experts. Without FP8 there is nothing to set up."""

    def need_backward_dw(self) -> bool:
        return False

    def backward_dw(self) -> None:
        """Weight gradients are never delayed, so none is left to compute."""

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        self.tp_group, self.tp_group_initialized = tp_group, True

    def _set_up(self, tp_group: Any, tp_size: int, sequence_parallel: bool, get_rng_state_tracker: Any) -> None:
        self.tp_size = tp_size if tp_group is None else get_distributed_world_size(tp_group)
        if tp_group is not None or tp_size == 1:
            self.set_tensor_parallel_group(tp_group)
        self.sequence_parallel = self.tp_size > 1 and sequence_parallel
        self.get_rng_state_tracker = get_rng_state_tracker

    def _refuse_cuda_options(self, options: dict[str, Any]) -> None:
        """Takes the constructor's remaining arguments, which choose how NVIDIA's cards overlap their work."""
        self.name, self.ub_name = options.pop("name", None), options.pop("ub_name", None)
        self.save_original_input = options.pop("save_original_input", False)  # Without FP8 that input is always saved.
        flags = {"delay_wgrad_compute": "--delay-wgrad-compute", "symmetric_ar_type": "--symmetric-ar-type"}
        for name, value in options.items():
            flag = "--tp-comm-overlap" if name.startswith("ub_") else flags.get(name)
            if flag is None:
                raise TypeError(f"{type(self).__name__} got an unexpected keyword argument {name!r}")
            refuse_unless_default(type(self).__name__, flag, **{name: value})

    def _share(self, size: int, name: str) -> int:
        if size % self.tp_size:
            raise ValueError(f"{name} is {size}, which {self.tp_size} tensor-parallel ranks cannot share evenly")
        return size // self.tp_size

    def _add_weight(
        self, name: str, shape: tuple[int, int], mode: str | None, init_method: Any, like: dict[str, Any]
    ) -> None:
        self.register_parameter(name, nn.Parameter(torch.empty(shape, **like)))
        self.param_init_meta[name] = _Recipe(init_method or _DEFAULT_INIT, True, sharded_on(int(mode == "row")))

    def _add_constant(
        self, name: str, size: int, value: float, attributes: dict[str, Any], like: dict[str, Any]
    ) -> None:
        self.register_parameter(name, nn.Parameter(torch.empty(size, **like)))
        self.param_init_meta[name] = _Recipe(functools.partial(nn.init.constant_, val=value), False, attributes)

    def _add_bias(self, name: str, size: int, mode: str | None, like: dict[str, Any]) -> None:
        """Without `use_bias` the attribute is an empty tensor, as in Transformer Engine."""
        if not self.use_bias:
            setattr(self, name, torch.empty(0, **like))
            return
        attributes = {"column": sharded_on(0), "row": {"sequence_parallel": self.sequence_parallel}, None: {}}
        self._add_constant(name, size, 0.0, attributes[mode], like)

    def _add_norm(self, size: int, normalization: str, eps: float, zero_centered: bool, like: dict[str, Any]) -> None:
        if normalization not in ("LayerNorm", "RMSNorm"):
            raise ValueError(f'normalization must be "LayerNorm" or "RMSNorm", not {normalization!r}')
        self.normalization, self.eps, self.zero_centered_gamma = normalization, eps, zero_centered
        attributes = {"sequence_parallel": self.sequence_parallel}
        self._add_constant("layer_norm_weight", size, float(not zero_centered), attributes, like)
        if normalization == "LayerNorm":
            self._add_constant("layer_norm_bias", size, 0.0, attributes, like)
        else:
            self.layer_norm_bias = None

    def _normalised(self, x: Tensor) -> Tensor:
        return norm(x, self.layer_norm_weight, self.layer_norm_bias, self.eps, self.zero_centered_gamma)  # type: ignore[arg-type]

    def reset_parameters(self, defer_init: bool | None = False) -> None:
        """Fills the parameters, and moves those on the meta device to the card."""
        if defer_init:
            return
        for name, recipe in self.param_init_meta.items():
            parameter = getattr(self, name)
            if parameter.is_meta:
                parameter = nn.Parameter(torch.empty_like(parameter, device="cuda"), parameter.requires_grad)
                setattr(self, name, parameter)
            with torch.no_grad(), self._forked() if recipe.is_random else contextlib.nullcontext():
                recipe.fill(parameter)
            vars(parameter).update(recipe.attributes)

    def _forked(self) -> Any:
        if self.get_rng_state_tracker is None:
            return contextlib.nullcontext()
        return self.get_rng_state_tracker().fork(*filter(None, [self.rng_tracker_name]))

    def _compute_dtype(self, x: Tensor, weight: Tensor) -> torch.dtype:
        if self.tp_size > 1 and not self.tp_group_initialized:
            raise RuntimeError(
                f"{type(self).__name__} has tp_size={self.tp_size}, so call set_tensor_parallel_group first"
            )
        if dtype := autocast_dtype(x):
            return dtype
        if x.dtype != weight.dtype:
            raise TypeError(f"outside autocast the input must have the weights' dtype, {weight.dtype}, not {x.dtype}")
        return x.dtype


def factory_options(device: Any, dtype: torch.dtype | None) -> dict[str, Any]:
    return {"device": "cuda" if device is None else device, "dtype": dtype or torch.get_default_dtype()}


def is_meta(device: Any) -> bool:
    return str(device) == "meta"


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, zero_centered: bool) -> Tensor:
    """The RMS norm if there is no bias. A zero-centred weight gets its one in float32, where small values survive."""
    return normalised(x, weight.shape, weight.float() + 1 if zero_centered else weight, bias, eps, bias is None)
