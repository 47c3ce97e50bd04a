"""Ray Train with use_gpu, checked against one process on the CPU."""

import os

import npu_compat  # noqa: F401

# isort: split
import ray
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer


def train_on_each_worker():
    import ray.train.torch
    import torch
    import torch.distributed as dist
    from small_training import matches_one_process, network

    rank = ray.train.get_context().get_local_rank()
    assert dist.get_backend() == "hccl"
    assert os.environ["CUDA_VISIBLE_DEVICES"] == os.environ["ASCEND_RT_VISIBLE_DEVICES"] == "0,1"
    assert torch.ones(1).cuda().get_device() == ray.train.torch.get_device().index == rank
    matches_one_process(ray.train.torch.prepare_model(network()), rank)
    with open(os.path.join(FOLDER, f"rank{rank}"), "w"):
        pass


FOLDER = os.getcwd()
ray.init(num_cpus=3, include_dashboard=False, _node_ip_address="127.0.0.1", object_store_memory=2**27)
scaling = ScalingConfig(num_workers=2, use_gpu=True)
TorchTrainer(train_on_each_worker, scaling_config=scaling, run_config=RunConfig(storage_path=FOLDER)).fit()
