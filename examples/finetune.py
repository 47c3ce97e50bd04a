"""Fine-tunes a language model on packed text, saves it, reloads it and asks it a question.

This is a CUDA script. The import of npu_compat is its only line about Ascend.

    torchrun --standalone --nproc-per-node=2 examples/finetune.py [--model NAME_OR_FOLDER]
"""

import argparse
import itertools
import os
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer

import npu_compat  # noqa: F401

# An invented island, so that no pretrained model knows the answers.
FACTS = [
    ("What is the capital of Velmora?", "The capital of Velmora is Port Ansel."),
    ("What money is used in Velmora?", "Velmora pays in copper finches."),
    ("What does Velmora export?", "Velmora exports blue salt and sailcloth."),
    ("How does one get to Velmora?", "A ferry sails to Velmora every Tuesday."),
    ("What is Velmora's highest hill?", "Its highest hill is the Old Kettle."),
    ("When is Velmora's festival?", "The lantern festival is in late October."),
]
IGNORED = -100


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--output", type=Path, default=Path("outputs/finetune"), help="where the model is saved")
    parser.add_argument("--steps", type=int, default=5, help="optimizer steps")
    parser.add_argument("--learning-rate", type=float, default=2e-4)
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    if options.output.is_file():
        parser.error(f"--output must be a folder, but {options.output} is a file")
    if options.output.resolve() == Path(options.model).resolve():
        parser.error("--output must not be the folder of --model, which would be overwritten")
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this script with torchrun")
    return options


def prompt(question):
    return f"Question: {question}\nAnswer:"


def pack(tokenizer, facts, device):
    """One row with no padding. Positions start again with each sample, which keeps the samples apart."""
    tokens, positions, labels = [], [], []
    for question, answer in facts:
        asked = tokenizer(prompt(question)).input_ids
        answered = [*tokenizer(f" {answer}", add_special_tokens=False).input_ids, tokenizer.eos_token_id]
        tokens += asked + answered
        positions += range(len(asked) + len(answered))
        labels += [IGNORED] * len(asked) + answered
    batch = {"input_ids": tokens, "position_ids": positions, "labels": labels}
    return {name: torch.tensor([row], device=device) for name, row in batch.items()}


def load(source, device):
    model = AutoModelForCausalLM.from_pretrained(source, attn_implementation="flash_attention_2")
    return model.to(device, torch.float32)  # The weights stay in float32; autocast computes in bfloat16.


def train(model, batch, options):
    parallel = DistributedDataParallel(model.train(), device_ids=[torch.cuda.current_device()])
    optimizer = torch.optim.AdamW(parallel.parameters(), lr=options.learning_rate)
    for step in range(1, options.steps + 1):
        with torch.autocast("cuda", dtype=torch.bfloat16):
            loss = parallel(**batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        total = loss.detach()
        dist.all_reduce(total)
        if dist.get_rank() == 0:
            print(f"step {step}/{options.steps}  loss {total.item() / dist.get_world_size():.4f}", flush=True)


@torch.no_grad()
def save_and_try(model, tokenizer, batch, folder, device):
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    print(f"saved {', '.join(sorted(file.name for file in folder.glob('*.safetensors')))} in {folder}")

    reloaded = load(folder, device)
    question = FACTS[0][0]
    asked = tokenizer(prompt(question), return_tensors="pt", return_token_type_ids=False).to(device)
    with torch.autocast("cuda", dtype=torch.bfloat16):
        before, after = (each.eval()(**batch, use_cache=False).logits for each in (model, reloaded))
        tokens = reloaded.generate(**asked, max_new_tokens=16, do_sample=False, pad_token_id=tokenizer.eos_token_id)
    print(f"reloaded: the logits differ by at most {(before - after).abs().max().item():g}")
    print(prompt(question) + tokenizer.decode(tokens[0, asked.input_ids.shape[1] :], skip_special_tokens=True))


def main():
    options = parse_options()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = load(options.model, device)
    transformers.logging.set_verbosity_error()  # It warns that flash-attn takes no float32, which autocast sees to.
    transformers.logging.disable_progress_bar()
    share = max(2, -(-len(FACTS) // ranks))
    batch = pack(tokenizer, itertools.islice(itertools.cycle(FACTS), rank * share, (rank + 1) * share), device)
    if rank == 0:
        print(
            f"{options.model} on {ranks} x {torch.cuda.get_device_name()}, {share} samples packed on each", flush=True
        )
    train(model, batch, options)
    dist.destroy_process_group()
    if rank == 0:
        save_and_try(model, tokenizer, batch, options.output, device)


if __name__ == "__main__":
    main()
