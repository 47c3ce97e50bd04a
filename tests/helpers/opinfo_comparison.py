"""Compares an OpInfo operator on a card with the CPU: its results, its gradients, and its in-place and out= forms."""

import re

import torch
from torch.utils._pytree import tree_map_only

from opinfo_samples import placed, samples, tensors

# Of the error, as a share of the largest expected value.
_TOLERANCES = {
    torch.float16: 1e-2, torch.bfloat16: 5e-2, torch.float32: 1e-4, torch.complex64: 1e-4, torch.float64: 1e-9,
    torch.complex128: 1e-9, torch.complex32: 1e-2,
}  # fmt: skip
# Their values are random or unset, so only the dtypes and shapes are compared.
_ANY_VALUES = re.compile(
    r"empty|rand|normal$|normal\.|bernoulli|multinomial|uniform|cauchy|exponential$|geometric|dropout|rrelu|"
    r"fractional_max_pool|_lowrank|resize"
)


def differentiate(inputs, results):
    """The gradients of the inputs, for the same weights on every device."""
    inputs, results = ([t for t in tensors(tree) if t.requires_grad] for tree in (inputs, results))
    if not inputs or not results:
        return []
    weights = [torch.linspace(0.5, 1.5, t.numel()).view(t.shape).to(t.dtype).to(t.device) for t in results]
    gradients = torch.autograd.grad(results, inputs, weights, allow_unused=True)
    return [torch.zeros(t.shape, dtype=t.dtype) if g is None else g for t, g in zip(inputs, gradients, strict=True)]


def _placed(op, call, device, requires_grad=False):
    args, kwargs = placed(call, device, requires_grad)
    if op.name == "tensor_split":  # CUDA too wants the positions on the CPU.
        args = (args[0], *call[0][1:])
    return args, kwargs


def _forward(op, call, device):
    args, kwargs = _placed(op, call, device)
    return op.op(*args, **kwargs)


def _backward(op, call, device):
    args, kwargs = _placed(op, call, device, requires_grad=True)
    return differentiate((args, kwargs), op.op(*args, **kwargs))


def _in_place(op, call, device):
    args, kwargs = _placed(op, call, device)
    op.inplace_variant(*args, **kwargs)
    return args[0]


def _out(op, call, device):
    def unset(tensor):
        return torch.zeros(tensor.shape, dtype=tensor.dtype).to(device)

    out = tree_map_only(torch.Tensor, unset, _forward(op, call, "cpu"))
    args, kwargs = _placed(op, call, device)
    op.op(*args, **kwargs, out=tuple(out) if isinstance(out, tuple) else out)
    return out


def forms(op, dtype):
    """The ways to call the operator in this dtype on CUDA, by name. Each takes (op, call, device)."""
    has_gradient = op.supports_autograd and dtype in op.backward_dtypesIfCUDA
    has_gradient = has_gradient and (dtype.is_floating_point or dtype.is_complex)
    offered = {"backward": has_gradient and _backward, "in place": op.inplace_variant and _in_place}
    offered = {"forward": _forward, **offered, "out=": op.supports_out and _out}
    return {name: form for name, form in offered.items() if form}


def trials(op, dtype, most):
    """Each form with each sample that the CPU can compute: its name, a function of the device, and the CPU's answer."""
    for call in samples(op, dtype, most):
        for name, form in forms(op, dtype).items():

            def run(device, form=form, call=call):
                return form(op, call, device)

            try:
                expected = run("cpu")
            except Exception:  # Such as an in-place form whose result has another shape.
                continue
            yield name, run, expected


def difference_in_form(actual, expected):
    described = [[f"{t.dtype}{list(t.shape)}" for t in tensors(each)] for each in (actual, expected)]
    return None if described[0] == described[1] else f"gives {described[0]}, not {described[1]}"


def _difference_in_value(actual, expected, dtype):
    if isinstance(expected, bool | int | float | complex):
        actual, expected = torch.tensor(actual), torch.tensor(expected)
    for ours, theirs in zip(tensors(actual), tensors(expected), strict=True):
        ours, theirs = ours.detach().cpu().to_dense(), theirs.detach().to_dense()
        if theirs.dtype in _TOLERANCES and theirs.numel():
            tolerance = max(_TOLERANCES[theirs.dtype], _TOLERANCES.get(dtype, 0))
            ours, theirs = ours.cdouble(), theirs.cdouble()
            largest = float(theirs.abs().nan_to_num(0, 0).max())
            if not torch.allclose(ours, theirs, rtol=0, atol=tolerance * max(largest, 0.1), equal_nan=True):
                return f"differs by {float((ours - theirs).abs().max()):.3g}, in values up to {largest:.3g}"
        elif not torch.equal(ours, theirs):
            return "has other values"
    return None


def first_fault(op, dtype, most):
    """Why the pair fails, "" if it passes, or None if the CPU computes none of its samples."""
    verdict = None
    for name, run, expected in trials(op, dtype, most):
        try:
            actual = run("cuda")
            fault = difference_in_form(actual, expected)
            if not fault and not _ANY_VALUES.search(op.name):
                fault = _difference_in_value(actual, expected, dtype)
        except Exception as error:
            fault = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
        if fault:
            return f"{name}: {fault}"
        verdict = ""
    return verdict
