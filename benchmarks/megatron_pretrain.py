"""Runs Megatron-LM's own pretrain_gpt.py on two cards, and compares its losses with a plain float32 loop.

    npu-compat run --emulate -- python benchmarks/megatron_pretrain.py MEGATRON_LM_CHECKOUT [CASE ...]

The checkout needs Triton and pybind11. The flags give only the model, the data and the parallelism. Every case starts
from one checkpoint, which is saved under yet another parallelism. The exit status is 1 if a case fails.
"""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.distributed.checkpoint as checkpoints

CHECKOUT = Path(sys.argv[1]).resolve()
sys.path[:0] = [str(CHECKOUT), str(Path(__file__).parents[1] / "tests" / "helpers")]

import plain_gpt  # noqa: E402

LENGTH, BATCH, STEPS, LR = 32, 8, 10, 3e-3
FLAGS = f"""
    --num-layers 2 --hidden-size 64 --ffn-hidden-size 128 --num-attention-heads {plain_gpt.HEADS} --swiglu
    --group-query-attention --num-query-groups {plain_gpt.GROUPS} --position-embedding-type rope --normalization RMSNorm
    --disable-bias-linear --untie-embeddings-and-output-weights --attention-dropout 0 --hidden-dropout 0
    --init-method-std 0.08 --seq-length {LENGTH} --max-position-embeddings {LENGTH} --bf16 --use-distributed-optimizer
    --micro-batch-size 2 --global-batch-size {BATCH} --train-iters 30 --lr {LR} --lr-decay-style constant
    --tokenizer-type NullTokenizer --vocab-size 255 --split 100,0,0 --eval-iters 0 --eval-interval 1000
    --log-interval 1 --num-workers 0
"""
EXPERTS = f"--num-experts 4 --moe-router-topk {plain_gpt.TOP_K} --moe-grouped-gemm"
CASES = {
    "tensor": ("", "--tensor-model-parallel-size 2 --sequence-parallel"),
    "pipeline": ("", "--pipeline-model-parallel-size 2"),
    "context": ("", "--context-parallel-size 2"),
    "expert": (EXPERTS, "--expert-model-parallel-size 2"),
    "data": ("", ""),
}
# Each token is the one before plus 1, 2 or 3, so that there is something to learn.
TOKENS = torch.randint(1, 4, (300 * LENGTH,), generator=torch.Generator().manual_seed(0)).cumsum(0) % 61


def kill_descendants(process):
    """The ranks start processes of their own to write checkpoints, and those would outlive them."""
    for thread in Path(f"/proc/{process}/task").glob("*"):
        with contextlib.suppress(OSError):  # A process may end meanwhile.
            for child in map(int, (thread / "children").read_text().split()):
                os.kill(child, signal.SIGSTOP)
                kill_descendants(child)
                os.kill(child, signal.SIGKILL)


def pretrain(folder, flags, ranks=2, kill_after=None):
    """The loss of each step, by its number."""
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    data = ["--data-path", folder / "tokens", "--data-cache-path", folder / "cache"]
    command = [sys.executable, *launcher, "pretrain_gpt.py", *data, *FLAGS.split(), *flags.split()]
    environment = {**os.environ, "CUDA_DEVICE_MAX_CONNECTIONS": "1", "PYTHONUNBUFFERED": "1"}
    losses, lines = {}, []
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=CHECKOUT, env=environment, **options) as job:
        for line in job.stdout:
            lines.append(line)
            if match := re.search(r"iteration +(\d+)/.*lm loss: (\S+)", line):
                losses[int(match[1])] = float(match[2])
                if int(match[1]) == kill_after:
                    kill_descendants(job.pid)
    if job.returncode and kill_after not in losses:
        sys.exit("".join(lines[-120:]))
    # Newer releases log a run's second step as the mean of its first two.
    if len(losses) > 1 and "should_reset" in (CHECKOUT / "megatron/training/training.py").read_text():
        first = min(losses)
        losses[first + 1] = 2 * losses[first + 1] - losses[first]
    return losses


def first_weights(folder, model_flags):
    """A checkpoint of the untrained model, and its weights under the plain model's names."""
    saved = folder / ("experts" if model_flags else "dense")
    if not saved.exists():
        pretrain(folder, f"{model_flags} --lr 0 --save {saved} --save-interval 1 --exit-interval 1 --no-save-optim", 1)
    reader = checkpoints.FileSystemReader(saved / "iter_0000001")
    entries = reader.read_metadata().state_dict_metadata.items()
    stacked = {name: torch.empty(entry.size) for name, entry in entries if name.endswith("weight")}
    checkpoints.load(stacked, storage_reader=reader, no_dist=True)
    weights = {name: each for name, each in stacked.items() if ".layers." not in name}
    for name in stacked.keys() - weights.keys():
        for layer, weight in enumerate(stacked[name]):
            own = name.replace("layers.", f"layers.{layer}.").replace("experts.experts", "experts")
            own = own.replace("mlp.linear_fc1.layer_norm_", "pre_mlp_layernorm.") if model_flags else own
            weights |= {f"{own}{n}": each for n, each in enumerate(weight)} if ".experts." in own else {own: weight}
    return saved, weights


def follows_the_plain_loop(folder, name):
    model_flags, parallelism = CASES[name]
    saved, weights = first_weights(folder, model_flags)
    losses = pretrain(folder, f"{model_flags} {parallelism} --load {saved} --finetune --exit-interval {STEPS}")
    order = np.load(next((folder / "cache").glob("*train-shuffle_index.npy")))[: STEPS * BATCH].reshape(STEPS, BATCH)
    windows = TOKENS.unfold(0, LENGTH + 1, LENGTH)
    batches = [[(windows[sample, :-1], windows[sample, 1:]) for sample in batch.tolist()] for batch in order]
    expected = [loss for loss, _ in plain_gpt.train(weights, batches, LR)]
    worst = max(abs(losses[step] / loss - 1) for step, loss in enumerate(expected, 1))
    print(f"{name}: loss {losses[1]:.4f} to {losses[STEPS]:.4f}, at most {worst:.3%} from the plain loop", flush=True)
    return worst <= 0.01


def resumes(folder):
    flags = f"--attention-dropout 0.1 --hidden-dropout 0.1 --save {folder}/run --load {folder}/run --save-interval 10"
    killed, resumed = pretrain(folder, flags, kill_after=15), pretrain(folder, f"{flags} --exit-interval 15")
    # The log has six decimals.
    same = sum(abs(resumed[step] - killed[step]) < 2e-6 for step in range(11, 16))
    print(f"resume: killed after step 15, went on at step {min(resumed)}, and {same} of 5 losses are the same")
    return same == 5


def main():
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        builder = IndexedDatasetBuilder(f"{folder}/tokens.bin")
        builder.add_document(TOKENS, [len(TOKENS)])
        builder.finalize(f"{folder}/tokens.idx")
        names = sys.argv[2:] or [*CASES, "resume"]
        results = [resumes(folder) if name == "resume" else follows_the_plain_loop(folder, name) for name in names]
    sys.exit(not all(results))


main()
