"""Launches and peak memory of each recurrent kernel, beside transformers' own fallback for it.

    npu-compat run --emulate=1 -- python benchmarks/recurrent_work.py [--tokens 8192] [--heads 2]

Heads have the widths of Qwen3.5, Kimi Linear and Bamba, and the inputs are bf16. Memory grows in proportion to the
number of heads, so a few suffice. The fallbacks that the installed transformers lacks are left out. These are counts
on the emulated card, and say nothing of speed.
"""

import argparse
import ast
import importlib
import importlib.util
import inspect

import torch

from npu_compat.emulator import counters
from npu_compat.kernels.recurrent import delta_rule, state_space


def fallback(model, name):
    """The function as transformers wrote it, without the decorator through which the layer reroutes it."""
    if importlib.util.find_spec(f"transformers.models.{model}") is None:
        return None
    modeling = importlib.import_module(f"transformers.models.{model}.modeling_{model}")
    found = [node for node in ast.parse(inspect.getsource(modeling)).body if getattr(node, "name", None) == name]
    if not found:
        return None
    found[0].decorator_list, namespace = [], dict(vars(modeling))
    exec(ast.unparse(found[0]), namespace)
    return namespace[name]


def kernels(tokens, heads):
    """By name: the inputs, our kernel, and the fallback or None."""

    def half(*shape):
        return torch.rand(1, tokens, *shape).bfloat16()

    def delta(theirs, *channels):
        inputs = [*(half(heads, 128) for _ in "qkv"), -half(heads, *channels).float(), half(heads)]
        return (
            inputs,
            lambda *given: delta_rule.gated_delta_rule(*given, normalize=True)[0],
            theirs and (lambda *given: theirs(*given, use_qk_l2norm_in_kernel=True)[0]),
        )

    mamba_2 = fallback("bamba", "mamba2_chunk_scan")
    return {
        "gated delta rule": delta(fallback("qwen3_next", "torch_chunk_gated_delta_rule")),
        "KDA": delta(fallback("kimi_linear", "chunk_kimi_delta_attention"), 128),
        "Mamba-2": (
            [half(heads, 64), half(heads), -torch.rand(heads), half(1, 128), half(1, 128)],
            lambda *given: state_space.chunk_scan(*given)[0],
            mamba_2 and (lambda *given: mamba_2(*given, 256)),
        ),
    }


def work_of(kernel, inputs, is_training):
    """Launches, waits, and the peak in MiB above the inputs."""
    leaves = [each.npu().requires_grad_(is_training) for each in inputs]
    before = torch.npu.memory_allocated()
    torch.npu.reset_peak_memory_stats()
    counters().reset()
    out = kernel(*leaves)
    if is_training:
        out.backward(out.detach())
    calls = counters().calls
    waits = calls.pop("host_sync", 0)
    return calls.total() + calls["matmul_backward"], waits, (torch.npu.max_memory_allocated() - before) / 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--heads", type=int, default=2)
    options = parser.parse_args()
    for inputs, ours, _ in kernels(64, options.heads).values():  # The first-call checks and the constants.
        work_of(ours, inputs, True), work_of(ours, inputs, False)
    print("| Kernel | Code | Pass | Launches | Waits | Peak MiB |\n|---|---|---|--:|--:|--:|")
    for name, (inputs, ours, theirs) in kernels(options.tokens, options.heads).items():
        for code, kernel in {"npu_compat": ours, "transformers": theirs}.items():
            for is_training in (True, False) if kernel else ():
                launches, waits, peak = work_of(kernel, inputs, is_training)
                mode = "training" if is_training else "prefill"
                print(f"| {name} | {code} | {mode} | {launches} | {waits} | {peak:.0f} |", flush=True)


if __name__ == "__main__":
    main()
