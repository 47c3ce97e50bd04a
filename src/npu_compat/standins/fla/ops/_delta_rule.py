"""What the four delta-rule functions share. The chunked and the recurrent form are one kernel here."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from npu_compat.kernels.precision import upcast
from npu_compat.kernels.recurrent import checks
from npu_compat.kernels.recurrent.delta_rule import gated_delta_rule
from npu_compat.kernels.recurrent.packing import samples_of_bounds

# The real functions ignore keywords that they do not know. These are the ones that would change the result.
_NOT_SUPPLIED = {
    "cp_context": "context parallelism",
    "gv": "a decay for each value channel",
    "head_first": "tensors with the heads first",
    "return_intermediate_states": "the state after each chunk",
}


def refuse_what_is_not_supplied(options: dict[str, Any]) -> None:
    for name, what in _NOT_SUPPLIED.items():
        if options.get(name) is not None and options[name] is not False:
            raise NotImplementedError(f"npu_compat's stand-in for fla does not supply {what} ({name})")


def log_decay_of(g: Tensor, A_log: Tensor | None, dt_bias: Tensor | None, lower_bound: float | None) -> Tensor:
    """The gate's formula, for g of [..., heads, channels]."""
    heads = g.shape[-2]
    g = upcast(g) if dt_bias is None else upcast(g) + dt_bias.reshape(heads, -1)
    rate = None if A_log is None else upcast(A_log).reshape(heads, 1).exp()
    if lower_bound is not None:
        return lower_bound * torch.sigmoid(g if rate is None else rate * g)
    if rate is None:
        raise ValueError("the gate needs A_log, unless it has a lower_bound")
    return -rate * functional.softplus(g)


def run(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor | None,
    scale: float | None,
    initial_state: Tensor | None,
    output_final_state: bool,
    use_qk_l2norm_in_kernel: bool,
    *,
    gk: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    transpose_state_layout: bool = False,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    refuse_what_is_not_supplied(options)
    if allow_neg_eigval and not use_beta_sigmoid_in_kernel:
        raise ValueError("allow_neg_eigval needs use_beta_sigmoid_in_kernel")
    g = v.new_zeros(v.shape[:3]) if g is None else g
    if use_gate_in_kernel:
        g = log_decay_of(g if g.dim() == 4 else g[..., None], A_log, dt_bias, lower_bound).view(g.shape)
    if gk is not None:
        g = upcast(gk) + g[..., None]
    beta = v.new_ones(v.shape[:3]) if beta is None else beta
    if use_beta_sigmoid_in_kernel:
        beta = torch.sigmoid(upcast(beta)) * (2 if allow_neg_eigval else 1)

    is_transposed = state_v_first or transpose_state_layout
    initial = initial_state.mT if is_transposed and initial_state is not None else initial_state
    checks.count_states(q, None, cu_seqlens)
    samples, bounds = None, None if cu_seqlens is None else cu_seqlens.to(q.device)
    if bounds is not None and initial is None and not output_final_state:
        samples, bounds = samples_of_bounds(bounds, q.shape[1])[None], None  # This form needs no padding.
    out, final = gated_delta_rule(
        q,
        k,
        v,
        g,
        beta,
        scale=scale,
        normalize=use_qk_l2norm_in_kernel,
        initial=initial,
        samples=samples,
        bounds=bounds,
    )
    if not output_final_state:
        return out, None
    return out, final.mT.contiguous() if is_transposed else final
