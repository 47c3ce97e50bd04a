"""Speed and memory. Under emulation these run at toy sizes, and the worker drops their values."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from npu_compat.attention import fused_attention
from npu_compat.kernels import checked
from npu_compat.selftest.checks import dense, model
from npu_compat.selftest.checks.common import TOLERANCES, Setting, Yields, half_dtype, measure, random
from npu_compat.selftest.results import Figure

_HEADS, _KEY_HEADS, _HEAD_SIZE = 16, 4, 128
_STEP_SIZES = {"vocab_size": 32000, "num_hidden_layers": 4, "num_attention_heads": 32, "num_key_value_heads": 8}


def _seconds(work: Callable[[], object], setting: Setting) -> float:
    """The median of five rounds of ten calls, after one round to warm up."""
    rounds, calls = (1, 1) if setting.is_emulated else (5, 10)
    times = []
    for _ in range(rounds + 1):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times[1:])


def matmul_speed(setting: Setting) -> Yields:
    size = 64 if setting.is_emulated else 8192
    for dtype in dict.fromkeys((half_dtype(), torch.float16, torch.float32)):
        a, b = (torch.randn(size, size, device="cuda", dtype=dtype) for _ in range(2))
        seconds = _seconds(functools.partial(torch.matmul, a, b), setting)
        yield Figure(f"{size} x {size} x {size}, {dtype}", 2 * size**3 / seconds / 1e12, "TFLOP/s")


def _ways_to_attend(lengths: list[int]) -> Iterator[tuple[str, Callable[..., Tensor]]]:
    """Each takes and returns [T, N, D]."""
    bounds = torch.tensor(dense.bounds(lengths), dtype=torch.int32).to("cuda")
    yield "npu_compat", functools.partial(fused_attention, cu_seqlens=bounds, causal=True)

    mask = {"is_causal": True} if len(lengths) == 1 else {"attn_mask": dense.packed(lengths, lengths).to("cuda")}

    def sdpa(*tensors: Tensor) -> Tensor:
        q, k, v = (tensor.repeat_interleave(_HEADS // tensor.shape[1], 1).transpose(0, 1)[None] for tensor in tensors)
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, **mask)[0].transpose(0, 1)  # type: ignore[arg-type]

    yield "sdpa", sdpa
    if importlib.util.find_spec("transformers"):
        # The layer replaces the functions in the imported module, so a second copy of it is loaded.
        spec: Any = importlib.util.find_spec("transformers.integrations.npu_flash_attention")
        spec.loader.exec_module(built_in := importlib.util.module_from_spec(spec))
        options = {"cu_seqlens_q": bounds, "cu_seqlens_k": bounds, "causal": True}
        yield "transformers", functools.partial(built_in.npu_flash_attn_varlen_func, **options)


def attention_speed(setting: Setting) -> Yields:
    """Causal attention, forward and backward. The ways must agree, or their times mean nothing."""
    tokens = 32 if setting.is_emulated else 8192
    heads = (_HEADS, _KEY_HEADS, _KEY_HEADS)
    inputs = [random(tokens, count, _HEAD_SIZE).to("cuda").requires_grad_() for count in heads]
    gradient = torch.ones_like(inputs[0])

    def step(attend: Callable[..., Tensor]) -> None:
        torch.autograd.grad(attend(*inputs), inputs, gradient)

    for lengths in ([tokens], [tokens // 8] * 8):
        ours = None
        for way, attend in _ways_to_attend(lengths):
            label = f"{len(lengths)} x {lengths[0]} tokens, {way}"
            out = attend(*inputs).detach().cpu()
            ours = out if ours is None else ours
            yield measure(f"{label} against npu_compat", out, ours, TOLERANCES[out.dtype])
            before = torch.cuda.memory_allocated()
            torch.cuda.reset_peak_memory_stats()
            yield Figure(label, _seconds(functools.partial(step, attend), setting) * 1e3, "ms")
            yield Figure(f"{label}, peak memory", (torch.cuda.max_memory_allocated() - before) / 2**20, "MiB")
    if not importlib.util.find_spec("transformers"):
        yield "transformers is not installed, so its path is left out"


def _step_speed(setting: Setting, family: str, **sizes: int) -> Yields:
    """Forward and backward, then one more token after that prompt. The losses must agree, or the times mean nothing."""
    length = 16 if setting.is_emulated else 2048
    with torch.device("cuda"):
        network = model.language_model(family, **sizes | (model.SMALL if setting.is_emulated else {}))
    network.to(half_dtype())
    tokens = torch.randint(network.config.vocab_size, (1, length)).to("cuda")

    def train() -> Tensor:
        network.zero_grad()
        loss: Tensor = network(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        return loss.detach()

    def decode(cache: Any) -> None:
        model.next_logits(network, tokens[:, :1], cache)
        cache.crop(-1)

    losses = {}
    for way, context in (("unfused", checked.suspended), ("fused", contextlib.nullcontext)):
        with context():
            network.train()
            losses[way], label = train().cpu(), f"{way} training step of {length} tokens"
            torch.cuda.reset_peak_memory_stats()
            yield Figure(label, _seconds(train, setting) * 1e3, "ms")
            yield Figure(f"{label}, peak memory", torch.cuda.max_memory_allocated() / 2**20, "MiB")
            with torch.no_grad():
                seconds = _seconds(functools.partial(decode, model.cache_of(network, tokens)), setting)
            yield Figure(f"{way} decoding step", seconds * 1e3, "ms")
    yield measure("fused loss against unfused", losses["fused"], losses["unfused"], TOLERANCES[half_dtype()])
    yield from model.fusions_stayed_on()


def dense_step_speed(setting: Setting) -> Yields:
    """Four layers of Llama 3 8B, with a quarter of its vocabulary."""
    return _step_speed(setting, "Llama", **_STEP_SIZES, hidden_size=4096, intermediate_size=14336)


def experts_step_speed(setting: Setting) -> Yields:
    """Four layers with experts of the size of Qwen3-30B-A3B's, and half as many."""
    experts = {"num_local_experts": 16 if setting.is_emulated else 64, "num_experts_per_tok": 8}
    return _step_speed(setting, "Mixtral", **_STEP_SIZES, **experts, hidden_size=2048, intermediate_size=768)


def all_reduce_speed(setting: Setting) -> Yields:
    """Bus bandwidth: what each link carries in a ring, which compares across numbers of cards."""
    ranks = dist.get_world_size()
    for size in (1 << 10,) if setting.is_emulated else (1 << 20, 1 << 28):
        data = torch.zeros(size // 4, device="cuda")
        seconds = _seconds(functools.partial(dist.all_reduce, data), setting)
        yield Figure(
            f"{size >> 10} KiB on {ranks} cards, bus bandwidth", 2 * (ranks - 1) / ranks * size / seconds / 1e9, "GB/s"
        )
