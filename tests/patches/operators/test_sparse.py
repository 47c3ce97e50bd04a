"""Sparse tensors on the card, against the same calls on dense tensors on the CPU."""

import itertools

import pytest
import torch

import npu_compat
from support import close, on_card

pytestmark = pytest.mark.filterwarnings("ignore")

LAYOUTS = pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
PRODUCTS = {
    "sparse.mm": lambda a, x: (torch.mm if a.layout == torch.strided else torch.sparse.mm)(a, x),
    "operator": lambda a, x: a @ x,
    "spmm": torch.spmm,
    "transposed": lambda a, x: a.t() @ (a @ x),
    "on the right": lambda a, x: (a @ x).t() @ a,
    "vector": lambda a, x: a @ x[:, 0],
    "addmm": lambda a, x: torch.addmm(x[:5], a, x, beta=0.5, alpha=2),
}


def numbers(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def transposed(sparse):
    return sparse.to_dense().t().to_sparse(layout=sparse.layout)


def matrix():
    return numbers(5, 6).relu() * torch.tensor([0, 1, 1, 0, 1])[:, None]


@LAYOUTS
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_with_a_dense_matrix_stays_on_the_card(name, layout):
    x, there = numbers(6, 3).requires_grad_(), numbers(6, 3).cuda().requires_grad_()
    expected, out = PRODUCTS[name](matrix(), x), PRODUCTS[name](matrix().to_sparse(layout=layout).cuda(), there)
    on_card(out)
    close(out, expected)
    close(*(torch.autograd.grad(result.square().sum(), leaf)[0] for result, leaf in ((out, there), (expected, x))))
    assert npu_compat.report()["fallbacks"] == []


def test_edge_weights_get_their_gradient():
    def gradient(device):
        edges, weights = torch.tensor([[0, 2, 2, 2], [1, 0, 3, 3]]).to(device), numbers(4).to(device).requires_grad_()
        adjacency = torch.sparse_coo_tensor(edges, weights, (3, 4))
        return torch.autograd.grad(torch.sparse.mm(adjacency, numbers(4, 2).to(device)).square().sum(), weights)[0]

    close(gradient("cuda"), gradient("cpu"))


@pytest.mark.parametrize(
    ("function", "layout"),
    [
        *itertools.product([lambda a: a * 2, lambda a: a.half()], [torch.sparse_coo, torch.sparse_csr]),
        (lambda a: a + a, torch.sparse_coo),
        (lambda a: a @ transposed(a), torch.sparse_coo),
    ],
)
def test_other_operators_give_the_values_of_the_cpu(function, layout):
    made = function(matrix().to_sparse(layout=layout).cuda())
    assert made.is_cuda and made.layout == layout
    close(made.to_dense(), function(matrix().to_sparse(layout=layout)).to_dense())
