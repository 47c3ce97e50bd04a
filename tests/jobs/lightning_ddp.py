"""Lightning starts the second rank itself."""

from pathlib import Path

import npu_compat  # noqa: F401

# isort: split
import lightning
import torch
from lightning.pytorch.accelerators.cuda import get_nvidia_gpu_stats
from small_training import DATA, LEARNING_RATE, STEPS, is_trained, network

from support import on_card


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = network()

    def training_step(self, batch):
        on_card(batch)
        assert batch.get_device() == self.local_rank
        assert torch.distributed.get_backend() == "hccl"
        loss = self.network(batch).square().mean()
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=LEARNING_RATE)


model = Model()
monitor = lightning.pytorch.callbacks.DeviceStatsMonitor()
trainer = lightning.Trainer(devices=2, strategy="ddp", max_steps=STEPS, callbacks=[monitor], log_every_n_steps=1)
trainer.fit(model, torch.utils.data.DataLoader(DATA, batch_size=2))
is_trained(model.network.cuda())
is_trained(Model.load_from_checkpoint(trainer.checkpoint_callback.best_model_path, map_location="cuda").network)
assert get_nvidia_gpu_stats(trainer.local_rank)["memory.free (MB)"] > 0
Path(f"rank{trainer.global_rank}").touch()
