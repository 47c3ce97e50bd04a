"""Errors from the packages around torch_npu, such as vllm-ascend and MindSpeed, and from building them."""

from npu_compat.diagnosis.errors.known.entry import DOCTOR, HARMLESS, NOT_FOUND, KnownError

_ASCEND_NAME = r"(?i:ascend(?!ing)|(?<![a-z])npu|cann(?![a-z])|mindspeed|mindie|torchair|atb_|mooncake|hccl)"
_LIBRARY = rf"(?:{_ASCEND_NAME}|lib(?:acl|npu|hcom|atb|ge_|op_|opapi|cust_op|ms|mmpa|platform|register|error_manager))"
_OWN_KERNELS = r"vllm_ascend_(C|kernels)|camem allocator"
_IMPORT_FAILED = ("No module named '", "cannot import name '", "' has no attribute '")
_MODULE = r"(?:No module named|' from|module) '"

ERRORS = (
    KnownError(
        "vllm-ascend-kernels",
        "vllm-ascend's compiled kernels do not load. They may not have been built.",
        "Source CANN's set_env.sh, then install vllm-ascend again with COMPILE_CUSTOM_KERNELS=1.",
        ("vllm_ascend_C", "libvllm_ascend_kernels", "camem allocator is not available"),
        only_if="Failed to import|No module named|cannot (import|open)|not available",
        unless=HARMLESS,
        vagueness=1,
    ),
    KnownError(
        "ascend-package",
        "The module {} is missing or lacks a name. Its package may not be installed, or may have another version "
        "than the calling code expects.",
        "Install the release that the calling project names. Check that no folder of that name hides the package.",
        _IMPORT_FAILED,
        only_if=rf"{_MODULE}\w{{0,40}}{_ASCEND_NAME}",
        unless=f"{HARMLESS}|{_OWN_KERNELS}",
        vagueness=1,
        detail=rf"{_MODULE}([\w.]+)",
    ),
    KnownError(
        "vllm-mismatch",
        "vLLM's module {} is missing or lacks a name. vllm may not match vllm-ascend or the calling project, or a "
        "folder named vllm may hide it.",
        "Install vllm and vllm-ascend of the same version. Start Python outside the folder that holds their sources.",
        _IMPORT_FAILED,
        only_if=rf"{_MODULE}vllm['.]",
        unless=rf"{HARMLESS}|vllm\._(C|version)",
        vagueness=1,
        detail=rf"{_MODULE}([\w.]+)",
    ),
    KnownError(
        "missing-library",
        "The library {} is not installed, or is not on the library path.",
        "Source the set_env.sh of CANN and of the package that has it, or add its folder to LD_LIBRARY_PATH.",
        (NOT_FOUND,),
        only_if=rf"{_LIBRARY}[\w.+-]{{0,60}}: cannot open",
        unless=f"{HARMLESS}|{_OWN_KERNELS}",
        vagueness=1,
        detail=r"(?<![\w.+-])([\w.+-]+): cannot open",
    ),
    KnownError(
        "library-mismatch",
        "A library ({}) lacks a symbol. It may have been built against another CANN, torch or torch_npu.",
        f"Build it again in this environment, or install the release that goes with these. {DOCTOR}",
        ("undefined symbol: ",),
        only_if=rf"{_LIBRARY}\S{{0,200}}: undefined",
        unless=HARMLESS,
        vagueness=1,
        detail=r"(?<![\w.+-])([\w.+-]+): undefined",
        no_detail="a .so file",
    ),
    KnownError(
        "built-for-another-chip",
        "A package or a compiler does not support this chip, or was built for another.",
        "Use the image or the release for the chip that `npu-smi info` names. "
        "To build from source, set SOC_VERSION to that chip.",
        (
            "does not match the installed version's device type",
            "Cannot find option named 'Ascend",
            "nsupported soc_version",
            "ndefined soc_version",
            "Could not determine chip type",
        ),
        unless=HARMLESS,
        replaces="triton-compiler",
    ),
    KnownError(
        "cann-header",
        "A build does not find a header ({}). CANN's environment may not be loaded, or the code may need another "
        "version of CANN or torch_npu.",
        "Source CANN's set_env.sh before the build, and use the CANN version that the project names.",
        ("fatal error: ",),
        only_if=rf"fatal error: '?[\w/]{{0,80}}({_ASCEND_NAME}|\bacl|kernel_operator|tiling|opdev)[\w/]*\.h",
        replaces="build-failed",
        detail=r"fatal error: '?([\w/.]+)",
    ),
    KnownError(
        "build-failed",
        "An Ascend package did not build. CANN's environment or a compiler may be missing, or CANN may not match it.",
        "Source CANN's set_env.sh, and build with `pip install -v --no-build-isolation` to see the first error.",
        ("Failed building ", "Failed to build ", "Error building extension", "CMake Error"),
        only_if=_ASCEND_NAME,
        kind="symptom",
    ),
    KnownError(
        "no-matching-release",
        "pip finds no releases that fit together here. Each torch_npu needs one torch, and has wheels for only some "
        "versions of Python.",
        "Install a matching torch and torch_npu first, then the project with `npu-compat install`.",
        ("No matching distribution found for", "satisfies the requirement", "Cannot install ", "but you have torch"),
        only_if=rf"(found for|requirement|Cannot install) .{{0,200}}({_ASCEND_NAME}|\+cpu)|torch.npu \S+ requires",
    ),
)
