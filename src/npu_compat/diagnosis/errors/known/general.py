"""Whole families of errors. They say which part failed, where no more exact error is known."""

from npu_compat.diagnosis.errors.known.entry import BLOCKING, DEVICE_LOG, DOCTOR, HARMLESS, REASON, STAMP, KnownError

# A message code starts with the part of CANN that wrote it: E1 to E4 for the graph engine and the compilers, E5 to E9
# and EZ for operators, EE and EH for the runtime, EI and EJ for HCCL, EK for the profiler, EL for the driver.
_FAMILIES = tuple(f"E{part}" for part in "123456789BCEHIJKLZ")
# Other programs have codes such as E12345, so one without a second letter needs CANN's punctuation too.
_CODE = r"(?:E[A-Z]\d{4}\)?:|E\d9999\)?:?|\(E\d{5}\):|E\d{5}:(?= \[PID| 20\d\d-))"

ERRORS = (
    KnownError(
        "unsupported-on-ascend",
        "A library does not support this on Ascend, or on this chip: {}.",
        "Switch that option off, or use a release of the library that supports it.",
        ("not supported", "does not support", "nsupported", "only support"),
        only_if=r"(NotImplemented|Value|Assertion|Runtime)Error: (?!.*(function error|E[A-Z\d]\d{4}))"
        r".{0,300}\b(?i:npu|ascend|310p|910[a-c]?\d?)\b",
        unless=f"{HARMLESS}|Error: npu_compat|npu_compat's ",
        vagueness=1,
        detail=rf"Error: {REASON}",
        no_detail="the line says what",
    ),
    KnownError(
        "torch-npu-argument",
        "torch_npu refused an argument ({}). The line before its ERR code says which.",
        "Change that argument, or do this step on the CPU.",
        ("PTA invalid ", "OPS invalid ", "DIST invalid "),
        only_if=r"ERR0\d00[1-3] ",
        unless="ERR01002",
        kind="symptom",
        vagueness=2,
        detail=r"ERR\d+ \w+ (invalid \w+)",
    ),
    KnownError(
        "cann-message",
        "CANN reports: {}.",
        f"CANN's first message is usually nearest to the cause. {BLOCKING} {DEVICE_LOG}",
        families=_FAMILIES,
        only_if=rf"{_CODE} +{STAMP}{REASON}",
        unless=HARMLESS,
        kind="symptom",
        vagueness=1,
        detail=rf"{_CODE} +{STAMP}{REASON}",
    ),
    KnownError(
        "start-failed",
        "CANN could not start, or could not open the card. The driver may be out of reach or may not match CANN, or "
        "another job may hold the card.",
        f"Check that `npu-smi info` works here, and source CANN's set_env.sh. {DOCTOR}",
        ("aclInit", "acl.init", "rtSetDevice", "npu::SetDevice", "rtGetDeviceCount"),
        only_if=r"(Init|init|SetDevice|DeviceCount)\b.{0,60}(fail|error code)",
        unless=HARMLESS,
        kind="symptom",
        vagueness=2,
    ),
    KnownError(
        "graph-compiler",
        "torch.compile's NPU backend failed. It may not support an operator of this model.",
        "Run eagerly: remove torch.compile, set TORCHDYNAMO_DISABLE=1, or give vLLM --enforce-eager.",
        (" GRAPH ", "ge_converter is not", "backend='npu' raised"),
        only_if=r"ERR03\d{3}|ge_converter|raised",
        kind="symptom",
        vagueness=2,
    ),
    KnownError(
        "runtime-call",
        "A call to CANN's runtime failed ({}). An operator queued earlier may be at fault.",
        f"{BLOCKING} {DEVICE_LOG}",
        (
            "NPU function error",
            "NPU error, error code",
            "ACL stream synchronize failed",
            "ACL error",
            "CANN error",
            "ERR00100",
            "failed, runtime result",
            "ACL_ERROR_",
        ),
        (107000, *range(107003, 107019), *range(507000, 507008), 500003),
        only_if=r"NPU (function )?error|ACL stream|(ACL|CANN) error[,:]|ERR00100|runtime result|(?i:fail).*ACL_ERROR_",
        unless=f"{HARMLESS}|ACL_ERROR_NONE",
        kind="symptom",
        vagueness=4,
        detail=r"\b([Aa]cl(?:rt|mdl)\w+|ACL_ERROR_\w+)\b",
        no_detail="the log may name it",
    ),
    KnownError(
        "torch-npu-failed",
        "torch_npu stopped with an error ({}). The line before its ERR code says more.",
        f"{BLOCKING} {DOCTOR}",
        (" PTA ", " OPS ", " DIST ", " PROF "),
        only_if=r"ERR0[0-4]\d{3} (PTA|OPS|DIST|GRAPH|PROF) ",
        kind="symptom",
        vagueness=5,
        detail=r"ERR\d{5} \w+ ([a-z ]*[a-z])",
        no_detail="no reason given",
    ),
)
