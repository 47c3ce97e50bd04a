"""softmax(scale * scores), computed in float32, for Megatron's local attention."""

from torch import Tensor

from npu_compat.core import routes


def forward(input: Tensor, scale_factor: float | Tensor) -> Tensor:
    return of_visible(input, None, scale_factor, 0.0)


def of_visible(input: Tensor, hidden: Tensor | None, scale_factor: float | Tensor, hidden_score: float) -> Tensor:
    routes.fallback(
        "unfused",
        "apex softmax",
        "apex's fused softmax runs as several ordinary operators, on every score. Megatron reaches the fused attention "
        "operator with its default, --transformer-impl transformer_engine.",
    )
    scores = input.float() * float(scale_factor)
    if hidden is not None:
        scores = scores.masked_fill_(hidden, hidden_score)
    return scores.softmax(-1).to(input.dtype)


def backward(output_grads: Tensor, softmax_results: Tensor, scale_factor: float | Tensor) -> Tensor:
    weights = softmax_results.float()
    products = output_grads * weights
    return ((products - weights * products.sum(-1, keepdim=True)) * float(scale_factor)).to(output_grads.dtype)
