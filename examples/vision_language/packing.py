"""Turns JSON samples into tokens, and packs several into one sequence with no padding."""

import itertools
import json

import numpy as np
import torch
from PIL import Image

IGNORED = -100
SPECIAL_WORDS = ["<unknown>", "<image>", "<human>", "<gpt>", "<end>"]
UNKNOWN, IMAGE, HUMAN, GPT, END = range(len(SPECIAL_WORDS))


def read_samples(folder, split):
    return json.loads((folder / f"{split}.json").read_text())


def build_vocabulary(samples):
    words = {word for sample in samples for turn in sample["conversations"] for word in turn["value"].split()}
    return SPECIAL_WORDS + sorted(words.difference(SPECIAL_WORDS))


def read_patches(path, size):
    """Each patch's pixels, followed by its row and column. All lie in [-1, 1]."""
    pixels = torch.from_numpy(np.array(Image.open(path).convert("RGB"))) / 127.5 - 1
    grid = pixels.unfold(0, size, size).unfold(1, size, size)
    places = torch.cartesian_prod(*(torch.linspace(-1, 1, count) for count in grid.shape[:2]))
    return torch.cat([grid.flatten(2).flatten(0, 1), places], dim=1)


def encode(sample, folder, config, as_prompt=False):
    """The loss falls on the gpt turns alone. A prompt ends where the first of those would begin."""
    patches = read_patches(folder / sample["image"], config.patch_size)
    numbers = {word: number for number, word in enumerate(config.words)}
    tokens, labels = [], []
    for turn in sample["conversations"]:
        is_answer = turn["from"] == "gpt"
        tokens.append(GPT if is_answer else HUMAN)
        labels.append(IGNORED)
        if is_answer and as_prompt:
            break
        for word in [*turn["value"].split(), "<end>"]:
            run = [IMAGE] * len(patches) if word == "<image>" else [numbers.get(word, UNKNOWN)]
            tokens += run
            labels += run if is_answer else [IGNORED] * len(run)
    return {"tokens": tokens, "labels": labels, "patches": patches}


def offsets(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def pack(encoded):
    """The model's arguments for these samples, laid end to end."""
    lengths = [len(sample["tokens"]) for sample in encoded]
    tokens = torch.tensor([token for sample in encoded for token in sample["tokens"]])
    return {
        "input_ids": tokens,
        "labels": torch.tensor([label for sample in encoded for label in sample["labels"]]),
        "position_ids": torch.cat([torch.arange(length) for length in lengths]),
        "cu_seqlens": offsets(lengths),
        "patches": torch.cat([sample["patches"] for sample in encoded]),
        "vision_rows": (tokens == IMAGE).nonzero()[:, 0],
        "cu_spans": offsets(len(sample["patches"]) for sample in encoded),
    }


def fill_packs(encoded, pack_length):
    groups, room = [], 0
    for sample in encoded:
        length = len(sample["tokens"])
        if length > pack_length:
            raise ValueError(f"a sample of {length} tokens does not fit a pack of {pack_length}")
        if length > room:
            groups.append([])
            room = pack_length
        groups[-1].append(sample)
        room -= length
    return [pack(group) for group in groups]
