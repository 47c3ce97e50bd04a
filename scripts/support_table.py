"""Writes docs/support.md from the patch table:  npu-compat run --emulate -- python scripts/support_table.py"""

from pathlib import Path

import torch

from npu_compat import catalog
from npu_compat.core import packages
from npu_compat.patches.cuda import api

PAGE = Path(__file__).parents[1] / "docs" / "support.md"

INTRODUCTION = """# What is supported

<!-- Written by scripts/support_table.py. Edit the patch table, not this page. -->

Each row is one patch. It applies when its module is imported. `npu_compat.status()` gives its state, and
`NPU_COMPAT_DISABLE=name,...` switches it off. What the patches leave undone is in [porting.md](porting.md#limits).
"""
FATES = {
    "no-op": "They steer NVIDIA's tools or libraries, and no result depends on them. They do nothing.",
    "kept": "They are right as they are, or pass through another patch.",
    "error": "They raise `NotImplementedError`, with a remedy.",
}


def patch_tables():
    for area, patches in catalog.AREAS.items():
        yield f"## {area}\n\n| Patch | Applies with | What it does |\n|---|---|---|"
        for patch in patches:
            yield f"| `{patch.name}` | {f'`{patch.target}`' if patch.target else 'the import'} | {patch.summary} |"
        yield ""


def package_tables():
    yield '## What each package is told\n\nMost code is [told "CUDA"](porting.md#who-is-told-cuda).\n'
    for heading, reasons in (
        ("Told the truth", packages.NATIVE_BY_DEFAULT),
        ("Not told of the NPU", packages.CUDA_ONLY),
    ):
        yield f"| {heading} | Why |\n|---|---|"
        yield from (f"| `{name}` | {reason} |" for name, reason in reasons.items())
        yield ""


def cuda_names():
    entries = list(api.entries())
    yield f"## Names in `torch.cuda`\n\nFor torch {torch.__version__.partition('+')[0]}."
    yield "A public name that is not listed here reaches torch_npu.\n\n| Names | What happens |\n|---|---|"
    for fate, meaning in FATES.items():
        names = sorted({entry.key for entry in entries if entry.fate == fate})
        yield f"| {', '.join(f'`{name}`' for name in names)} | {meaning} |"


def page():
    return "\n".join([INTRODUCTION, *patch_tables(), *package_tables(), *cuda_names(), ""])


if __name__ == "__main__":
    PAGE.write_text(page())
