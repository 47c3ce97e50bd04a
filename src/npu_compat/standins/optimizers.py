"""The fused optimizers that apex and transformer_engine share. Only their constructors differ.

Adam computes in float32 whatever the parameters' dtype, and keeps its step count in the group. Megatron's distributed
optimizer depends on that place to resume.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from npu_compat.kernels.precision import cast
from npu_compat.standins.absent import refuse_unless_default
from npu_compat.standins.multi_tensor import local

_LOW_BITS = 16  # What float32 has beyond bfloat16.


class AdamStep(NamedTuple):
    """The fields are in the order of the arguments of NVIDIA's `multi_tensor_adam`."""

    lr: float
    beta1: float
    beta2: float
    eps: float
    step: int
    adam_w_mode: int
    bias_correction: int
    weight_decay: float

    def apply(self, rows: Sequence[Sequence[Tensor]]) -> None:
        """Each row holds a gradient, then the weight and the two moments, which are updated in place."""
        rows = [row for row in rows if row[0].numel()]
        is_wide = [all(tensor.dtype == torch.float32 for tensor in row) for row in rows]
        self._in_float32([row for row, wide in zip(rows, is_wide, strict=True) if wide])
        # The narrower tensors are widened one row at a time, so that the copies take little memory.
        for row in (row for row, wide in zip(rows, is_wide, strict=True) if not wide):
            widened = [cast(tensor, torch.promote_types(tensor.dtype, torch.float32)) for tensor in row]
            self._in_float32([widened])
            for tensor, result in zip(row[1:], widened[1:], strict=True):
                if tensor is not result:
                    tensor.copy_(result)

    def _in_float32(self, rows: Sequence[Sequence[Tensor]]) -> None:
        is_adam_w = self.bias_correction and (self.adam_w_mode or not self.weight_decay)
        fused: dict[torch.device, list[Sequence[Tensor]]] = {}
        for row in rows:
            if is_adam_w and all(each.dtype == torch.float32 and each.is_contiguous() for each in row):
                fused.setdefault(row[0].device, []).append(row)
            else:
                self._plain(*row)
        for device, group in fused.items():
            grads, weights, means, squares = map(list, zip(*group, strict=True))
            steps = [torch.full((), self.step, dtype=torch.float32, device=device)] * len(group)
            options = {name: getattr(self, name) for name in ("lr", "beta1", "beta2", "weight_decay", "eps")}
            torch.ops.aten._fused_adamw_(
                weights, grads, means, squares, [], steps, **options, amsgrad=False, maximize=False
            )

    def _plain(self, grad: Tensor, weight: Tensor, mean: Tensor, square: Tensor) -> None:
        if self.adam_w_mode:
            weight.mul_(1 - self.lr * self.weight_decay)
        else:
            grad = grad.add(weight, alpha=self.weight_decay)
        mean.lerp_(grad, 1 - self.beta1)
        square.mul_(self.beta2).addcmul_(grad, grad, value=1 - self.beta2)
        first, second = (1 - beta**self.step if self.bias_correction else 1 for beta in (self.beta1, self.beta2))
        weight.addcdiv_(mean, square.sqrt().div_(math.sqrt(second)).add_(self.eps), value=-self.lr / first)


def multi_tensor_adam(chunk_size: int, noop_flag: Tensor, tensor_lists: Sequence[Sequence[Tensor]], *args: Any) -> None:
    """The lists are the gradients, the weights and the two moments."""
    if len(tensor_lists) != 4:
        raise NotImplementedError(f"npu_compat's multi_tensor_adam takes four lists, not {len(tensor_lists)}")
    with torch.no_grad():
        AdamStep(*args).apply(list(zip(*tensor_lists, strict=True)))


class Adam(torch.optim.Optimizer):
    # transformer_engine's constructor may change these.
    master_weights = use_decoupled_grad = store_param_remainders = _has_state_without_gradient = False
    exp_avg_dtype = exp_avg_sq_dtype = master_weight_dtype = torch.float32

    def __init__(
        self, params: Any, adam_w_mode: bool, set_grad_none: bool, amsgrad: bool, capturable: bool, **defaults: Any
    ) -> None:
        if amsgrad:
            raise RuntimeError("FusedAdam does not support the AMSGrad variant.")
        refuse_unless_default("FusedAdam", "--optimizer-cuda-graph", capturable=capturable)
        super().__init__(params, defaults)
        self.adam_w_mode, self.set_grad_none, self.capturable = int(adam_w_mode), set_grad_none, False

    def __getstate__(self) -> dict[str, Any]:
        """torch would leave the options out of a copy or a pickle."""
        options = {name: value for name, value in vars(self).items() if isinstance(value, int | torch.dtype)}
        return {**options, **super().__getstate__()}

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        set_to_none = self.set_grad_none if set_to_none is None else set_to_none
        if not self.use_decoupled_grad:
            super().zero_grad(set_to_none)
            return
        for group in self.param_groups:
            for param in group["params"]:
                if set_to_none:
                    param.decoupled_grad = None
                elif getattr(param, "decoupled_grad", None) is not None:
                    param.decoupled_grad.zero_()

    def _keeps_remainders(self, param: Tensor) -> bool:
        return self.store_param_remainders and param.dtype == torch.bfloat16

    def _dtypes(self, param: Tensor) -> dict[str, torch.dtype]:
        dtypes = {"exp_avg": self.exp_avg_dtype, "exp_avg_sq": self.exp_avg_sq_dtype}
        if self.master_weights:
            dtypes["master_param"] = torch.int16 if self._keeps_remainders(param) else self.master_weight_dtype
        return dtypes

    def initialize_state(self, param: Tensor, store_param_remainders: bool | None = None) -> None:
        state = self.state[param]
        state.update({name: torch.zeros_like(param.data, dtype=dtype) for name, dtype in self._dtypes(param).items()})
        if self.master_weights and not self._keeps_remainders(param):
            state["master_param"].copy_(param.data)

    def get_unscaled_state(self, param: Tensor, state_name: str) -> Tensor:
        value = self.state[param][state_name]
        return value.float() if value.is_floating_point() else value

    def set_scaled_state(self, param: Tensor, state_name: str, unscaled_state: Tensor) -> None:
        dtype, state = self._dtypes(param)[state_name], self.state[param]
        if dtype.is_floating_point != unscaled_state.is_floating_point():
            raise ValueError(
                f"the saved {state_name} is {unscaled_state.dtype}, but this optimizer keeps {dtype}: "
                "store_param_remainders must be what it was when the state was saved"
            )
        if state_name not in state:
            state[state_name] = torch.empty_like(param.data, dtype=dtype)
        state[state_name].copy_(unscaled_state)

    def state_dict(self) -> dict[str, Any]:
        """The moments are saved as float32, however they are kept."""
        saved = super().state_dict()
        saved["state"] = {
            key: {name: value.float() if _is_16_bit_float(value) else value for name, value in state.items()}
            for key, state in saved["state"].items()
        }
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """torch would round the state to each parameter's dtype. The state of torch's own Adam loads too."""
        super().load_state_dict(state_dict)
        for group, saved_group in zip(self.param_groups, state_dict["param_groups"], strict=True):
            if saved_group.get("amsgrad") or saved_group.get("maximize"):
                raise ValueError("FusedAdam cannot go on from a state that was saved with amsgrad or maximize")
            group.setdefault("bias_correction", self.defaults["bias_correction"])
            for param, key in zip(group["params"], saved_group["params"], strict=True):
                # An empty state must stay empty, since Megatron makes room for a checkpoint's state only then.
                if saved := state_dict["state"].get(key):
                    self._restore(param, saved)
                    if "step" in saved and "step" not in saved_group:
                        group["step"] = max(group.get("step", 0), int(saved["step"]))

    def _restore(self, param: Tensor, saved: dict[str, Any]) -> None:
        self.state[param] = {}
        self.initialize_state(param)
        for name in self._dtypes(param):
            if saved.get(name) is not None:
                self.set_scaled_state(param, name, saved[name])

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                if group["params"]:
                    self._step_group(group)
        return loss

    def _step_group(self, group: dict[str, Any]) -> None:
        group["step"] = group.get("step", 0) + 1
        beta1, beta2 = group["betas"]
        settings = (group["eps"], int(group["step"]), self.adam_w_mode, group["bias_correction"], group["weight_decay"])
        step, rows = AdamStep(float(group["lr"]), beta1, beta2, *settings), []
        for param in group["params"]:
            grad = getattr(param, "decoupled_grad", None) if self.use_decoupled_grad else param.grad
            if (grad is not None or self._has_state_without_gradient) and not self.state[param]:
                self.initialize_state(param)
            if grad is None:
                continue
            if grad.is_sparse:
                raise RuntimeError("FusedAdam does not support sparse gradients, please consider SparseAdam instead")
            state = self.state[param]
            grad, weight, mean, square = map(local, (grad, param, state["exp_avg"], state["exp_avg_sq"]))
            if not self.master_weights or weight.dtype == torch.float32:
                rows.append((grad, weight, mean, square))
            elif self._keeps_remainders(param):
                master = _joined(weight, local(state["master_param"]))
                step.apply([(grad, master, mean, square)])
                _split(master, weight, local(state["master_param"]))
            else:
                step.apply([(grad, local(state["master_param"]), mean, square)])
                weight.copy_(local(state["master_param"]))
        step.apply(rows)


def _is_16_bit_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)


def _joined(weight: Tensor, remainder: Tensor) -> Tensor:
    """A float32 weight is kept as the nearest bfloat16, and the signed difference between the bits of the two."""
    return (weight.float().view(torch.int32) + remainder.int()).view(torch.float32)


def _split(master: Tensor, weight: Tensor, remainder: Tensor) -> None:
    bits = master.view(torch.int32)
    nearest = (bits + (1 << (_LOW_BITS - 1))) & -(1 << _LOW_BITS)
    remainder.copy_(bits - nearest)
    weight.copy_(nearest.view(torch.float32))


class FusedSGD(torch.optim.SGD):
    set_grad_none = True

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
        set_grad_none: bool | None = None,
    ) -> None:
        refuse_unless_default("FusedSGD", wd_after_momentum=wd_after_momentum)
        super().__init__(params, lr, momentum, dampening, weight_decay, nesterov)
        if set_grad_none is not None:
            self.set_grad_none = set_grad_none

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)
