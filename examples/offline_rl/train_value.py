"""Trains the value model on a private Ray cluster, one actor to a card."""

import npu_compat  # noqa: F401

# isort: split
import json
import sys
from pathlib import Path

import ray
from value_worker import ValueWorker


def main(out, cards):
    ray.init(
        address="local",
        _node_ip_address="127.0.0.1",
        include_dashboard=False,
        num_cpus=cards,
        object_store_memory=100_000_000,
    )
    if (found := ray.cluster_resources().get("GPU", 0)) < cards:  # The actors would wait for ever.
        sys.exit(f"Ray found {found:g} of the {cards} cards")
    workers = [ValueWorker.remote(out, rank, cards) for rank in range(cards)]
    address = ray.get(workers[0].free_address.remote())
    ranks = ray.get([worker.join.remote(address) for worker in workers])
    losses = ray.get([worker.train.remote() for worker in workers])[0]
    for rank, norm in zip(ranks, ray.get([worker.save.remote() for worker in workers]), strict=True):
        rank["weight_norm"] = norm
        print(f"rank {rank['rank']} on card {rank['card']} ({rank['name']}): weight norm {norm:.6f}")
    print(f"value loss {losses[0]:.4f} at step 1, {losses[-1]:.4f} at step {len(losses)}")
    (out / "training.json").write_text(json.dumps({"ranks": ranks, "losses": losses}))
    ray.shutdown()


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), int(sys.argv[2]))
