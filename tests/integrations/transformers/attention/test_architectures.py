"""A seeded sample of `scripts/architectures/sweep.py`, and the architectures in which it once found a fault."""

import importlib
import random

import pytest

from npu_compat.integrations.transformers.attention import model_call
from support import REPOSITORY

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(REPOSITORY / "scripts" / "architectures")
    sweep = importlib.import_module("sweep")

ENTRIES = sorted(sweep.entries())
ONCE_WRONG = [("causal", "olmoe"), ("causal", "deepseek_v32"), ("encoder", "modernbert"), ("vision", "pixtral")]
ONCE_WRONG += [("vlm", "mistral3"), ("causal", "bart"), ("causal", "gpt2"), ("causal", "minimax")]
ONCE_WRONG += [("seq2seq", "pegasus_x"), ("causal", "qwen2_moe")]


def faults(row):
    results = [(name, *result) for name in sweep.NAMES for result in row.get(name, {}).items()]
    return [(name, label) for name, label, (verdict, _) in results if verdict in sweep.FAULTS]


@pytest.mark.parametrize("entry", [entry for entry in ONCE_WRONG if entry in ENTRIES], ids="-".join)
def test_what_was_wrong_is_right_or_loud(entry):
    row = sweep.examine(*entry)
    assert "no reference" not in row and not faults(row)
    assert row["npu_fused"].get("packed", ("right",))[0] in ("right", "refused")  # Never wrong with a mere notice.


def test_a_seeded_sample_is_right_or_loud():
    rows = [sweep.examine(*entry) for entry in random.Random(0).sample(ENTRIES, 10)]
    assert not {row["type"]: faults(row) for row in rows if faults(row)}
    assert sum(sweep.worst(row, "npu_fused") == "right" for row in rows if "npu_fused" in row) >= 2


def test_the_sweep_can_fail(monkeypatch):
    monkeypatch.setattr(model_call.ModelCall, "packing", model_call.Packing())
    assert ("npu_fused", "packed") in faults(sweep.examine("causal", "gpt_bigcode"))
