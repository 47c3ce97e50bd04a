"""Peak memory and throughput of `npu-compat checkpoint` on two FP8 checkpoints, ten times apart in size.

    python benchmarks/checkpoint.py [--gigabytes 0.4] [--shard-gigabytes 0.2] [--folder DIR]

It needs no card, and 30 times --gigabytes of disk, which it gives back. It fails if a command's peak memory reaches
twice the largest shard plus 1 GB.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

EXPERT = (2048, 7168)  # One of DeepSeek-V3's expert matrices.
BLOCK = 128


def write_source(folder, shards, shard_bytes):
    import numpy as np

    from npu_compat.checkpoint.shard import Content, write

    generator = np.random.default_rng(0)
    codes = generator.integers(0, 0x7F, EXPERT, np.uint8) | generator.integers(0, 2, EXPERT, np.uint8) << 7
    scales = generator.uniform(1e-5, 1e-3, [side // BLOCK for side in EXPERT]).astype(np.float32)
    folder.mkdir()
    weight_map = {}
    for layer in range(shards):
        tensors, file = {}, f"model-{layer + 1:05}-of-{shards:05}.safetensors"
        for expert in range(max(1, round(shard_bytes / codes.size))):
            name = f"model.layers.{layer}.mlp.experts.{expert}.up_proj.weight"
            tensors[name] = Content("F8_E4M3", codes.shape, codes)
            tensors[f"{name}_scale_inv"] = Content("F32", scales.shape, scales)
        write(folder / file, tensors)
        weight_map |= dict.fromkeys(tensors, file)
    scheme = {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]}
    (folder / "config.json").write_text(json.dumps({"torch_dtype": "bfloat16", "quantization_config": scheme}))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def measure(*arguments):
    """Peak resident bytes, processor seconds and elapsed seconds of one command."""
    command = [sys.executable, "-m", "npu_compat", "checkpoint", *map(str, arguments)]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(printed)
    return usage.ru_maxrss * 1024, usage.ru_utime + usage.ru_stime, time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gigabytes", type=float, default=0.4, help="size of the smaller checkpoint")
    parser.add_argument("--shard-gigabytes", type=float, default=0.2)
    parser.add_argument("--folder", help="where to put the files (default: the system's temporary folder)")
    options = parser.parse_args()

    print("| Source | Command | Peak memory | Limit | MB per CPU-second | MB per second |")
    print("|---|---|---|---|---|---|")
    within_limit = True
    fewer_shards = max(1, round(options.gigabytes / options.shard_gigabytes))
    for shards in (fewer_shards, 10 * fewer_shards):
        with tempfile.TemporaryDirectory(dir=options.folder) as root:
            source, result = Path(root, "source"), Path(root, "result")
            # In a process of its own, since a child's peak memory starts from its parent's.
            writer = multiprocessing.Process(target=write_source, args=(source, shards, options.shard_gigabytes * 1e9))
            writer.start()
            writer.join()
            sizes = [file.stat().st_size / 1e6 for file in source.glob("*.safetensors")]
            total, limit = sum(sizes), 2 * max(sizes) + 1000
            commands = {"verify": ["verify", source]}
            commands |= {f"convert --to {to}": ["convert", source, result, "--to", to] for to in ("bf16", "w8a8")}
            for label, arguments in commands.items():
                peak, processor, elapsed = measure(*arguments)
                shutil.rmtree(result, ignore_errors=True)
                within_limit &= peak / 1e6 < limit
                print(
                    f"| {total / 1000:.2f} GB in {shards} shards | `{label}` | {peak / 1e6:,.0f} MB | {limit:,.0f} MB "
                    f"| {total / processor:,.0f} | {total / elapsed:,.0f} |",
                    flush=True,
                )
    return 0 if within_limit else "The memory limit was exceeded."


if __name__ == "__main__":
    sys.exit(main())
