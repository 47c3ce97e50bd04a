"""Runs torch_npu's real C++ over a CANN that only writes down its calls, and judges those by CANN's own dtype lists.

The emulator skips that C++, and shares its table of rules with the layer. This check shares nothing with either.
"""

import csv
import ctypes
import functools
import importlib.util
import json
import os
import re
import signal
import subprocess
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent
VARIABLE = "RECORDER"
MOST_DIMENSIONS = 8
# By aclDataType.
DTYPES = {
    0: "float32", 1: "float16", 2: "int8", 3: "int32", 4: "uint8", 6: "int16", 9: "int64", 11: "float64", 12: "bool",
    16: "complex64", 17: "complex128", 27: "bfloat16",
}  # fmt: skip
# What op-plugin says when it refuses a dtype itself. Most other errors come from values that were never computed.
OWN_REFUSAL = re.compile(
    r"only support(ed)? float|not support torch\.fp64|should not be float64|_npu\" not implemented for|"
    r"input must be half|expected dtype \w+ but got dtype",
    re.IGNORECASE,
)


class Refusal(NamedTuple):
    operator: str
    what: str  # A dtype, or "rank".
    source: str


def environment(folder, start, library_source="recorder.cpp"):
    """`start`, the variables of an emulated process, with the recorder in place of the emulator's kernels."""
    package = Path(importlib.util.find_spec("torch_npu").origin).parent
    names = set(re.findall(rb"(aclnn\w+?)GetWorkspaceSize", (package / "lib/libtorch_npu.so").read_bytes()))
    source = (HERE / library_source).read_text() + "".join(f"OPERATOR({name.decode()})\n" for name in sorted(names))
    library = f"{folder}/libopapi.so"
    command = ["c++", "-shared", "-fPIC", "-Wl,-Bsymbolic", "-xc++", "-", "-o", library]
    subprocess.run(command, input=source, text=True, check=True)
    kept = {
        name: value for name, value in start.items() if not name.startswith(("_NPU_COMPAT", "NPU_COMPAT_EMULATED_"))
    }
    others = [entry for entry in start.get("PYTHONPATH", "").split(os.pathsep) if "npu_compat/" not in entry]
    return {
        **kept,
        VARIABLE: library,
        "LD_PRELOAD": library,
        "LD_LIBRARY_PATH": f"{folder}:{start['ASCEND_HOME_PATH']}/lib64",
        "PYTHONPATH": os.pathsep.join([str(package.parent), str(HERE.parent), *filter(None, others)]),
    }


@functools.cache
def _journal():
    take = ctypes.CDLL(os.environ[VARIABLE]).takeJournal
    take.restype = ctypes.c_char_p
    return take


def calls():
    """Each call of CANN since the last time: its name, and the position, dtype and rank of its tensors."""
    lines = map(str.split, _journal()().decode().splitlines())
    return [(name, [tuple(map(int, tensor.split(":"))) for tensor in tensors]) for name, *tensors in lines]


@functools.cache
def _support():
    with open(HERE / "cann_support.tsv", encoding="utf-8") as file:
        return {(row["operator"], int(row["position"])): row for row in csv.DictReader(file, delimiter="\t")}


def refusals(recorded):
    for name, tensors in recorded:
        for position, dtype, rank in tensors:
            row = _support().get((name, position))
            if row and DTYPES.get(dtype) in row["refused"].split():
                yield Refusal(name, DTYPES[dtype], row["source"])
            if rank > MOST_DIMENSIONS and name != "aclnnInplaceZero":
                yield Refusal(name, "rank", "")


def each_in_a_child(function, items, seconds=30):
    """`function` of each item, or None where it crashed, as values that were never computed can make it.

    The card must not have started in this process, which forks.
    """
    results = []
    while len(results) < len(items):
        reader, writer = os.pipe()
        if (child := os.fork()) == 0:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            try:
                for item in items[len(results) :]:
                    signal.alarm(seconds)
                    os.write(writer, json.dumps(function(item)).encode() + b"\n")
                os._exit(0)
            finally:
                os._exit(1)
        os.close(writer)
        with os.fdopen(reader) as lines:
            results += map(json.loads, lines)
        results += [None] * bool(os.waitpid(child, 0)[1])
    return results
