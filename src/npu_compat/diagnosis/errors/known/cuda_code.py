"""Errors from code or packages that were made for CUDA."""

from npu_compat.diagnosis.errors import tracebacks
from npu_compat.diagnosis.errors.known.entry import ATTRIBUTE, HARMLESS, NOT_FOUND, KnownError

_OPERATOR = r"Could not run '([\w:.]+)'"
_OPTIONAL_TRITON = "Failed to import Triton kernels"
_CUDA_LIBRARY = (
    r"\b(lib(?:cu(?:da|blas|dnn|fft|sparse|pti)|nccl|nvrtc|nvidia|npp|(?:torch|c10)_cuda)[\w.-]{0,40}): cannot open"
)

# Compiled modules are named _C, _ext or *_cuda by custom. Flags, helpers and tensors end in _cuda too.
_ORDINARY = r"(?i:(?:\w*_)?(?:to|use|has|have|is|on|no|with|enable|check|require)|\w|batch|inputs?|model)_(?i:cuda)\b"
_EXTENSION = rf"(?:_C|_ext|(?!{_ORDINARY})\w+_(?:cuda|CUDA)(?:_ext)?)"
_MISSING_EXTENSION = (
    rf"NameError: name '{_EXTENSION}'|No module named '(?:[\w.]+\.)?{_EXTENSION}'|cannot import name '{_EXTENSION}'"
    rf"|module '[\w.]+' has no attribute '{_EXTENSION}'|(?s:\b{_EXTENSION}\..*'NoneType' object has no attribute)"
    r"|Error: \S*\s?[Nn]ot compiled with (GPU|CUDA)"
)

ERRORS = (
    KnownError(
        "missing-extension",
        "The code of {} calls its own CUDA extension, which is not built on Ascend.",
        "If it has a plain PyTorch path, set NPU_COMPAT_NATIVE={}, so that it is not told that the card is CUDA.",
        (
            "NameError: name '",
            "No module named '",
            "cannot import name '",
            "has no attribute '",
            "ot compiled with ",
        ),
        only_if=_MISSING_EXTENSION,
        unless=rf"{HARMLESS}|'(torch|torch_npu|vllm\w*|flash_attn\w*)['.]|'_OpNamespace'|Torch not compiled",
        reads_traceback=True,
        detail=tracebacks.package_of,
        no_detail="<the failing package>",
    ),
    KnownError(
        "colossalai-kernel",
        "ColossalAI has no kernel ({}) for this machine. On x86-64 even its CPU Adam is a CUDA extension.",
        "Use torch's own optimizer or layer, such as torch.optim.Adam for HybridAdam. NPU_COMPAT_NATIVE does not help.",
        ("No usable kernel found for ",),
        only_if=r"Error: No usable kernel found for \w+Loader",
        detail=r"found for (\w+)",
    ),
    KnownError(
        "cuda-extension",
        "The code called an operator ({}) of a CUDA extension, which is not built on Ascend.",
        "Take the non-CUDA branch. NPU_COMPAT_NATIVE=<package> tells that package that the card is not CUDA.",
        ("'_OpNamespace' '_C' object has no attribute", "'_OpNamespace' '_moe_C' object has no attribute"),
        detail=ATTRIBUTE,
        no_detail="in torch.ops._C",
    ),
    KnownError(
        "no-npu-kernel",
        "{} has no kernel for the NPU, and none for the CPU, to which torch_npu then sends it. If your tensors "
        "are on a card, that is why the message names the CPU.",
        "Use the library's plain PyTorch path, or register an NPU kernel. If it is a CUDA extension, "
        "NPU_COMPAT_NATIVE=<package> tells that package that the card is not CUDA.",
        ("with arguments from the 'CPU' backend",),
        unless="Could not run '(npu|atb)::",
        replaces="cpu-fallback",
        detail=_OPERATOR,
        no_detail="The operator",
    ),
    KnownError(
        "no-kernel-for-backend",
        "{} has no kernel for this kind of NPU tensor.",
        "Do this step on the CPU, or make a sparse, quantised or nested tensor dense first.",
        ("with arguments from the '",),
        only_if=r"from the '\w*(PrivateUse1|npu|NPU)' backend",
        detail=_OPERATOR,
        no_detail="The operator",
    ),
    KnownError(
        "mmcv-kernel",
        "This mmcv has no NPU kernel for {}. It may have been built without torch_npu, or may lack that operator.",
        "Build mmcv from source where torch_npu is installed, or run this operator on the CPU.",
        ("_impl: implementation for device ",),
        only_if=r"device (npu|xla):",  # The NPU of old torch_npu releases shows as "xla".
        detail=r"(\w+)_impl: implementation",
    ),
    KnownError(
        "untranslated-cuda",
        "A CUDA call reached torch untranslated.",
        "Import npu_compat first in this process, or use `npu-compat run`. npu_compat.status() says if it is on.",
        (
            "Torch not compiled with CUDA enabled",
            "with arguments from the 'CUDA' backend",
            "module 'torch._C' has no attribute '_cuda_",
            "Distributed package doesn't have NCCL built in",
            "Found no NVIDIA driver on your system",
            "Expected a cuda device, but got: npu",
            "Cannot get CUDA generator without ATen_cuda",
            "not linked with support for cuda devices",
            "Attempting to deserialize object on a CUDA device",
        ),
        unless=HARMLESS,
    ),
    KnownError(
        "cuda-library",
        "A package was built for CUDA, and needs {}. The traceback names the package.",
        "Uninstall it, or install its CPU build. "
        "`npu-compat install` chooses torchvision and torchaudio, and leaves out the rest.",
        (NOT_FOUND,),
        only_if=_CUDA_LIBRARY,
        unless=HARMLESS,
        detail=_CUDA_LIBRARY,
        no_detail="a CUDA library",
    ),
    KnownError(
        "media-library",
        "A compiled library of {} does not load. It may be a CUDA build, or may not match this torch or FFmpeg.",
        "Uninstall the package, then install the project with `npu-compat install`, which chooses what fits.",
        ("Could not load this library: ", "Could not load libtorchcodec"),
        only_if="torch(codec|audio|vision)",
        unless=HARMLESS,
        vagueness=1,
        detail="(torch(?:codec|audio|vision))",
    ),
    KnownError(
        "cuda-compiler",
        "A package tried to compile CUDA code.",
        "Install the project with `npu-compat install`, which leaves such packages out, or switch off its "
        "CUDA extension.",
        (
            "CUDA_HOME environment variable is not set",
            "CUDA_HOME does not exist",
            "nvcc was not found",
            "No such file or directory: 'nvcc'",
        ),
        unless=HARMLESS,
    ),
    KnownError(
        "flash-attn-missing",
        "flash-attn is a CUDA package, and cannot be installed on Ascend.",
        'Import npu_compat first, which supplies it; or use attn_implementation="sdpa".',
        (
            "No package metadata was found for flash_attn",
            "No module named 'flash_attn",
            "the package flash_attn seems to be not installed",
        ),
        unless=rf"{HARMLESS}|'flash_attn_(interface|3)",  # FlashAttention-3 is not supplied.
    ),
    KnownError(
        "nvidia-triton",
        "The code launched a Triton kernel, and this Triton has no driver for the card. "
        "It may be NVIDIA's, or may have overwritten triton-ascend.",
        "Switch off the project's Triton kernels. To run them, `pip uninstall triton triton-ascend`, "
        "then install only triton-ascend.",
        ("0 active drivers", "libcuda.so cannot found"),
        unless=HARMLESS,
    ),
    KnownError(
        "triton-missing",
        "Triton is not installed. CUDA's torch brings it, so many projects import it without declaring it.",
        "If the project only imports it, `pip install --no-deps triton` is enough. "
        "If it launches Triton kernels, install triton-ascend in its place.",
        ("No module named 'triton'",),
        unless=f"{HARMLESS}|{_OPTIONAL_TRITON}",
    ),
    KnownError(
        "triton-mismatch",
        "Triton lacks a part that this code uses. "
        "It may have another version, or triton and triton-ascend may have overwritten each other.",
        "`pip uninstall triton triton-ascend`, then install only the one that the project names, at its version.",
        ("module 'triton", "No module named 'triton.", "' from 'triton", "2 active drivers"),
        only_if="has no attribute|cannot import name|No module named|active drivers",
        unless=f"{HARMLESS}|{_OPTIONAL_TRITON}",
    ),
    KnownError(
        "optional-triton",
        "vLLM could not import its Triton kernels for NVIDIA cards. It logs that as an error, and goes on.",
        "Ignore this line. If the job failed, its error is further down.",
        (_OPTIONAL_TRITON,),
        kind="warning",
    ),
    KnownError(
        "triton-buffer",
        "A Triton kernel needs more on-chip memory than an Ascend core has (its unified buffer, UB).",
        "Use a smaller block size in that kernel, or switch off the Triton kernel or torch.compile.",
        ("ub overflow, requires", "cbuf overflow, requires", "error: ub overflow"),
        replaces="triton-compiler",
    ),
    KnownError(
        "triton-compiler",
        "triton-ascend could not compile a kernel. "
        "The kernel may be written for CUDA, or triton-ascend may not match CANN.",
        "Install the triton-ascend that goes with this CANN, or use the plain PyTorch path.",
        (
            "MLIRCompilationError",
            "bishengir-compile",
            "Failed to run BiShengHIR pipeline",
            "triton.compiler.errors.",
            "] encounters error:",
        ),
        only_if="Error|error|Failed",
        kind="symptom",
    ),
    KnownError(
        "compile-backend",
        "torch.compile's NPU backend may not match this torch.",
        "Run eagerly: remove torch.compile, or set TORCHDYNAMO_DISABLE=1.",
        ("No module named 'torch._inductor.triton_heuristics'", "Device npu not supported"),
    ),
    KnownError(
        "mixed-devices",
        "One operator got tensors on different devices ({}).",
        "Move them to one device. A tensor made without device= is on the CPU, and device_map spreads a "
        "model over the cards.",
        (
            "Expected all tensors to be on the same device",
            "Expected NPU tensor",
            "to a storage on different device",
            "Could not run 'npu::",
            "Could not run 'atb::",
            "device type for generator",
        ),
        only_if=r"'npu' device type|(same device|Expected|tensor on device).*(npu|NPU)|'CPU' backend",
        detail=r"two devices, (\w+(?::\d+)? and \w+(?::\d+)?)",
        no_detail="a card and the CPU, or two cards",
    ),
)
