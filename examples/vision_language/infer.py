"""Answers one card's share of the questions: one image at a time, then in batches."""

import npu_compat  # noqa: F401

# isort: split
import json
import os
import sys
from pathlib import Path

import packing
import torch
from model import PackedVLModel

BATCH = 8


def answer(model, prompts, batch):
    answers = []
    for start in range(0, len(prompts), batch):
        inputs = {name: tensor.to("cuda") for name, tensor in packing.pack(prompts[start : start + batch]).items()}
        answers += model.answer(inputs, packing.END)
    return [" ".join(model.config.words[token] for token in tokens) for tokens in answers]


def main(out, shard, shards):
    card = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
    print(f"card {card}: {torch.cuda.get_device_name()}, {torch.cuda.device_count()} visible")
    model = PackedVLModel.from_pretrained(out / "model", dtype=torch.bfloat16).to("cuda")
    samples = packing.read_samples(out / "data", "eval")[shard::shards]
    prompts = [packing.encode(sample, out / "data", model.config, as_prompt=True) for sample in samples]
    results = []
    for sample, single, batched in zip(samples, answer(model, prompts, 1), answer(model, prompts, BATCH), strict=True):
        expected = sample["conversations"][1]["value"]
        print(f"{sample['id']}: expected {expected!r}, single {single!r}, batched {batched!r}")
        results.append({"id": sample["id"], "expected": expected, "single": single, "batched": batched})
    (out / f"inference/card{shard}.json").write_text(json.dumps({"card": card, "results": results}, indent=1))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
