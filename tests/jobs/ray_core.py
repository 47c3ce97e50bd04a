"""A Ray driver for a cluster that it starts itself. Its workers do not import npu_compat."""

import os
import time

import npu_compat  # noqa: F401

# isort: split
import pytest
import ray
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy


@ray.remote
class Worker:
    def card(self):
        context = ray.get_runtime_context()
        ids = context.get_accelerator_ids()["GPU"]
        assert list(map(str, ray.get_gpu_ids())) == ids
        assert os.environ["CUDA_VISIBLE_DEVICES"] == os.environ["ASCEND_RT_VISIBLE_DEVICES"] == ",".join(ids)
        return ",".join(ids), context.get_assigned_resources()["GPU"]

    def compute(self):
        import torch

        from support import on_card

        torch.cuda.set_device(0)
        on_card(torch.ones(1).to(torch.cuda.current_device()))
        return torch.cuda.device_count()


@ray.remote(num_gpus=2, num_cpus=0)
def both_cards():
    return os.environ["ASCEND_RT_VISIBLE_DEVICES"], ray.get_gpu_ids()


def cards_of(*actors):
    return ray.get([actor.card.remote() for actor in actors], timeout=120)


def free_gpus_become(expected):
    deadline = time.monotonic() + 60
    while (free := ray.available_resources().get("GPU", 0)) != expected:
        assert time.monotonic() < deadline, free
        time.sleep(0.1)


ray.init(num_cpus=2, num_gpus=2, include_dashboard=False, _node_ip_address="127.0.0.1", object_store_memory=2**27)
for totals in (ray.cluster_resources(), ray.nodes()[0]["Resources"]):
    assert totals["GPU"] == totals["NPU"] == 2

# Both spellings draw on one pool.
actors = [Worker.options(num_gpus=0.5).remote(), Worker.options(resources={"NPU": 1}).remote()]
(half, half_share), (whole, whole_share) = cards_of(*actors)
assert ({half, whole}, half_share, whole_share) == ({"0", "1"}, 0.5, 1)
assert ray.get(actors[0].compute.remote(), timeout=120) == 1
free_gpus_become(0.5)
for actor in actors:
    ray.kill(actor)

bundles = [{"GPU": 1}, {"GPU": 1, "CPU": 1}]
group = placement_group(bundles)
ray.get(group.ready(), timeout=120)
assert bundles == [{"GPU": 1}, {"GPU": 1, "CPU": 1}]
assert [bundle["GPU"] for bundle in (*group.bundle_specs, *placement_group_table(group)["bundles"].values())] == [1] * 4
places = [{"num_cpus": 0, "scheduling_strategy": PlacementGroupSchedulingStrategy(group, index)} for index in (0, 1)]
assert sorted(cards_of(*[Worker.options(num_gpus=1, **place).remote() for place in places])) == [("0", 1), ("1", 1)]
with pytest.raises(ValueError, match="cannot fit into any bundles"):
    Worker.options(num_gpus=2, **places[0]).remote()
remove_placement_group(group)

assert ray.get(both_cards.remote(), timeout=120) == ("0,1", [0, 1])
