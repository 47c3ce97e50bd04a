"""A Ray driver for a cluster that ``ray start`` began. It prints the card of each actor."""

import os
import subprocess

import npu_compat  # noqa: F401

# isort: split
import ray


@ray.remote(num_gpus=1, num_cpus=0)
class Worker:
    def card(self):
        assert subprocess.check_output(["nvidia-smi", "-L"]).startswith(b"GPU")
        assert os.environ["GREETING"] == "kept"
        assert os.environ["PYTHONPATH"].count("tests") == 1, "the cluster's own path is lost"
        return os.environ["ASCEND_RT_VISIBLE_DEVICES"]


ray.init(address="127.0.0.1:6379", runtime_env={"env_vars": {"GREETING": "kept"}})
count = int(ray.cluster_resources()["GPU"])
own_path = {"env_vars": {"PYTHONPATH": os.environ["PYTHONPATH"].partition(os.pathsep)[2]}}
actors = [Worker.options(runtime_env=runtime_env).remote() for runtime_env in (own_path, {})[:count]]
print("cards:", *sorted(ray.get([actor.card.remote() for actor in actors], timeout=120)))
