"""Counts the work that one forward pass of a 16-layer transformers model hands to the card.

    npu-compat run --emulate benchmarks/attention_work.py

The counts come from the emulator, and do not depend on the machine. Nothing here is a time.
"""

import copy
import logging
import warnings
from typing import NamedTuple

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import npu_compat
from npu_compat.emulator import counters

SAMPLES = (150, 40, 90, 25, 95)
TOKENS = sum(SAMPLES)
IMAGES = ((10, 42), (60, 92), (110, 142), (195, 227), (235, 267), (310, 342))
SIZES = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 16, "initializer_range": 0.1, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16, "use_cache": False}


class Work(NamedTuple):
    reads: int
    launches_per_layer: float
    pairs_over_needed: float
    has_square_mask: bool
    error: float


def tokens(rows):
    return torch.randint(8, 60, (rows, TOKENS), generator=torch.Generator().manual_seed(0))


def packed():
    return {"input_ids": tokens(1), "position_ids": torch.cat([torch.arange(length) for length in SAMPLES])[None]}


def with_boundaries():
    boundaries, longest = torch.tensor([0, *SAMPLES]).cumsum(0).int(), max(SAMPLES)
    given = {"cu_seq_lens_q": boundaries, "cu_seq_lens_k": boundaries, "max_length_q": longest, "max_length_k": longest}
    return packed() | given


def padded():
    return {"input_ids": tokens(2), "attention_mask": (torch.arange(TOKENS) >= torch.tensor([[0], [250]])).long()}


def with_images():
    is_image = torch.zeros(1, TOKENS, dtype=torch.long)
    for start, end in IMAGES:
        is_image[0, start:end] = 1
    return packed() | {"token_type_ids": is_image}


def llama(layers):
    return transformers.LlamaModel, transformers.LlamaConfig(**SIZES, num_hidden_layers=layers)


def qwen2_with_windows(layers):
    windows = {"use_sliding_window": True, "sliding_window": 32, "max_window_layers": layers // 2}
    return transformers.Qwen2Model, transformers.Qwen2Config(**SIZES, **windows, num_hidden_layers=layers)


def gemma3(layers):
    text = {**SIZES, "num_hidden_layers": layers, "sliding_window": 64}
    text["layer_types"] = ["sliding_attention", "full_attention"] * (layers // 2)
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(text_config={**text, "query_pre_attn_scalar": 16}, vision_config=vision)
    return transformers.Gemma3Model, config


CASES = {
    "packed, position_ids": (llama, packed),
    "packed, cu_seq_lens": (llama, with_boundaries),
    "left-padded": (llama, padded),
    "packed, windows in half the layers": (qwen2_with_windows, packed),
    "packed, six images": (gemma3, with_images),
}


class SquareMasks(TorchDispatchMode):
    found = False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.shape[-2:] == (TOKENS, TOKENS):
                self.found |= all(tensor.stride()[-2:])
        return result


@torch.no_grad()
def measure(case, implementation, layers=16):
    """Eager attention on the CPU gives the right output, and with its nonzero weights the pairs that are needed."""
    describe, make_inputs = CASES[case]
    (model_class, config), inputs = describe(layers), make_inputs()
    torch.manual_seed(0)
    eager, model = (
        model_class._from_config(copy.deepcopy(config), attn_implementation=name).eval()
        for name in ("eager", implementation)
    )
    model.load_state_dict(eager.state_dict())
    keep = inputs.get("attention_mask", torch.ones(1, TOKENS)).bool()
    expected = eager(**inputs, output_attentions=True)
    needed = sum(int((weights[:, 0][keep] > 0).sum()) for weights in expected.attentions)

    model.to("npu")
    moved = {id(value): value.to("npu") for value in inputs.values() if torch.is_tensor(value)}
    inputs = {name: moved.get(id(value), value) for name, value in inputs.items()}
    counters().reset()
    output = model(**inputs)[0]
    reads, launches = counters().calls["host_sync"], list(counters().launches)
    with SquareMasks() as masks:
        model(**inputs)
    error = (output.cpu() - expected[0])[keep].abs().max().item()
    return Work(reads, len(launches) / layers, sum(launch.pairs for launch in launches) / needed, masks.found, error)


def row(case, label, implementation):
    try:
        work = measure(case, implementation)
    except ValueError as error:
        if "does not support" not in str(error):
            raise
        return f"| {case} | {label} | refused | | | | |"
    mask, result = "yes" if work.has_square_mask else "no", "right" if work.error < 1e-3 else f"off by {work.error:.1f}"
    counts = f"{work.reads} | {work.launches_per_layer:g} | {work.pairs_over_needed:.2f}"
    return f"| {case} | {label} | {counts} | {mask} | {result} |"


def main():
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    rows = {case: [row(case, f"`{name}`", name) for name in ("npu_fused", "flash_attention_2")] for case in CASES}
    npu_compat.deactivate()
    for case in CASES:
        rows[case] += [row(case, f"built-in `{name}`", name) for name in ("flash_attention_2", "sdpa")]
    print(f"Emulated card, torch {torch.__version__}, transformers {transformers.__version__}, {TOKENS} tokens a row\n")
    print("| Batch | Attention | Host reads | Launches a layer | Pairs / needed | T x T mask | Against eager |")
    print("|---|---|---|---|---|---|---|")
    print("\n".join(line for lines in rows.values() for line in lines))


if __name__ == "__main__":
    main()
