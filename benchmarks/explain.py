"""Speed and peak memory of `npu-compat explain`, on made-up logs piped to it. Each log ends with one real error.

python benchmarks/explain.py [MEGABYTES]
"""

import json
import os
import random
import subprocess
import sys
import sysconfig
from pathlib import Path

ERROR = "RuntimeError: NPU out of memory. Tried to allocate 2.00 GiB"
PIECE_BYTES = 4 << 20


def training_lines(template):
    generator = random.Random(0)
    return [
        template.format(rank=step % 8, step=step, loss=generator.random() * 3, rate=generator.random() / 1e4)
        for step in range(500_000, 560_000)
    ]


def logs():
    plain = training_lines("[rank{rank}]: 2026-01-05 10:00:00 INFO step {step} loss {loss:.6f} lr {rate:.3e}")
    coloured = training_lines(
        "\x1b[32m[rank{rank}]\x1b[0m \x1b[1mINFO\x1b[0m step {step} loss {loss:.6f} lr {rate:.3e}"
    )
    warning = "[W105 10:00:00.1 VariableFallbackKernel.cpp:51] Warning: Device do not support double dtype now"
    source = b"".join(path.read_bytes() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    yield "training log", "\n".join([*plain, ""]).encode(), "utf-8"
    yield "with colour codes", "\n".join([*coloured, ""]).encode(), "utf-8"
    yield "UTF-16, CRLF", "\r\n".join([*plain, ""]).encode("utf-16-le"), "utf-16-le"
    yield "carriage returns only", "\r".join([*plain, ""]).encode(), "utf-8"
    yield "one line", " ".join(plain).encode(), "utf-8"
    yield "few lines alike (Python source)", source[:PIECE_BYTES], "utf-8"
    yield "a known warning on every line", f"{warning}\n".encode() * 40_000, "utf-8"


def measure(piece, encoding, megabytes):
    command = [sys.executable, "-m", "npu_compat", "explain", "--json", "-"]
    child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    repeats = max(megabytes * 10**6 // len(piece), 1)
    for _ in range(repeats):
        child.stdin.write(piece)
    child.stdin.flush()
    # ru_maxrss would start from this process's own size.
    status = Path(f"/proc/{child.pid}/status").read_text()
    peak = int(status.split("VmHWM:")[1].split()[0]) / 1024
    child.stdin.write(ERROR.encode(encoding))
    child.stdin.close()
    findings = json.load(child.stdout)["findings"]
    usage = os.wait4(child.pid, 0)[2]
    assert findings[0]["name"] == "out-of-memory", findings
    return repeats * len(piece) / 1e6 / (usage.ru_utime + usage.ru_stime), peak


def main():
    megabytes = int(sys.argv[1]) if len(sys.argv) > 1 else 1000
    print(f"| Log of {megabytes} MB | MB per CPU second | Peak memory (MiB) |\n|---|---|---|")
    for name, piece, encoding in logs():
        speed, peak = measure(piece, encoding, megabytes)
        print(f"| {name} | {speed:.0f} | {peak:.0f} |", flush=True)


if __name__ == "__main__":
    main()
