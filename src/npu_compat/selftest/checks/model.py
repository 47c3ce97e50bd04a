"""Small transformers models on the card, with every fusion that applies, beside their twins on the CPU."""

from __future__ import annotations

import copy
import importlib.util
from typing import Any

import torch
from torch import Tensor

from npu_compat.core import routes
from npu_compat.selftest.checks.common import TOLERANCES, Setting, Yields, half_dtype, holds, measure
from npu_compat.selftest.results import NotApplicable

SMALL = {"vocab_size": 96, "hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1}


def language_model(family: str, **sizes: int) -> Any:
    """It has random weights, on the default device."""
    if not importlib.util.find_spec("transformers"):
        raise NotApplicable("transformers is not installed")
    import transformers

    return getattr(transformers, f"{family}ForCausalLM")(getattr(transformers, f"{family}Config")(**sizes))


def cache_of(model: Any, prompt: Tensor) -> Any:
    """The cache is found and passed by its position, since transformers 5 renames it."""
    return model.eval()(prompt, use_cache=True)[1]


def next_logits(model: Any, token: Tensor, cache: Any) -> Any:
    return model(token, None, None, cache).logits


def _results(model: Any, tokens: Tensor) -> dict[str, Tensor]:
    tokens = tokens.to(model.device)
    output = model.train()(tokens, labels=tokens, use_cache=False)
    gradients = torch.autograd.grad(output.loss, list(model.parameters()), materialize_grads=True)
    with torch.no_grad():
        decoded = next_logits(model, tokens[:, -1:], cache_of(model, tokens[:, :-1]))
    return {
        "logits": output.logits,
        "loss": output.loss,
        "gradients": torch.cat([each.flatten() for each in gradients]),
        "logits of a decoding step": decoded,
    }


def _against_the_cpu(family: str, dtype: torch.dtype, **sizes: int) -> Yields:
    model, tokens = language_model(family, **SMALL, **sizes).to(dtype), torch.randint(SMALL["vocab_size"], (2, 24))
    reference = copy.deepcopy(model).double()
    if hasattr(reference, "set_experts_implementation"):  # The grouped matmul has no float64.
        reference.set_experts_implementation("eager")
    expected, label = _results(reference, tokens), str(dtype).removeprefix("torch.")
    for what, actual in _results(model.to("cuda"), tokens).items():
        yield measure(f"{label} {what}", actual, expected[what], TOLERANCES[dtype])


def fusions_stayed_on() -> Yields:
    """A fusion that goes wrong is switched off, so right results alone would hide it."""
    notices = [each for each in routes.snapshot()["fallbacks"] if each["what"] in routes.FUSIONS]
    yield holds("no fusion was switched off", not notices)
    yield from (each["why"] for each in notices)


def llama(setting: Setting) -> Yields:
    for dtype in (torch.float32, half_dtype()):
        yield from _against_the_cpu("Llama", dtype)
    yield from fusions_stayed_on()


def mixtral(setting: Setting) -> Yields:
    """Only in float32, since coarser rounding could send a token to another expert."""
    yield from _against_the_cpu("Mixtral", torch.float32, num_local_experts=4)
    yield from fusions_stayed_on()
