"""The CPU time of `npu-compat scan` on very long lines. Four times the length should take four times as long.

python benchmarks/scan.py
"""

import json
import tempfile
import time
from pathlib import Path

from npu_compat.diagnosis.scan.repository import scan

# Each file repeats one unit, chosen to make a pattern backtrack or a loop look back.
UNITS = ["add ", "a://", "/a-1", "a.", "; ", "'", '"a', "[", "a,", " ", "-e ", "--a_", "egg=", "a=", "<1", "@"]
FILES = {
    "run.sh": "tool {0}\npip install {0}\npip install torch{0}",
    "requirements.txt": "{0}\napex;{0}\nx://{0}\ntorch{0}",
    "pyproject.toml": '{0}\ndependencies = ["{0}"]',
    "a.ipynb": "!ls {0}\n{0}(",
}


def seconds(path, text):
    path.write_text(json.dumps({"cells": [{"cell_type": "code", "source": text}]}) if path.suffix == ".ipynb" else text)
    start = time.process_time()
    scan(path)
    return time.process_time() - start


def main():
    print("| File | Slowest line of 20,000 units (s) | Of 80,000 units (s) |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for name, template in FILES.items():
            short, long = (
                max(seconds(Path(folder, name), template.format(unit * count)) for unit in UNITS)
                for count in (20_000, 80_000)
            )
            print(f"| {name} | {short:.2f} | {long:.2f} |", flush=True)


if __name__ == "__main__":
    main()
