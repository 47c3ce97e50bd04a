import ast
import bz2
import gzip
import json
import lzma
import random
import runpy
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import npu_compat
from npu_compat.cli import main
from npu_compat.diagnosis.errors.known import KNOWN_ERRORS
from npu_compat.diagnosis.errors.search import find_in_blocks, find_in_text
from support import REPOSITORY, cli, laptop_environment

pytestmark = pytest.mark.torch_free

MESSAGES = {
    "cann-not-loaded": "ImportError: libhccl.so: cannot open shared object file: No such file or directory",
    "driver-not-loaded": "ImportError: libascend_hal.so: cannot open shared object file",
    "nnal-not-loaded": "OSError: libatb.so: cannot open shared object file",
    "torch-mismatch": "ImportError: /opt/lib/libtorch_npu.so: undefined symbol: _ZN3c105Error",
    "torch-npu-not-loaded": "RuntimeError: Failed to load the backend extension: torch_npu. You can disable",
    "cuda-torch": "RuntimeError: Two accelerators cannot be used at the same time in PyTorch: npu and cuda.",
    "source-tree": "ModuleNotFoundError: No module named 'torch_npu._C'",
    "static-tls": "ImportError: libgomp-d22c30c5.so.1: cannot allocate memory in static TLS block",
    "unknown-chip": "RuntimeError: Unsupported soc version: Ascend910B4-1",
    "first-generation-chip": "Can not support soc_version: 104.",
    "cann-python-packages": "NPU error, error code is 500001\n  [Init][Env]init env failed!",
    "cann-compiler": "NPU function error: AclSetCompileopt(aclCompileOpt::ACL_PRECISION_MODE), error code is 500001",
    "cann-working-folder": "PermissionError: [Errno 13] Permission denied: '/project/kernel_meta'",
    "function-not-in-cann": "RuntimeError: Failed to find function HcclCommInitRootInfoConfig",
    "acl-internal": "NPU error, error code is 500001",
    "kernel-package": "EZ9999: Parse dynamic kernel config fail, please check if the opp_kernel package is installed",
    "operator-not-in-cann": "aclnnFoo or aclnnFooGetWorkspaceSize not in libopapi.so, or libopapi.sonot found.",
    "operator-not-in-torch-npu": "AttributeError: module 'torch_npu' has no attribute 'npu_top_k'",
    "custom-operator": "AttributeError: '_OpNamespace' 'custom' object has no attribute 'npu_sparse_attn'",
    "cuda-extension": "AttributeError: '_OpNamespace' '_C' object has no attribute 'rms_norm'",
    "untranslated-cuda": "AssertionError: Torch not compiled with CUDA enabled",
    "flash-attn-missing": "PackageNotFoundError: No package metadata was found for flash_attn",
    "compile-backend": "ModuleNotFoundError: No module named 'torch._inductor.triton_heuristics'",
    "invalid-device": "NPU function error: c10_npu::SetDevice(device_id_), error code is 107001",
    "no-context": "[Error]: The context is empty.",
    "fork": "RuntimeError: Cannot re-initialize NPU in forked subprocess.",
    "out-of-memory": "torch.OutOfMemoryError: NPU out of memory. Tried to allocate 1.50 GiB (NPU 0; 60.97 GiB total",
    "allocator-option": "RuntimeError: Unrecognized key 'backend' in NPU allocator config.",
    "bad-address": "RuntimeError: ACL stream synchronize failed, error code:507015: MTE instruction is out of range",
    "ai-core-timeout": "rtStreamSynchronize execute failed, runtime result = 507014[FUNC:ReportCallError]",
    "ai-cpu-fault": "error code is 507018",
    "vector-core-fault": "synchronize stream failed, ret=507035",
    "chip-unreadable": "NPU error, error code is 507008",
    "device-not-started": "open device 0 failed, runtime result = 507033.",
    "driver": "retCode=507899",
    "graph-engine": "NPU error, error code is 500002",
    "earlier-operator": "RuntimeError: The Inner error is reported as above. The process exits for this inner error",
    "operator-not-started": "call aclnnCast failed, error code is 561103",
    "operator-refused": "call aclnnIndex failed, error code is 161002",
    "attention-mask-shape": "get unsupported atten_mask shape, the shape is [2, 1, 1, 77]",
    "float64": "error code is 161002\nEZ1001: Tensor self not implemented for DT_DOUBLE, should be in dtype",
    "complex": "EZ1001: self not implemented for DT_COMPLEX64, should be",
    "float64-cast": "Warning: Device do not support double dtype now, dtype cast repalce with float.",
    "cpu-fallback": "CAUTION: The operator 'aten::lgamma.out' is not currently supported on the NPU backend and will",
    "float64-reduction": "RuntimeError: HCCL allreduce: Unsupported data type at::kDouble",
    "collective-dtype": "RuntimeError: Unsupported data type for HCCL process group",
    "reduce-op": "RuntimeError: Cannot use ReduceOp.AVG with HCCL",
    "gather": "RuntimeError: ProcessGroupHCCL does not support gather",
    "no-hccl-backend": "RuntimeError: No backend type associated with device type npu",
    "hccl-buffer": "HCCL_BUFFSIZE is too SMALL, maxBs = 256",
    "hccl-expert-buffer": "HCCL_BUFFSIZE_EP is too SMALL, maxBs = 256",
    "device-still-held": "EJ0001: Failed to initialize the HCCP process. Reason: Maybe the last training process",
    "hccl-port": "EJ0003: [PID: 88] Failed to bind the IP port.",
    "wrong-interface": "EI0001: Environment variable is invalid.\n[Init][HostIP]get host ip fail by socket Ifname.",
    "hccl-variable": "EI0001: Environment variable [HCCL_ALGO] is invalid.",
    "cann-python-path": "error code is 500001\nEC0010: Failed to import Python module [No module named 'tbe.common'.]",
    "cann-numpy": "error code is 500001\nEC0010: Failed to import Python module ["
    "np.float_ was removed in the NumPy 2.0 release",
    "old-system-library": "ImportError: /lib64/libstdc++.so.6: version `GLIBCXX_3.4.29' not found",
    "no-kernel-for-backend": "Could not run 'aten::add' with arguments from the 'SparsePrivateUse1' backend.",
    "cuda-compiler": "OSError: CUDA_HOME environment variable is not set.",
    "triton-missing": "ModuleNotFoundError: No module named 'triton'",
    "kernel-fault": "RuntimeError: ACL stream synchronize failed, error code:507015",
    "missing-extension": "ImportError: cannot import name '_C' from 'detectron2' (/opt/detectron2/__init__.py)",
    "not-supplied": "ImportError: flash_attn.models is not supplied by npu_compat's stand-in for flash-attn 2.8.3.",
    "stand-in-refused": 'File "/a/npu_compat/standins/decord/x.py", line 3\n    raise\nValueError: k and v go together',
    "stand-in-message": "[rank1]: ValueError: k_cache has batch size 2, but q has 3",
    "torch-npu-hidden": "AttributeError: module 'torch_npu' has no attribute '_autoload'",
    "video-needs-pyav": "ModuleNotFoundError: No module named 'decord'",
    "nvidia-smi-refused": "nvidia-smi (npu_compat's stand-in, for Ascend NPUs): topo is not supported. It answers",
    "colossalai-kernel": "AssertionError: No usable kernel found for CPUAdamLoader on the current machine.",
    "not-emulated": "error code is 207000\nEmulated CANN: aclrtFoo is not emulated",
    "fused-operator-refused": "RuntimeError: npu_rms_norm: no kernel for torch.int32 with torch.int32",
    "emulator-refused": "Emulated CANN: the copy is longer than its destination",
    "nvidia-triton": "RuntimeError: 0 active drivers ([]). There should only be one.",
    "triton-compiler": "triton.compiler.errors.MLIRCompilationError:",
    "card-in-other-container": "dcmi model initialized failed, because the device is used. ret is -8020",
    "runtime-memory": "error code is 207001\nEL0004: [PID: 1] 2025-01-01-00:00:00.000.000 Failed to allocate memory.",
    "shared-memory": "Unexpected bus error. This might be caused by insufficient shared memory (shm).",
    "allocator-conflict": "Both PYTORCH_NPU_ALLOC_CONF and PYTORCH_ALLOC_CONF have been set",
    "hardware-fault": "NPU function error: HBM MULTI BIT ECC ERROR. error code is 507054",
    "operator-argument": "error code is 161002\nEZ1001: [PID: 7] 2025-01-01-00:00:00.000.000 Dim 4 is out of range.",
    "too-many-dimensions": "AclNN_Parameter_Error(EZ1001): The self tensor cannot be larger than 8 dimensions.",
    "float8": "error code is 561103\nEZ1001: self not implemented for DT_FLOAT8_E4M3FN, should be",
    "operator-dtype": "EZ1001: self not implemented for DT_INT16, should be in dtype support list [DT_DOUBLE]",
    "no-cpu-backend": "RuntimeError: No backend type associated with device type cpu",
    "master-port": "DistNetworkError: The server socket has failed to listen on any local network address.",
    "shared-card": "HCCL function error: the ranks use the same physical device",
    "gloo-interface": "RuntimeError: Gloo connectFullMesh failed with",
    "rank-table": "EI0004: The ranktable or rank is invalid",
    "card-network": "Execution_Error_ROCE_CQE(EI0013): An error CQE occurred during operator execution.",
    "rank-lost": "RuntimeError: [../third_party/gloo/gloo/transport/tcp/pair.cc:534] Connection closed by peer",
    "root-not-reached": "Ranktable_Detect_Failed(EI0015): Failed to collect cluster information",
    "connect-timeout": "EI0006: Getting socket times out.",
    "ranks-disagree": "EI0005: The arguments for collective communication are inconsistent between ranks",
    "collective-timeout": "EI0002: The wait execution of the Notify register times out.",
    "operator-compilation": "E40021: Failed to compile Op [Conv2D1].\nbuild op model failed, result = 500002",
    "device-file": 'docker: error while adding custom device "/dev/davinci8": no such file or directory.',
    "container-mount": "failed to mount src: /usr/local/bin/npu-smi.failed to mount dev.failed to setup container.",
    "cann-no-space": "[ERROR] TBE(7,python): raise error[[Errno 28] No space left on device]\nGEInitialize failed",
    "mmcv-kernel": "RuntimeError: nms_impl: implementation for device npu:0 not found.",
    "old-driver": "Package_Error_Incorrect_Driver_Version(EE1015): rtFoo failed.\nerror code is 207000",
    "host-memory": "rtMallocHost execute failed, reason=[driver error:out of memory]\nruntime result = 207001",
    "operator-signature": "RuntimeError: npu::npu_swiglu() expected at most 2 argument(s) but received 3",
    "library-mismatch": "ImportError: /opt/sgl_kernel_npu/lib/libkernels.so: undefined symbol: launch_add",
    "build-failed": "  ERROR: Failed building wheel for vllm_ascend",
    "unsupported-on-ascend": "ValueError: awq quantization is currently not supported in npu.",
    "torch-npu-argument": "[ERROR] 2026-01-05-10:00:00 (PID:1, Device:0, RankID:-1) ERR01001 OPS invalid parameter",
    "cann-message": "NPU function error: aclrtFoo, error code is 507000\nEE9999: Inner Error!\nEE9999: A lost task",
    "start-failed": "NPU function error: aclInit, error code is 500000",
    "graph-compiler": "[ERROR] 2026-01-05-10:00:00 (PID:1, Device:0, RankID:-1) ERR03005 GRAPH internal error",
    "torch-npu-failed": "[ERROR] 2026-01-05-10:00:00 (PID:1, Device:0, RankID:-1) ERR00008 PTA resource not found",
}
ACCURACY = runpy.run_path(str(REPOSITORY / "benchmarks" / "explain_accuracy.py"))
REAL_TEXTS = list(ACCURACY["read"]("development.txt"))
FAILED_RUN = f"""\
加载模型 loading
[rank0]: {MESSAGES["float64-cast"]}
[rank0]: {MESSAGES["collective-timeout"]}
[rank3]: 错误 {MESSAGES["out-of-memory"]}
[rank1]: {MESSAGES["collective-timeout"]}
[rank2]: {MESSAGES["bad-address"]}
"""
IN_FAILED_RUN = [("out-of-memory", 4, 1), ("bad-address", 6, 1), ("collective-timeout", 3, 2), ("float64-cast", 2, 1)]


def summary(findings):
    return [(finding.error.name, finding.line, finding.count) for finding in findings]


@pytest.fixture
def explain(tmp_path, capsys):
    def run(data, *options):
        (tmp_path / "run.log").write_bytes(data)
        status = main(["explain", str(tmp_path / "run.log"), *options])
        return status, capsys.readouterr()

    return run


@pytest.mark.parametrize("name", MESSAGES)
def test_a_known_error_is_found_alone_in_its_message(name):
    (finding,) = find_in_text(MESSAGES[name])
    assert finding.error.name == name
    assert "{}" not in finding.cause + finding.remedy


@pytest.mark.parametrize("entry", REAL_TEXTS, ids=lambda entry: entry.thread)
def test_a_real_error_text_gets_its_cause_first(entry):
    assert find_in_text(entry.text)[0].error.name in entry.right_answers


@pytest.mark.parametrize(
    ("text", "name", "words"),
    [
        (MESSAGES["container-mount"], "container-mount", "mount /usr/local/bin/npu-smi into"),
        ("failed to mount src: /etc/hccn.conf.failed to mount dev.", "container-mount", "mount /etc/hccn.conf into"),
        ("error code is 507049\nthere is a fftsplus sdma error, context id is 3", "transfer-fault", "SDMA"),
        ("RuntimeError: ACL stream synchronize failed, error code:507049", "task-failed", "does not say"),
        ("rtMemcpy execute failed, reason=[driver error:internal error]", "driver", "internal error"),
        ("NPU function error: aclrtMemcpy, error code is 507899", "driver", "internal error"),
        ("RuntimeError: Cannot run aclop operators during NPU graph capture.", "refused-in-capture", "capture"),
        ("RuntimeError: Expected a 'npu' device type for generator but found 'cpu'", "mixed-devices", "the CPU"),
        (MESSAGES["mmcv-kernel"], "mmcv-kernel", "for nms."),
        ("bash: /usr/local/bin/npu-smi: No such file or directory", "driver-unreachable", "container"),
        ("rtsHostRegister execution failed, the context is a null pointer", "no-context", "no device"),
        ("ImportError: /tmp/npu_utils.so: undefined symbol: MsprofSysCycleTime", "cann-mismatch", "CANN"),
        ('a tensor on device "npu:4" to a storage on different device "npu:0".', "mixed-devices", "two cards"),
        ("Compile op[trans_Cast_2,] failed\nbuild op model failed, result = 500002", "operator-compilation", "compile"),
        ("RuntimeError: Process ApiServer_0 (PID: 359) died with exit code 1", "worker-died", "does not say why"),
    ],
)
def test_another_wording_of_an_error_is_known_too(text, name, words):
    (finding,) = find_in_text(text)
    assert finding.error.name == name
    assert words in finding.cause


@pytest.mark.parametrize(
    "text",
    [
        "Invalid_Argument(EE1001): rtGetDevMsg execution failed, the context is a null pointer",
        "RuntimeError: nms_impl: implementation for device cuda:0 not found.",
        'a tensor on device "cuda:1" to a storage on different device "cuda:0".',
        "NameError: name 'model' is not defined",
        'File "/a/npu_compat/standins/decord/x.py", line 3\n  call()\nFile "/mine.py", line 2\nValueError: mine',
        "OSError: [Errno 28] No space left on device: 'out/model.safetensors'",
    ],
)
def test_a_look_alike_is_given_no_cause(text):
    assert "cause" not in [finding.error.kind for finding in find_in_text(text)]


@pytest.mark.parametrize(
    ("file", "source", "error"),
    [
        ("/env/site-packages/detector/ops.py", "_C.attend(x)", "NameError: name '_C' is not defined"),
        ("/home/me/Detector/detector/layers/ops.py", "_C.attend(x)", "NameError: name '_C' is not defined"),
        ("/app/src/detector/ops.py", "roi_cuda.run(x)", "AttributeError: 'NoneType' object has no attribute 'run'"),
        ("/train.py", "import detector._C", "ModuleNotFoundError: No module named 'detector._C'"),
        ("/env/site-packages/detector/ops.py", "ops.nms(x)", "RuntimeError: Not compiled with GPU support"),
    ],
)
@pytest.mark.parametrize("block_size", [7, 10_000])
def test_a_missing_extension_is_given_its_package(file, source, error, block_size):
    lines = [
        '  File "/env/site-packages/torch/module.py", line 1',
        "    x()",
        f'  File "{file}", line 9',
        source,
        error,
    ]
    log = "".join(f"[rank1]: {line}\n" for line in lines).encode()
    (finding,) = find_in_blocks(log[at : at + block_size] for at in range(0, len(log), block_size))
    assert finding.error.name == "missing-extension" and "NPU_COMPAT_NATIVE=detector," in finding.remedy


@pytest.mark.parametrize(
    ("file", "source", "error"),
    [
        ("/train.py", "if use_cuda:", "NameError: name 'use_cuda' is not defined"),
        ("/train.py", "from utils import move_to_cuda", "ImportError: cannot import name 'move_to_cuda' from 'utils'"),
        ("/train.py", "x_cuda.sum()", "AttributeError: 'NoneType' object has no attribute 'sum'"),
        ("/train.py", "import flash_attn_interface", "ModuleNotFoundError: No module named 'flash_attn_interface'"),
        ("/a/npu_compat/standins/norms.py", "dist.all_reduce(x)", "RuntimeError: Connection reset by peer"),
        ("/a/npu_compat/emulator/guest/kernels.py", "op(x)", "RuntimeError: DataLoader worker (pid 3) exited"),
        ("/a/npu_compat/emulator/guest/kernels.py", "op(x)", "IndexError: index out of range in self"),
        ("/a/other/cache.py", "raise ValueError(text)", "ValueError: k and v go together, but only one was given"),
    ],
)
def test_an_error_that_only_looks_like_ours_gets_no_cause(file, source, error):
    assert find_in_text(f'  File "{file}", line 9\n    {source}\n{error}\n') == []


def test_each_raise_in_a_stand_in_or_the_emulator_is_explained():
    package, checked = Path(npu_compat.__file__).parent, 0
    for file in [*package.glob("standins/**/*.py"), *package.glob("emulator/guest/*.py")]:
        source = file.read_text()
        for node in ast.walk(ast.parse(source)) if "raise " in source else ():
            kind = ast.unparse(getattr(node.exc, "func", node.exc)) if isinstance(node, ast.Raise) and node.exc else ""
            if kind.endswith("Error"):
                ending = f"{kind}: something is wrong" if isinstance(node.exc, ast.Call) else kind
                found = find_in_text(f'File "{file}", line 1\n    {source.splitlines()[node.lineno - 1]}\n{ending}\n')
                assert found and found[0].error.kind == "cause", (file, node.lineno)
                checked += 1
    assert checked > 100


def test_a_stand_ins_refusal_is_not_put_down_to_another_library():
    (found,) = find_in_text("NotImplementedError: npu_compat does not support ALiBi on the NPU. Leave it out.")
    assert found.error.name == "stand-in-refused" and "ALiBi" in found.cause


def test_each_known_error_has_a_text_and_names_only_errors_that_exist():
    names = sorted(error.name for error in KNOWN_ERRORS)
    assert names == sorted({*MESSAGES, *(name for entry in REAL_TEXTS for name in entry.right_answers)})
    assert {name for error in KNOWN_ERRORS for name in f"{error.replaces} {error.only_with}".split()} <= set(names)
    codes = [code for error in KNOWN_ERRORS for code in error.codes]
    assert len(codes) == len(set(codes))


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (MESSAGES["operator-argument"], ": Dim 4 is out of range."),
        ('{"detail":"AclNN_Parameter_Error(EZ1001): 形状 bad shape.\\n TraceBack"}', "bad shape."),
        ("(E89999):  In TND, T(8) is wrong[FUNC:Check][FILE:a_tiling.cpp]", ": In TND, T(8) is wrong."),
        ("E50029: [PID: 7] 2025-01-01-00:00:00.000.000 The stride should be [1]", ": The stride should be [1]."),
        (
            "E19999: Inner Error!\\nE19999: [PID: 7] 2025-01-01-00:00:00.000.000 [Init]no graph[FUNC:A]",
            ": [Init]no graph.",
        ),
    ],
)
def test_canns_own_reason_is_quoted(text, reason):
    assert find_in_text(text)[0].cause.endswith(reason)


def test_an_hccl_result_code_is_put_in_words():
    (finding,) = find_in_text("HCCL function error: HcclGetRootInfo(&id), error code is 19")
    assert "(HcclGetRootInfo, a network error)" in finding.cause


@pytest.mark.parametrize(("gap", "names"), [(1, ["fork"]), (100, ["fork", "start-failed"])])
def test_a_vague_finding_gives_way_only_to_a_better_one_nearby(gap, names):
    findings = find_in_text(MESSAGES["start-failed"] + "\n" * gap + MESSAGES["fork"])
    assert [finding.error.name for finding in findings] == names


def test_causes_come_first_and_repeats_are_folded():
    findings = find_in_text(FAILED_RUN)
    assert summary(findings) == IN_FAILED_RUN
    assert [list(finding.ranks) for finding in findings] == [[3], [2], [0, 1], [0]]
    assert "1.50 GiB" in findings[0].cause


@pytest.mark.parametrize(
    "ending",
    [
        "k = 8, NEEDED_HCCL_BUFFSIZE((maxBs * k * 2) + 3MB + 204MB) * 2) = 3265MB, HCCL_BUFFSIZE=4000MB.",
        "h = 7168, ep_worldsize * maxBs * h = 3265MB, HCCL_BUFFSIZE = 4000MB.",
        "expected HCCL_BUFFSIZE is ((m * k) * 3 + 10MB)= 3265MB, HCCL_BUFFSIZE_EP=4000MB.",
        "NEEDED_HCCL_BUFFSIZE=3265MB, HCCL_BUFFSIZE=200MB",
        "should larger than 3265MB",
    ],
)
def test_the_largest_needed_buffer_size_is_repeated(ending):
    text = f"HCCL_BUFFSIZE is too SMALL, {ending}\nHCCL_BUFFSIZE is too SMALL, should larger than 900MB"
    assert "HCCL_BUFFSIZE=3265 " in find_in_text(text)[0].remedy


@pytest.mark.parametrize(
    "data",
    [
        FAILED_RUN.encode("utf-8-sig"),
        FAILED_RUN.replace("\n", "\r\n").encode("utf-16"),
        FAILED_RUN.encode("utf-32"),
        FAILED_RUN.replace("\n", "\r").encode(),
        FAILED_RUN.replace("loading", "10%\r50%\r100%").encode(),
        FAILED_RUN.replace("out of", "\x1b[1;31m\x1b[Kout\x1b[m of").replace("5070", "\x1b[36m5070").encode(),
        FAILED_RUN.replace(" ", "\xa0").encode(),
        b"\0" * 5000 + FAILED_RUN.encode(),
        gzip.compress(FAILED_RUN.encode("utf-16")),
        bz2.compress(FAILED_RUN.encode()),
        lzma.compress(FAILED_RUN.encode()),
    ],
    ids=range(11),
)
def test_the_form_of_a_log_changes_nothing(explain, data):
    status, printed = explain(data, "--json")
    document = json.loads(printed.out)
    assert (status, document["version"]) == (1, 1)
    assert [(found["name"], found["line"], found["count"]) for found in document["findings"]] == IN_FAILED_RUN
    assert document["findings"][0]["text"].startswith("[rank3]: 错误 torch.OutOfMemoryError: NPU out of memory")


@given(st.integers(1, 400), st.sampled_from(["\n", "\r\n", "\r"]))
def test_block_boundaries_change_nothing(size, line_end):
    data = FAILED_RUN.replace("\n", line_end).encode()
    assert summary(find_in_blocks(data[at : at + size] for at in range(0, len(data), size))) == IN_FAILED_RUN


@given(st.integers(-2600, 100))
def test_an_error_is_found_whole_wherever_a_giant_line_is_cut(shift):
    data = b"." * (20_000 + shift) + MESSAGES["out-of-memory"].encode() + b"." * 30_000 + b"\nerror code is 5070159"
    findings = find_in_blocks(data[at : at + 10_000] for at in range(0, len(data), 10_000))
    assert summary(findings) == [("out-of-memory", 1, 1)]
    assert "1.50 GiB" in findings[0].cause


def test_a_giant_line_is_not_kept():
    tracemalloc.start()
    try:
        findings = find_in_blocks(b"x" * 100_000 + b" EI0006 " for _ in range(100))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert summary(findings) == [("connect-timeout", 1, 1)]
    assert peak < 2_000_000


def test_an_ordinary_log_gives_no_finding(explain):
    generator = random.Random(0)
    lines = [
        line
        for code in (code for error in KNOWN_ERRORS for code in error.codes)
        for line in (
            f"[rank1]: step {code}/900000 loss 0.{code} error 0.{code} tokens={code} lr {generator.random()}",
            f"(worker pid={code}) saved checkpoint-{code}, val error: {code}.25, status 200, ret={code}77",
            f"[ERROR] 2026-01-05-10:00:00 (PID:{code}, Device:0, RankID:-1) ERR99999 UNKNOWN applicaiton exception",
            f"{code}",
        )
    ]
    lines += ["sha 7fEI0002a9", "The context is empty, so retrieval is skipped", "init env failed, retrying the gym"]
    lines += ["RuntimeError: Cannot use ReduceOp.BAND with NCCL", "CUDA out of memory. Tried to allocate 2 GiB"]
    lines += [
        "WARNING [_custom_ops.py:21] Failed to import from vllm._C with ImportError('libcudart.so.12: cannot open "
        "shared object file: No such file or directory')",
        "UserWarning: Failed to load image Python extension: torchvision/image.so: undefined symbol: _ZN3c1017Register",
        "INFO [importing.py:53] Triton is installed but 0 active drivers found",
        "aclnnAdd or aclnnAddGetWorkspaceSize not in libopapi.so, or libopapi.so not found. Will call acl_op::add",
        "DrvMngGetConsoleLogLevel failed. (ret=4)",
        "Timed out waiting for the simulator; ssh: Connection closed by peer; setup failed!",
        "ModuleNotFoundError: No module named 'scanner'; ImportError: cannot import name 'a' from 'input_utils'",
        "ImportError: libGL.so.1: cannot open shared object file; /opt/input/a.so: undefined symbol: foo",
        "ValueError: this input is not supported; fatal error: oracle.h: No such file; Failed to build numpy",
        "E12345: line too long; order E50001: shipped; colour #EE1234; cudaMemcpy failed; 3 OPS per GRAPH node",
        "WARNING [camem.py:69] Failed to import vllm_ascend_C:No module named 'vllm_ascend.vllm_ascend_C'",
        "[W105 NPUStream.cpp:1] Warning: NPU warning, aclrtSetDevice failed",
        "docker run --device /dev/davinci0; frame #3: c10_npu::SetDevice(int) + 0x54",
    ]
    status, printed = explain("\n".join(lines).encode())
    assert (status, printed.out) == (0, "No known Ascend error was found.\n")
    assert explain(b"")[0] == 0


@pytest.mark.parametrize(
    ("data", "reason"), [(b"PK\x03\x04", "zip"), (gzip.compress(b"a" * 99)[:-9], "ended")], ids=["zip", "cut gzip"]
)
def test_a_log_that_cannot_be_read_is_not_called_clean(explain, data, reason):
    status, printed = explain(data)
    assert status == 2 and reason in printed.err


@pytest.mark.parametrize("compress", [gzip.compress, lzma.compress])
def test_a_cut_log_is_read_as_far_as_it_goes(explain, compress):
    steps = b"".join(b"step %d\n" % step for step in range(9999))
    status, printed = explain(compress(FAILED_RUN.encode() + steps)[:-500], "--json")
    document = json.loads(printed.out)
    assert [(found["name"], found["line"], found["count"]) for found in document["findings"]] == IN_FAILED_RUN
    assert status == 1 and not document["complete"] and "cut short" in printed.err


def test_a_missing_file_or_a_folder_exits_2(tmp_path, capsys):
    assert main(["explain", str(tmp_path / "none.log")]) == main(["explain", str(tmp_path)]) == 2
    assert "No such file" in capsys.readouterr().err


def test_standard_input_is_read_and_a_pipe_gets_no_colour():
    done = cli("explain", "-", input=FAILED_RUN, status=1)
    assert "2 times, first at line 3; ranks 0, 1" in done.stdout
    assert "\x1b" not in done.stdout


def test_a_gbk_log_gives_the_same_findings(explain):
    found = json.loads(explain(FAILED_RUN.encode("gbk"), "--json")[1].out)["findings"]
    assert [(each["name"], each["line"], each["count"]) for each in found] == IN_FAILED_RUN


def test_our_own_explanations_in_a_log_are_not_errors():
    assert find_in_text("\n".join(f"npu_compat: cause: {error.cause} {error.remedy}" for error in KNOWN_ERRORS)) == []


def test_a_chinese_line_is_printed_in_an_ascii_locale(tmp_path):
    (tmp_path / "run.log").write_text(FAILED_RUN, encoding="gbk")
    done = cli("explain", tmp_path / "run.log", env=laptop_environment(PYTHONIOENCODING="ascii"), status=1)
    assert "out of memory" in done.stdout and not done.stderr


def test_the_argument_checks_that_attention_stand_ins_share_are_explained():
    error = "ValueError: q, k and v have head sizes 16, 8 and 16: the first two must be equal, and none may be 0"
    frame = 'File "/a/npu_compat/attention/checks.py", line 57, in shapes\n    raise ValueError(\n'
    assert [each.error.name for each in find_in_text(frame + error)] == ["stand-in-refused"]
    assert [each.error.name for each in find_in_text(error)] == ["stand-in-message"]
