"""One rank of the value model's training, as a Ray actor. Ray imports this file, and never the driver's script."""

import itertools
import socket

import ray
import settings
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from episodes import Frames
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, get_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
from torch.utils.data import DataLoader, DistributedSampler
from value_model import ValueModel


@ray.remote(num_gpus=1)
class ValueWorker:
    def __init__(self, out, rank, world_size):
        self.out, self.rank, self.world_size = out, rank, world_size
        self.settings = settings.load(out)
        torch.cuda.set_device(0)  # Ray shows each actor its own card alone.
        self.device = torch.cuda.current_device()

    def free_address(self):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            return f"tcp://127.0.0.1:{probe.getsockname()[1]}"

    def join(self, address):
        distributed = self.settings["distributed"]
        dist.init_process_group(distributed["backend"], address, rank=self.rank, world_size=self.world_size)
        torch.manual_seed(self.rank)  # The ranks start apart, and FSDP gives them rank 0's weights.
        self.model = FullyShardedDataParallel(
            ValueModel(**self.settings["model"]),
            sharding_strategy=ShardingStrategy[distributed["sharding_strategy"]],
            device_id=self.device,
            sync_module_states=True,
            use_orig_params=True,
        )
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=self.settings["train"]["learning_rate"])
        return {"rank": self.rank, "card": str(ray.get_gpu_ids()[0]), "name": torch.cuda.get_device_name()}

    def batches(self):
        frames = Frames(self.out)
        sampler = DistributedSampler(frames)
        loader = DataLoader(frames, self.settings["train"]["batch_size"], sampler=sampler, pin_memory=True)
        for epoch in itertools.count():
            sampler.set_epoch(epoch)
            yield from loader

    def train(self):
        """The loss of each step, averaged over the ranks."""
        losses = []
        for frames, returns in itertools.islice(self.batches(), self.settings["train"]["steps"]):
            values = self.model(frames.to(self.device, non_blocking=True))
            loss = torch.nn.functional.mse_loss(values, returns.float().to(self.device))
            loss.backward()
            self.model.clip_grad_norm_(1.0)
            self.optimizer.step()
            self.optimizer.zero_grad()
            losses.append(loss.detach())
        history = torch.stack(losses)
        dist.all_reduce(history, op=dist.ReduceOp.AVG)
        return history.tolist()

    def save(self):
        """Writes a distributed checkpoint and the full weights. Returns the norm of this rank's weights."""
        model, optimizer = get_state_dict(self.model, self.optimizer)
        dcp.save({"model": model, "optimizer": optimizer}, checkpoint_id=self.out / "checkpoint")
        full = get_model_state_dict(self.model, options=StateDictOptions(full_state_dict=True))
        if self.rank == 0:
            torch.save({name: tensor.cpu() for name, tensor in full.items()}, self.out / "full_weights.pt")
        norm = torch.cat([tensor.flatten() for tensor in full.values()]).norm().item()
        dist.barrier()
        dist.destroy_process_group()
        return norm
