"""A mask or boundaries are read from the card once in a forward pass, and are never stale."""

import functools
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from flash_attn import flash_attn_varlen_func
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from dense_attention import boundaries, in_one_pass, packed_mask
from npu_compat.attention import fused_attention, host_copies
from npu_compat.emulator import counters
from support import JOBS, close, torchrun

pytestmark = pytest.mark.filterwarnings("ignore::npu_compat.FallbackWarning")
OLD, NEW = [3, 5], [5, 3]


def additive(lengths):
    return packed_mask(lengths, lengths).float().log()


def sample_numbers(lengths):
    return torch.arange(2.0).repeat_interleave(torch.tensor(lengths))


def through_flash(x, ends):
    return flash_attn_varlen_func(x, x, x, ends, ends, 8, 8)


def through_sdpa(x, mask):
    return F.scaled_dot_product_attention(*[x.transpose(0, 1)[None]] * 3, mask)[0].transpose(0, 1)


def under_autocast(x, mask):
    with torch.autocast("cuda", torch.bfloat16):
        return through_sdpa(x, mask).float()


def through_flex(x, sample):
    mask = blocks_that_are_all_partial()
    mask.mask_mod = lambda b, h, i, j: sample[i] == sample[j]
    return flex_attention(*[x.transpose(0, 1)[None]] * 3, block_mask=mask)[0].transpose(0, 1)


@functools.cache
@torch.inference_mode(False)
def blocks_that_are_all_partial():
    return create_block_mask(lambda b, h, i, j: i == j, None, None, 8, 8, device="cuda")


# Each route has what describes two samples on the CPU, and attention under that tensor.
ROUTES = {
    "flash_attn": (lambda lengths: boundaries(lengths, "cpu"), through_flash),
    "sdpa": (additive, through_sdpa),
    "sdpa under autocast": (additive, under_autocast),
    "flex_attention": (sample_numbers, through_flex),
}
WRITES = {
    "in place": lambda old, new: old.copy_(new),
    "view": lambda old, new: old[1:].copy_(new[1:]) if old.dim() == 1 else old.view(-1).copy_(new.view(-1)),
    "detached": lambda old, new: old.detach().copy_(new),
    "out": lambda old, new: torch.add(new, 0, out=old),
    "data": lambda old, new: old.data.copy_(new),
    "data of a view": lambda old, new: old[:].data.copy_(new),
    "new data": lambda old, new: setattr(old, "data", new),
    "foreach": lambda old, new: torch._foreach_copy_([old], [new]),
}


class Layer(nn.Module):
    def forward(self, x, attend, given):
        return x + attend(x.sin(), given).tanh() / 4


class Model(nn.Module):
    def __init__(self, run_layer=lambda layer, *args: layer(*args)):
        super().__init__()
        self.layers, self.run_layer = nn.ModuleList(Layer() for _ in range(16)), run_layer

    def forward(self, x, attend, given):
        for layer in self.layers:
            x = self.run_layer(layer, x, attend, given)
        return x


def inputs():
    return torch.randn(8, 2, 16, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("in_a_module", [False, True])
def test_no_write_between_two_passes_is_missed(route, in_a_module):
    """A short-lived alias has a version counter of its own, and nothing watches for it."""
    (describe, attend), x = ROUTES[route], inputs().cuda()
    given = describe(OLD).cuda()
    layer = Layer() if in_a_module else Layer().forward
    for lengths in (OLD, NEW, OLD):
        given.new_empty(0).set_(given).copy_(describe(lengths))
        close(layer(x, attend, given), Layer()(inputs(), through_sdpa, additive(lengths)), 1e-2)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("kind", ["plain", "inference", "view of a parameter"])
def test_a_write_between_two_layers_is_seen(route, kind):
    describe, attend = ROUTES[route]

    def two_layers(write):
        x, given = inputs().cuda(), describe(OLD).cuda()
        given = nn.Parameter(given, requires_grad=False) if kind == "view of a parameter" else given
        attend(x, given[:])
        write(given, describe(NEW).cuda())
        return attend(x, given[:])

    for name, write in WRITES.items():
        with torch.inference_mode(kind == "inference"):
            out = in_one_pass(functools.partial(two_layers, write))
        assert torch.allclose(out.cpu(), through_sdpa(inputs(), additive(NEW)), atol=5e-2), f"stale after {name}"


@pytest.mark.parametrize("route", ROUTES)
def test_a_loop_inside_one_module_call_follows_a_parameters_data(route):
    """Some trainers are modules whose forward runs every step."""
    (describe, attend), x = ROUTES[route], inputs().cuda()
    parameter = nn.Parameter(describe(OLD).cuda(), requires_grad=False)

    def train():
        for lengths in (OLD, NEW, OLD):
            parameter.data.copy_(describe(lengths))
            close(attend(x, parameter.data), through_sdpa(inputs(), additive(lengths)), 5e-2)

    in_one_pass(train)


def test_a_mask_that_has_been_read_can_be_swapped():
    """load_state_dict does this to a buffer, under torch.__future__.set_swap_module_params_on_conversion."""
    x, mask = inputs().cuda(), additive(OLD).cuda()
    Layer()(x, through_sdpa, mask)
    torch.utils.swap_tensors(mask, additive(NEW).cuda())
    close(Layer()(x, through_sdpa, mask), Layer()(inputs(), through_sdpa, additive(NEW)), 1e-2)


def test_boundaries_with_an_older_alias_are_read_by_each_layer():
    x, ends = inputs().cuda(), boundaries(OLD, "cuda")
    alias = ends.data

    def two_layers():
        through_flash(x, ends)
        alias[1] = 5
        return through_flash(x, ends)

    close(in_one_pass(two_layers), through_sdpa(inputs(), additive(NEW)))


def test_memory_that_numpy_shares():
    x, ends = inputs().cuda(), boundaries(OLD, "cpu")

    def two_layers():
        fused_attention(x, x, x, cu_seqlens=ends)
        ends.numpy()[1] = 5
        return fused_attention(x, x, x, cu_seqlens=ends)

    close(in_one_pass(two_layers), through_sdpa(inputs(), additive(NEW)))


@pytest.mark.ranks
def test_boundaries_that_a_collective_refills():
    torchrun(JOBS / "refilled_boundaries.py")


def save_all_but_views():
    def policy(context, operator, *args, **kwargs):
        return CheckpointPolicy.PREFER_RECOMPUTE if operator.is_view else CheckpointPolicy.MUST_SAVE

    return create_selective_checkpoint_contexts(policy)


CHECKPOINTING = {
    "reentrant": {"use_reentrant": True},
    "not reentrant": {"use_reentrant": False},
    "selective": {"use_reentrant": False, "context_fn": save_all_but_views},
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("way", CHECKPOINTING)
def test_a_checkpointed_model_reads_once_in_a_step(route, way):
    (describe, attend), model = ROUTES[route], Model(functools.partial(checkpoint, **CHECKPOINTING[way]))
    lengths = [1 + len(way) % 6, 7 - len(way) % 6]  # Each way meets caches that do not yet hold its plan.
    on_host, x, given = inputs().requires_grad_(), inputs().cuda().requires_grad_(), describe(lengths).cuda()
    blocks_that_are_all_partial()
    counters().reset()
    model(x, attend, given).sum().backward()
    assert counters().calls["host_sync"] <= (2 if "flex" in route else 1)
    Model()(on_host, through_sdpa, additive(lengths)).sum().backward()
    close(x.grad, on_host.grad, 0.2 if "autocast" in route else 1e-3)


def test_layers_with_no_call_around_them_share_a_read_until_one_runs_again():
    model, x, ends = Model(), inputs().cuda(), boundaries(OLD, "cuda")
    counters().reset()
    for _ in range(3):
        model.forward(x, through_flash, ends)
    assert counters().calls["host_sync"] == 3


def test_an_inference_tensor_is_read_once_in_a_named_pass():
    first, second = nn.Module(), nn.Module()
    with torch.inference_mode():
        ends = boundaries(OLD, "npu")
        counters().reset()
        assert host_copies.read([ends], first) == host_copies.read([ends], first)
        assert counters().calls["host_sync"] == 1
        ends[1] = 5
        assert host_copies.read([ends], second)[0].values.tolist() == [0, 5, 8]


def test_a_pass_keeps_neither_the_model_nor_its_inputs_nor_what_was_worked_out():
    model, x, ends = Model(), inputs().cuda(), boundaries(OLD, "npu")
    model(x, through_flash, ends)
    references = [weakref.ref(each) for each in (model, x, host_copies.once(ends, torch.clone))]
    del model, x, ends
    gc.collect()
    assert [each() for each in references] == [None] * 3


def test_watching_data_leaves_it_as_it_was():
    host_copies.integers("ends", boundaries(OLD, "npu"))
    assert vars(nn.Parameter)["data"] is torch._C.TensorBase.data  # No Python runs for a parameter.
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
