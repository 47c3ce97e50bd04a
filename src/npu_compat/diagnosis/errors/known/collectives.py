"""Errors from HCCL, and from jobs of several ranks."""

from npu_compat.diagnosis.errors.known.entry import DEVICE_LOG, DOCTOR, KnownError

# Not the size in use (HCCL_BUFFSIZE=200MB), and not a term of the formula (+ 204MB).
_NEEDED_SIZE = r"(?:NEEDED_HCCL_BUFFSIZE\w* ?= ?|(?<!SIZE)(?<!SIZE )(?<!_EP)(?<!_EP )= ?|than |least |needs? )(\d+) ?MB"


ERRORS = (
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
        ("Unsupported data type for HCCL process group", "Unsupported data type at::k"),
        unless="at::kDouble",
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
        "The process group has no backend for NPU tensors. It may be a gloo group.",
        'Create it with "hccl" (or "nccl" under npu_compat), or move the tensors to the CPU.',
        ("No backend type associated with device type npu", "unsupported device type npu"),
    ),
    KnownError(
        "no-cpu-backend",
        "The process group has no backend for CPU tensors.",
        'Move the tensors to the card, or create the group with the backend "cpu:gloo,npu:hccl".',
        ("No backend type associated with device type cpu",),
    ),
    KnownError(
        "hccl-buffer",
        "HCCL's buffer is too small for this mixture-of-experts dispatch: it needs {} MB.",
        "Set HCCL_BUFFSIZE={} or more on every rank.",
        ("HCCL_BUFFSIZE is too SMALL",),
        detail=_NEEDED_SIZE,
        no_detail="<the size in the message>",
        replaces="operator-tiling",
    ),
    KnownError(
        "hccl-expert-buffer",
        "HCCL's buffer for the expert-parallel group is too small: it needs {} MB.",
        "Set HCCL_BUFFSIZE={} or more on every rank, and the group's own buffer size if the framework sets one.",
        ("HCCL_BUFFSIZE_EP is too SMALL",),
        detail=_NEEDED_SIZE,
        no_detail="<the size in the message>",
        replaces="operator-tiling",
    ),
    KnownError(
        "device-still-held",
        "HCCL could not start. An earlier job may still hold the device.",
        "End that job (`npu-smi info` lists it), wait 10 seconds, and try again.",
        ("EJ0001", "Failed to initialize the HCCP process"),
        replaces="hccl-failed",
    ),
    KnownError(
        "hccl-port",
        "Another job, or another process on the same card, holds HCCL's port.",
        "End that job, or set HCCL_HOST_SOCKET_PORT_RANGE=auto and HCCL_NPU_SOCKET_PORT_RANGE=auto.",
        ("EJ0003", "EI0019", "EI0020", "Failed to bind the IP port"),
        replaces="hccl-failed",
    ),
    KnownError(
        "master-port",
        "Another process holds the port on which the ranks meet.",
        "End the earlier job, or choose another --master-port.",
        ("The server socket has failed to listen on any local network address",),
        replaces="rank-lost",
    ),
    KnownError(
        "shared-card",
        "Two ranks of one group use the same card.",
        "Start one rank for each card, and call torch.cuda.set_device(local_rank) before the first collective.",
        ("same physical device",),
        replaces="hccl-failed rank-table",
    ),
    KnownError(
        "wrong-interface",
        "HCCL_SOCKET_IFNAME matches no network interface of this machine.",
        "Name one that `ip -brief address` lists, or unset it. Check NCCL_SOCKET_IFNAME too: npu_compat copies it.",
        ("get host ip fail by socket Ifname",),
        replaces="hccl-variable hccl-failed",
    ),
    KnownError(
        "gloo-interface",
        "gloo cannot reach the other ranks. It may have chosen the wrong network interface, or a rank may have died.",
        "On every machine, set GLOO_SOCKET_IFNAME to the interface that joins them.",
        ("Gloo connectFullMesh failed", "Unable to find address for: "),
    ),
    KnownError(
        "hccl-variable",
        "An HCCL environment variable has a bad value.",
        "Correct the variable that the message names. `npu-compat doctor` checks the usual ones.",
        ("EI0001",),
        replaces="hccl-failed",
    ),
    KnownError(
        "rank-table",
        "HCCL rejects its list of ranks and cards. "
        "The cards may lack network addresses, or the machines' lists may not agree.",
        "Check each card's address with `hccn_tool -i <card> -ip -g`. In a container, mount /etc/hccn.conf. "
        "Check RANK_TABLE_FILE if it is set.",
        ("EI0004", "EI0014"),
        replaces="hccl-failed",
    ),
    KnownError(
        "card-network",
        "The network between the cards failed. A link may be down, or the cards' addresses or TLS settings may differ.",
        "On each machine, check `hccn_tool -i <card>` with -link -g, -net_health -g and -tls -g. "
        "Also see whether a rank died.",
        ("EI0009", "EI0013", "EJ0002"),
        replaces="hccl-failed",
    ),
    KnownError(
        "ranks-disagree",
        "The ranks passed different arguments to one collective.",
        "Make the count, the dtype, the operation and the HCCL variables equal on all ranks.",
        ("EI0005", "inconsistent between ranks"),
        replaces="hccl-failed",
    ),
    KnownError(
        "root-not-reached",
        "A rank did not reach the root rank. It may have died, or used the wrong network interface.",
        "On every machine, set HCCL_SOCKET_IFNAME to the interface that joins them.",
        ("EI0015",),
        kind="symptom",
        replaces="hccl-failed",
    ),
    KnownError(
        "connect-timeout",
        "A peer was late, dead or unreachable while HCCL connected.",
        "Read the other ranks' logs. If one is only slow, raise HCCL_CONNECT_TIMEOUT (seconds) on all ranks.",
        ("EI0006", "wait socket establish timeout", "Getting socket times out"),
        kind="symptom",
        replaces="hccl-failed",
    ),
    KnownError(
        "collective-timeout",
        "A wait on the card timed out. Another rank may have died, or may be slow, as when one rank prepares the data.",
        "Find the first rank that failed. "
        "If one is only slow, raise HCCL_EXEC_TIMEOUT (seconds) and the process group's timeout on all ranks.",
        (
            "EI0002",
            "EE1002",
            "Watchdog caught collective operation timeout",
            "reason=[fftsplus timeout]",
            "reason=[task timeout]",
        ),
        (507048, 507046, 507047, 107019, 107020),
        kind="symptom",
        replaces="hccl-failed",
    ),
    KnownError(
        "rank-lost",
        "Another rank went away, or never came. It may have failed first, or the network between them may be down.",
        "Find the first error in the logs of all ranks and machines.",
        (
            "Connection closed by peer",
            "SUSPECT REMOTE ERROR",
            "EI0012",
            "DistStoreError",
            "DistNetworkError",
            "Timed out waiting",
            "client socket has timed out",
        ),
        (507057,),
        only_if=r"gloo|REMOTE|EI0012|Dist\w+Error: |client socket",
        kind="symptom",
    ),
    KnownError(
        "rank-killed",
        "A process was killed (SIGKILL). "
        "The host may have run out of memory, or the launcher ended it after another rank failed.",
        'Look for an earlier error, then for "Out of memory" in dmesg. '
        "Each rank may hold a whole model in host memory while it loads.",
        (
            "Signal 9 (SIGKILL)",
            "(exitcode: -9)",
            "return code = -9",
            "killed by signal: Killed",
            "with signal SIGKILL",
            "due to the node running low on memory",
        ),
        kind="symptom",
    ),
    KnownError(
        "rank-crashed",
        "A process crashed in native code (SIGSEGV). torch, torch_npu, CANN or an extension may not match the others.",
        f"Run again with PYTHONFAULTHANDLER=1 and ASCEND_LAUNCH_BLOCKING=1 to see where. {DOCTOR}",
        ("Signal 11 (SIGSEGV)", "(exitcode: -11)", "return code = -11", "Segmentation fault"),
        kind="symptom",
    ),
    KnownError(
        "hccl-failed",
        "An HCCL call failed ({}). The ranks' cards, network interfaces or versions may not fit together.",
        "Check that each rank has its own card, and that HCCL_SOCKET_IFNAME names the interface that joins "
        f"the machines. {DEVICE_LOG}",
        ("HCCL function error", "ERR02200", "HcclCommInitRootInfo fail"),
        kind="symptom",
        detail=r"error: (?:\w+::)*([hH]ccl\w+)",
        no_detail="named in the log",
    ),
)
