"""Reads the dtypes that each aclnn operator accepts on an A2 card from CANN's source, for the recorder.

    python scripts/cann_support.py FOLDER

FOLDER holds CANN's ops-math, ops-nn and ops-cv repositories, each at branch 8.5.0. The script follows each operator's
entry point to the checks of its tensor parameters, and those to the ``*_SUPPORT_LIST`` that they name. Where a check
chooses between lists, a dtype in any list for this chip counts as accepted, so that no refusal is invented.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

TABLE = Path(__file__).parents[1] / "tests/helpers/recorder/cann_support.tsv"
DTYPES = {
    "FLOAT": "float32", "FLOAT16": "float16", "BF16": "bfloat16", "DOUBLE": "float64", "COMPLEX64": "complex64",
    "COMPLEX128": "complex128", "INT64": "int64", "INT32": "int32", "INT16": "int16", "INT8": "int8", "UINT8": "uint8",
    "BOOL": "bool",
}  # fmt: skip
OTHER_CHIPS = re.compile(r"910_?95|950|910D|310|REGBASE", re.IGNORECASE)
LIST = re.compile(r"(?:list|vector|set)<\s*(?:\w+::)?DataType\s*>\s*&?\s*(\w+)\s*=?\s*\{([^{}]*)\}")
FUNCTION = re.compile(r"(\w+)\s*\(([^(){};]*)\)\s*(?:const\s*)?\{")
CHECK = re.compile(r"OP_CHECK_DTYPE_NOT_SUPPORT\(\s*([^,]+),([^;]*?),\s*return|!\s*CheckType\(\s*([^,]+),([^;{]*)\{")


class Source:
    """One operator's file, with the headers beside it and the lists that the matrix unit's operators share."""

    def __init__(self, file: Path, shared: Path) -> None:
        parts = [*sorted(file.parent.glob("*.h")), *[shared] * (f'{shared.stem}.h"' in file.read_text()), file]
        text = "\n".join(part.read_text() for part in parts)
        text = re.sub(r'"(?:\\.|[^"\\\n])*"|//[^\n]*|/\*.*?\*/', "", text, flags=re.DOTALL)
        self.lists = {name: set(re.findall(r"DT_(\w+)", body)) for name, body in LIST.findall(text)}
        self.parameters: dict[str, str] = {}
        self.bodies: dict[str, str] = {}
        for match in FUNCTION.finditer(text):
            if match[1] not in ("if", "switch", "while", "for"):
                self.parameters[match[1]] = match[2]
                self.bodies[match[1]] = self.bodies.get(match[1], "") + _block(text, match.end())

    def reached_from(self, function: str) -> list[str]:
        names = [function]
        for name in names:
            names += {called for called in re.findall(r"(\w+)\s*\(", self.bodies[name]) if called in self.bodies} - {
                *names
            }
        return [self.bodies[name] for name in names]

    def lists_in(self, expression: str, body: str, seen: set[str]) -> Iterator[str]:
        """The lists that an expression can stand for, through local variables and helper functions."""
        for word in sorted(set(re.findall(r"\w+", expression)) - seen):
            seen.add(word)
            if word in self.lists:
                yield word
            for value in re.findall(rf"\b{word}\s*=([^=;][^;]*);", body):
                yield from self.lists_in(value, body, seen)
            for value in re.findall(r"return([^;]*);", self.bodies.get(word, "")):
                yield from self.lists_in(value, self.bodies[word], seen)

    def accepted(self, bodies: Iterable[str], subjects: str) -> set[str]:
        """What the checks of the variables that match `subjects` let through."""
        dtypes: set[str] = set()
        for body in bodies:
            for match in CHECK.finditer(body):
                subject, expression = (group for group in match.groups() if group is not None)
                if re.match(rf"[(*]*(?:{subjects})\b", subject) and (
                    match[1] or "OP_LOGE" in body[match.end() :][:200]
                ):
                    listed = self._union(self.lists_in(expression, body, set()))
                    # Some checks let bfloat16 through beside their list.
                    dtypes |= listed and listed | set(re.findall(r"[!=]= *[\w:]*DT_(BF16)", body))
        return dtypes

    def named_in(self, bodies: Iterable[str]) -> set[str]:
        text = "".join(bodies)
        listed = self._union(name for name in self.lists if re.search(rf"\b{name}\b", text))
        return listed and listed | set(re.findall(r"DT_(\w+)", text))

    def _union(self, names: Iterable[str]) -> set[str]:
        return {dtype for name in names if not OTHER_CHIPS.search(name) for dtype in self.lists[name]}


def _block(text: str, start: int) -> str:
    depth = 1
    for brace in re.compile("[{}]").finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return text[start : brace.start()]
    return text[start:]


def rows(folder: Path) -> Iterator[tuple[str, int, str, str, str]]:
    for file in sorted(folder.glob("ops-*/**/op_api/aclnn_*.cpp")):
        source = Source(file, folder / "ops-nn/matmul/common/op_host/op_api/cube_util.cpp")
        for function in source.bodies:
            if not re.fullmatch(r"aclnn\w+GetWorkspaceSize", function):
                continue
            # Floating-point arguments travel in other registers, so the recorder does not count them.
            parameters = [p for p in source.parameters[function].split(",") if not re.search(r"\b(float|double)\s", p)]
            tensors = [(place, re.findall(r"\w+", p)[-1]) for place, p in enumerate(parameters) if "aclTensor" in p]
            reached = source.reached_from(function)
            for place, name in tensors:
                accepted = source.accepted(reached, f"{name}|{name.removesuffix('Ref')}")
                if place == tensors[0][0] and not accepted:
                    # The check may go by another name, or stand in a class that the entry point only constructs.
                    accepted = source.accepted(reached, r"self|promote\w*")
                if place == tensors[0][0] and not accepted and not source.accepted(reached, r"out\w*"):
                    accepted = source.named_in(reached)
                    accepted = accepted or source.accepted(source.bodies.values(), name)
                    if not accepted and "socRule->CheckInput" in "".join(reached):
                        accepted = source.lists["V200_DTYPE_SUPPORT_LIST"]  # The matrix unit's own list.
                if accepted and re.search(r"== *[\w:]*DT_BOOL", "".join(reached)):
                    accepted = accepted | {"BOOL"}  # The operator converts it before the check.
                if accepted and (refused := [DTYPES[dtype] for dtype in DTYPES if dtype not in accepted]):
                    operator = function.removesuffix("GetWorkspaceSize")
                    yield operator, place, name, " ".join(refused), str(file.relative_to(folder))


if __name__ == "__main__":
    found = sorted({row[:2]: row for row in rows(Path(sys.argv[1]))}.values())
    if not found:
        sys.exit(f"no ops-*/**/op_api/aclnn_*.cpp under {sys.argv[1]}")
    header = ("operator", "position", "parameter", "refused", "source")
    TABLE.write_text("".join("\t".join(map(str, row)) + "\n" for row in [header, *found]))
