"""What the layer cannot fix, the signs of it in source code, and what to use on Ascend instead."""

from __future__ import annotations

import re
from typing import NamedTuple

from npu_compat.diagnosis.scan import stand_ins
from npu_compat.standins.table import STAND_INS

_MAX_NAME_PARTS = 8  # No module in the table or in a stand-in lies deeper.


class Incompatibility(NamedTuple):
    name: str
    alternative: str
    modules: str = ""  # Dotted names, separated by spaces. Each stands for all that is under it.
    packages: str = ""  # A pattern for the whole of a distribution's normalised name.
    options: str = ""  # A pattern for the whole of "name=value", as a keyword argument or a command-line option.
    installs: bool = False  # Whether its packages are plain Python, which `npu-compat install` need not leave out.


class Hit(NamedTuple):
    line: int
    incompatibility: Incompatibility
    guarded: bool = False
    is_use: bool = False  # True in code that runs; False in a requirement or in a kernel's source.
    function: str = ""  # The top-level function that holds it.
    raises: str = "ImportError"  # The exception that a caller would have to catch.


CUDA_EXTENSION = Incompatibility(
    "CUDA extension",
    "Use the project's plain PyTorch path or a torch_npu operator, or rewrite the kernel in Ascend C.",
    "torch.utils.cpp_extension.CUDAExtension torch.cuda.jiterator",
)
TRITON = Incompatibility(
    "Triton",
    "Use the plain PyTorch path, or port the kernels with triton-ascend.",
    "triton",
    "triton|triton-nightly|pytorch-triton",
)
FLASH_ATTN_PART = Incompatibility(
    "flash-attn internals",
    "npu_compat supplies flash-attn's attention, padding, rotary, norm and loss functions, but not this. "
    "Use those, or plain torch.nn.",
    "flash_attn_2_cuda flash_attn_cuda flash_attn_3_cuda fused_dense_lib dropout_layer_norm xentropy_cuda_lib",
)
CUDA_LIBRARY = Incompatibility("CUDA library", "Use the torch.cuda function for the same job, or CANN's `acl` module.")
_KEEP_TORCH = (
    "pip would replace the torch that torch_npu needs. `npu-compat install` takes the same arguments and keeps it."
)
CUDA_TORCH = Incompatibility("CUDA build of torch", _KEEP_TORCH)
PINNED_TORCH = Incompatibility("Pinned torch", _KEEP_TORCH)
# A supplied package can be imported, so it gives a note and no finding.
SUPPLIED = Incompatibility(
    "supplied package",
    "npu_compat supplies it, and `npu-compat install` leaves it out.",
    packages="|".join(row.distribution for row in STAND_INS.values()),
)

INCOMPATIBILITIES = (
    CUDA_EXTENSION,
    TRITON,
    FLASH_ATTN_PART,
    SUPPLIED,
    Incompatibility(
        "apex",
        "Use torch.autocast, torch.optim.AdamW, torch.nn.LayerNorm or RMSNorm, and DistributedDataParallel.",
        "apex amp_C fused_layer_norm_cuda",
        "apex|nvidia-apex",
        "(half_precision_backend|fp16_backend)=apex|optim=adamw_apex_fused",
    ),
    Incompatibility("CuPy", "Use torch tensors on the card, or NumPy on the CPU.", "cupy cupyx", r"cupy(-cuda\w+)?"),
    Incompatibility(
        "NVML",
        "Use torch.cuda.mem_get_info() and memory_allocated(), or read `npu-smi info`.",
        "pynvml nvidia_smi py3nvml nvitop gpustat",
        "pynvml|nvidia-ml-py3?|py3nvml|nvitop|gpustat",
        installs=True,
    ),
    Incompatibility(
        "FP8",
        "A2 and A3 cards have no FP8. Compute in bf16; `npu-compat checkpoint convert` turns FP8 weights into bf16.",
        "torch.float8_e4m3fn torch.float8_e4m3fnuz torch.float8_e5m2 torch.float8_e5m2fnuz torch.float8_e8m0fnu "
        "torch._scaled_mm torchao.float8 transformer_engine msamp deep_gemm transformers.FineGrainedFP8Config "
        "transformers.FbgemmFp8Config",
        r"transformer-engine(-\w+)?|deep-gemm|ms-amp",
        r"(mixed_precision|quantization|kv_cache_dtype|dtype|precision)=(fp8|float8)\w*|fp8=(true|e4m3|hybrid)"
        r"|fp8_format=\w+|use_fp8=true",
    ),
    Incompatibility(
        "CUDA attention kernel",
        "Use flash_attn_func, which npu_compat supplies, or torch's scaled_dot_product_attention.",
        "flash_attn_interface flash_attn_3 flashinfer sageattention natten",
        "flash-attn-3|flashinfer(-python)?|sageattention|natten",
    ),
    Incompatibility(
        "Triton library",
        "Switch it off, so that the model's own PyTorch layers run; or see whether it supports triton-ascend.",
        "liger_kernel fla unsloth",
        r"liger-kernel|flash-linear-attention|unsloth",
        "use_liger(_kernel)?=true",
        installs=True,
    ),
    Incompatibility(
        "CUDA kernel package",
        CUDA_EXTENSION.alternative,
        "mamba_ssm causal_conv1d selective_scan_cuda deep_ep tinycudann nvdiffrast diff_gaussian_rasterization gsplat",
        r"mamba-ssm|causal-conv1d|deep-ep|tinycudann|tiny-cuda-nn|nvdiffrast|gsplat|spconv-cu\d+",
    ),
    Incompatibility(
        "CUDA quantisation kernel",
        "Use bf16 weights, or quantise for Ascend with msModelSlim.",
        "auto_gptq awq exllamav2",
        "auto-gptq|autoawq|exllamav2",
    ),
    Incompatibility(
        "CUDA programming",
        "Use torch operators, or write the kernel in Ascend C.",
        "pycuda numba.cuda cuda.bindings cuda.core cuda.cuda cuda.cudart cuda.nvrtc",
        "pycuda|cuda-python|numba-cuda",
    ),
    Incompatibility(
        "TensorRT",
        "Run the PyTorch model, or export it to ONNX and compile that with CANN's ATC.",
        "tensorrt torch_tensorrt tensorrt_llm",
        r"tensorrt(-\w+)?|torch-tensorrt",
    ),
    Incompatibility(
        "GPU data library",
        "Use its CPU counterpart: DataLoader, pandas, scikit-learn, faiss-cpu or onnxruntime.",
        "nvidia.dali cudf cuml",
        r"nvidia-dali(-\w+)?|cu(df|ml)(-cu\d+)?|faiss-gpu(-\w+)?|onnxruntime-gpu",
    ),
)

_BY_MODULE = {
    module: incompatibility for incompatibility in INCOMPATIBILITIES for module in incompatibility.modules.split()
}


def _missing_from(package: str) -> Incompatibility:
    row = STAND_INS[package]
    alternative = f"npu_compat's stand-in lacks this. It has {row.has}."
    return FLASH_ATTN_PART if package == "flash_attn" else Incompatibility(f"Part of {row.distribution}", alternative)


def of_name(dotted: str) -> Incompatibility | None:
    """The incompatibility that a module, or a name in one, belongs to."""
    parts = dotted.split(".", _MAX_NAME_PARTS)[:_MAX_NAME_PARTS]
    if parts[0] in STAND_INS:
        return None if stand_ins.has(".".join(parts)) else _missing_from(parts[0])
    prefixes = (".".join(parts[:end]) for end in range(len(parts), 0, -1))
    return next((_BY_MODULE[prefix] for prefix in prefixes if prefix in _BY_MODULE), None)


def of_package(name: str) -> Incompatibility | None:
    normalised = re.sub(r"[-_.]+", "-", name).lower()
    return next(
        (found for found in INCOMPATIBILITIES if found.packages and re.fullmatch(found.packages, normalised)), None
    )


_OPTIONS = [
    (re.compile(incompatibility.options), incompatibility)
    for incompatibility in INCOMPATIBILITIES
    if incompatibility.options
]


def of_option(name: str, value: object) -> Incompatibility | None:
    option = f"{name.replace('-', '_')}={value}".lower()
    return next((incompatibility for pattern, incompatibility in _OPTIONS if pattern.fullmatch(option)), None)
