"""Sends torch's OpInfo samples through torch_npu's real C++, and writes down what a card would refuse or misshape.

It runs in the environment that tests/helpers/recorder makes. The arguments are the file to write, the module to
import first, and a regular expression for the operators' names.
"""

import importlib
import json
import re
import sys
import warnings
from pathlib import Path

import torch  # noqa: F401

import recorder

SAMPLES = 2
# The shapes of these follow values, which the recorder does not compute.
SHAPED_BY_VALUES = re.compile(r"masked_select|unique|bincount|nonzero|argwhere|one_hot|combinations|repeat_interleave")


def first_fault(pair):
    op, dtype = pair
    verdict = None
    for name, run, expected in opinfo_comparison.trials(op, dtype, SAMPLES):
        recorder.calls()
        faults = []
        try:
            actual = run("npu")
            if name != "backward" and re.fullmatch(r"_?native_\w+_norm\w*", op.name):
                actual, expected = actual[0], expected[0]  # The rest are statistics, which CUDA too keeps in float32.
            if not SHAPED_BY_VALUES.search(op.name):
                faults.append(opinfo_comparison.difference_in_form(actual, expected))
        except Exception as error:
            if recorder.OWN_REFUSAL.search(str(error)):
                faults.append(str(error).splitlines()[0])
        faults += [f"{refusal.operator} refuses {refusal.what}" for refusal in recorder.refusals(recorder.calls())]
        if fault := next(filter(None, faults), None):
            return f"{name}: {fault}"
        verdict = ""
    return verdict


if __name__ == "__main__":
    file, layer, only = sys.argv[1:]
    importlib.import_module(layer)
    import opinfo_comparison
    import opinfo_samples

    warnings.simplefilter("ignore")
    pairs = opinfo_samples.pairs(op for op in opinfo_samples.operators() if re.search(only, opinfo_samples.name_of(op)))
    names = [f"{opinfo_samples.name_of(op)} {opinfo_samples.short(dtype)}" for op, dtype in pairs]
    Path(file).write_text(json.dumps(dict(zip(names, recorder.each_in_a_child(first_fault, pairs), strict=True))))
