"""What the commands share: exit statuses, tables, colour and JSON."""

from __future__ import annotations

import json
import sys
from collections.abc import Mapping, Sequence

from npu_compat.cli.terminal import one_line, paint

ALL_WELL, PROBLEM_FOUND, COULD_NOT_RUN = 0, 1, 2


def print_table(rows: Sequence[Sequence[object]], colours: Mapping[str, str] | None = None) -> None:
    """Aligned columns. A cell whose text is a key of `colours` gets that colour."""
    cells = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (
            paint(cell, (colours or {}).get(cell)) + " " * (width - len(cell))
            for cell, width in zip(row, widths, strict=True)
        )
        print("  ".join(padded).rstrip())


def print_json(document: Mapping[str, object], version: int) -> None:
    print(json.dumps({"version": version, **document}, indent=2))


def could_not_run(reason: object) -> int:
    print(f"npu-compat: {reason}", file=sys.stderr)
    return COULD_NOT_RUN
