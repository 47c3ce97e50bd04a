"""Gathers each card's answers into one table."""

import json
import sys
from pathlib import Path

COMPARISONS = [("single", "expected"), ("batched", "expected"), ("single", "batched")]


def row(label, results):
    counts = [sum(result[first] == result[second] for result in results) for first, second in COMPARISONS]
    return f"| {' | '.join(map(str, [label, len(results), *counts]))} |"


def main(folder, shards):
    cards = [json.loads((folder / f"card{shard}.json").read_text()) for shard in range(shards)]
    lines = ["| Card | Images | Right, single | Right, batched | Single equals batched |", "|---|---|---|---|---|"]
    lines += [row(card["card"], card["results"]) for card in cards]
    lines.append(row("all", [result for card in cards for result in card["results"]]))
    (folder / "results.md").write_text("\n".join(lines) + "\n")
    print(*lines, sep="\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
