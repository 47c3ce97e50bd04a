"""Errors from the card, its driver and its memory."""

from npu_compat.diagnosis.errors.known.entry import BLOCKING, DEVICE_LOG, DOCTOR, KnownError

ERRORS = (
    KnownError(
        "invalid-device",
        "The device index is beyond the visible devices.",
        "Count from 0 within ASCEND_RT_VISIBLE_DEVICES, and start no more ranks than there are cards.",
        ("Invalid device ID", "Set device failed, invalid device", "reason=[device id error]"),
        (107001,),
        replaces="hccl-failed",
    ),
    KnownError(
        "too-few-cards",
        "The process sees fewer cards than it needs. "
        "A container may lack the device files, or a variable may hide the cards.",
        "`npu-compat devices` lists the cards that a job sees. "
        "ASCEND_RT_VISIBLE_DEVICES must ascend, and counts from 0 in a container.",
        (
            "must be less than or equal to the number",
            "No NPUs are available",
            "Total available GPUs",
            "Total available NPUs",
            "get device count failed",
        ),
        only_if=r"local_world_size|No NPUs|is less than total desired|rtGetDeviceCount|runtime result",
    ),
    KnownError(
        "card-in-other-container",
        "Another container holds the card. The driver gives a card to one container at a time.",
        "Stop that container, or give this one other cards with --device. "
        "`npu-smi info` on the host shows which are in use.",
        ("because the device is used", "ret is -8020"),
        replaces="driver chip-unreadable device-not-started driver-unreachable",
    ),
    KnownError(
        "driver-unreachable",
        "The driver cannot be reached. A container may lack the device files or the driver's folder, or another "
        "container may hold the card.",
        "Pass /dev/davinci_manager, /dev/devmm_svm, /dev/hisi_hdc and each /dev/davinciN, and mount "
        "/usr/local/Ascend/driver. "
        "A user other than root must be in the driver's group (HwHiAiUser).",
        (
            "dcmi module initialize failed",
            "dcmi model initialized failed",
            "drvGetDevNum",
            "drvGetPlatformInfo failed",
            "get platform info failed, drvErr",
        ),
        only_if="fail",
        replaces="driver chip-unreadable",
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
        replaces="runtime-memory",
        detail=r"ried to allocate ([\d.]+ (?:[KMGT]iB|bytes))",
        no_detail="an allocation",
    ),
    KnownError(
        "runtime-memory",
        "The card is out of memory for CANN or HCCL, which allocate outside torch. "
        "torch's cache or another process may hold it.",
        "See in `npu-smi info` what else runs. "
        "Leave room: use a smaller batch, a lower gpu_memory_utilization or a smaller HCCL_BUFFSIZE.",
        (
            "EL0004",
            "EI0011",
            "rtMalloc fail",
            "rtMalloc execute failed",
            "rtMalloc execution failed",
            "driver error:out of memory",
            "halMemAlloc failed",
        ),
        (207001, 207018),
        replaces="hccl-failed operator-internal operator-not-started graph-engine",
    ),
    KnownError(
        "vllm-memory",
        "The card has too little free memory for vLLM's settings.",
        "See in `npu-smi info` what else runs. "
        "Change gpu_memory_utilization as the message says, or lower max_model_len.",
        (
            "on startup is less than desired",
            "No available memory for the cache blocks",
            "is larger than the available KV cache memory",
            "larger than the maximum number of tokens that can be stored in KV cache",
        ),
    ),
    KnownError(
        "shared-memory",
        "Shared memory (/dev/shm) may be too small for the data loader's workers.",
        "Start the container with a larger --shm-size, or use fewer workers.",
        ("insufficient shared memory (shm)", "workers are out of shared memory"),
    ),
    KnownError(
        "streams-exhausted",
        "The card has run out of streams or events. Each captured graph and each HCCL group takes some.",
        "Capture fewer graph sizes, or run eagerly. Run fewer processes on the card.",
        ("Alloc sq cq fail", "driver error:resource alloc fail", "resources are insufficient"),
        (207005, 207007, 207008, 207009),
        only_if=r"sq cq|driver error|(Stream|stream|Event|event) resources",
    ),
    KnownError(
        "refused-in-capture",
        "The code did something that graph capture does not allow, such as reading a tensor on the host or a "
        "blocking copy.",
        "Move .item(), .cpu(), printing and copies from the host out of the captured code, or run eagerly.",
        (
            "Not allow to synchronize captured-stream",
            "the current capture mode does not support",
            "reason=[stream is captured]",
        ),
        (107027, 107028, 107030),
    ),
    KnownError(
        "allocator-option",
        "The NPU allocator does not know one of its options.",
        "Remove that key from PYTORCH_NPU_ALLOC_CONF.",
        ("Unrecognized CachingAllocator option", "in NPU allocator config", "torch_npu not support key '"),
    ),
    KnownError(
        "allocator-conflict",
        "The allocator's settings contradict each other, or the library that uses it.",
        "Set only PYTORCH_NPU_ALLOC_CONF. "
        "Leave out expandable_segments if you need max_split_size_mb, or vLLM's sleep mode.",
        (
            "`garbage_collection_threshold`, cannot be enabled with",
            "Both PYTORCH_NPU_ALLOC_CONF and PYTORCH_ALLOC_CONF",
            "Expandable segments are not compatible with memory pool",
        ),
    ),
    KnownError(
        "bad-address",
        "A kernel used a bad address. An index may be out of range, or an HCCL buffer may be too small.",
        f"Check token ids, labels and positions against their tables' sizes. {BLOCKING}",
        ("MTE instruction is out of range", "error code = 0x800000,"),
        (507042, 507043, 507044, 507045),
        replaces="kernel-fault vector-core-fault operator-internal",
    ),
    KnownError(
        "kernel-fault",
        "A kernel failed on the AI core. An index may be out of range, or the kernel may not fit this chip or shape.",
        BLOCKING,
        (
            "there is an fftsplus aicore error",
            "there is an aicore error",
            "exception of aicore error",
            "exception of fftsplus aicore error",
        ),
        (507015, 507011),
        replaces="operator-internal",
    ),
    KnownError(
        "vector-core-fault",
        "A kernel failed on the vector core. An index may be out of range, or the kernel may have a fault.",
        BLOCKING,
        ("aivector error", "aivec error"),
        (507035,),
        replaces="kernel-fault operator-internal",
    ),
    KnownError(
        "ai-cpu-fault",
        "A kernel failed on the AI CPU. An index may be out of range, or an input may hold NaN.",
        BLOCKING,
        ("an exception occurred during AICPU execution", "Aicpu kernel execute failed"),
        (507018,),
        replaces="operator-internal",
    ),
    KnownError(
        "ai-core-timeout",
        "A kernel timed out on the card. Its input may be very large, or it may have waited for another rank.",
        f"Try smaller inputs, and read the other ranks' logs. {BLOCKING}",
        ("reason=[aicore timeout]", "reason=[vector core timeout]"),
        (507014, 507017, 507034),
        replaces="kernel-fault vector-core-fault",
    ),
    KnownError(
        "hardware-fault",
        "The card reported a fault in its memory, its links or its task scheduler. The hardware may be failing.",
        "Check `npu-smi info -t health -i <card>` and dmesg. Run on other cards, and tell the machine's administrator.",
        ("UCE ERROR", "HBM MULTI BIT ECC ERROR", "SUSPECT MEM ERROR", "HCCS LINK ERROR"),
        (507010, 507053, 507054, 507055, 507056),
    ),
    KnownError(
        "chip-unreadable",
        "The chip's SoC version could not be read. The driver may be out of reach, or no card may be visible.",
        "Check that `npu-smi info` works. In a container, pass the device files and mount the driver.",
        codes=(507008,),
    ),
    KnownError(
        "device-not-started",
        "The device did not start. Another job or container may hold it, or the driver may not match CANN.",
        "See in `npu-smi info` whether it is healthy, and whether another job or container holds it.",
        ("reason=[device retain error]", "TsdOpen failed"),
        (507033,),
    ),
    KnownError(
        "driver",
        "The driver failed. It may not match CANN or the firmware, or a container may lack its files.",
        f"Check that `npu-smi info` works here. {DEVICE_LOG}",
        codes=(507899, 500004),
    ),
    KnownError(
        "feature-not-supported",
        "This chip, driver or CANN lacks a feature that was used.",
        f"The line names the function. Switch that feature off, or upgrade the driver and CANN. {DOCTOR}",
        ("ERR00007 PTA feature not supported", "ERR01007 OPS feature not supported"),
        (207000,),
        kind="symptom",
    ),
    KnownError(
        "graph-engine",
        "CANN's graph engine failed (500002).",
        f"The lines that follow it say why. {DEVICE_LOG}",
        codes=(500002,),
        kind="symptom",
    ),
    KnownError(
        "earlier-operator",
        "An operator queued earlier ({}) failed, so the traceback may point at the wrong line.",
        BLOCKING,
        ("The Inner error is reported as above",),
        kind="symptom",
        detail=r"working operator name is (\w+)",
        no_detail="not named here",
    ),
    KnownError(
        "compiler-orphaned",
        "CANN's compiler processes outlived the main process. They say so after any exit, clean or not.",
        "Ignore these lines. If the job failed, its error is above them.",
        ("main process disappeared",),
        kind="warning",
    ),
)
