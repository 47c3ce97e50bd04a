"""Checks, in a fresh process, that the saved model is the one that was trained."""

import npu_compat  # noqa: F401

# isort: split
import sys
from pathlib import Path

import torch
from model import PackedVLModel


def main(out):
    expected = torch.load(out / "expected.pt", map_location="cuda")
    model = PackedVLModel.from_pretrained(out / "model", dtype=torch.bfloat16).to("cuda")
    if model.num_parameters() != expected["parameters"]:
        sys.exit(f"{expected['parameters']:,} parameters were trained, but {model.num_parameters():,} were loaded")
    with torch.no_grad():
        difference = (model(**expected["inputs"])["logits"] - expected["logits"]).abs().max().item()
    shards = len(list((out / "model").glob("*.safetensors")))
    print(f"reloaded {model.num_parameters():,} parameters from {shards} shards; logits differ by {difference:g}")
    if not difference <= 1e-3:
        sys.exit("the reloaded model gives other logits than the trained one")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
