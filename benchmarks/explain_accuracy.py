"""How often the first finding of `npu-compat explain` is right, on the error texts in error_texts/.

python benchmarks/explain_accuracy.py
"""

from collections import Counter
from pathlib import Path
from typing import NamedTuple

from npu_compat.diagnosis.errors.search import find_in_text

FOLDER = Path(__file__).with_name("error_texts")
OUTCOMES = ("right", "only a symptom", "nothing", "wrong")


class ErrorText(NamedTuple):
    thread: str
    right_answers: list[str]
    cause: str
    text: str


def read(name):
    for entry in (FOLDER / name).read_text(encoding="utf-8").split("\n== ")[1:]:
        heading, _, text = entry.partition("\n")
        thread, answers, cause = heading.split(" | ")
        yield ErrorText(thread, answers.split(), cause, text)


def outcome(entry):
    findings = find_in_text(entry.text)
    if not findings:
        return "nothing"
    if findings[0].error.name in entry.right_answers:
        return "right"
    return "wrong" if findings[0].error.kind == "cause" else "only a symptom"


def main():
    print(f"| Texts | Count | {' | '.join(OUTCOMES)} |\n{'|---' * 6}|")
    notes = []
    for file in sorted(FOLDER.glob("*.txt")):
        entries = list(read(file.name))
        settled = [entry for entry in entries if not entry.cause.startswith("?")]
        for title, group in ((file.stem, entries), (f"{file.stem}, where the text settles the cause", settled)):
            counts = Counter(map(outcome, group))
            print(f"| {title} | {len(group)} | {' | '.join(str(counts[name]) for name in OUTCOMES)} |")
        notes += [f"{outcome(entry)}: {entry.thread}: {entry.cause}" for entry in entries if outcome(entry) != "right"]
        right = [find_in_text(entry.text)[0].error for entry in entries if outcome(entry) == "right"]
        notes.append(f"{file.stem}: {sum(error.kind != 'cause' for error in right)} right findings name no cause")
    print("", *notes, sep="\n")


if __name__ == "__main__":
    main()
