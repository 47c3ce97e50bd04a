"""torch's own tools on the card, against the CPU: the flop counter, torch.func, and exported programs."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

from npu_compat.torch_internals import registry
from support import close, on_card, python, registered_patches

pytestmark = pytest.mark.filterwarnings("ignore")

batches = st.sampled_from([(), (2,), (3, 1)])


@given(batches, batches | st.none(), st.sampled_from([(True, True), (True, False), (False, True)]))
def test_the_flop_counter_counts_a_product_and_its_gradients(left, right, wanted):
    shapes = (*left, 2, 4), (4,) if right is None else (*right, 4, 5)

    def count(device):
        a, b = (torch.ones(shape, device=device, requires_grad=wanted[i]) for i, shape in enumerate(shapes))
        with FlopCounterMode(display=False) as counter:
            (a @ b).sum().backward()
        return counter.get_total_flops()

    assert count("cuda") == count("cpu")


def test_the_flop_counter_counts_a_llama_step_as_on_the_cpu():
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "vocab_size": 100}
    config = transformers.LlamaConfig(num_hidden_layers=2, attn_implementation="eager", **sizes)

    def count(device):
        model, ids = transformers.LlamaForCausalLM(config).to(device), torch.ones(2, 8, dtype=torch.long, device=device)
        with FlopCounterMode(display=False) as counter:
            model(ids, labels=ids).loss.backward()
        return counter.get_total_flops()

    assert count("cuda") == count("cuda") == count("cpu")


FUNCTIONS = {
    "softmax": lambda x: x.softmax(-1),
    "log_softmax": lambda x: x.log_softmax(-1),
    "dropout": lambda x: F.dropout(x, 1e-9),
    "repeat_interleave": lambda x: x.repeat_interleave(2, 1),
    "max_pool2d": lambda x: F.max_pool2d(x[None], 2),
    "adaptive_avg_pool2d": lambda x: F.adaptive_avg_pool2d(x[None], 2),
    "l1_loss": lambda x: F.l1_loss(x, x.detach() * 0),
    "bce": lambda x: F.binary_cross_entropy_with_logits(x, x * x),
    "rms_norm": lambda x: F.rms_norm(x, (4,)),
    "double": lambda x: x.double(),
    "linear": lambda x: F.linear(x[None], x),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_transforms_give_the_derivatives_of_the_cpu(name):
    torch.manual_seed(0)
    function, x, tangent = FUNCTIONS[name], torch.rand(4, 4), torch.rand(4, 4)

    def derivatives(x, tangent):
        with forward_ad.dual_level():
            dual = forward_ad.unpack_dual(function(forward_ad.make_dual(x, tangent))).tangent
        gradient = torch.func.grad(lambda x: function(x).square().sum())(x)
        return dual, torch.func.jvp(function, (x,), (tangent,))[1], gradient

    for actual, expected in zip(derivatives(x.cuda(), tangent.cuda()), derivatives(x, tangent), strict=True):
        close(actual, expected)
    assert ("aten::softmax.int", registry.AUTOGRAD) not in registered_patches()


def test_tangents_are_kept_when_the_first_use_of_a_card_is_inside_the_transform():
    python("""
        import npu_compat, torch

        x = torch.ones(2)
        _, tangent = torch.func.jvp(lambda x: x.cuda().repeat_interleave(2), (x,), (x,))
        assert tangent.tolist() == [1] * 4
    """)


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_compiled_code_keeps_tangents(fresh_compiler, backend):
    def tangent(x):
        return torch.func.jvp(lambda x: x.repeat_interleave(2) + x.sum(), (x,), (x,))[1]

    close(torch.compile(tangent, backend=backend)(torch.ones(2, device="cuda")), tangent(torch.ones(2)))
    assert ("aten::softmax.int", registry.AUTOGRAD) not in registered_patches()


def test_an_exported_program_that_names_cuda():
    graph = torch.fx.Graph()
    made = graph.call_function(torch.ops.aten.ones.default, ([2],), {"device": torch.device("cuda")})
    graph.output(graph.call_function(torch.ops.aten.to.device, (made, torch.device("cuda:1"), torch.float64)))
    out = torch.fx.GraphModule({}, graph)()
    on_card(out)
    assert (out.get_device(), out.dtype) == (1, torch.float64)


def test_export_takes_apart_the_composite_operators_that_the_layer_wraps():
    class Products(torch.nn.Module):
        def forward(self, x):
            return torch.einsum("ij,jk", x, x) + torch.inner(x, x) + torch.meshgrid(x[0], x[1], indexing="ij")[0]

    program = torch.export.export(Products(), (torch.ones(2, 2, device="cuda"),)).run_decompositions()
    assert not [node for node in program.graph.nodes if node.name in ("einsum", "inner", "meshgrid")]


def test_compiled_code_reads_a_cards_name_as_eager_code_does(fresh_compiler):
    def pick(x):
        return x + 1 if str(x.device).startswith("cuda") else x

    assert torch.compile(pick, backend="eager", fullgraph=True)(torch.ones(1, device="cuda")).item() == 2


def test_dynamo_compiles_no_wrapper_of_a_function_that_it_leaves_eager(fresh_compiler):
    graphs = []

    def eager(x):
        return torch.mul(torch.maximum(x + 1, x).view(1) * 2, 2)

    torch._dynamo.eval_frame.skip_code(eager.__code__)
    compiled = torch.compile(eager, backend=lambda graph, inputs: graphs.append(graph) or graph)
    assert compiled(torch.ones(1)).item() == 8 and graphs == []
