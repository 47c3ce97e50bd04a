"""Writes docs/cpu-operators.md, the operators that leave the card.

npu-compat run --emulate -- python scripts/cpu_operators.py
"""

import collections
import textwrap
from pathlib import Path

import torch
import torch_npu

from npu_compat.ascend import rules
from npu_compat.patches.operators import fallbacks
from npu_compat.torch_internals import dispatcher, observers

PAGE = Path(__file__).parents[1] / "docs" / "cpu-operators.md"
STACK = f"For torch_npu {torch_npu.__version__.partition('+')[0]}."
INTRODUCTION = f"""# Operators that leave the card

These ATen operators run on the CPU: the job waits for the card, and the data is copied both ways. The
[run report](diagnosis.md) counts each such call. [Speed and fallbacks](speed.md#operators) explains the rest.

{STACK} `scripts/cpu_operators.py` writes this page."""


def listed(names):
    return textwrap.fill(", ".join(f"`{name}`" for name in sorted(names)), 120, break_on_hyphens=False)


def in_some_dtypes():
    """The operators that the layer sends to the CPU, by the dtypes in which it does."""
    dtypes_of = collections.defaultdict(set)
    for name in rules.rows_by_operator():
        if name not in (rules.EVERY, "to.dtype") and (operator := dispatcher.find(name)):
            leaving = {
                d for d in fallbacks.needed_for(name) if fallbacks.way_for_dtype(operator, d) is fallbacks.on_cpu
            }
            dtypes_of[fallbacks.family_of(name)] |= {str(dtype).removeprefix("torch.") for dtype in leaving}
    groups = collections.defaultdict(set)
    for family, dtypes in dtypes_of.items():
        if dtypes:
            groups[", ".join(sorted(dtypes))].add(family)
    return sorted(groups.items(), key=lambda group: (-len(group[1]), group[0]))


def without_a_kernel():
    """An operator goes by its short name, unless torch_npu has a kernel for another form of it."""
    served = set(map(fallbacks.family_of, dispatcher.names_with_a_kernel("aten", "PrivateUse1")))
    names = [name for name in dispatcher.names_with_a_kernel("aten", "CPU") if observers.falls_back(f"aten::{name}")]
    return {name if fallbacks.family_of(name) in served else fallbacks.family_of(name) for name in names}


def page():
    torch.cuda.init()  # Some patches add their kernels only at the first use of a card.
    rows = [f"| {dtypes} | {' '.join(listed(names).split())} |" for dtypes, names in in_some_dtypes()]
    parts = [
        INTRODUCTION,
        "## In some dtypes\n\nThe card refuses these, so the layer uses the CPU.",
        "\n".join(["| Dtypes | Operators |", "|---|---|", *rows]),
        "So do casts to float8, a dilated max pool that returns its indices, and over 8 dimensions every operator but\n"
        "copies, `matmul` and the element-wise ones.",
        "## In every dtype\n\ntorch_npu has no kernel for these, and uses the CPU by itself.",
        listed(without_a_kernel()),
    ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    assert torch.cuda.is_available(), "run this through `npu-compat run --emulate`"
    PAGE.write_text(page())
