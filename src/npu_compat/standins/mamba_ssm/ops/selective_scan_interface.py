"""Mamba-1's scan, and its whole layer as one function. Their tensors are [batch, channels, tokens]."""

from __future__ import annotations

from torch import Tensor
from torch.nn import functional

from npu_compat.kernels.recurrent import convolution, state_space
from npu_compat.kernels.recurrent.norms import gated_norm


def selective_scan_fn(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    dt, gate = state_space.time_steps(delta.mT, delta_bias, delta_softplus), None if z is None else z.mT
    out, final = state_space.selective_scan(u.mT, dt, A, _tokens_first(B), _tokens_first(C), D=D, gate=gate)
    out = out.mT.contiguous()
    return (out, final) if return_last_state else out


def _tokens_first(matrix: Tensor) -> Tensor:
    """B or C is constant, or [batch, state size, tokens], or [batch, groups, state size, tokens]."""
    if matrix.dim() == 2:
        return matrix
    return (matrix[:, None] if matrix.dim() == 3 else matrix).permute(0, 3, 1, 2)


def mamba_inner_fn(
    xz: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    x_proj_weight: Tensor,
    delta_proj_weight: Tensor,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    A: Tensor,
    B: Tensor | None = None,
    C: Tensor | None = None,
    D: Tensor | None = None,
    delta_bias: Tensor | None = None,
    B_proj_bias: Tensor | None = None,
    C_proj_bias: Tensor | None = None,
    delta_softplus: bool = True,
    checkpoint_lvl: int = 1,
    b_rms_weight: Tensor | None = None,
    c_rms_weight: Tensor | None = None,
    dt_rms_weight: Tensor | None = None,
    b_c_dt_rms_eps: float = 1e-6,
) -> Tensor:
    """Everything after the input projection. B and C are projected from the input unless they are given."""

    def normed(x: Tensor, weight: Tensor | None) -> Tensor:
        return x if weight is None else gated_norm(x, None, weight, eps=b_c_dt_rms_eps)

    def matrix(given: Tensor | None, projected: Tensor, bias: Tensor | None, weight: Tensor | None) -> Tensor:
        if given is not None:
            return _tokens_first(given)
        return normed(projected if bias is None else projected + bias, weight)[:, :, None]

    x, gate = xz.mT.chunk(2, -1)
    x, _ = convolution.convolve(x, conv1d_weight.squeeze(1), conv1d_bias, activation=functional.silu)
    projected, rank, size = functional.linear(x, x_proj_weight), delta_proj_weight.shape[1], A.shape[-1]
    dt = normed(functional.linear(projected[..., :rank], delta_proj_weight), dt_rms_weight)
    B = matrix(B, projected[..., rank : rank + size], B_proj_bias, b_rms_weight)
    C = matrix(C, projected[..., -size:], C_proj_bias, c_rms_weight)
    out, _ = state_space.selective_scan(
        x, state_space.time_steps(dt, delta_bias, delta_softplus), A, B, C, D=D, gate=gate
    )
    return functional.linear(out, out_proj_weight, None if out_proj_bias is None else out_proj_bias.to(out.dtype))
