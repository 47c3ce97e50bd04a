"""The generated parts of the docs say what the code says."""

import runpy

import torch

from support import REPOSITORY

GENERATOR = runpy.run_path(str(REPOSITORY / "scripts" / "support_table.py"))
PAGE = GENERATOR["PAGE"].read_text()
REMEDY = "docs/support.md is stale: run `npu-compat run --emulate -- python scripts/support_table.py`"


def test_the_page_is_current():
    written = GENERATOR["page"]()
    if f"For torch {torch.__version__.partition('+')[0]}." not in PAGE:  # Another torch has other names.
        heading = "## Names in `torch.cuda`"
        assert PAGE.partition(heading)[0] == written.partition(heading)[0], REMEDY
    else:
        assert written == PAGE, REMEDY


def test_the_picture_of_the_masks_is_current():
    drawing = runpy.run_path(str(REPOSITORY / "scripts" / "draw_masks.py"))
    assert drawing["PICTURE"].read_text() == drawing["picture"](), "run `python scripts/draw_masks.py`"


def test_the_page_of_operators_that_leave_the_card_is_current():
    script = runpy.run_path(str(REPOSITORY / "scripts" / "cpu_operators.py"))
    stored, written = script["PAGE"].read_text(), script["page"]()
    assert "`tanh`" in written and "`linalg_eig`" in written
    if script["STACK"] in stored:  # Another torch_npu has other kernels.
        assert written == stored, "run `npu-compat run --emulate -- python scripts/cpu_operators.py`"
