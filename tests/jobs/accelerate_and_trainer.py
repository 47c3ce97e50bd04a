"""accelerate and Trainer on two ranks. There is no import of npu_compat."""

from pathlib import Path

import torch
from accelerate import Accelerator
from small_training import DATA, LEARNING_RATE, STEPS, is_trained, matches_one_process, network
from transformers import Trainer, TrainingArguments


class WithLoss(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.network = network()

    def forward(self, rows):
        return {"loss": self.network(rows).square().mean()}


arguments = TrainingArguments(
    "out",
    tf32=True,
    ddp_backend="nccl",
    max_steps=STEPS,
    save_steps=2,
    optim="sgd",
    learning_rate=LEARNING_RATE,
    lr_scheduler_type="constant",
    max_grad_norm=0,
    per_device_train_batch_size=2,
    report_to=[],
)
for checkpoint in (None, "out/checkpoint-2"):
    model = WithLoss()
    Trainer(model, arguments, train_dataset=[{"rows": row} for row in DATA]).train(resume_from_checkpoint=checkpoint)
    is_trained(model.network)
    torch.distributed.barrier()

accelerator = Accelerator()
rank = accelerator.local_process_index
assert accelerator.device == torch.device("cuda", rank)
assert accelerator.gather(torch.tensor([rank], device="cuda")).tolist() == [0, 1]
matches_one_process(accelerator.prepare(network()), rank)
Path(f"rank{rank}").touch()
accelerator.end_training()
