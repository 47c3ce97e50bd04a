"""Trains for many steps with changing sequence lengths, and shows whether memory stays flat.

    npu-compat run --emulate=1 -- python benchmarks/soak.py [--steps 2000] [--json]

Steps alternate between packed and padded batches through transformers, and vision spans through the engine.
Exit status 1 means that something grew between the first quarter's end and the last step.
"""

import npu_compat  # isort: skip
import argparse
import gc
import json
import random
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from npu_compat.attention import fused_attention

VOCABULARY, LONGEST = 64, 48
# What may come and go with the shape of the last few steps.
SLACK = {"resident MiB": 8, "card MiB": 1, "Python objects": 1000, "live tensors": 100}


def batch(step, lengths):
    if step % 2:
        positions = torch.cat([torch.arange(length) for length in lengths])[None]
        inputs = {"input_ids": positions % VOCABULARY, "position_ids": positions}
    else:
        mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
        inputs = {"input_ids": torch.arange(max(lengths)).repeat(len(lengths), 1), "attention_mask": mask}
    return {name: tensor.cuda() for name, tensor in {**inputs, "labels": inputs["input_ids"]}.items()}


def span_loss(step, lengths):
    q = torch.randn(sum(lengths), 2, 16, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    ends = torch.tensor([0, *lengths]).cumsum(0).int().cuda()
    sees = "itself" if step % 2 else "prefix"
    return (
        fused_attention(q, q, q, cu_seqlens=ends, causal=True, spans=[(1, lengths[0])], span_sees=sees).float().mean()
    )


def reading():
    gc.collect()
    objects = gc.get_objects()
    resident_kib = next(line for line in Path("/proc/self/status").read_text().splitlines() if "VmRSS" in line).split()[
        1
    ]
    return {
        "resident MiB": round(int(resident_kib) / 2**10, 1),
        "card MiB": round(torch.cuda.memory_allocated() / 2**20, 2),
        "Python objects": len(objects),
        "live tensors": sum(type(value) is torch.Tensor for value in objects),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if options.steps < 4:
        parser.error("--steps must be at least 4")
    config = LlamaConfig(
        vocab_size=VOCABULARY, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
    )
    model = AutoModelForCausalLM.from_config(config, attn_implementation="flash_attention_2").cuda()
    optimizer, lengths_from, readings = torch.optim.AdamW(model.parameters()), random.Random(0), {}
    for step in range(1, options.steps + 1):
        lengths = [lengths_from.randint(3, LONGEST) for _ in range(lengths_from.randint(2, 4))]
        with torch.autocast("cuda", dtype=torch.bfloat16):
            loss = model(**batch(step, lengths), use_cache=False).loss + span_loss(step, lengths)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % (options.steps // 4) == 0:
            readings[step] = reading()
    first, *_, last = readings.values()
    grew = [name for name, slack in SLACK.items() if last[name] - first[name] > slack]
    emulated = npu_compat.status()["emulated"]
    if options.json:
        print(json.dumps({"version": 1, "emulated": emulated, "readings": readings, "grew": grew}))
    else:
        print(f"{'On emulated cards. ' * emulated}Launches: {npu_compat.report()['attention']}\n")
        print(f"| Step | {' | '.join(SLACK)} |\n|{'--:|' * (len(SLACK) + 1)}")
        for step, row in readings.items():
            print(f"| {step} | {' | '.join(map(str, row.values()))} |")
        print(f"\nGrew: {', '.join(grew)}." if grew else "\nFlat.")
    return int(bool(grew))


if __name__ == "__main__":
    sys.exit(main())
