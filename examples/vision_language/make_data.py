"""Draws pictures of a coloured block, and writes a conversation about each."""

import argparse
import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

COLOURS = {"red": (230, 30, 30), "green": (30, 230, 30), "blue": (30, 30, 230), "white": (230, 230, 230)}


def make_sample(name, folder, chance):
    width, height = chance.choice([16, 24]), chance.choice([16, 24])
    colour, side = chance.choice(list(COLOURS)), chance.choice(["left", "right"])
    left = 0 if side == "left" else width // 2
    image = Image.new("RGB", (width, height), (chance.randrange(30),) * 3)
    box = (left, chance.randrange(3), left + width // 2 - 1, height - 1 - chance.randrange(3))
    ImageDraw.Draw(image).rectangle(box, fill=COLOURS[colour])
    image.save(folder / f"images/{name}.png")
    turns = [("look <image> which colour ?", colour), ("which side ?", f"the {side}")][: chance.choice([1, 2])]
    conversations = [
        {"from": speaker, "value": text} for turn in turns for speaker, text in zip(("human", "gpt"), turn, strict=True)
    ]
    return {"id": name, "image": f"images/{name}.png", "conversations": conversations}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--samples", type=int, default=2000)
    parser.add_argument("--eval-samples", type=int, default=32)
    options = parser.parse_args()
    (options.folder / "images").mkdir(parents=True, exist_ok=True)
    for split, count in (("train", options.samples), ("eval", options.eval_samples)):
        chance = random.Random(split)
        samples = [make_sample(f"{split}-{number}", options.folder, chance) for number in range(count)]
        (options.folder / f"{split}.json").write_text(json.dumps(samples, indent=1))


if __name__ == "__main__":
    main()
