"""A second derivative through fused or chunked attention raises. It is never computed without that term."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import flex_attention

from npu_compat.attention import fused_attention
from support import close

pytestmark = pytest.mark.filterwarnings("ignore::npu_compat.FallbackWarning")
MANY_SPANS = [[(start, start + 2) for start in range(1, 61, 3)]]
ROUTES = {
    "sdpa": lambda x: F.scaled_dot_product_attention(x, x, x),
    "float mask": lambda x: F.scaled_dot_product_attention(x, x, x, torch.ones(64, 64, device="cuda").tril().log()),
    "chunked": lambda x: fused_attention(x, x, x, softcap=5.0),
    "merged launches": lambda x: fused_attention(x, x, x, causal=True, spans=MANY_SPANS),
    "log-sum-exp": lambda x: flex_attention(x, x, x, return_lse=True)[1],
}


@pytest.mark.parametrize("route", ROUTES)
def test_it_raises_even_beside_another_term(route):
    x = torch.randn(1, 2, 64, 4, generator=torch.Generator().manual_seed(0)).cuda().requires_grad_()
    loss = x.square().sum() + ROUTES[route](x).sum()
    (plain,) = torch.autograd.grad(loss, x, retain_graph=True)
    (slope,) = torch.autograd.grad(loss, x, create_graph=True)
    close(slope, plain)
    with pytest.raises(RuntimeError, match="second derivative of fused attention"):
        torch.autograd.grad(slope.square().sum(), x)
