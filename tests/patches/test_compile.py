"""``torch.compile``: eager without a backend, and true to eager with one."""

import pytest
import torch
from torch import nn

from npu_compat.core.routes import FallbackWarning
from support import close, on_card


def test_the_default_backend_runs_eagerly_with_one_notice():
    model, x = nn.Linear(4, 4).cuda(), torch.randn(2, 4, device="cuda")
    with pytest.warns(FallbackWarning, match="runs eagerly") as caught:
        compiled = torch.compile(model, mode="max-autotune")
        double = torch.compile(fullgraph=True)(lambda t: t * 2)
    assert [warning.category for warning in caught].count(FallbackWarning) == 1
    close(double(compiled(x)), 2 * model(x), 0)
    assert compiled._orig_mod is model and set(compiled.state_dict()) == {"_orig_mod.weight", "_orig_mod.bias"}


@pytest.mark.filterwarnings("ignore:npu_compat")
def test_a_module_compiles_in_place():
    model = nn.Linear(4, 4).cuda()
    model.compile()
    model(torch.ones(4).cuda()).sum().backward()
    close(model.bias.grad, torch.ones(4), 0)


def test_another_backend_gets_one_graph_and_the_same_answers():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    card = torch.device("cuda")  # Made inside, it breaks the graph on torch_npu 2.8, as an NPU device does.

    def step(x):
        x = x.to("cuda") + torch.ones(2, 2, device=card) + torch.zeros_like(x).cuda()
        with torch.autocast(x.device.type, dtype=torch.bfloat16):
            answers = x.is_cuda, x.device.type == "cuda", torch.cuda.is_available(), torch.is_autocast_enabled()
            return x @ x, answers

    out, answers = torch.compile(step, backend=backend, fullgraph=True)(torch.ones(2, 2))
    on_card(out)
    assert (len(graphs), out.dtype, out[0, 0].item(), answers) == (1, torch.bfloat16, 8, (True,) * 4)
