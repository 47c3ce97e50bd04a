"""What the layer cannot fix, the signs of it in source code, and what to use on Ascend instead."""

from __future__ import annotations

import functools
import re
from pathlib import Path
from typing import NamedTuple

from npu_compat.standins.table import STAND_INS

_STAND_INS = Path(__file__).parents[2] / "standins"


class Obstacle(NamedTuple):
    name: str
    alternative: str
    modules: str = ""  # Dotted names, separated by spaces. Each stands for all that is under it.
    packages: str = ""  # A pattern for the whole of a distribution's normalised name.
    options: str = ""  # A pattern for the whole of "name=value", as a keyword argument or a command-line option.


class Hit(NamedTuple):
    line: int
    obstacle: Obstacle
    guarded: bool = False


CUDA_EXTENSION = Obstacle(
    "CUDA extension",
    "Use the project's plain PyTorch path or a torch_npu operator, or rewrite the kernel in Ascend C.",
    "torch.utils.cpp_extension.CUDAExtension torch.cuda.jiterator",
)
TRITON = Obstacle(
    "Triton",
    "Use the plain PyTorch path, or port the kernels with triton-ascend.",
    "triton",
    "triton|triton-nightly|pytorch-triton",
)
FLASH_ATTN_PART = Obstacle(
    "flash-attn internals",
    "npu_compat supplies flash-attn's attention, padding, rotary, norm and loss functions, but not this. "
    "Use those, or plain torch.nn.",
    "flash_attn_2_cuda flash_attn_cuda flash_attn_3_cuda fused_dense_lib dropout_layer_norm xentropy_cuda_lib",
)
CUDA_LIBRARY = Obstacle("CUDA library", "Use the torch.cuda function for the same job, or CANN's `acl` module.")
CUDA_TORCH = Obstacle("CUDA build of torch", "Install the CPU build of torch, and the torch_npu of the same version.")
# Its imports work, so it is a note and no finding.
SUPPLIED = Obstacle(
    "supplied package",
    "npu_compat supplies it: do not install it.",
    packages="|".join(row.distribution for row in STAND_INS.values()),
)

OBSTACLES = (
    CUDA_EXTENSION,
    TRITON,
    FLASH_ATTN_PART,
    SUPPLIED,
    Obstacle(
        "bitsandbytes",
        "Use bf16 weights and torch.optim.AdamW, with LoRA or ZeRO to save memory. "
        "Quantise for inference with msModelSlim.",
        "bitsandbytes transformers.BitsAndBytesConfig diffusers.BitsAndBytesConfig",
        "bitsandbytes",
        r"load_in_[48]bit=true|use_8bit_adam=true|optim=(paged_\w+|\w+_bnb\w*|adamw_8bit|lion_\d+bit)",
    ),
    Obstacle(
        "apex",
        "Use torch.autocast, torch.optim.AdamW, torch.nn.LayerNorm or RMSNorm, and DistributedDataParallel.",
        "apex amp_C fused_layer_norm_cuda",
        "apex|nvidia-apex",
        "(half_precision_backend|fp16_backend)=apex|optim=adamw_apex_fused",
    ),
    Obstacle("CuPy", "Use torch tensors on the card, or NumPy on the CPU.", "cupy cupyx", r"cupy(-cuda\w+)?"),
    Obstacle(
        "NVML",
        "Use torch.cuda.mem_get_info() and memory_allocated(), or read `npu-smi info`.",
        "pynvml nvidia_smi py3nvml nvitop gpustat",
        "pynvml|nvidia-ml-py3?|py3nvml|nvitop|gpustat",
    ),
    Obstacle(
        "FP8",
        "A2 and A3 cards have no FP8. Compute in bf16; `npu-compat checkpoint convert` turns FP8 weights into bf16.",
        "torch.float8_e4m3fn torch.float8_e4m3fnuz torch.float8_e5m2 torch.float8_e5m2fnuz torch.float8_e8m0fnu "
        "torch._scaled_mm torchao.float8 transformer_engine msamp deep_gemm transformers.FineGrainedFP8Config "
        "transformers.FbgemmFp8Config",
        r"transformer-engine(-\w+)?|deep-gemm|ms-amp",
        r"(mixed_precision|quantization|kv_cache_dtype|dtype|precision)=(fp8|float8)\w*|fp8=(true|e4m3|hybrid)"
        r"|fp8_format=\w+|use_fp8=true",
    ),
    Obstacle(
        "xFormers",
        "Use flash_attn_func, which npu_compat supplies, or torch's scaled_dot_product_attention.",
        "xformers",
        "xformers",
    ),
    Obstacle(
        "CUDA attention kernel",
        "Use flash_attn_func, which npu_compat supplies, or torch's scaled_dot_product_attention.",
        "flash_attn_interface flash_attn_3 flashinfer sageattention natten",
        "flash-attn-3|flashinfer(-python)?|sageattention|natten",
    ),
    Obstacle(
        "Triton library",
        "Switch it off, so that the model's own PyTorch layers run; or see whether it supports triton-ascend.",
        "liger_kernel fla unsloth",
        r"liger-kernel|flash-linear-attention|unsloth",
        "use_liger(_kernel)?=true",
    ),
    Obstacle(
        "CUDA kernel package",
        CUDA_EXTENSION.alternative,
        "mamba_ssm causal_conv1d selective_scan_cuda deep_ep tinycudann nvdiffrast diff_gaussian_rasterization gsplat",
        r"mamba-ssm|causal-conv1d|deep-ep|tinycudann|tiny-cuda-nn|nvdiffrast|gsplat|spconv-cu\d+",
    ),
    Obstacle(
        "CUDA quantisation kernel",
        "Use bf16 weights, or quantise for Ascend with msModelSlim.",
        "auto_gptq awq exllamav2",
        "auto-gptq|autoawq|exllamav2",
    ),
    Obstacle(
        "CUDA programming",
        "Use torch operators, or write the kernel in Ascend C.",
        "pycuda numba.cuda cuda.bindings cuda.core cuda.cuda cuda.cudart cuda.nvrtc",
        "pycuda|cuda-python|numba-cuda",
    ),
    Obstacle(
        "TensorRT",
        "Run the PyTorch model, or export it to ONNX and compile that with CANN's ATC.",
        "tensorrt torch_tensorrt tensorrt_llm",
        r"tensorrt(-\w+)?|torch-tensorrt",
    ),
    Obstacle(
        "GPU data library",
        "Use its CPU counterpart: DataLoader, pandas, scikit-learn, faiss-cpu or onnxruntime.",
        "nvidia.dali cudf cuml",
        r"nvidia-dali(-\w+)?|cu(df|ml)(-cu\d+)?|faiss-gpu(-\w+)?|onnxruntime-gpu",
    ),
)

_BY_MODULE = {module: obstacle for obstacle in OBSTACLES for module in obstacle.modules.split()}


@functools.cache
def _is_supplied(module: str) -> bool:
    path = _STAND_INS.joinpath(*module.split("."))
    return (path / "__init__.py").is_file() or path.with_suffix(".py").is_file()


def of_name(dotted: str) -> Obstacle | None:
    """The obstacle that a module, or a name in one, belongs to."""
    while dotted and dotted not in _BY_MODULE:
        dotted = dotted.rpartition(".")[0]
    return _BY_MODULE.get(dotted)


def of_module(module: str) -> Obstacle | None:
    if _is_supplied(module):
        return None
    return FLASH_ATTN_PART if module.partition(".")[0] == "flash_attn" else of_name(module)


def of_imported_name(module: str, name: str) -> Obstacle | None:
    """For ``from module import name``."""
    if not _is_supplied(module):
        return of_module(module) or of_name(f"{module}.{name}")
    if module.partition(".")[0] != "flash_attn" or name == "*" or _is_supplied(f"{module}.{name}"):
        return None
    path = _STAND_INS.joinpath(*module.split("."))
    source = (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text(encoding="utf-8")
    return None if re.search(rf"\b{name}\b", source) else FLASH_ATTN_PART


def of_package(name: str) -> Obstacle | None:
    normalised = re.sub(r"[-_.]+", "-", name).lower()
    return next((found for found in OBSTACLES if found.packages and re.fullmatch(found.packages, normalised)), None)


_OPTIONS = [(re.compile(obstacle.options), obstacle) for obstacle in OBSTACLES if obstacle.options]


def of_option(name: str, value: object) -> Obstacle | None:
    option = f"{name.replace('-', '_')}={value}".lower()
    return next((obstacle for pattern, obstacle in _OPTIONS if pattern.fullmatch(option)), None)
