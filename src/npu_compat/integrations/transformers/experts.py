"""transformers' experts: all those of version 5, and the three of version 4.57 that have no loop of the usual form."""

from __future__ import annotations

import contextvars
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.parametrize import type_before_parametrizations

from npu_compat.core import signatures
from npu_compat.core.edits import Edits
from npu_compat.core.library_releases import predates
from npu_compat.core.origins import is_defined_in, is_unpatched
from npu_compat.core.table import Skip
from npu_compat.fusion import questions
from npu_compat.fusion.experts import lists
from npu_compat.kernels import activation, expert_routing, is_fusable
from npu_compat.kernels.checked import Fusion, record_unfused
from npu_compat.kernels.precision import autocast_dtype
from npu_compat.torch_internals import modes, module_hooks, recomputation
from npu_compat.torch_internals.module_hooks import is_hooked

_Forward = Callable[[Any, Tensor, Tensor, Tensor], Any]  # It takes the module, tokens, their experts and probs.
_PARAMETERS = ("gate_up_proj", "up_proj", "down_proj", "gate_up_proj_bias", "up_proj_bias", "down_proj_bias")
_STEPS = ("act_fn", "_apply_gate", "_apply_post_expert_norm")

_is_in_own_block = contextvars.ContextVar("_is_in_own_block", default=False)


def _checked(fused: _Forward, original: _Forward) -> _Forward:
    """`fused`, once it has agreed with `original` for the module's class. It gives None where it is not taken."""
    fusions: dict[type, Fusion] = {}

    def attempt(module: Any, x: Tensor, indices: Tensor, probs: Tensor) -> Tensor | None:
        if not is_fusable(x):
            return None
        if torch.compiler.is_compiling():
            is_off = any(each.is_off for each in fusions.values()) or any(map(is_hooked, module.children()))
            return None if is_off else fused(module, x, indices, probs)
        if modes.is_transformed():
            return None
        kind = type_before_parametrizations(module)  # PEFT's LoRA makes a new subclass for each call.
        is_watched = modes.are_functions_intercepted() or not _runs_only_library_code(module)
        if recomputation.is_or_was_watched(module, is_watched):
            record_unfused(kind.__name__, "experts", "its activation has a hook, or is not one of transformers' own")
            return None
        if kind not in fusions:
            routes = (functools.partial(_with_weights, each) for each in (fused, original))
            fusions[kind] = Fusion(kind.__name__, "experts", *routes, expert_routing.first_tokens)  # type: ignore[call-arg]
        weights = [getattr(module, name, None) for name in _PARAMETERS]
        return fusions[kind].attempt(x, indices, probs, module, *weights)

    return attempt


def _runs_only_library_code(module: Any) -> bool:
    """The first-call check runs a module's parts again, and grouping changes their calls. Neither may be noticed."""
    functions = [getattr(module, name) for name in _STEPS if hasattr(module, name)]
    for name, child in module.named_children():
        if name == "parametrizations":  # They compute the weights, once and before the rest.
            continue
        for part in child.modules():
            home = type(part).__module__
            is_known = home == "torch.nn.modules.activation" or home.startswith("transformers.")
            if not is_known or isinstance(part, torch.nn.RReLU) or is_hooked(part):  # RReLU draws random numbers.
                return False
            functions.append(part.forward)
    return all(isinstance(each, torch.nn.Module) or is_defined_in(each, "torch", "transformers") for each in functions)


def _with_weights(forward: _Forward, x: Tensor, indices: Tensor, probs: Tensor, module: Any, *weights: Any) -> Any:
    """Runs on a shallow copy with these weights: the check detaches them, and a parametrisation has computed them."""
    twin: Any = object.__new__(type_before_parametrizations(module))
    vars(twin).update(vars(module))
    vars(twin).update({name: weight for name, weight in zip(_PARAMETERS, weights, strict=True) if weight is not None})
    return forward(twin, x, indices, probs)


def _gated(module: Any, both: Tensor, own_formula: Callable[[Tensor], Tensor]) -> Tensor:
    """`act_fn` of the first half times the second, in one launch if that is SiLU."""
    is_silu = not torch.compiler.is_compiling() and questions.is_silu(module.act_fn)
    result = activation.gated(both) if is_silu else None
    return own_formula(both) if result is None else result


def register(edits: Edits) -> None:
    """Version 5: stands in front of the implementations that transformers picks by itself."""
    moe = sys.modules["transformers.integrations.moe"]
    registry = moe.ExpertsInterface._global_mapping
    attempt = _checked(functools.partial(_registered_experts, moe._default_apply_gate), registry["grouped_mm"])

    def in_front_of(original: _Forward) -> _Forward:
        @signatures.wraps(original)
        def forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
            out = attempt(self, hidden_states, top_k_index, top_k_weights)
            return original(self, hidden_states, top_k_index, top_k_weights) if out is None else out

        return forward

    for name in {"grouped_mm", "auto"} & set(registry):  # "auto" is missing from the first releases of version 5.
        edits.set_item(registry, name, in_front_of(registry[name]))


def _registered_experts(default_gate: Any, module: Any, x: Tensor, indices: Tensor, probs: Tensor) -> Tensor | None:
    first = "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj"
    weights = [getattr(module, name) for name in (first, "down_proj")]
    biases = [getattr(module, f"{name}_bias") if module.has_bias else None for name in (first, "down_proj")]
    count = module.num_experts
    if not expert_routing.takes(x, indices, probs, weights, count) or len(weights[0]) != count:
        return None
    up, down = weights if module.is_transposed else (weight.transpose(1, 2) for weight in weights)
    # As in transformers' own grouped_mm, the weights choose the dtype, whatever autocast says.
    routing = expert_routing.Routing(x.to(up.dtype), indices, count, getattr(module, "_is_expert_parallel", True))
    rows = routing.linear(routing.rows, up, biases[0])
    if first == "up_proj":
        rows = module.act_fn(rows)
    elif type(module)._apply_gate is default_gate and "_apply_gate" not in module.__dict__:
        rows = _gated(module, rows, module._apply_gate)
    else:
        rows = module._apply_gate(rows)
    rows = routing.linear(rows.to(down.dtype), down, biases[1])
    if getattr(module, "has_post_expert_norm", False):
        rows = module._apply_post_expert_norm(rows, routing.expert_of_each_row().long())
    if torch.is_grad_enabled():
        probs = probs.clone()  # transformers saves only a sorted copy, so the caller may still write to its own.
    return routing.combine(rows, probs).to(x.dtype)


def qwen3_vl(edits: Edits) -> None:
    def gate(module: Any, both: Tensor) -> Tensor:
        return _gated(module, both, lambda both: module.act_fn(both.chunk(2, -1)[0]) * both.chunk(2, -1)[1])

    _fuse_version_4(edits, "qwen3_vl_moe", "Qwen3VLMoeTextExperts", gate, ("routing_weights", "router_indices"))
    edits.wrap(_class_of_version_4("qwen3_vl_moe", "Qwen3VLMoeTextSparseMoeBlock"), "forward", _vouching)


def gpt_oss(edits: Edits) -> None:
    def gate(module: Any, both: Tensor) -> Tensor:
        gate, up = both[:, ::2].clamp(max=module.limit), both[:, 1::2].clamp(-module.limit, module.limit)
        return (up + 1) * (gate * (gate * module.alpha).sigmoid())

    _fuse_version_4(edits, "gpt_oss", "GptOssExperts", gate, ("router_indices", "routing_weights"))
    edits.wrap(_class_of_version_4("gpt_oss", "GptOssMLP"), "forward", _vouching)


def deepseek_v2(edits: Edits) -> None:
    """Its loop sorts the tokens by expert, which is not the form that `fusion.experts.loops` finds."""

    def grouped_first(own_loop: _Forward) -> _Forward:
        def moe(self: Any, hidden_states: Tensor, topk_ids: Tensor, topk_weight: Tensor) -> Any:
            operands = hidden_states, topk_ids, topk_weight
            out = None if self.ep_rank else lists.mix(type(self).__name__, self.experts, *operands, skips_idle=True)
            return own_loop(self, *operands) if out is None else out

        return moe

    edits.wrap(_class_of_version_4("deepseek_v2", "DeepseekV2MoE", "moe"), "moe", grouped_first)


def _class_of_version_4(model: str, name: str, method: str = "forward") -> Any:
    # Compat: transformers < 5.0. Every caller of this function serves that version alone.
    if not predates("transformers", (5, 0)):
        raise Skip("transformers 5 runs these experts through its registry")
    cls = getattr(sys.modules[f"transformers.models.{model}.modeling_{model}"], name)
    if not is_unpatched(cls, method, "transformers"):
        raise Skip(f"another library has replaced {name}.{method}")
    return cls


def _vouching(own_forward: Callable[..., Any]) -> Callable[..., Any]:
    """Tells a block's experts that their routing weights are zero outside the top k, if nobody can have edited them."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return own_forward(self, *args, **kwargs)
        parts = [self.experts, *([self.router] if hasattr(self, "router") else [])]
        token = _is_in_own_block.set(all(map(_is_untouched, parts)))
        try:
            return own_forward(self, *args, **kwargs)
        finally:
            _is_in_own_block.reset(token)

    return forward


def _is_untouched(module: Any) -> bool:
    """accelerate's `forward` on an instance only moves tensors, before it calls `_old_forward`."""
    if any(module_hooks.GLOBAL_HOOKS) or any(getattr(module, name) for name in module_hooks.HOOKS):
        return False
    is_dispatched = is_defined_in(getattr(module.forward, "func", None), "accelerate")
    return is_defined_in(module._old_forward if is_dispatched else module.forward, "transformers")


def _fuse_version_4(edits: Edits, model: str, name: str, gate: Callable[..., Tensor], order: tuple[str, str]) -> None:
    """These take a routing weight for every expert. Training reads those of the top k, and evaluation all of them."""
    cls = _class_of_version_4(model, name)
    own_forward = cls.forward

    def fused(module: Any, x: Tensor, indices: Tensor, probs: Tensor) -> Tensor | None:
        up, down, autocast = module.gate_up_proj, module.down_proj, autocast_dtype(x)
        if not expert_routing.takes(x, indices, probs, (up, down), len(up)) or not (autocast or x.dtype == up.dtype):
            return None
        # Only gpt-oss has expert parallelism in this version.
        routing = expert_routing.Routing(x.to(autocast or x.dtype), indices, len(up), model == "gpt_oss")
        rows = routing.linear(routing.rows, up, getattr(module, "gate_up_proj_bias", None))
        rows = routing.linear(gate(module, rows).to(rows.dtype), down, getattr(module, "down_proj_bias", None))
        return routing.combine(rows, probs).to(x.dtype)

    def original(module: Any, x: Tensor, indices: Tensor, probs: Tensor) -> Tensor:
        every = probs.new_zeros(len(x), len(module.down_proj) + 1).scatter(1, indices, probs)[:, :-1].contiguous()
        return own_forward(module, x[None], routing_weights=every, router_indices=indices)[0].to(x.dtype)

    attempt = _checked(fused, original)

    def forward(self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(order, args, strict=False), **kwargs)
        indices, every = given.get("router_indices"), given.get("routing_weights")
        is_sparse = self.training or (not torch.compiler.is_compiling() and _is_in_own_block.get())
        if is_sparse and is_fusable(hidden_states) and indices is not None and every is not None:
            probs = every.gather(1, indices.clamp(max=every.shape[1] - 1))
            out = attempt(self, hidden_states.flatten(0, -2), indices, probs)
            if out is not None:
                return out.view(len(hidden_states), -1, out.shape[-1])
        return own_forward(self, hidden_states, *args, **kwargs)

    edits.wrap(cls, "forward", lambda _: forward)
