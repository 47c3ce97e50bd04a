"""The Ascend errors that we can explain."""

from __future__ import annotations

from typing import Literal, NamedTuple

# A symptom follows from a cause elsewhere, often on another rank. A warning stops nothing.
Kind = Literal["cause", "symptom", "warning"]


class KnownError(NamedTuple):
    name: str
    cause: str
    remedy: str  # "{}" here or in the cause stands for the detail.
    fragments: tuple[str, ...] = ()  # Literal text; any one is enough.
    codes: tuple[int, ...] = ()  # These count only where the line calls them an error code.
    kind: Kind = "cause"
    only_if: str = ""  # A pattern that a fragment's line must also match.
    only_with: str = ""  # A symptom that must be in the log too, and that this error then replaces.
    replaces: str = ""  # A vaguer error that this one makes needless.
    detail: str = ""  # A pattern whose group picks a name or a size out of the line.
    no_detail: str = ""  # What is said where the line has none.


_MISSING = ": cannot open shared object file"
_DOCTOR = "`npu-compat doctor` shows what is installed."
_BLOCKING = "Run again with ASCEND_LAUNCH_BLOCKING=1, so that the traceback names the operator."
_DEVICE_LOG = "The device's log is under ~/ascend/log."
# Not the size in use (HCCL_BUFFSIZE=200MB), and not a term of the formula (+ 204MB).
_NEEDED_SIZE = r"(?:NEEDED_HCCL_BUFFSIZE\w* ?= ?|(?<!SIZE)(?<!SIZE )(?<!_EP)(?<!_EP )= ?|than |least |needs? )(\d+) ?MB"

_INSTALLATION = (
    KnownError(
        "cann-not-loaded",
        "CANN is not installed, or its environment is not loaded.",
        "Install CANN, and source its set_env.sh (under /usr/local/Ascend) before Python starts.",
        (f"libhccl.so{_MISSING}", f"libascendcl.so{_MISSING}"),
    ),
    KnownError(
        "driver-not-loaded",
        "The Ascend driver's libraries are not on the library path.",
        "Add /usr/local/Ascend/driver/lib64/driver to LD_LIBRARY_PATH. In a container, mount /usr/local/Ascend/driver.",
        (f"libascend_hal.so{_MISSING}",),
    ),
    KnownError(
        "nnal-not-loaded",
        "NNAL (the ATB library) is probably not installed, or its environment is not loaded.",
        "Install NNAL, and source nnal/atb/set_env.sh before Python starts.",
        (f"libatb.so{_MISSING}",),
    ),
    KnownError(
        "torch-mismatch",
        "torch_npu was built for another version of torch.",
        f"Install torch and torch_npu of the same version. {_DOCTOR}",
        ("libtorch_npu.so: undefined symbol",),
    ),
    KnownError(
        "torch-npu-not-loaded",
        "`import torch` loads torch_npu, and that failed.",
        "Read the error above it. TORCH_DEVICE_BACKEND_AUTOLOAD=0 imports torch without torch_npu.",
        ("Failed to load the backend extension: torch_npu",),
        kind="symptom",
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
        "unknown-chip",
        "This torch_npu is older than the chip ({}).",
        "Upgrade torch_npu, with the torch and CANN that match it. `npu-compat doctor` names the first release.",
        ("Unsupported soc version:",),
        detail=r"soc version: *(Ascend[\w-]+(?: \d{4})?)",
        no_detail="an unsupported SoC version",
    ),
    KnownError(
        "first-generation-chip",
        "vllm-ascend does not run on first-generation 910 chips. The chip named plain 910B is one of them.",
        "Use an A2 card (910B1 to 910B4) or a later one.",
        tuple(f"Can not support soc_version: {number}" for number in range(100, 105)),
    ),
    KnownError(
        "cann-python-packages",
        "The Python packages that CANN needs are missing.",
        "pip install decorator attrs sympy cffi protobuf pyyaml scipy psutil absl-py",
        ("init env failed",),
        only_with="acl-internal",
    ),
    KnownError(
        "cann-compiler",
        "CANN's operator compiler failed to start.",
        "The lines that follow it say why. Often a Python package is missing, or set_env.sh was not sourced.",
        ("AclSetCompileopt",),
        kind="symptom",
        only_with="acl-internal",
    ),
    KnownError(
        "acl-internal",
        "CANN failed internally (500001), usually while starting.",
        f"The lines that follow it say why. {_DOCTOR}",
        codes=(500001,),
        kind="symptom",
    ),
    KnownError(
        "kernel-package",
        "CANN's kernel package cannot be read.",
        "Install the kernel (ops) package for this chip and this CANN version.",
        ("please check if the opp_kernel package is",),
    ),
    KnownError(
        "operator-not-in-cann",
        "The installed CANN lacks {}, which torch_npu calls.",
        f"Install the CANN and kernel package that match this torch_npu. {_DOCTOR}",
        ("GetWorkspaceSize not in ",),
        detail=r"(aclnn\w+)GetWorkspaceSize not in",
        no_detail="an operator",
    ),
    KnownError(
        "operator-not-in-torch-npu",
        "This torch_npu has no {}.",
        "Install the torch_npu release that the calling code was written for.",
        ("module 'torch_npu' has no attribute", "'_OpNamespace' 'npu' object has no attribute"),
        detail=r"has no attribute '(\w+)'",
        no_detail="such operator",
    ),
    KnownError(
        "custom-operator",
        "A custom operator ({}) is not installed, or its package was not imported.",
        "Build and install the project's custom operator package, source its set_env.bash, and import it first.",
        ("'_OpNamespace' 'custom' object has no attribute",),
        detail=r"has no attribute '(\w+)'",
        no_detail="in torch.ops.custom",
    ),
)

_CUDA_CODE = (
    KnownError(
        "cuda-extension",
        "The code took its CUDA branch, and called an operator ({}) of a CUDA extension.",
        "Take the non-CUDA branch. NPU_COMPAT_NATIVE=<package> tells that package that the card is not CUDA.",
        ("'_OpNamespace' '_C' object has no attribute",),
        detail=r"has no attribute '(\w+)'",
        no_detail="in torch.ops._C",
    ),
    KnownError(
        "untranslated-cuda",
        "A CUDA call reached torch untranslated.",
        "Import npu_compat first in this process, or use `npu-compat run`. npu_compat.status() says if it is on.",
        ("Torch not compiled with CUDA enabled",),
    ),
    KnownError(
        "flash-attn-missing",
        "flash-attn is a CUDA package, and cannot be installed on Ascend.",
        'Import npu_compat first, which supplies it; or use attn_implementation="sdpa".',
        ("No package metadata was found for flash_attn", "No module named 'flash_attn'"),
    ),
    KnownError(
        "compile-backend",
        "torch.compile's NPU backend probably does not match this torch.",
        "Run eagerly: remove torch.compile, or set TORCHDYNAMO_DISABLE=1.",
        ("No module named 'torch._inductor.triton_heuristics'",),
    ),
)

_DEVICE = (
    KnownError(
        "invalid-device",
        "The device index is beyond the visible devices.",
        "Count from 0 within ASCEND_RT_VISIBLE_DEVICES, and start no more ranks than there are cards.",
        ("Invalid device ID",),
        (107001,),
    ),
    KnownError(
        "no-context",
        "This thread has no device.",
        "Call torch.cuda.set_device (or torch.npu.set_device) in the thread before it uses the card.",
        ("The context is empty",),
        (107002,),
        only_if=r"\[Error\]|107002|The context is empty\.? *$",
    ),
    KnownError(
        "fork",
        "The process was forked after its parent had started a card.",
        'Use the "spawn" start method, or keep the card out of forked workers.',
        ("Cannot re-initialize NPU in forked subprocess",),
    ),
    KnownError(
        "out-of-memory",
        "The card is out of memory, or its memory is fragmented: {} did not fit.",
        "Use a smaller batch or gradient checkpointing, or set PYTORCH_NPU_ALLOC_CONF=expandable_segments:True.",
        ("NPU out of memory.",),
        (207001,),
        detail=r"ried to allocate ([\d.]+ (?:[KMGT]iB|bytes))",
        no_detail="an allocation",
    ),
    KnownError(
        "allocator-option",
        "The NPU allocator does not know one of its options.",
        "Remove that key from PYTORCH_NPU_ALLOC_CONF.",
        ("Unrecognized CachingAllocator option", "in NPU allocator config"),
    ),
    KnownError(
        "bad-address",
        "A kernel used a bad address. An index out of range does that, and so does a small HCCL buffer.",
        _BLOCKING,
        ("MTE instruction is out of range",),
        (507015, 507011),
    ),
    KnownError(
        "ai-core-timeout", "A kernel timed out on the AI core.", f"Try smaller inputs. {_BLOCKING}", (), (507014,)
    ),
    KnownError("ai-cpu-fault", "A kernel failed on the AI CPU, often on a bad index.", _BLOCKING, (), (507018,)),
    KnownError(
        "vector-core-fault", "A kernel failed on the vector core, often on a bad index.", _BLOCKING, (), (507035,)
    ),
    KnownError(
        "chip-unreadable",
        "The chip's SoC version could not be read.",
        "Check that `npu-smi info` works. In a container, pass the device files and mount the driver.",
        codes=(507008,),
    ),
    KnownError(
        "device-not-started",
        "The device did not start.",
        "See in `npu-smi info` whether it is healthy, and whether another job or container holds it.",
        codes=(507033,),
    ),
    KnownError(
        "driver", "The driver failed.", f"Check that it matches CANN and the firmware. {_DEVICE_LOG}", (), (507899,)
    ),
    KnownError(
        "graph-engine",
        "CANN's graph engine failed (500002).",
        f"The lines that follow it say why. {_DEVICE_LOG}",
        codes=(500002,),
        kind="symptom",
    ),
    KnownError(
        "earlier-operator",
        "An operator queued earlier failed, so the traceback may point at the wrong line.",
        _BLOCKING,
        ("The Inner error is reported as above",),
        kind="symptom",
    ),
)

_OPERATORS = (
    KnownError(
        "operator-not-started",
        "An operator could not start (561103). Known causes: no kernel package, a float8 cast on A2, a bad shape.",
        "The lines that follow it say which.",
        codes=(561103,),
        kind="symptom",
    ),
    KnownError(
        "operator-refused",
        "An operator refused a dtype, a shape or another argument (161002).",
        "The line marked EZ1001 says which. Cast that input, or run the operator on the CPU.",
        ("EZ1001",),
        (161002,),
        kind="symptom",
    ),
    KnownError(
        "attention-mask-shape",
        "The fused attention operator does not broadcast its mask.",
        "Expand the mask to [B,N,Sq,Skv], [B,1,Sq,Skv], [1,1,Sq,Skv] or [Sq,Skv].",
        ("get unsupported atten_mask shape",),
    ),
    KnownError(
        "float64",
        "The operator has no float64 kernel.",
        "Use float32, or do this step on the CPU. npu_compat does that for matrix products after any `.double()`.",
        ("not implemented for DT_DOUBLE",),
        replaces="operator-refused",
    ),
    KnownError(
        "complex",
        "The operator has no kernel for complex numbers.",
        "Work on the real and imaginary parts (torch.view_as_real), or do this step on the CPU.",
        ("not implemented for DT_COMPLEX128", "not implemented for DT_COMPLEX64"),
        replaces="operator-refused",
    ),
    KnownError(
        "float64-cast",
        "A cast to float64 gave float32.",
        "Keep sums that must be exact on the CPU.",
        ("Device do not support double dtype now",),
        kind="warning",
    ),
    KnownError(
        "cpu-fallback",
        "The NPU has no kernel for {}, so torch_npu runs it on the CPU.",
        "Only speed suffers, unless an error follows. `npu-compat run --report FILE` finds the calling lines.",
        ("is not currently supported on the NPU backend", "is currently not supported on the NPU backend"),
        kind="warning",
        detail=r"The operator '?(\w+::[\w.]+)",
        no_detail="an operator",
    ),
)

_COLLECTIVES = (
    KnownError(
        "float64-reduction",
        "HCCL does not reduce float64.",
        "Reduce in float32, or gather and sum on the CPU. npu_compat does that for torch.distributed's own functions.",
        ("Unsupported data type at::kDouble",),
    ),
    KnownError(
        "collective-dtype",
        "HCCL does not take this dtype.",
        "Cast the tensor first. Pass a complex one as torch.view_as_real(tensor).",
        ("Unsupported data type for HCCL process group",),
    ),
    KnownError(
        "reduce-op",
        "This HCCL backend lacks {}.",
        "For AVG, sum and divide. For a bitwise reduction, use all_gather and combine the results.",
        ("Cannot use ReduceOp.",),
        only_if=r"^(?!.*with (NCCL|Gloo))",
        detail=r"Cannot use (ReduceOp\.\w+)",
        no_detail="that ReduceOp",
    ),
    KnownError("gather", "HCCL has no gather.", "Use all_gather.", ("ProcessGroupHCCL does not support gather",)),
    KnownError(
        "no-hccl-backend",
        "The process group has no backend for NPU tensors; it is probably a gloo group.",
        'Create it with "hccl" (or "nccl" under npu_compat), or move the tensors to the CPU.',
        ("No backend type associated with device type npu",),
    ),
    KnownError(
        "hccl-buffer",
        "HCCL's buffer is too small for this mixture-of-experts dispatch: it needs {} MB.",
        "Set HCCL_BUFFSIZE={} or more on every rank.",
        ("HCCL_BUFFSIZE is too SMALL",),
        detail=_NEEDED_SIZE,
        no_detail="<the size in the message>",
    ),
    KnownError(
        "hccl-expert-buffer",
        "HCCL's buffer for the expert-parallel group is too small: it needs {} MB.",
        "Set HCCL_BUFFSIZE={} or more on every rank, and the group's own buffer size if the framework sets one.",
        ("HCCL_BUFFSIZE_EP is too SMALL",),
        detail=_NEEDED_SIZE,
        no_detail="<the size in the message>",
    ),
    KnownError(
        "device-still-held",
        "HCCL could not start. An earlier job may still hold the device.",
        "End that job (`npu-smi info` lists it), wait 10 seconds, and try again.",
        ("EJ0001", "Failed to initialize the HCCP process"),
    ),
    KnownError(
        "hccl-port",
        "Another job holds HCCL's port.",
        "End that job, or set HCCL_HOST_SOCKET_PORT_RANGE=auto and HCCL_NPU_SOCKET_PORT_RANGE=auto.",
        ("EJ0003", "EI0019", "Failed to bind the IP port"),
    ),
    KnownError(
        "wrong-interface",
        "HCCL_SOCKET_IFNAME matches no network interface of this machine.",
        "Name one that `ip -brief address` lists, or unset it. Check NCCL_SOCKET_IFNAME too: npu_compat copies it.",
        ("get host ip fail by socket Ifname",),
        replaces="hccl-variable",
    ),
    KnownError(
        "hccl-variable",
        "An HCCL environment variable has a bad value. Often HCCL_SOCKET_IFNAME names no interface.",
        "Correct the variable that the message names. `npu-compat doctor` checks the usual ones.",
        ("EI0001",),
    ),
    KnownError(
        "root-not-reached",
        "A rank did not reach the root rank, often through the wrong network interface.",
        "On every machine, set HCCL_SOCKET_IFNAME to the interface that joins them.",
        ("EI0015",),
        kind="symptom",
    ),
    KnownError(
        "connect-timeout",
        "A peer was late, dead or unreachable while HCCL connected.",
        "Read the other ranks' logs. If one is only slow, raise HCCL_CONNECT_TIMEOUT (seconds) on all ranks.",
        ("EI0006", "wait socket establish timeout"),
        kind="symptom",
    ),
    KnownError(
        "ranks-disagree",
        "The ranks passed different arguments to one collective.",
        "Make the count, the dtype, the operation and the HCCL variables equal on all ranks.",
        ("EI0005", "inconsistent between ranks"),
    ),
    KnownError(
        "collective-timeout",
        "A collective timed out, because a rank died or is slow.",
        "Find the first rank that failed. If one is only slow, raise HCCL_EXEC_TIMEOUT (seconds) on all ranks.",
        ("EI0002",),
        (507048,),
        kind="symptom",
    ),
)

KNOWN_ERRORS = _INSTALLATION + _CUDA_CODE + _DEVICE + _OPERATORS + _COLLECTIVES
