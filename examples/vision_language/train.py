"""Trains with Trainer, ZeRO-2, bf16 and gradient checkpointing. Resumes from the last whole checkpoint."""

import npu_compat  # noqa: F401

# isort: split
import argparse
import os
import signal
from pathlib import Path

import packing
import torch
from model import PackedVLConfig, PackedVLModel
from transformers import Trainer, TrainerCallback, TrainingArguments, set_seed

WHOLE = "all_ranks_saved"


class MarkWholeCheckpoints(TrainerCallback):
    """A rank that dies while saving leaves a folder that must not be resumed from."""

    def on_save(self, args, state, control, **_):
        torch.distributed.barrier()
        if state.is_world_process_zero:
            Path(args.output_dir, f"checkpoint-{state.global_step}", WHOLE).touch()


class KillLastRank(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_begin(self, args, state, control, **_):
        if state.global_step == self.step and args.process_index == args.world_size - 1:
            os.kill(os.getpid(), signal.SIGKILL)


def last_whole_checkpoint(out):
    folders = [mark.parent for mark in out.glob(f"checkpoint-*/{WHOLE}")]
    return str(max(folders, key=lambda folder: int(folder.name.split("-")[1]))) if folders else None


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    defaults = {"steps": 20, "save-every": 10, "pack-length": 512, "hidden": 128, "layers": 2, "kill-at": None}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    return parser.parse_args()


def main():
    options = parse_options()
    out, data = options.out, options.out / "data"
    arguments = TrainingArguments(
        output_dir=str(out),
        deepspeed=str(Path(__file__).with_name("zero2.json")),
        ddp_backend="nccl",
        bf16=True,
        tf32=True,
        gradient_checkpointing=True,
        gradient_checkpointing_kwargs={"use_reentrant": False},
        per_device_train_batch_size=1,  # One pack.
        max_steps=options.steps,
        learning_rate=3e-3,
        warmup_steps=2,
        logging_steps=1,
        save_steps=options.save_every,
        remove_unused_columns=False,
        disable_tqdm=True,
        report_to="none",
    )
    set_seed(arguments.seed)
    samples = packing.read_samples(data, "train")
    words = packing.build_vocabulary(samples)
    config = PackedVLConfig(words=words, hidden_size=options.hidden, num_hidden_layers=options.layers)
    packs = packing.fill_packs([packing.encode(sample, data, config) for sample in samples], options.pack_length)
    model = PackedVLModel(config)
    trainer = Trainer(
        model=model,
        args=arguments,
        train_dataset=packs,
        data_collator=lambda batch: batch[0],
        callbacks=[MarkWholeCheckpoints(), KillLastRank(options.kill_at)],
    )
    checkpoint = last_whole_checkpoint(out)
    if trainer.is_world_process_zero():
        print(f"{len(samples)} samples in {len(packs)} packs; starting from {checkpoint or 'scratch'}", flush=True)
    trainer.train(resume_from_checkpoint=checkpoint)
    trainer.save_state()

    if trainer.is_world_process_zero():
        model.eval()
        with torch.no_grad():
            logits = model(**{name: tensor.cuda() for name, tensor in packs[0].items()})["logits"]
        torch.save({"inputs": packs[0], "logits": logits, "parameters": model.num_parameters()}, out / "expected.pt")
        model.save_pretrained(out / "model", max_shard_size=model.num_parameters())  # Half of its bytes.
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
