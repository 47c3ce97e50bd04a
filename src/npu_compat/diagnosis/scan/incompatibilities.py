"""What the layer cannot fix, the signs of it in source code, and what to use on Ascend instead."""

from __future__ import annotations

import re
from typing import NamedTuple

from npu_compat.diagnosis.scan import stand_ins
from npu_compat.standins.table import STAND_INS, StandIn

_MAX_NAME_PARTS = 8  # No module in the table or in a stand-in lies deeper.
# These import on Ascend, so an incompatibility in one is reported where it is used.
_HARMLESS_TO_IMPORT = (
    "torch",
    "torch_npu",
    "torchvision",
    "transformers",
    "diffusers",
    "torchao",
    "pynvml",
    "nvidia_smi",
    "py3nvml",
    "colossalai",
)
# By custom, a compiled module is named _C or _ext, or ends in _cuda.
_EXTENSION_NAME = re.compile(r"_C|_ext|\w+_(cuda|CUDA)(_ext)?")
_SERVED_BY_THE_LAYER = re.compile(
    r"liger_kernel(\.transformers(\.monkey_patch)?)?"
    r"(\.(_?apply_liger_kernel\w*|AutoLigerKernelForCausalLM\b.*|MODEL_TYPE_TO_APPLY_LIGER_FN\b.*|__\w+))?"
)


class Incompatibility(NamedTuple):
    name: str
    alternative: str
    modules: str = ""  # Dotted names, separated by spaces. Each stands for all that is under it.
    packages: str = ""  # A pattern for the whole of a distribution's normalised name.
    options: str = ""  # A pattern for the whole of "name=value", as a keyword argument or a command-line option.
    installs: bool = False  # Whether its packages are plain Python, which `npu-compat install` need not leave out.


CUDA_EXTENSION = Incompatibility(
    "CUDA extension",
    "Use the project's plain PyTorch path or a torch_npu operator, or rewrite the kernel in Ascend C.",
    "torch.utils.cpp_extension.CUDAExtension torch.cuda.jiterator",
)
TRITON = Incompatibility(
    "Triton",
    "CUDA's torch brings Triton, and the CPU build does not. `pip install --no-deps triton` lets this import succeed, "
    "as does `npu-compat install`. Skip that if triton-ascend is installed.",
    "triton",
    "triton|triton-nightly|pytorch-triton",
    installs=True,
)
TRITON_KERNEL = Incompatibility("Triton kernel", "Use the plain PyTorch path, or run the kernels with triton-ascend.")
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
UNFOLLOWED = Incompatibility(
    "Code that is chosen at run time", "The scan could not follow this. Scan the project's folder to read all of it."
)
# A supplied package can be imported, so it gives a note and no finding.
SUPPLIED = Incompatibility(
    "supplied package",
    "npu_compat supplies it, and `npu-compat install` leaves it out.",
)
# The other names under which pip finds a supplied package.
_OTHER_DISTRIBUTIONS = {
    "apex": "nvidia-apex",
    "fla": "fla-core|flash-linear-attention",
    "grouped_gemm": "nv-grouped-gemm",
    "transformer_engine": r"transformer-engine-(torch|cu\d+)",
}
# The GPU builds whose CPU build has the same import name and interface.
CPU_BUILDS = {
    r"onnxruntime-gpu": "onnxruntime",
    r"onnxruntime-genai-cuda": "onnxruntime-genai",
    r"faiss-gpu(-\w+)?": "faiss-cpu",
    r"paddlepaddle-gpu": "paddlepaddle",
    r"tensorflow-gpu": "tensorflow",
    r"mxnet-cu\w+": "mxnet",
}
GPU_BUILD = Incompatibility(
    "GPU build of a library", "`npu-compat install` takes its CPU build.", packages="|".join(CPU_BUILDS)
)

INCOMPATIBILITIES = (
    CUDA_EXTENSION,
    TRITON,
    FLASH_ATTN_PART,
    Incompatibility("apex.amp", "Use torch.autocast.", options="(half_precision_backend|fp16_backend)=apex"),
    Incompatibility(
        "ColossalAI's Adam",
        "On x86-64 its kernel is a CUDA extension. Use torch.optim.Adam.",
        "colossalai.nn.optimizer.HybridAdam colossalai.nn.optimizer.CPUAdam",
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
        "A2 and A3 cards store FP8 but cannot compute in it. Switch the option off, and compute in bf16.",
        "torch._scaled_mm torch._scaled_grouped_mm torchao.float8 msamp deep_gemm transformers.FbgemmFp8Config "
        "transformer_engine.pytorch.fp8_autocast transformer_engine.pytorch.autocast",
        r"deep-gemm|ms-amp",
        r"(mixed_precision|quantization|kv_cache_dtype|precision)=(fp8|float8)\w*|fp8=(true|e4m3|hybrid)"
        r"|fp8_format=(?!none|null)\w+|use_fp8=true",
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
        "liger_kernel unsloth",
        "unsloth",
        installs=True,
    ),
    Incompatibility(
        "CUDA kernel package",
        CUDA_EXTENSION.alternative,
        "deep_ep tinycudann nvdiffrast diff_gaussian_rasterization simple_knn gsplat fast_hadamard_transform flash_mla",
        r"deep-ep|fast-hadamard-transform|flash-mla|tinycudann|tiny-cuda-nn|nvdiffrast|gsplat|spconv-cu\d+",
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
        r"(nvidia-)?tensorrt(-[\w-]+)?|torch-tensorrt(-rtx)?|torch2trt",
    ),
    Incompatibility(
        "GPU data library",
        "Use its CPU counterpart: DataLoader, pandas or scikit-learn.",
        "nvidia.dali cudf cuml",
        r"nvidia-dali(-\w+)?|cu(df|ml)(-cu\d+)?",
    ),
    GPU_BUILD,
)

_SUPPLIED_EXTENSIONS = {name for row in STAND_INS.values() for name in row.extensions}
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
    if _SERVED_BY_THE_LAYER.fullmatch(dotted) or parts[0] in _SUPPLIED_EXTENSIONS:
        return None
    if parts[0] in STAND_INS and not stand_ins.has(".".join(parts)):
        return _missing_from(parts[0])
    prefixes = (".".join(parts[:end]) for end in range(len(parts), 0, -1))
    return next((_BY_MODULE[prefix] for prefix in prefixes if prefix in _BY_MODULE), None)


def fails_at_import(dotted: str) -> bool:
    """Whether an incompatible name stops a job at its import, and not only where it is used."""
    package = dotted.partition(".")[0]
    return not stand_ins.has(dotted) if package in STAND_INS else package not in _HARMLESS_TO_IMPORT


def is_extension_name(name: str) -> bool:
    return bool(_EXTENSION_NAME.fullmatch(name))


def names_an_extension(dotted: str, is_module: bool) -> bool:
    """Whether an import from outside the project names a CUDA extension. In `from a import to_cuda` it does not."""
    parts = dotted.split(".")
    if parts[0] in (*_HARMLESS_TO_IMPORT, *STAND_INS, *_SUPPLIED_EXTENSIONS):
        return False
    modules = parts if is_module else parts[:-1]
    return bool({"_C", "_ext"} & set(parts[1:])) or any(map(is_extension_name, modules))


def cpu_build_of(normalised: str) -> str | None:
    return next((cpu for pattern, cpu in CPU_BUILDS.items() if re.fullmatch(pattern, normalised)), None)


def stand_in_for(normalised: str) -> StandIn | None:
    for package, row in STAND_INS.items():
        if normalised == row.distribution or re.fullmatch(_OTHER_DISTRIBUTIONS.get(package, ""), normalised or " "):
            return row
    return None


def of_package(name: str) -> Incompatibility | None:
    normalised = re.sub(r"[-_.]+", "-", name).lower()
    if stand_in_for(normalised):
        return SUPPLIED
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
