"""The packages that are told the truth about the card, each with its reason. All others are told "CUDA".

A package belongs here if it has an Ascend path of its own, or if "CUDA" makes it load CUDA binaries.
docs/libraries.md also gives the reasons for the common packages that are left out.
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
}
