"""fla's short convolution. Its tensors are [batch, tokens, channels], and its state is as long as the filter."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from npu_compat.kernels.recurrent import checks, convolution
from npu_compat.kernels.recurrent.packing import samples_of_bounds

from ..ops._delta_rule import refuse_what_is_not_supplied


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    activation: str | None = None,
    backend: str | None = "triton",
    cu_seqlens: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    refuse_what_is_not_supplied(options)
    checks.count_states(x, None, cu_seqlens)
    bounds = None if cu_seqlens is None else cu_seqlens.to(x.device)
    samples = options.get("seq_idx") if bounds is None and backend != "triton" else None  # Triton's kernel ignores it.
    if bounds is not None and initial_state is None and not output_final_state:
        samples, bounds = samples_of_bounds(bounds, x.shape[1])[None], None  # This form needs no padding.
    out, final = convolution.convolve(
        x,
        weight,
        bias,
        activation=convolution.activation_named(activation),
        initial=initial_state,
        samples=samples,
        bounds=bounds,
        state_length=weight.shape[-1] if output_final_state else None,
    )
    out = out if residual is None else (out + residual).to(x.dtype)
    return out.contiguous(), None if final is None else final.contiguous()


def causal_conv1d_update(
    x: Tensor,
    cache: Tensor,
    residual: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> tuple[Tensor, Tensor]:
    """One token for each state in `cache`, which is updated in place."""
    if weight is None:
        raise ValueError("causal_conv1d_update needs a weight")
    tokens = x.reshape(-1, 1, len(weight))
    out = convolution.update(tokens, cache, weight, bias, convolution.activation_named(activation)).reshape(x.shape)
    return out if residual is None else (out + residual).to(x.dtype), cache


class ShortConvolution(nn.Conv1d):
    def __init__(
        self,
        hidden_size: int,
        kernel_size: int,
        bias: bool = False,
        activation: str | None = "silu",
        backend: str | None = "triton",
        device: Any = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        convolution.activation_named(activation)
        shape: dict[str, Any] = {"groups": hidden_size, "padding": kernel_size - 1}
        super().__init__(hidden_size, hidden_size, kernel_size, bias=bias, device=device, dtype=dtype, **shape)
        self.hidden_size, self.activation, self.backend = hidden_size, activation, backend

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        residual: Tensor | None = None,
        mask: Tensor | None = None,
        cache: Tensor | None = None,
        output_final_state: bool = False,
        cu_seqlens: Tensor | None = None,
        **options: Any,
    ) -> tuple[Tensor, Tensor | None]:
        if mask is not None:
            if cu_seqlens is not None:
                raise ValueError("mask and cu_seqlens cannot be given together")
            x = (x * mask[..., None]).to(x.dtype)
        count = len(x) if cu_seqlens is None else len(cu_seqlens) - 1
        if cache is not None and x.shape[:2].numel() == count:
            return self.step(x, residual, cache, output_final_state, cu_seqlens)
        weight = self.weight.squeeze(1)
        return causal_conv1d(
            x,
            weight,
            self.bias,
            residual,
            cache,
            output_final_state,
            self.activation,
            self.backend,
            cu_seqlens,
            **options,
        )

    def step(
        self,
        x: Tensor,
        residual: Tensor | None,
        cache: Tensor | None,
        output_final_state: bool = False,
        cu_seqlens: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        if cache is None:
            cache = x.new_zeros(x.shape[:2].numel(), self.hidden_size, self.kernel_size[0])
        out, cache = causal_conv1d_update(x, cache, residual, self.weight.squeeze(1), self.bias, self.activation)
        return out, cache if output_final_state else None

    @property
    def state_size(self) -> int:
        return self.hidden_size * self.kernel_size[0]
