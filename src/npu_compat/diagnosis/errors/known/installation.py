"""Errors from CANN, torch_npu or a library that is missing, or that does not match the others."""

from npu_compat.diagnosis.errors.known.entry import ATTRIBUTE, DOCTOR, HARMLESS, NOT_FOUND, KnownError

_CANN_LIBRARIES = ("hccl", "ascendcl", "acl_op_compiler", "ge_runner", "graph", "opapi", "nnopbase", "runtime")
_CANN_MODULES = ("tbe", "te", "acl", "op_test_frame")
_UNDEFINED = "undefined symbol: "
# The library that fails to load, or the symbol that it lacks, tells which package is at fault.
_IN_NNAL = (
    r"/nnal/\S{0,200}: undefined|lib(atb|mki|asdops)\w*\.so: undefined|undefined symbol: _ZN?K?(3atb|3Mki|6AsdOps)"
)
_IN_CANN = (
    r"/(ascend-toolkit|Ascend/(?:cann|driver|nnae))\S{0,200}: undefined"
    r"|undefined symbol: (acl|Hccl|Msprof|rt[A-Z]|_ZN?K?(2ge|4gert))"
)
_IN_TORCH_NPU = r"(libtorch_npu\.so|torch_npu/\S{0,100}): undefined"

ERRORS = (
    KnownError(
        "cann-not-loaded",
        "CANN is not installed, or its environment is not loaded.",
        "Install CANN, and source its set_env.sh (under /usr/local/Ascend) before Python starts.",
        (
            *(f"lib{name}.so{NOT_FOUND}" for name in _CANN_LIBRARIES),
            "ASCEND_OPP_PATH environment variable is not set",
            "ASCEND_HOME_PATH environment variable is not set",
            "ascend-toolkit/set_env.sh: No such file",
        ),
        (148049,),
    ),
    KnownError(
        "driver-not-loaded",
        "The Ascend driver's libraries are not on the library path.",
        "Add /usr/local/Ascend/driver/lib64/driver and lib64/common to LD_LIBRARY_PATH. In a container, mount "
        "/usr/local/Ascend/driver and /usr/local/dcmi.",
        (
            *(f"lib{name}.so{NOT_FOUND}" for name in ("ascend_hal", "drvdsmi_host", "dcmi", "c_sec")),
            "DCMIError_LibraryNotFound",
        ),
    ),
    KnownError(
        "nnal-not-loaded",
        "NNAL (the ATB library) may not be installed, or its environment is not loaded.",
        "Install NNAL, and source nnal/atb/set_env.sh before Python starts.",
        (
            f"libatb.so{NOT_FOUND}",
            f"libmki.so{NOT_FOUND}",
            f"libasdops.so{NOT_FOUND}",
            "Please check that the nnal package is installed",
        ),
    ),
    KnownError(
        "nnal-mismatch",
        "NNAL (the ATB library) does not match CANN or torch_npu: it may have another version, or the other C++ ABI.",
        "Install the NNAL of the same version as CANN. Source its set_env.sh with --cxx_abi=1 if "
        "torch.compiled_with_cxx11_abi() is true, and with --cxx_abi=0 if not.",
        (_UNDEFINED,),
        only_if=_IN_NNAL,
        unless=HARMLESS,
    ),
    KnownError(
        "cann-mismatch",
        "CANN's libraries do not match each other or their caller. Two versions of CANN may be on the library path.",
        f"Install the toolkit and the kernels of one version, and source only its set_env.sh, in a new shell. {DOCTOR}",
        (_UNDEFINED,),
        only_if=_IN_CANN,
        unless=f"{HARMLESS}|{_IN_NNAL}",
    ),
    KnownError(
        "torch-mismatch",
        "torch_npu was built for another version of torch.",
        f"Install torch and torch_npu of the same version. {DOCTOR}",
        (_UNDEFINED,),
        only_if=_IN_TORCH_NPU,
        unless=f"{_IN_NNAL}|{_IN_CANN}",
    ),
    KnownError(
        "extension-mismatch",
        "A compiled extension ({}) was built for another torch or torch_npu.",
        "Build it again in this environment, or install the release that goes with this torch.",
        (_UNDEFINED,),
        only_if=r"undefined symbol: _ZN?K?(2at|3c10|5torch|6at_npu|6caffe2|7c10_npu|9torch_npu)",
        unless=f"{HARMLESS}|{_IN_TORCH_NPU}|{_IN_NNAL}|{_IN_CANN}",
        detail=r"([\w-]+/[\w.-]+\.so): undefined",
        no_detail="a .so file",
    ),
    KnownError(
        "torchvision-mismatch",
        "torchvision does not match torch: it has another version, or it is a CUDA build beside a CPU torch.",
        "`pip uninstall torchvision`, then `npu-compat install torchvision`, which chooses the one that matches.",
        (
            "operator torchvision::nms does not exist",
            "Couldn't load custom C++ ops",
            "module 'torchvision' has no attribute 'extension'",
        ),
    ),
    KnownError(
        "torch-npu-missing",
        "torch_npu is not installed in this Python, or was not imported.",
        f"Install the torch_npu of the same version as torch, and import npu_compat first. {DOCTOR}",
        (
            "No module named 'torch_npu'",
            "name 'torch_npu' is not defined",
            "module 'torch' has no attribute 'npu'",
            "device type at start of device string: npu",
            "Invalid device string: 'npu",
            "Unknown c10d backend type HCCL",
        ),
        unless=HARMLESS,
    ),
    KnownError(
        "torch-npu-not-loaded",
        "`import torch` loads torch_npu, and that failed.",
        "Read the error above it. TORCH_DEVICE_BACKEND_AUTOLOAD=0 imports torch without torch_npu.",
        ("Failed to load the backend extension: torch_npu",),
        kind="symptom",
    ),
    KnownError(
        "torch-npu-hidden",
        "`import torch_npu` did not find the whole package. A folder named torch_npu may hide it, or an import cycle "
        "may have left it half loaded.",
        "Start from a folder that has no torch_npu of its own, and import torch before anything else.",
        ("'torch_npu' has no attribute '_autoload'",),
        replaces="operator-not-in-torch-npu",
    ),
    KnownError(
        "cuda-torch",
        "This torch is built for another accelerator, such as CUDA.",
        "Install the CPU build of the same torch version: torch_npu adds the NPU to it.",
        ("Two accelerators cannot be used at the same time",),
    ),
    KnownError(
        "source-tree",
        "Python found torch_npu's source tree before the installed package.",
        "Change to another directory.",
        ("No module named 'torch_npu._C'",),
    ),
    KnownError(
        "static-tls",
        "A library, usually libgomp, was loaded too late to get thread-local storage.",
        "Try LD_PRELOAD with the library that the message names, or a fresh environment.",
        ("cannot allocate memory in static TLS block",),
    ),
    KnownError(
        "old-system-library",
        "A library needs {}, which is newer than this system's.",
        "For GLIBCXX or CXXABI, install a newer libstdc++ (conda has libstdcxx-ng). "
        "For GLIBC, use a newer system image.",
        ("version `GLIBC", "version `CXXABI"),
        unless=HARMLESS,
        detail=r"version `([\w.]+)",
        no_detail="a C or C++ library",
    ),
    KnownError(
        "unknown-chip",
        "This torch_npu is older than the chip ({}).",
        "Upgrade torch_npu, with the torch and CANN that match it. `npu-compat doctor` names the first release.",
        (
            "Unsupported soc version:",
            "Unsupported SOC version:",
        ),
        detail=r"(?:soc|SOC) version: *(Ascend[\w-]+(?: \d{4})?)",
        no_detail="an unsupported SoC version",
    ),
    KnownError(
        "first-generation-chip",
        "vllm-ascend does not run on first-generation 910 chips. The chip named plain 910B is one of them.",
        "Use an A2 card (910B1 to 910B4) or a later one.",
        tuple(f"Can not support soc_version: {number}" for number in range(100, 105)),
    ),
    KnownError(
        "cann-python-path",
        "CANN's own Python modules ({}) cannot be imported.",
        "Source CANN's set_env.sh, and add to PYTHONPATH instead of replacing it: `export PYTHONPATH=...:$PYTHONPATH`.",
        tuple(f"No module named '{name}{end}" for name in _CANN_MODULES for end in "'."),
        replaces="cann-compiler acl-internal cann-python-packages",
        detail=r"No module named '([\w.]+)",
        no_detail="tbe",
    ),
    KnownError(
        "cann-numpy",
        "This CANN's operator compiler does not work with NumPy 2.",
        "pip install 'numpy<2'",
        ("was removed in the NumPy 2.0 release",),
        only_with="acl-internal",
        replaces="cann-compiler cann-python-packages",
    ),
    KnownError(
        "cann-python-packages",
        "CANN cannot import a Python package that it needs ({}).",
        "pip install decorator attrs sympy cffi protobuf pyyaml scipy psutil absl-py cloudpickle tornado 'numpy<2'",
        ("init env failed", "Failed to import Python module", "No module named 'decorator'"),
        only_if=r"\[Init\]|EC0010|Python module \[|'decorator'",
        replaces="cann-compiler acl-internal",
        detail=r"No module named '([\w.]+)",
        no_detail="the log may name it",
    ),
    KnownError(
        "cann-platform",
        "CANN cannot load its description of this chip. It may be too old for the chip, or installed only in part.",
        f"Install a CANN toolkit and kernel package that support this chip, and source its set_env.sh. {DOCTOR}",
        ("init runtime platform info failed",),
        replaces="cann-compiler acl-internal",
    ),
    KnownError(
        "cann-working-folder",
        "CANN's operator compiler cannot write to the working folder, where it makes kernel_meta.",
        "Start the job in a folder that you may write to.",
        ("kernel_meta", "[ge.debugDir] is invalid"),
        only_if="Permission denied|Read-only file system|debugDir",
        replaces="cann-compiler",
    ),
    KnownError(
        "cann-no-space",
        "CANN's operator compiler found no space left. A disk or the shared memory may be full.",
        "Check `df -h . ~ /tmp /dev/shm`. Free some space, or start the container with a larger --shm-size.",
        ("No space left on device",),
        only_if=r"TBE\(|/tbe/|kernel_meta",
        replaces="cann-compiler acl-internal cann-python-call",
    ),
    KnownError(
        "function-not-in-cann",
        "torch_npu did not find {} in CANN, which may be older than this torch_npu needs.",
        f"Install a CANN and a torch_npu that match. {DOCTOR}",
        ("Failed to find function Hccl", "Failed to find function acl"),
        unless=HARMLESS,
        detail=r"Failed to find function (\w+)",
    ),
    KnownError(
        "cann-compiler",
        "CANN's operator compiler failed to start. A Python package may be missing, NumPy may be 2 or later, or "
        "PYTHONPATH may have lost CANN's folders.",
        "Source CANN's set_env.sh, then `pip install decorator attrs sympy scipy psutil 'numpy<2'`. "
        "The next lines may say more.",
        ("AclSetCompileopt", "GEInitialize failed", "OpCompileProcessor init failed"),
        kind="symptom",
        replaces="acl-internal",
    ),
    KnownError(
        "cann-python-call",
        "A Python function of CANN's operator compiler failed. Its packages or its kernel_meta cache may be at fault.",
        "Delete the kernel_meta folder, and install the kernel (ops) package, so that nothing needs compiling.",
        ("Failed call Python Func",),
    ),
    KnownError(
        "acl-internal",
        "CANN failed internally (500001), usually while starting.",
        f"The lines that follow it say why. {DOCTOR}",
        codes=(500001,),
        kind="symptom",
        vagueness=2,
    ),
    KnownError(
        "kernel-package",
        "CANN's kernel package is missing, unreadable, or made for another chip or CANN version.",
        "Install the kernel (ops) package for this chip and this CANN version. A container image fits one chip family.",
        (
            "please check if the opp_kernel package is",
            "Parse dynamic kernel config fail",
            "does not has any binary",
            "Failed to verify the OPP",
        ),
        tuple(range(561107, 561114)),
        replaces="operator-argument operator-refused operator-not-started operator-internal device-not-started",
    ),
    KnownError(
        "operator-not-in-cann",
        "No installed library has {}. It may be a project's custom operator that was not built or loaded, or one "
        "that this CANN or its kernel package lacks.",
        "If a project such as vllm-ascend calls it, build that project's custom operators and source their "
        "set_env.bash. "
        "If torch calls it, install the CANN and kernel package that match torch_npu.",
        ("GetWorkspaceSize not in ",),
        unless="Will call",
        detail=r"(aclnn\w+)GetWorkspaceSize not in",
        no_detail="this operator",
    ),
    KnownError(
        "operator-not-in-torch-npu",
        "This torch_npu has no {}.",
        "Install the torch_npu release that the calling code was written for.",
        (
            "module 'torch_npu' has no attribute",
            "module 'torch_npu.",
            "module 'torch.npu' has no attribute",
            "No module named 'torch_npu.",
            "'_OpNamespace' 'atb' object has no attribute",
            "' from 'torch_npu",
            "'_OpNamespace' 'npu' object has no attribute",
        ),
        only_if="has no attribute|cannot import name|No module named 'torch_npu.(?!_C')",
        unless=f"{HARMLESS}|partially initialized",
        detail=r"(?:has no attribute|cannot import name|No module named) '([\w.]+)'",
        no_detail="such operator",
    ),
    KnownError(
        "operator-signature",
        "The arguments do not fit this torch_npu's {}. The calling code may be written for another release.",
        "Install the torch_npu release that the calling code names.",
        ("npu::", "atb::"),
        only_if=r"::\w+\(\) (expected at most|is missing value|Expected a value)|Unknown keyword argument",
        detail=r"\b((?:npu|atb)::\w+)",
        no_detail="operator",
    ),
    KnownError(
        "custom-operator",
        "A custom operator ({}) is not installed, or its package was not imported.",
        "Build and install the project's custom operators for this chip, source their set_env.bash, and "
        "import them first. "
        "An operator written in Triton needs triton-ascend.",
        ("'_OpNamespace' '",),
        only_if="object has no attribute",
        unless=f"{HARMLESS}|' '(npu|atb|aten|_C|_moe_C|torchvision|_?c10d\\w*)' object",
        detail=ATTRIBUTE,
        no_detail="in torch.ops",
    ),
    KnownError(
        "vllm-platform",
        "vLLM found no device, because its Ascend plugin did not load.",
        'Read the error after "Failed to load plugin ascend". Install the vllm-ascend of the same version as vllm.',
        ("Failed to infer device type", "Failed to load plugin ascend"),
        kind="symptom",
    ),
)
