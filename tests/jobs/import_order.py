"""import_order.py STEP...: takes the steps in order, and checks each library that it has imported so far.

A step is a library's name, or "on" or "off" for the layer. "check" asserts that the patches are as the layer is.
"""

import importlib
import os
import sys
import tempfile


def card(*values):
    import torch

    return torch.tensor(values, device="npu")


def safetensors(module):
    from safetensors.torch import load_file, save_file

    with tempfile.TemporaryDirectory() as folder:
        save_file({"x": card(1.0)}, path := os.path.join(folder, "x.safetensors"))
        return load_file(path, device="cuda")["x"].is_npu


def torchvision(module):
    boxes = module.tv_tensors.BoundingBoxes([[0.0, 0, 2, 2]], format="XYXY", canvas_size=(8, 8)).to("npu")
    return boxes.canvas_size == (8, 8) and module.ops.nms(boxes.half(), card(1.0).half(), 0.5).tolist() == [0]


def card_type():
    from npu_compat.patches.devices.names import Alias

    return Alias("cuda", "npu")


# Each of these is true with its library's patches. Without them, it is false or raises.
WORKS = {
    "bitsandbytes": lambda module: not module.optim.PagedAdam8bit([card(1.0)]).is_paged,
    "deepspeed": lambda module: "NPU_COMPAT" in module.get_accelerator().export_envs(),
    "diffusers": lambda module: "cuda" in module.pipelines.pipeline_utils.SUPPORTED_DEVICE_MAP,
    "omegaconf": lambda module: module.OmegaConf.create({"type": card_type()}).type == "cuda",
    "ray": lambda module: module._private.accelerators.NPUAcceleratorManager.get_current_node_num_accelerators() == 2,
    "safetensors": safetensors,
    "torchvision": torchvision,
    "transformers": lambda module: module.training_args.is_torch_tf32_available(),
    "yaml": lambda module: module.safe_dump([card_type()]) == "- cuda\n",
}
# These libraries import their submodules lazily.
SUBMODULES = {
    "diffusers": "pipelines.pipeline_utils",
    "ray": "_private.accelerators",
    "torchvision": "tv_tensors",
    "transformers": "training_args",
}


def check(libraries):
    import npu_compat
    from npu_compat import catalog

    status = npu_compat.status()
    for patch in catalog.PATCHES:
        if status["active"] and patch.target in sys.modules:
            assert status["patches"][patch.name]["state"] in ("applied", "skipped"), status["patches"][patch.name]
    for name in filter(WORKS.get, libraries):
        try:
            works = WORKS[name](sys.modules[name])
        except Exception:
            if status["active"]:
                raise
            works = False
        assert works == status["active"], f"{name} is {'not' if status['active'] else 'still'} patched"
        print(name, "on" if works else "off")


if __name__ == "__main__":
    imported = []
    for step in sys.argv[1:]:
        if step == "on":
            importlib.import_module("npu_compat").activate()
        elif step == "off":
            importlib.import_module("npu_compat").deactivate()
        elif step == "check":
            check(imported)
        else:
            importlib.import_module(f"{step}.{SUBMODULES[step]}" if step in SUBMODULES else step)
            imported.append(step)
