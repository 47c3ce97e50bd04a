"""Foreach operators and fused optimizers count a version for each tensor that they write to."""

import pytest
import torch

from support import close

WRITES = {
    "scalar": lambda tensors: torch._foreach_add_(tensors, 1),
    "scalars": lambda tensors: torch._foreach_mul_(tensors, [2, 3]),
    "tensor": lambda tensors: torch._foreach_mul_(tensors, torch.tensor(2.0, device=tensors[0].device)),
    "lerp": lambda tensors: torch._foreach_lerp_(tensors, [each * 2 for each in tensors], 0.5),
    "copy": lambda tensors: torch._foreach_copy_(tensors, [each * 2 for each in tensors]),
    "zero": torch._foreach_zero_,
}


@pytest.mark.parametrize("write", WRITES)
def test_autograd_refuses_a_tensor_that_a_foreach_operator_changed(write):
    weight, factors = torch.ones(2, device="cuda", requires_grad=True), list(torch.ones(2, 2))
    on_card = [each.cuda() for each in factors]
    loss = (weight * on_card[1]).sum()
    WRITES[write](on_card), WRITES[write](factors)
    close(torch.stack(on_card), torch.stack(factors))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_an_optimizer_counts_its_parameters_and_not_their_gradients(options):
    weight = torch.nn.Parameter(torch.ones(2, device="cuda"))
    weight.grad = torch.ones_like(weight)
    before = weight._version, weight.grad._version
    torch.optim.AdamW([weight], **options).step()
    assert weight._version > before[0] and weight.grad._version == before[1]


def test_inference_tensors_have_no_version_to_count():
    ordinary = torch.ones(2, device="cuda")
    with torch.inference_mode():
        tensors = [torch.ones(2, device="cuda"), ordinary]
        torch._foreach_add_(tensors, 1)
    assert torch.stack(tensors).eq(2).all() and ordinary._version > 0
