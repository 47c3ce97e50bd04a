"""Computes every frame's advantage under the value model, a shard of the episodes to a card."""

import npu_compat  # noqa: F401

# isort: split
import json
import os
import sys
from pathlib import Path

import settings
import torch
import torch.distributed as dist
from episodes import Frames
from value_model import ValueModel


def advantages_of(values, rewards, lookahead):
    """The next rewards, plus the value of where they lead, less the value of the present frame."""
    beyond_the_end = values.new_zeros(lookahead)
    earned = torch.cat([rewards, beyond_the_end]).unfold(0, lookahead, 1)[: len(values)].sum(1)
    return earned + torch.cat([values, beyond_the_end])[lookahead:] - values


@torch.no_grad()
def main(out):
    config, local_rank = settings.load(out), int(os.environ["LOCAL_RANK"])
    device = f"cuda:{local_rank}" if torch.cuda.is_available() else "cpu"
    torch.cuda.set_device(local_rank)
    dist.init_process_group(config["distributed"]["backend"])
    rank, world_size = dist.get_rank(), dist.get_world_size()
    model = ValueModel(**config["model"]).to(device).eval()
    model.load_state_dict(torch.load(out / "full_weights.pt", map_location=device))

    frames, mine = Frames(out), {}
    for episode in frames.episodes[rank::world_size]:
        rewards = torch.tensor(episode["rewards"], device=device)
        values = model(frames.decode(episode, range(len(rewards))).to(device))
        mine[episode["id"]] = advantages_of(values, rewards, config["advantages"]["lookahead"]).tolist()

    # The best share of all frames is labelled positive, so every shard needs the same threshold.
    shards = [None] * world_size
    dist.all_gather_object(shards, mine)
    everything = torch.tensor([each for shard in shards for episode in shard.values() for each in episode])
    threshold = everything.quantile(1 - config["advantages"]["positive_share"]).item()
    episodes = [
        {"id": number, "advantages": values, "positive": [value >= threshold for value in values]}
        for number, values in mine.items()
    ]
    folder = out / "advantages"
    if rank == 0:
        folder.mkdir(exist_ok=True)
        for stale in folder.glob("shard*.json"):
            stale.unlink()
    dist.barrier()
    shard = {"device": device, "threshold": threshold, "episodes": episodes}
    (folder / f"shard{rank}.json").write_text(json.dumps(shard))
    if rank == 0:
        print(f"advantages of {len(everything)} frames in {world_size} shards; positive from {threshold:.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
