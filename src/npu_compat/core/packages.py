"""The packages that are told the truth about the card, each with its reason. All others are told "CUDA".

A package belongs here if it has an Ascend path of its own, or if "CUDA" makes it load CUDA binaries.
Some common packages are left out on purpose. Lightning and LeRobot would train on the CPU, timm's scripts assert that
CUDA is available, kornia chooses autocast by it, and torchtune packs samples only on CUDA. LLaMA-Factory and torchtitan
take their device from transformers or torch, and so find the NPU either way.
"""

NATIVE_BY_DEFAULT = {
    "transformers": "It has an Ascend path, and selects CUDA kernels by the capability.",
    "accelerate": "It has an Ascend path, and would ask NVML about the cards.",
    "deepspeed": "It has an Ascend accelerator, and would build CUDA extensions.",
    "peft": "It has an Ascend path, but tests for CUDA first.",
    "diffusers": 'It avoids float64 only on a device whose type is "npu".',
    "trl": "It has an Ascend path, and keeps some matrix products and Triton kernels for CUDA.",
    "kernels": "It would download CUDA binaries from the Hub in place of CANN's.",
    "ray": "Its device manager knows NPUs, and its CUDA one would ask NVML.",
    "bitsandbytes": "It would load its CUDA library and fail at import. Its plain PyTorch backend serves the NPU.",
    "torchao": "It selects CUDA and Triton kernels by the capability, and has int4 kernels for Ascend.",
    "compressed_tensors": "It would send tensors that say `is_cuda` to Triton kernels written for NVIDIA cards.",
    "triton": "It would activate its NVIDIA driver, in place of triton-ascend's or beside it.",
    "liger_kernel": "It has Ascend kernels, but tests for CUDA first.",
    "fla": "It has Ascend kernels, and tunes its others by the CUDA capability.",
    "vllm": "It has a platform plugin for Ascend, and its CUDA code calls compiled kernels.",
    "vllm_ascend": "It is written for Ascend.",
    "sglang": "It has an Ascend path, and would import its compiled CUDA kernels.",
    "mmengine": "It has an Ascend path, and would look for the CUDA toolkit.",
    "mmcv": "It has Ascend operators, and would send tensors that say `is_cuda` to its CUDA ones.",
    "torchvision": "It refuses to import if its own CUDA version differs from torch's.",
    "torchaudio": "It refuses to import if its own CUDA version differs from torch's.",
    "groundingdino": "It would call its CUDA extension in place of its plain PyTorch attention.",
    "verl": "It has an Ascend platform, and applies its Ascend patches even on its CUDA one.",
    "areal": "It has an Ascend platform, and takes a CUDA card that is not NVIDIA's for an unknown one.",
    "xtuner": "It has Ascend operators, and would choose some of them and some Triton kernels.",
    "colossalai": "It has an Ascend accelerator, and would build CUDA extensions for its optimizers.",
    "veomni": "It chooses Ascend kernels whenever torch_npu is installed, so its device must match them.",
    "diffsynth": "It has an Ascend path, parts of which it takes even when it is told CUDA.",
}

# These packages run better on their CUDA path than on their Ascend one. They are told "CUDA" like any other, and
# neither torch nor transformers tells them of the NPU.
CUDA_ONLY = {
    "axolotl": "On an NPU it refuses flash attention, sdpa, tf32 and quantised models, which all run under the layer.",
    "xfuser": "On an NPU it turns flash_attn off, for a back end that ignores is_causal and cannot run in a ring.",
}
