"""What the layer adds to a call and to start-up, beside bare torch_npu and transfer_to_npu.

    npu-compat run --emulate -- python benchmarks/overhead.py [--json]

The calls compute nothing, so these are times of the host's Python and C++, not of an NPU. For that, the kernels of the
matrix products and element-wise operators are replaced, alike for each layer, by one that returns at once. The last
column counts the layer's own Python functions that a call enters, which no noise can blur.
"""

import argparse
import functools
import json
import os
import subprocess
import sys
import time
import timeit

LAYERS = {
    "bare": "pass",
    "transfer_to_npu": "import warnings; warnings.showwarning = print; import torch_npu.contrib.transfer_to_npu",
    "npu_compat": "import npu_compat; os.environ['NPU_COMPAT'] = '1'; npu_compat.activate()",
}
# CARD is "npu" for bare torch_npu, and "cuda" for the layers.
SUMMED = [
    "torch.empty(2)",
    "torch.empty(2, dtype=torch.half)",
    "torch.empty(2, device=CARD)",
    "torch.empty(2, device=device)",
    "torch.empty(2, device=x.device)",
    "x.to(CARD)",
    "x.to(device)",
    "x.to(torch.float)",
    "x.to(device, torch.float)",
    "x.to(device, non_blocking=True)",
    "x.to(device=device, dtype=torch.float)",
    "x.to(x)",
    "x.new_empty(2)",
    "x.contiguous()",
    "x.device",
    "x.view(2)",
    "x.reshape(2)",
    "x.float()",
    "a + a",
    "m @ m",
    "torch.mm(m, m)",
    "torch.addmm(m, m, m)",
    "m + m",
    "m * m",
    "m.tanh()",
]
EMPTIED_KERNELS = ["matmul", "mm", "addmm", "add.Tensor", "mul.Tensor", "tanh"]
QUESTIONS = ["x.device.type", "x.is_cuda", "device == device"]
CALLS, ROUNDS, STARTS = 2000, 60, 5


def serve(layer):
    """Times each statement that arrives, so that the layers take turns and a busy machine slows them alike."""
    import torch

    result = torch.empty(2, 2, device="npu")
    kernels = torch._C._dispatch_library("IMPL", "aten", "", __file__, 0)
    for name in EMPTIED_KERNELS:
        kernels.impl(name, "PrivateUse1", lambda *args, **kwargs: result, False)
    exec(LAYERS[layer], {"os": os})
    card = "npu" if layer == "bare" else "cuda"
    names = {"torch": torch, "CARD": card, "device": torch.device(card, 0), "a": torch.ones(2), "__name__": "__main__"}
    names.update(x=torch.empty(2, device=card), m=torch.empty(2, 2, device=card))
    for statement in sys.stdin:
        if statement.startswith("count "):
            print("=", layer_calls(statement.removeprefix("count "), names), flush=True)
            continue
        seconds = timeit.timeit(statement, timer=time.thread_time, number=CALLS, globals=names)
        print("=", seconds / CALLS * 1e9, flush=True)


def layer_calls(statement, names):
    entered = []
    sys.setprofile(lambda frame, event, _: event == "call" and entered.append(frame.f_globals.get("__name__", "")))
    exec(statement, names)
    sys.setprofile(None)
    return sum(module.startswith("npu_compat.") for module in entered)


def start(*arguments, **options):
    # The layer is off at start-up, even under `npu-compat run`.
    environment = {**os.environ, "NPU_COMPAT": "0", "OMP_NUM_THREADS": "1"}
    paths = environment.get("PYTHONPATH", "").split(os.pathsep)
    environment["PYTHONPATH"] = os.pathsep.join(path for path in paths if "npu_compat/processes" not in path)
    for variable in ("PYTHONDONTWRITEBYTECODE", "_NPU_COMPAT_CHILDREN"):
        environment.pop(variable, None)
    command = [sys.executable, "-W", "ignore", *arguments]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True, **options)


def answer(process):
    for line in process.stdout:
        if line.startswith("= "):
            return float(line[2:])
    raise RuntimeError(f"{process.args} ended without an answer")


def call_times(rounds):
    servers = {layer: start(__file__, "--serve", layer, stdin=subprocess.PIPE) for layer in LAYERS}
    best = {statement: dict.fromkeys(LAYERS, float("inf")) for statement in SUMMED + QUESTIONS}
    for _ in range(rounds):
        for statement, row in best.items():
            for layer, server in servers.items():
                print(statement, file=server.stdin, flush=True)
                row[layer] = min(row[layer], answer(server))
    counts = {}
    for statement in best:
        print("count", statement, file=servers["npu_compat"].stdin, flush=True)
        counts[statement] = int(answer(servers["npu_compat"]))
    for server in servers.values():
        server.communicate()
    return best, counts


def import_time(before, statement, starts):
    source = f"import os, time; {before}; t = time.process_time(); {statement}; print('=', time.process_time() - t)"
    times = []
    for _ in range(starts):
        with start("-c", source) as process:
            times.append(answer(process) * 1e3)
    return min(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--starts", type=int, default=STARTS)
    parser.add_argument("--serve", choices=LAYERS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve(options.serve)
    calls, counts = call_times(options.rounds)
    added = {layer: sum(calls[s][layer] - calls[s]["bare"] for s in SUMMED) for layer in list(LAYERS)[1:]}
    ours = "import npu_compat; assert npu_compat.status()['active']"
    timed = functools.partial(import_time, starts=options.starts)
    imports = {
        "torch with torch_npu": timed("pass", "import torch"),
        "transfer_to_npu after torch": timed("import torch", LAYERS["transfer_to_npu"]),
        "npu_compat after torch": timed("import torch; del os.environ['NPU_COMPAT']", ours),
        "npu_compat without torch": timed("del os.environ['NPU_COMPAT']", ours),
    }
    emulated = bool(os.environ.get("NPU_COMPAT_EMULATED"))
    if options.json:
        figures = {"call_ns": calls, "layer_calls": counts, "added_ns": added, "import_ms": imports}
        print(json.dumps({"version": 1, "emulated": emulated, **figures}))
        return None
    where = ", on emulated cards" * emulated
    print(f"Host CPU time{where}. Nanoseconds a call, best of {options.rounds} rounds of {CALLS}.\n")
    print(f"| Call | {' | '.join(LAYERS)} | Calls into npu_compat |\n|---|--:|--:|--:|--:|")
    for statement, row in calls.items():
        print(f"| `{statement}` | {' | '.join(f'{ns:.0f}' for ns in row.values())} | {counts[statement]} |")
    print(f"| added, over the first {len(SUMMED)} | | {' | '.join(f'{ns:.0f}' for ns in added.values())} | |")
    print(f"\nnpu_compat adds {added['npu_compat'] / added['transfer_to_npu']:.1%} of what transfer_to_npu adds.\n")
    print("| Import | Milliseconds |\n|---|--:|")
    for name, milliseconds in imports.items():
        print(f"| {name} | {milliseconds:.0f} |")
    share = imports["npu_compat after torch"] / imports["transfer_to_npu after torch"]
    print(f"\nAfter torch, our import takes {share:.1%} of the time of transfer_to_npu's.")
    return None


if __name__ == "__main__":
    main()
