"""Boundaries on the card are read once for all layers, and are never stale."""

import gc
import weakref

import pytest
import torch

from dense_attention import boundaries, dense, packed_mask, qkv, tensors
from npu_compat.attention import fused_attention, host_copies, uncounted_writes
from npu_compat.emulator import counters
from support import JOBS, close, torchrun

WRITES = {
    "item": lambda ends: ends.__setitem__(1, 5),
    "view": lambda ends: ends[1:2].add_(2),
    "detached": lambda ends: ends.detach()[1].fill_(5),
    "data": lambda ends: ends.data.__setitem__(1, 5),
    "data of a view": lambda ends: ends[1:].data.__setitem__(0, 5),
    "data of a detached tensor": lambda ends: ends.detach().data.__setitem__(1, 5),
    "new data": lambda ends: setattr(ends, "data", boundaries([5, 3], "npu")),
    "out": lambda ends: torch.add(boundaries([5, 3], "npu"), 0, out=ends),
    "foreach": lambda ends: torch._foreach_copy_([ends], [boundaries([5, 3], "npu")]),
}


def has_the_new_boundaries(ends):
    inputs = tensors(qkv(8), torch.float32)
    expected = dense(*(t.cpu().double() for t in inputs), packed_mask([5, 3], [5, 3]))
    close(fused_attention(*inputs, cu_seqlens=ends), expected)


def reads(call):
    counters().reset()
    for _ in range(16):
        call()
    return counters().calls["host_sync"]


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("inference", [False, True])
def test_boundaries_are_never_stale(write, inference):
    with torch.inference_mode(inference):
        ends = boundaries([3, 5], "npu")
        host_copies.integers("ends", ends)
        WRITES[write](ends)
        has_the_new_boundaries(ends)


ALIASES = {
    "data": lambda ends: ends.data,
    "data of a parameter": lambda ends: torch.nn.Parameter(ends, requires_grad=False).data,
    "set_": lambda ends: ends.new_empty(0).set_(ends),
}


@pytest.mark.parametrize("alias_of", ALIASES)
@pytest.mark.parametrize("outlives", [False, True])
def test_an_alias_from_before_the_first_read_is_not_missed(alias_of, outlives):
    ends = boundaries([3, 5], "npu")
    alias = ALIASES[alias_of](ends)
    host_copies.integers("ends", ends)
    alias[1] = 5
    if not outlives:
        del alias
    has_the_new_boundaries(ends)


def test_memory_that_numpy_shares():
    ends = boundaries([3, 5], "cpu")
    host_copies.integers("ends", ends)
    ends.numpy()[1] = 5
    has_the_new_boundaries(ends)


@pytest.mark.ranks
def test_boundaries_that_a_collective_refills():
    torchrun(JOBS / "refilled_boundaries.py")


def test_a_buffer_is_read_again_until_its_collective_is_done():
    """The emulator's collectives block, so this one is announced by hand."""
    ends, done = boundaries([3, 5], "npu"), []
    host_copies.integers("ends", ends)
    uncounted_writes._after_a_write([ends], lambda: bool(done))
    assert reads(lambda: host_copies.integers("ends", ends)) == 16
    done.append(True)
    assert reads(lambda: host_copies.integers("ends", ends)) == 1


def test_views_of_one_buffer_are_each_read_once_even_after_data():
    both = torch.stack([boundaries([3, 5], "npu")] * 2)
    both.data.add_(0)
    of_queries, of_keys = both
    assert reads(lambda: [host_copies.integers("ends", ends) for ends in (of_queries, of_keys, both[0])]) == 2


def test_an_inference_tensor_is_read_once_in_a_named_pass():
    first, second = torch.nn.Module(), torch.nn.Module()
    with torch.inference_mode():
        ends = boundaries([3, 5], "npu")
        assert reads(lambda: host_copies.read([ends], first)) == 1
        ends[1] = 5
        assert host_copies.read([ends], second)[0].values.tolist() == [0, 5, 8]


def test_what_was_worked_out_is_freed_with_the_tensor():
    ends = boundaries([3, 5], "npu")
    answer = weakref.ref(host_copies.once(ends, torch.clone))
    assert answer() is not None
    del ends
    gc.collect()
    assert answer() is None


def test_watching_data_leaves_it_as_it_was():
    host_copies.integers("ends", boundaries([3, 5], "npu"))
    assert vars(torch.Tensor)["data"] is not torch._C.TensorBase.data
    assert vars(torch.nn.Parameter)["data"] is torch._C.TensorBase.data  # No Python runs for a parameter.
    seen = []

    class Watcher(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append(func)
            return super().__torch_function__(func, types, args, kwargs)

    assert torch.ones(2).as_subclass(Watcher).data.tolist() == [1, 1]
    assert torch._C.TensorBase.data.__get__ in seen
    assert torch.ones(2, dtype=torch.long).to_sparse().data.is_sparse
    assert torch.ones(2, dtype=torch.long, device="meta").data.is_meta
