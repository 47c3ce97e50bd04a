"""Counts the work that 16 layers of attention hand to the card: in transformers, and through torch's own functions.

    npu-compat run --emulate benchmarks/attention_work.py

The counts come from the emulator, and do not depend on the machine. Nothing here is a time.
"""

import copy
import functools
import logging
import warnings
from typing import NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch.nn.attention import flex_attention as flex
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


def on_card(inputs):
    """A tensor that is given under two names stays one tensor."""
    moved = {id(value): value.to("npu") for value in inputs.values() if torch.is_tensor(value)}
    return {name: moved.get(id(value), value) for name, value in inputs.items()}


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
    model(**on_card(inputs))  # The first call of a fused layer waits for its check. These inputs are not reused.
    inputs = on_card(inputs)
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


def through_sdpa(make_mask):
    def prepare(qkv, visible, lengths):
        mask = make_mask(visible).to("npu")
        return lambda: F.scaled_dot_product_attention(*qkv, mask)

    return prepare


def additive(visible):
    return torch.zeros(visible.shape).masked_fill(~visible, -torch.inf)


def distance(tokens):
    return (torch.arange(tokens)[:, None] - torch.arange(tokens)) / tokens


def through_flex(mask_mod):
    def prepare(qkv, visible, lengths):
        sample = sample_numbers(lengths).to("npu")
        mask = flex.create_block_mask(functools.partial(mask_mod, sample), None, None, *visible.shape, device="npu")
        return lambda: flex.flex_attention(*qkv, block_mask=mask)

    return mask_mod, prepare


def boundaries_of(lengths):
    return torch.tensor([0, *lengths]).cumsum(0).int().to("npu")


def through_varlen(qkv, visible, lengths):
    """The operator that varlen_attn calls."""
    packed, bounds, longest = [each[0].transpose(0, 1) for each in qkv], boundaries_of(lengths), max(lengths)
    arguments = (*packed, bounds, bounds, longest, longest, 0.0, True, False)
    return lambda: torch.ops.aten._flash_attention_forward(*arguments)[0].transpose(0, 1)[None]


def through_flash_operator(qkv, visible, lengths):
    return lambda: torch.ops.aten._scaled_dot_product_flash_attention(*qkv, 0.0, True)[0]


def through_efficient_operator(qkv, visible, lengths):
    return lambda: torch.ops.aten._scaled_dot_product_efficient_attention(*qkv, None, True, 0.0, True)[0]


def through_jagged(qkv, visible, lengths):
    offsets = boundaries_of(lengths).long()
    nested = [torch.nested.nested_tensor_from_jagged(each[0].transpose(0, 1), offsets).transpose(1, 2) for each in qkv]
    return lambda: F.scaled_dot_product_attention(*nested, is_causal=True).values()[None]


def through_xformers(qkv, visible, lengths):
    from xformers.ops import fmha

    bias, inputs = fmha.BlockDiagonalMask.from_seqlens(lengths).make_causal(), [each.transpose(1, 2) for each in qkv]
    return lambda: fmha.memory_efficient_attention(*inputs, bias).transpose(1, 2)


def sample_numbers(lengths):
    return torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))


def causal(sample, b, h, i, j):
    return i >= j


def padding(sample, b, h, i, j):
    return (i >= 0) & (sample[j] < len(SAMPLES) - 1)


def documents(sample, b, h, i, j):
    return (i >= j) & (sample[i] == sample[j])


# Each has the mask as a function, and what prepares one layer's call. "with a bias" adds `distance` to the scores.
FUNCTIONS = {
    "sdpa, bool padding mask": (padding, through_sdpa(lambda visible: visible[None, None, :1])),
    "sdpa, float padding mask": (padding, through_sdpa(lambda visible: additive(visible[:1]))),
    "sdpa, float mask of packed samples": (documents, through_sdpa(additive)),
    "sdpa, with a bias": (causal, through_sdpa(lambda visible: additive(visible) + distance(len(visible)))),
    "flex_attention, causal": through_flex(causal),
    "flex_attention, documents": through_flex(documents),
    "flex_attention, window": through_flex(lambda sample, b, h, i, j: (i >= j) & (i - j < 32)),
    "flex_attention, prefix": through_flex(lambda sample, b, h, i, j: (i >= j) | (sample[j] == 0)),
    "flex_attention, dilated": through_flex(lambda sample, b, h, i, j: (i - j) % 4 == 0),
    "varlen_attn": (documents, through_varlen),
    "ATen flash operator": (causal, through_flash_operator),
    "ATen efficient operator": (causal, through_efficient_operator),
    "sdpa, jagged tensors": (documents, through_jagged),
    "xformers, block-diagonal": (documents, through_xformers),
}


class Repeated(torch.nn.Module):
    """The layers run in a module, since a read from the card serves only one forward pass."""

    def forward(self, layer, layers):
        for _ in range(layers - 1):
            layer()
        return layer()


class FunctionWork(NamedTuple):
    reads: int
    launches_per_layer: float
    pairs_over_needed: float
    bytes_per_score: float
    error: float


@torch.no_grad()
def measure_function(case, layers=16, stretch=8, heads=4):
    """The samples are `stretch` times as long as in the models, so that a score matrix shows in the peak memory."""
    (mask_mod, prepare), lengths = FUNCTIONS[case], [stretch * length for length in SAMPLES]
    token = torch.arange(sum(lengths))
    visible = mask_mod(sample_numbers(lengths), 0, 0, token[:, None], token)
    qkv = torch.randn(3, 1, heads, len(token), 16, generator=torch.Generator().manual_seed(0))
    expected = F.scaled_dot_product_attention(*qkv, additive(visible) + (distance(len(token)) if "bias" in case else 0))
    layer = prepare(qkv.to("npu").unbind(), visible, lengths)
    counters().reset()
    torch.npu.reset_peak_memory_stats()
    before = torch.npu.memory_allocated()
    output = Repeated()(layer, layers)
    reads, launches = counters().calls["host_sync"], list(counters().launches)
    memory = (torch.npu.max_memory_allocated() - before) / (heads * visible.numel())
    pairs = sum(launch.pairs for launch in launches) / (layers * int(visible.sum()))
    return FunctionWork(reads, len(launches) / layers, pairs, memory, (output.cpu() - expected).abs().max().item())


def function_row(case, label):
    try:
        work = measure_function(case)
    except (RuntimeError, ValueError, ImportError):
        if npu_compat.status()["active"]:
            raise
        return f"| {case} | {label} | | | | | refused |"
    pairs = f"{work.pairs_over_needed:.2f}" if work.launches_per_layer else "not fused"
    result = "right" if work.error < 1e-3 else f"off by {work.error:.1f}"
    counts = f"{work.reads} | {work.launches_per_layer:g} | {pairs} | {work.bytes_per_score:.1f}"
    return f"| {case} | {label} | {counts} | {result} |"


def main():
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    rows = {case: [row(case, f"`{name}`", name) for name in ("npu_fused", "flash_attention_2")] for case in CASES}
    functions = {case: [function_row(case, "npu_compat")] for case in FUNCTIONS}
    npu_compat.deactivate()
    for case in CASES:
        rows[case] += [row(case, f"built-in `{name}`", name) for name in ("flash_attention_2", "sdpa")]
    for case in FUNCTIONS:
        functions[case].append(function_row(case, "torch_npu alone"))
    print(f"Emulated card, torch {torch.__version__}, transformers {transformers.__version__}, {TOKENS} tokens a row\n")
    print("| Batch | Attention | Host reads | Launches a layer | Pairs / needed | T x T mask | Against eager |")
    print("|---|---|---|---|---|---|---|")
    print("\n".join(line for lines in rows.values() for line in lines))
    print("\n| Call | On | Host reads | Launches a layer | Pairs / needed | Peak bytes a score | Against the CPU |")
    print("|---|---|---|---|---|---|---|")
    print("\n".join(line for lines in functions.values() for line in lines))


if __name__ == "__main__":
    main()
