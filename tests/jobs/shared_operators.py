"""Applies each pair of patches that shares an operator in both orders, and checks both. It prints the pairs."""

import importlib.util
import itertools
import json
import os
import warnings
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F

import npu_compat
from npu_compat import catalog
from npu_compat.core.edits import Edits
from npu_compat.torch_internals import registry
from support import registered_patches

PROBES = {}


def probe(patch):
    return lambda function: PROBES.update({patch: function})


def agree(function, *tensors, tolerance=1e-4):
    torch.testing.assert_close(
        function(*(tensor.cuda() for tensor in tensors)),
        function(*tensors),
        check_device=False,
        rtol=tolerance,
        atol=tolerance,
    )


@probe("wide-dtypes")
def rare_dtypes():
    x = torch.rand(1, 1, 4, 4, dtype=torch.float64)
    agree(lambda x: F.max_pool2d(x @ x, 2, return_indices=True), x, tolerance=1e-12)
    agree(lambda x: F.interpolate(x, scale_factor=2, mode="bicubic").softmax(-1), x, tolerance=1e-12)
    agree(lambda x: torch._foreach_add_([(x * 1j).tanh()], 1.0), x)


@probe("pooling-indices")
def pooling():
    agree(lambda x: F.max_pool2d(x, 2, return_indices=True), torch.rand(1, 1, 4, 4))


@probe("packed-sequences")
def packed_lstm():
    model = torch.nn.LSTM(2, 2)
    agree(lambda x: model.to(x.device)(torch.nn.utils.rnn.pack_padded_sequence(x, [3, 1]))[0].data, torch.rand(3, 2, 2))


@probe("missing-kernels")
def nanmean_into():
    agree(lambda x: torch.nanmean(x, 0, out=x.new_empty(2)), torch.rand(3, 2))


@probe("sparse-tensors")
def sparse_product():
    agree(torch.sparse.mm, torch.eye(3).to_sparse(), torch.rand(3, 2))


@probe("function-transforms")
def tangent():
    agree(lambda x: torch.func.jvp(lambda x: x.repeat_interleave(2).softmax(0), (x,), (x,)), torch.rand(3))


@probe("autocast-rules")
def autocast():
    with torch.autocast("cuda"):
        assert F.interpolate(torch.ones(1, 1, 2, 2).half().cuda(), 4, mode="bicubic").dtype is torch.float32


@probe("sdpa")
def attention():
    agree(lambda q, mask: F.scaled_dot_product_attention(q, q, q, mask), torch.rand(1, 2, 4, 16), torch.rand(4, 4))


@probe("fused-norm")
def norm():
    agree(lambda x: F.rms_norm(x, (16,)), torch.rand(2, 16))


@probe("version-counters")
def versions():
    x = torch.ones(2, device="cuda")
    torch._foreach_add_([x], 1.0)
    assert x._version > 0 and x.tolist() == [2, 2]


@probe("gloo")
def gloo():
    x = torch.ones(2, device="cuda")
    dist.all_reduce(x)
    assert x.tolist() == [1, 1]


@probe("attention-boundaries")
def boundaries_that_a_collective_refills():
    from flash_attn import flash_attn_varlen_func

    q, bounds = torch.rand(8, 2, 16).half().cuda(), torch.tensor([0, 3, 8], dtype=torch.int32).cuda()
    assert flash_attn_varlen_func(q, q, q, bounds, bounds, 5, 5).isfinite().all()


@probe("run-report-operators")
def operator_that_only_the_cpu_has():
    def count():
        return sum(each["count"] for each in npu_compat.report()["fallbacks"] if each["what"] == "aten::lgamma.out")

    before = count()
    agree(torch.lgamma, torch.rand(3))
    assert count() == before + 1


if importlib.util.find_spec("bitsandbytes"):
    importlib.import_module("bitsandbytes")  # Its patch needs its operators.

    @probe("bitsandbytes-8bit-update")
    def search_in_a_short_table():
        agree(torch.bucketize, torch.rand(4096), torch.linspace(0, 1, 7))


if importlib.util.find_spec("torchvision"):
    import torchvision

    @probe("torchvision-operators")
    def boxes():
        corners = torch.tensor([[0.0, 0, 4, 4], [0.5, 0, 4, 4], [3, 3.5, 7, 7]])
        kept = torchvision.ops.nms(corners.half().cuda(), torch.tensor([0.5, 1, 0.25]).half().cuda(), 0.5)
        assert kept.tolist() == [1, 2]

    @probe("torchvision-jpeg")
    def jpeg():
        file = torchvision.io.encode_jpeg(torch.zeros(3, 8, 8, dtype=torch.uint8).cuda())
        assert not torchvision.io.decode_jpeg(file.cpu(), device="cuda").is_cpu


def apply(name):
    patch = next(patch for patch in catalog.PATCHES if patch.name == name)
    module, _, function = patch.function.partition(":")
    edits = Edits()
    getattr(importlib.import_module(f"npu_compat.{module}"), function)(edits, *patch.arguments)
    for work in edits.deferred:
        work()
    PROBES[name]()
    return edits


def operators_of(name):
    with mock.patch.object(registry, "_add", wraps=registry._add) as add:
        apply(name).undo()
    return {call.args[0].name() for call in add.call_args_list}


warnings.simplefilter("ignore")
os.environ.update(NPU_COMPAT_DISABLE=",".join(PROBES), GLOO_SOCKET_IFNAME="lo")
npu_compat.deactivate()
npu_compat.activate()
os.environ["NPU_COMPAT_REPORT"] = os.devnull  # Its patch is skipped without this variable.
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
torch.ones(1, device="cuda")
operators = {name: operators_of(name) for name in PROBES}
before = registered_patches()
unprobed = {name for name, _ in before} & set().union(*operators.values())
assert not unprobed, f"add a probe for the patches that register {sorted(unprobed)}"
pairs = [pair for pair in itertools.combinations(PROBES, 2) if operators[pair[0]] & operators[pair[1]]]
for pair in pairs:
    for first, second in (pair, pair[::-1]):
        applied = [apply(first), apply(second)]
        PROBES[first]()
        applied[0].undo()
        PROBES[second]()
        applied[1].undo()
        assert registered_patches() == before, pair
print(json.dumps(pairs))
