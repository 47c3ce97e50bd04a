"""Compares fused attention on the card with eager attention on the CPU, in every architecture of transformers.

    npu-compat run --emulate scripts/architectures/sweep.py RESULTS.jsonl [MODEL_TYPE...]

A second run goes on where the first stopped, and named model types are run again. The exit status is 1 if any result is
"wrong" or "worse than CUDA".
"""

import argparse
import collections
import contextlib
import gc
import json
import logging
import sys
import warnings
from pathlib import Path
from unittest import mock

import scenarios
import torch
import transformers
from tiny_models import build, entries, tiny_config

from npu_compat.core import routes

FUSED, FLASH = NAMES = ("npu_fused", "flash_attention_2")
TOLERANCE = 1e-3  # Of the largest value.
# From the best to the worst. An architecture counts under its worst scenario.
VERDICTS = (
    "right",
    "refused",  # It cannot be built under this name, or a scenario raises an error.
    "notice",  # It differs, and a notice says so.
    "upstream",  # It differs, and so does transformers' own sdpa on the CPU, or its eager attention on the card.
    "worse than CUDA",  # It raises an error that transformers' own route to flash-attn does not.
    "wrong",
)
FAULTS = VERDICTS[-2:]


def described(error):
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:160]}"


def agrees(actual, expected):
    if actual.shape != expected.shape:
        return False
    counts = expected.abs() < 1e20  # Not the logits that a model suppresses.
    return bool((actual.float() - expected)[counts].abs().max() <= TOLERANCE * expected[counts].abs().max())


def notices_of_wrong_results():
    return [entry["why"] for entry in routes.snapshot()["fallbacks"] if entry["kind"] in ("wrong", "precision")]


@contextlib.contextmanager
def as_on_cuda():
    """transformers' own masks and unpadding, over the flash_attn stand-in."""
    from transformers import masking_utils, modeling_flash_attention_utils

    unpad, masks = modeling_flash_attention_utils._get_unpad_data, transformers.AttentionMaskInterface._global_mapping
    with (
        mock.patch.dict(masks, {FLASH: masking_utils.flash_attention_mask}),
        mock.patch.object(modeling_flash_attention_utils, "_get_unpad_data", lambda mask: unpad(mask)),
    ):
        yield


class Architecture:
    def __init__(self, kind, model_type, is_plain):
        self._class = getattr(transformers, entries()[kind, model_type])
        self._config = tiny_config(kind, model_type, self._class, is_plain)
        self._eager = build(self._class, self._config, "eager")
        self._scenarios = scenarios.BY_KIND[kind](self._eager)
        self._expected, first = {}, next(iter(self._scenarios))
        for label, scenario in self._scenarios.items():
            with contextlib.suppress(Exception) if label != first else contextlib.nullcontext():
                self._expected[label] = scenario(self._eager)

    def _twin(self, name, device="npu"):
        return build(self._class, self._config, name, self._eager.state_dict()).to(device)

    def verdicts(self, name):
        routes.reset()
        try:
            model = self._twin(name)
        except Exception as error:
            return {"build": ("refused", described(error))}
        at_build = notices_of_wrong_results()
        return {label: self._verdict(model, name, label, at_build) for label in self._expected}

    def _verdict(self, model, name, label, at_build):
        scenario = self._scenarios[label]
        routes.reset()
        try:
            if agrees(scenario(model), self._expected[label]):
                return "right", " ".join(notices_of_wrong_results())
        except Exception as error:
            with as_on_cuda():
                is_worse = name == FLASH and self._is_right(label, lambda: model)
            return "worse than CUDA" if is_worse else "refused", described(error)
        if notices := at_build + notices_of_wrong_results():
            return "notice", notices[0]
        # Eager attention never parts packed samples, so it excuses nothing there.
        for control in () if "packed" in label else (("sdpa", "cpu"), ("eager", "npu")):
            if self._is_right(label, lambda control=control: self._twin(*control)) is False:
                return "upstream", "{} on the {}".format(*control)
        return "wrong", ""

    def _is_right(self, label, make_model):
        """None if it cannot run."""
        with contextlib.suppress(Exception):
            return agrees(self._scenarios[label](make_model()), self._expected[label])


def examine(kind, model_type):
    """The verdict on each scenario under each name, or why there is no reference."""
    row = {"kind": kind, "type": model_type}
    for is_plain in (False, True):
        try:
            architecture = Architecture(kind, model_type, is_plain)
        except Exception as error:
            why = described(error)
        else:
            return row | {name: architecture.verdicts(name) for name in NAMES}
    return row | {"no reference": why}


def worst(row, name):
    return max((verdict for verdict, _ in row[name].values()), key=VERDICTS.index)


def summary(rows):
    compared = [row for row in rows if "no reference" not in row]
    yield f"transformers {transformers.__version__}, torch {torch.__version__}: {len(rows)} entries, of which "
    yield f"{len(compared)} run with eager attention at a tiny size.\n"
    for name in NAMES:
        by_verdict = collections.defaultdict(list)
        for row in compared:
            by_verdict[worst(row, name)].append(row["type"])
        yield f"\n{name}\n"
        for verdict in VERDICTS:
            types = "" if verdict == "right" else " ".join(sorted(set(by_verdict[verdict])))
            yield f"  {verdict}: {len(by_verdict[verdict])}  {types}\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("model_types", nargs="*")
    options = parser.parse_args()
    if unknown := set(options.model_types) - {model_type for _, model_type in entries()}:
        parser.error(f"this transformers has no model type {', '.join(sorted(unknown))}")
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    with options.results.open("a+") as file:
        file.seek(0)
        rows = {(row["kind"], row["type"]): row for row in map(json.loads, file)}
        for entry in entries():
            if entry[1] in options.model_types if options.model_types else entry not in rows:
                rows[entry] = examine(*entry)
                print(json.dumps(rows[entry]), file=file, flush=True)
                gc.collect()
                gc.freeze()  # Or each later collection would walk through every imported model's classes.
    print(*summary(list(rows.values())), sep="")
    return any(worst(row, name) in FAULTS for row in rows.values() for name in NAMES if name in row)


if __name__ == "__main__":
    sys.exit(main())
