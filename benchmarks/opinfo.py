"""torch's OpInfo samples on the cards against the CPU, under npu_compat and under transfer_to_npu.

    npu-compat run --emulate -- python benchmarks/opinfo.py [--only TEXT] [--samples N] [--json]

A pair of operator and dtype passes if every sample gives the CPU's dtypes, shapes and values: forward, backward, in
place and with out=. It needs the package expecttest.
"""

import argparse
import collections
import importlib
import json
import os
import re
import subprocess
import sys
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/helpers"))
import support

LAYERS = {"npu_compat": "npu_compat", "transfer_to_npu": "torch_npu.contrib.transfer_to_npu"}


def measure(layer, options):
    """Each pair's fault, "" where it has none."""
    import torch

    importlib.import_module(LAYERS[layer])
    import opinfo_comparison
    import opinfo_samples
    from recorder import each_in_a_child

    warnings.simplefilter("ignore")
    if layer == "transfer_to_npu":  # It has no compute capability, and torch's samples ask for one as they load.
        torch.cuda.get_device_capability = lambda device=None: (8, 0)
    ops = [op for op in opinfo_samples.operators() if re.search(options.only, opinfo_samples.name_of(op))]
    pairs = opinfo_samples.pairs(ops)
    outcomes = each_in_a_child(lambda pair: [opinfo_comparison.first_fault(*pair, options.samples)], pairs, seconds=120)
    names = (f"{opinfo_samples.name_of(op)} {opinfo_samples.short(dtype)}" for op, dtype in pairs)
    faults = {name: (outcome or ["the process died"])[0] for name, outcome in zip(names, outcomes, strict=True)}
    return {name: fault for name, fault in faults.items() if fault is not None}


def in_a_new_process(layer):
    with tempfile.NamedTemporaryFile("r") as file:
        command = [sys.executable, *sys.argv, "--measure", layer, file.name]
        subprocess.run(command, env=support.card_environment(), stdout=subprocess.DEVNULL, check=True)
        return json.load(file)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="a regular expression for the operators' names")
    parser.add_argument("--samples", type=int, default=4, help="the most samples for each pair")
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=list(LAYERS))
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        layer, file = options.measure
        Path(file).write_text(json.dumps(measure(layer, options)))
        return
    with ThreadPoolExecutor() as pool:
        faults = dict(zip(options.layers, pool.map(in_a_new_process, options.layers), strict=True))
    if not all(faults.values()):
        sys.exit(f"no operator's name matches {options.only!r}")
    emulated = bool(os.environ.get("NPU_COMPAT_EMULATED"))
    if options.json:
        print(json.dumps({"version": 1, "emulated": emulated, "faults": faults}))
        return
    print(f"Up to {options.samples} samples for each pair{', on emulated cards' * emulated}.\n")
    print("| Layer | Pairs | Pass | Share |\n|---|--:|--:|--:|")
    for layer, each in faults.items():
        passed = sum(not fault for fault in each.values())
        print(f"| {layer} | {len(each)} | {passed} | {passed / len(each):.2%} |")
    failing = collections.defaultdict(dict)
    for pair, fault in faults.get("npu_compat", {}).items():
        if fault:
            failing[pair.split()[0]][pair.split()[1]] = fault
    print("\n| Fails under npu_compat | Dtypes | First fault |\n|---|---|---|")
    for name, by_dtype in failing.items():
        print(f"| {name} | {' '.join(by_dtype)} | {next(iter(by_dtype.values()))} |")


if __name__ == "__main__":
    main()
