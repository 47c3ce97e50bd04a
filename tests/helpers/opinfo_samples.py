"""torch's own OpInfo samples: the operators, and calls of each that can go to a card."""

import itertools
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

DTYPES = (
    *(torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.int32, torch.bool, torch.uint8, torch.int8),
    *(torch.int16, torch.float64, torch.complex64, torch.complex128),
)
# Sparse layouts and CUDA source code, which the layer does not offer.
_LEFT_OUT = ("sparse", "to_sparse", "jiterator")
_MOST_ELEMENTS = 20_000


def database():
    # As it is imported, the module compiles CUDA source and freezes torch.backends' flags for all later tests.
    with (
        mock.patch.multiple(
            torch.cuda.jiterator, _create_jit_fn=mock.DEFAULT, _create_multi_output_jit_fn=mock.DEFAULT
        ),
        mock.patch.object(torch.backends, "disable_global_flags"),
    ):
        from torch.testing._internal import common_methods_invocations

    return common_methods_invocations


def operators():
    return [op for op in database().op_db if not op.name.startswith(_LEFT_OUT)]


def name_of(op):
    return f"{op.name}.{op.variant_test_name}".rstrip(".")


def short(dtype):
    return str(dtype).removeprefix("torch.")


def pairs(ops):
    """Each operator with each dtype that both CUDA and the CPU, which is the reference, take."""
    return [(op, dtype) for op in ops for dtype in DTYPES if dtype in op.dtypesIfCUDA and dtype in op.dtypes]


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def samples(op, dtype, most, among=24):
    """Up to `most` calls as (args, kwargs) on the CPU, spread over the first `among` that the operator has."""
    torch.manual_seed(0)
    given = itertools.islice(op.sample_inputs_func(op, "cpu", dtype, False), among)
    calls = [((sample.input, *sample.args), dict(sample.kwargs)) for sample in given]
    calls = [c for c in calls if all(t.layout == torch.strided and t.numel() < _MOST_ELEMENTS for t in tensors(c))]
    calls = [call for call in calls if not call[1].get("dropout_p")]  # Each device drops other elements.
    # Empty tensors and scalars often return before any kernel, so they come last.
    plain = [call for call in calls if all(t.numel() and t.dim() for t in tensors(call[0][0]))]
    rest = [call for call in calls if not any(call is other for other in plain)]
    return (plain[:: max(1, len(plain) // most)] + rest)[:most]


def placed(call, device, requires_grad=False):
    """A copy of the call on `device`."""

    def place(tensor):
        copy = tensor.detach().to(device) if device != "cpu" else tensor.detach().clone()
        return copy.requires_grad_() if requires_grad and (copy.is_floating_point() or copy.is_complex()) else copy

    args, kwargs = tree_map_only(torch.Tensor, place, call)
    return args, {**kwargs, **({"device": device} if "device" in kwargs else {})}
