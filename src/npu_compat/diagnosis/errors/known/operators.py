"""Errors from an operator that refuses its input, or has no kernel for it."""

from npu_compat.diagnosis.errors.known.entry import BLOCKING, DEVICE_LOG, HARMLESS, KnownError

_VAGUER = "operator-argument operator-tiling operator-refused operator-not-started operator-internal"
_CALLED = r"call (aclnn\w+) failed"
# CANN puts a process id and a time before its reason.
_STAMP = r"(?:\[PID: ?\d+\] *)?(?:\d{4}-[\d:.-]+ +)?"
_REASON = r"([^\s\d\[](?:(?!\\n|\[FUNC)[^\r\n]){3,300}?)[. ]*(?=\\n|\[FUNC|$)"

ERRORS = (
    KnownError(
        "operator-not-started",
        "An operator could not start (561103). "
        "The kernel package may be missing, or a dtype or shape may be unsupported.",
        "The lines that follow it say which.",
        codes=(561103,),
        kind="symptom",
    ),
    KnownError(
        "operator-internal",
        "An operator ({}) failed inside CANN.",
        f"The lines that follow it say why. {DEVICE_LOG}",
        ("failed, detail:EZ9999",),
        (561000, 361001),
        kind="symptom",
        detail=_CALLED,
        no_detail="named in the log",
    ),
    KnownError(
        "operator-refused",
        "An operator refused a dtype, a shape or another argument (161002).",
        "The line marked EZ1001 says which. Cast that input, or run the operator on the CPU.",
        (),
        (161001, 161002),
        kind="symptom",
    ),
    KnownError(
        "operator-argument",
        "An operator refused one of its arguments: {}.",
        f"Change that input, or do this step on the CPU. {BLOCKING}",
        ("EZ1001",),
        replaces="operator-refused operator-not-started",
        detail=rf"EZ1001\)?:? *{_STAMP}{_REASON}",
        no_detail="a dtype or a shape",
    ),
    KnownError(
        "operator-tiling",
        "An operator does not support these shapes or settings: {}.",
        "Compare them with the operator's limits in CANN's manual. A newer CANN may accept more.",
        ("_tiling.cpp]", "do tiling failed", "Tiling failed", "tiling failed"),
        (561002,),
        only_if=r"FUNC:|do tiling|Tiling failed",
        unless=HARMLESS,
        replaces="operator-internal operator-not-started",
        detail=rf"E[Z\d]9999\)?: +{_STAMP}(?!Inner Error){_REASON}",
        no_detail="it could not divide the work among the cores",
    ),
    KnownError(
        "too-many-dimensions",
        "A tensor has more than 8 dimensions, which is the most that CANN's operators take.",
        "Merge neighbouring dimensions before this step, or do it on the CPU.",
        (
            "larger than 8 dimensions",
            "dimensions greater than 8",
            "can not be greater than 8",
            "cannot be greater than 8",
        ),
        only_if="(?i)dim",
        replaces=_VAGUER,
    ),
    KnownError(
        "matmul-shapes",
        "The inner sizes of a matrix product differ. The model's input or a weight has the wrong shape.",
        f"Print both shapes. This would fail on CUDA too. {BLOCKING}",
        ("The k-axis of the two inputs are different",),
        replaces=_VAGUER,
    ),
    KnownError(
        "attention-mask-shape",
        "The fused attention operator does not broadcast its mask.",
        "Expand the mask to [B,N,Sq,Skv], [B,1,Sq,Skv], [1,1,Sq,Skv] or [Sq,Skv].",
        ("get unsupported atten_mask shape",),
        replaces=_VAGUER,
    ),
    KnownError(
        "float64",
        "The operator has no float64 kernel.",
        "Use float32, or do this step on the CPU. Under npu_compat, most such operators go there by themselves.",
        ("not implemented for DT_DOUBLE",),
        replaces=_VAGUER,
    ),
    KnownError(
        "complex",
        "The operator has no kernel for complex numbers.",
        "Work on the real and imaginary parts (torch.view_as_real), or do this step on the CPU.",
        ("not implemented for DT_COMPLEX",),
        replaces=_VAGUER,
    ),
    KnownError(
        "bfloat16",
        "The operator has no bfloat16 kernel here. The chip may have no bf16 at all, like the 310P and the first 910.",
        "Load and run the model in float16 or float32. On a 910B1 to 910B4 or later, cast only this operator's input.",
        ("not implemented for DT_BF",),
        replaces=_VAGUER,
    ),
    KnownError(
        "float8",
        "A2 and A3 cards cannot compute in FP8.",
        "Use bf16 weights. `npu-compat checkpoint convert` rewrites an FP8 checkpoint.",
        (
            "not implemented for DT_FLOAT8",
            "Float8_e4m3fn has not been supported",
            "Float8_e5m2 has not been supported",
            "fp8 quantization is currently not supported",
        ),
        replaces=_VAGUER,
    ),
    KnownError(
        "operator-dtype",
        "The operator has no kernel for {}.",
        "Cast that input to a dtype that the message lists, or do this step on the CPU.",
        ("not implemented for DT_",),
        unless="for DT_(DOUBLE|COMPLEX|BF|FLOAT8)",
        replaces=_VAGUER,
        detail=r"implemented for (DT_\w+)",
        no_detail="this dtype",
    ),
    KnownError(
        "no-kernel-binary",
        "CANN has no kernel of {} for this chip, or for these dtypes and formats.",
        "Check the inputs' dtypes. Install the newest kernel (ops) package for this chip; a project's custom "
        "operator needs its own package.",
        (
            "Cannot find bin of op",
            "Cannot find binary for op",
            "does not support opType",
            "is not found in this op store",
            "No supported Ops kernel and engine are found",
        ),
        replaces=f"{_VAGUER} graph-engine",
        detail=r"(?:bin of op |binary for op |opType \[|op type |are found for \[)(\w+)",
        no_detail="an operator",
    ),
    KnownError(
        "atb-operator",
        "An operator of NNAL (the ATB library) failed to set up. It may not support this chip, dtype or shape.",
        "Set ASDOPS_LOG_LEVEL=ERROR and ASDOPS_LOG_TO_STDOUT=1 to see why. "
        "Check that NNAL has the same version as CANN.",
        ("setup failed!",),
        only_if=r"RuntimeError: (\w+ )?setup failed|Operation setup failed",
        kind="symptom",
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
