import json
import os
import textwrap
from pathlib import Path

import pytest

from npu_compat.cli import main
from npu_compat.diagnosis.scan import scripts
from npu_compat.diagnosis.scan.repository import scan

pytestmark = pytest.mark.torch_free


@pytest.fixture(autouse=True)
def _torch_2_7_is_installed(monkeypatch):
    monkeypatch.setattr(scripts, "_installed_torch", lambda: (2, 7))


@pytest.fixture
def scanned(tmp_path):
    def run(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())
        return scan(tmp_path)

    return run


def notebook(*cells):
    code = [{"cell_type": "code", "source": cell.splitlines(keepends=True)} for cell in cells]
    return json.dumps({"cells": [{"cell_type": "markdown", "source": ["import apex"]}, *code]})


def marked_in(source):
    """What the source expects of itself: "# <what>" ends a line to be found, and "?" after it means guarded."""
    marks = [(number, line.partition("  # ")[2]) for number, line in enumerate(source.split("\n"), 1)]
    return [(number, mark.rstrip("?"), mark.endswith("?")) for number, mark in marks if mark]


SOURCES = {
    "train.py": """
        import os, cupy as cp  # CuPy
        import deep_ep.buffer  # CUDA kernel package
        import pointops_cuda  # CUDA extension
        from liger_kernel.transformers import LigerRMSNorm  # Triton library
        from pynvml import *  # NVML
        from numba import cuda  # CUDA programming
        import triton as tr  # Triton
        import importlib, ctypes, torch as th
        from torch.utils.cpp_extension import CUDAExtension, CppExtension, load
        from transformers import FbgemmFp8Config
        import decord, torchcodec.decoders
        from flash_attn.modules.mha import MHA  # flash-attn internals
        from flash_attn import no_such_function  # flash-attn internals
        @tr.jit  # Triton kernel
        def kernel(x): return cp.asarray(x)
        CUDAExtension("ops", ["ops.cu"])  # CUDA extension
        load("ops", sources=["a.cpp", "b.cu"])  # CUDA extension
        th._scaled_mm(x, y)  # FP8
        FbgemmFp8Config()  # FP8
        decord.AudioReader("a.wav")  # Part of decord
        from torchcodec.decoders import the  # Part of torchcodec
        Accelerator(mixed_precision="fp8")  # FP8
        importlib.import_module("flashinfer.page")  # CUDA attention kernel
        ctypes.CDLL("libcudart.so.12")  # CUDA library
        os.system("pip install cupy-cuda12x")  # CuPy
        setup(install_requires=["numpy", "cupy"])  # CuPy
    """,
    "fixed_by_the_layer.py": """
        "import triton"
        import torch, decord, subprocess, flash_attn
        from torchcodec.decoders import VideoDecoder
        from flash_attn import flash_attn_func, flash_attn_varlen_func, bert_padding
        from flash_attn.bert_padding import pad_input, unpad_input
        from flash_attn.layers.rotary import apply_rotary_emb
        from flash_attn.ops.triton.layer_norm import rms_norm_fn
        from torch.utils.cpp_extension import load
        from . import apex
        from .triton import kernel
        import tritonclient, apex_utils, bitsandbytes, xformers.ops
        from xformers.ops import memory_efficient_attention
        decord.bridge.set_bridge("torch"); decord.VideoReader.get_batch; flash_attn.__version__
        BitsAndBytesConfig(load_in_4bit=True)
        torch.cuda.synchronize(); x.cuda(); torch.distributed.init_process_group("nccl")
        subprocess.run("nvidia-smi -L", shell=True)
        load("ops", sources=["cpu.cpp"]); from_pretrained(load_in_8bit=False, dtype="bf16")
        from liger_kernel.transformers import apply_liger_kernel_to_llama; Trainer(use_liger_kernel=True)
        from helpers import to_cuda; import pynvml
        x.to(torch.float8_e4m3fn)
        import transformer_engine.pytorch as te; te.fp8_autocast(enabled=False)
        is_small = x.dtype in (torch.float8_e4m3fn, torch.float8_e5m2)
    """,
    "guards.py": """
        try:
            import natten  # CUDA attention kernel?
            def later():
                import cupy  # CuPy
        except (OSError, ImportError):
            import triton  # Triton
        else:
            from natten import na2d  # CUDA attention kernel?
        try:
            import cupy  # CuPy
        except ImportError:
            raise RuntimeError("install CuPy")
        try:
            import cupy  # CuPy
        except KeyError:
            pass
        with contextlib.suppress(ModuleNotFoundError):
            import cupy  # CuPy?
        if is_triton_available() and fast:
            import triton  # Triton?
        else:
            import triton  # Triton
        if importlib.util.find_spec("cupy") is None:
            import cupy  # CuPy
        else:
            import cupy  # CuPy?
        if torch.cuda.is_available():
            import cupy  # CuPy
        else:
            import cupy  # CuPy?
        if x.device.type != "cuda":
            import cupy  # CuPy?
        if options.fast and x.is_cuda:
            import cupy  # CuPy?
        def memory():
            if not _NVML_AVAILABLE:
                return None
            import pynvml
            pynvml.nvmlInit()  # NVML?
        try:
            import roi_cuda  # CUDA extension?
            import pool_cuda  # CUDA extension?
        except ImportError:
            roi_cuda = None
            import slow_pool as pool_cuda
        def forward(x):
            pool_cuda.run(x)
            if roi_cuda is not None:
                roi_cuda.run(x)
            return roi_cuda.run(x) if x.is_cuda else x  # CUDA extension
    """,
    "setup.sh": """
        nvidia-smi -L | wc -l
        echo "pip install apex"; nvcc --version
        $CUDA_HOME/bin/nvcc -o ops ops.cu  # CUDA extension
        python -m pip install numpy \\
            'cupy>=13'  # CuPy
        uv pip install triton || true  # Triton?
        pip install git+https://example.com/SHI-Labs/natten.git@master  # CUDA attention kernel
        pip install torch --index-url https://example.com/whl/cu121  # CUDA build of torch
        torchrun train.py --bf16 --fp8 --lr 1  # FP8
        python train.py --use_liger --fp8 False
        pip install "torch==2.3.1" torchmetrics==1.0  # Pinned torch
        conda install pytorch=2.1  # Pinned torch
        pip uninstall apex
    """,
    "requirements/gpu.txt": """
        numpy>=1.26
        #triton
        Triton == 3.0  # Triton?
        nvidia_ml_py  # NVML?
        torch
        torch >= 2.0, < 9
        torchvision>=0.15; python_version == "3.11"
        torch ~= 2.3.0  # Pinned torch
        torch>=2.8  # Pinned torch
        torch<2.7  # Pinned torch
        torchvision<0.16  # Pinned torch
        TorchAudio==2.3.1  # Pinned torch
        https://example.com/torch-2.3.1-cp311-none-any.whl  # Pinned torch
        bitsandbytes
        xformers==0.0.28
        cupy-cuda12x[all]>=13; python_version > "3.8"  # CuPy
        -e git+https://example.com/fork#egg=cupy  # CuPy
        torch==2.6.0+cu124  # CUDA build of torch
        triton-ascend
    """,
    "environment.yml": """
        dependencies:
          - conda-forge::cupy=13  # CuPy
          - pip:
            - natten==0.17  # CUDA attention kernel
    """,
    "pyproject.toml": """
        [project]
        keywords = ["triton"]
        dependencies = [
            "torch",
            "torchvision==0.18.1",  # Pinned torch
        ]
        [project.optional-dependencies]
        fast = ["triton"]  # Triton?
        [tool.poetry.dependencies]
        torch = {version = "2.3.1", source = "gpu"}  # Pinned torch
        torchaudio = "^2.1"
    """,
    "bin/launch": "#!/usr/bin/env python3\nimport cupy  # CuPy",
    "csrc/ops.cu": "#include <cuda.h>\n__global__ void add() {}  # CUDA extension",
}


@pytest.mark.parametrize("name", SOURCES)
def test_exactly_the_marked_lines_are_found(scanned, name):
    result = scanned({name: SOURCES[name]})
    assert (result.files_read, result.skipped) == (1, [])
    assert [(found.line, found.what, found.guarded) for found in result.findings] == marked_in(SOURCES[name])


def test_notebooks_are_read_through_their_magics(scanned):
    cells = [
        "%load_ext autoreload\n!pip install -q \\\n  cupy\nimport torch as th\nfiles = !ls\nth.ones?",
        "%%time\nif True:\n    %time y = th._scaled_mm(x)",
        "%%bash\nnvcc a.cu",
        "%%html\n<b>import cupy</b>",
        "def broken(:",
        "z = (7\n  % 2)\nawait job()\nimport cupy",
    ]
    result = scanned({"demo.ipynb": notebook(*cells)})
    places = [(found.cell, found.line, found.what) for found in result.findings]
    assert places == [(2, 3, "CuPy"), (3, 3, "FP8"), (4, 2, "CUDA extension"), (7, 4, "CuPy")]
    assert [skipped.reason.split(":")[0] for skipped in result.skipped] == ["cell 6 cannot be parsed"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "gbk", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends_change_nothing(scanned, encoding, line_end):
    files = {
        "a.py": "# 模型\x0c\nimport cupy\n",
        "requirements.txt": "# 依赖\ncupy\n",
        "run.sh": "pip install \\\n cupy\n",
    }
    result = scanned({name: text.replace("\n", line_end).encode(encoding) for name, text in files.items()})
    assert [(found.file, found.line) for found in result.findings] == [(name, 2) for name in files]


def test_what_cannot_be_read_is_reported_and_the_rest_is_scanned(scanned, tmp_path):
    (tmp_path / "gone.py").symlink_to("nowhere.py")
    (tmp_path / "self.py").symlink_to("self.py")
    (tmp_path / "loop").symlink_to(".")
    os.mkfifo(tmp_path / "pipe.py")
    broken = {"old.py": "print 'a'", "nul.py": b"a = 1\0", "a.ipynb": "{", "b.ipynb": "[1]", "deep.py": "(" * 999}
    result = scanned({**broken, "z.py": "import cupy"})
    assert {skipped.file for skipped in result.skipped} == {*broken, "gone.py", "self.py", "pipe.py"}
    assert [found.file for found in result.findings] == ["z.py"]


def test_environments_and_local_modules_of_the_same_name_are_passed_over(scanned):
    others = ["my-env/bin/tool.py", "lib/site-packages/a.py", "conda/tool.py", ".git/hook.py", "own/main.py"]
    marks = ["my-env/pyvenv.cfg", "conda/conda-meta/history", "own/cupy.py"]
    result = scanned({**dict.fromkeys([*others, "env/real.py"], "import cupy"), **dict.fromkeys(marks, "")})
    assert [found.file for found in result.findings] == ["env/real.py"]


def test_the_command_runs_nothing_and_its_status_tells_whether_there_is_work(scanned, tmp_path, capsys):
    source = f"open('{tmp_path}/ran', 'w')\ntry: import cupy\nexcept ImportError: pass"
    scanned({"a.py": source, "requirements.txt": "flash-attn==2.8.3"})
    assert main(["scan", str(tmp_path), "--json"]) == 0
    document = json.loads(capsys.readouterr().out)
    assert document["version"] == 1 and [note["file"] for note in document["notes"]] == ["requirements.txt"]
    scanned({"b.py": "import triton"})
    assert main(["scan", str(tmp_path)]) == 1
    printed = capsys.readouterr().out
    assert "a.py:2  guarded" in printed and "b.py:1" in printed and "triton-ascend" in printed
    assert not (tmp_path / "ran").exists()
    (tmp_path / "notes.md").touch()
    assert main(["scan", str(tmp_path / "absent")]) == main(["scan", str(tmp_path / "notes.md")]) == 2


KERNELS = """
    try:
        import triton
    except ImportError:
        raise RuntimeError("no Triton")
    @triton.jit
    def kernel(): pass
"""
WITH_FALLBACK = """
    def fast(x):
        from .kernels import kernel
    def align(x):
        if x.is_cuda:
            try:
                return fast(x)
            except RuntimeError:
                pass
"""
PROJECT = {
    "audio/__init__.py": "from .timing import align",
    "audio/kernels.py": KERNELS,
    "audio/timing.py": WITH_FALLBACK,
    "tests/test_timing.py": "from audio.timing import fast\nimport triton\nfast(1)",
    "requirements.txt": "triton>=2",
}


def test_a_kernel_whose_callers_fall_back_is_no_blocker(scanned, tmp_path, capsys):
    reasons = [(found.file, found.why_guarded) for found in scanned(PROJECT).findings]
    assert reasons == [
        ("requirements.txt", "harmless to install"),
        *[("audio/kernels.py", "guarded by its callers")] * 2,
        ("tests/test_timing.py", "only in a test"),
    ]
    assert main(["scan", str(tmp_path)]) == 0
    assert capsys.readouterr().out.endswith("Read 5 files: 0 blockers, 2 optional.\n")


@pytest.mark.parametrize(
    "change",
    [
        {"audio/kernels.py": KERNELS.replace("RuntimeError", "ValueError")},
        {"audio/kernels.py": KERNELS + "    if __name__ == '__main__': kernel()"},
        {"audio/timing.py": WITH_FALLBACK.replace("pass", "raise")},
        {"audio/timing.py": WITH_FALLBACK.replace("def fast", "@register\n    def fast")},
        {"train.py": "import audio.kernels"},
        {"train.py": "from audio import timing\ntiming.fast(1)"},
        {"train.py": "from audio.timing import fast as quick\nquick(1)"},
        {"audio/timing.py": "", "audio/a.py": "from . import kernels"},
    ],
    ids=["other error", "script", "raised again", "registered", "imported", "called", "renamed", "library module"],
)
def test_one_unguarded_path_makes_it_a_blocker(scanned, change):
    blockers = {found.file for found in scanned({**PROJECT, **change}).findings if not found.guarded}
    assert blockers == {"audio/kernels.py"}


DETECTOR = {
    "pyproject.toml": "",
    "train.py": "from detector import build\nif __name__ == '__main__':\n    build(options)",
    "run.sh": "torchrun --nproc_per_node 8 $HERE/train.py --lr 1",
    "export.py": "import tensorrt",
    "examples/serve.py": "import flashinfer",
    "src/detector/__init__.py": "from .model import build\nfrom .defaults import _C as settings",
    "src/detector/defaults.py": "_C = {}",
    "src/detector/plugin.py": "import cupy",
    "src/detector/model.py": """
        try:
            from detector import _C
        except ImportError:
            print("no compiled operators")
        class Attend(Function):
            def forward(ctx, x):
                return _C.attend(x)
        class Layer(Module):
            def forward(self, x):
                return Attend.apply(x) if x.is_cuda else x
            def quantise(self):
                import auto_gptq
        def build(options):
            if options.sparse:
                import deep_ep
            return Layer() if options.deformable else None
    """,
}


@pytest.mark.parametrize("start", ["train.py", "run.sh"])
def test_a_script_is_followed_through_its_imports(scanned, tmp_path, monkeypatch, start):
    scanned(DETECTOR)
    monkeypatch.chdir(tmp_path)
    found = [(each.file, each.what, each.why_guarded) for each in scan(Path(start)).findings]
    assert found == [
        ("src/detector/model.py", "CUDA extension", "guarded"),
        ("src/detector/model.py", "CUDA extension", None),
        ("src/detector/model.py", "CUDA quantisation kernel", "not reached"),
        ("src/detector/model.py", "CUDA kernel package", "behind a condition"),
    ]


NET = {"train.py": "from net import Net\nfit(Net())"}
MAIN = "\nif __name__ == '__main__': main()"
STOPPING = {
    "sys.path": {"train.py": "import sys\nsys.path.append('third_party')\nimport a", "third_party/a.py": "import cupy"},
    "scripts folder": {"scripts/train.py": "import lib.a" + MAIN, "lib/__init__.py": "", "lib/a.py": "import cupy"},
    "main module": {"lib/__main__.py": "import cupy", "lib/__init__.py": "", "convert.py": MAIN},
    "declared extension": {"train.py": "import chamfer", "ops/setup.py": "CUDAExtension('chamfer', ['a.cu'])"},
    "after a continue": {"train.py": "for batch in batches:\n  if batch is None: continue\n  import cupy"},
    "a default": {"train.py": "import ops\nnorm = given or ops.fast()", "ops.py": "def fast(): import cupy"},
    "extension in a package": {"train.py": "from a import ops", "b/setup.py": "CUDAExtension('a.ops', ['a.cu'])"},
    "wrapper of its namesake": {"ops.py": "try: import a_cuda\nexcept ImportError: pass\ndef nms(): a_cuda.nms()"},
    "framework hook": {**NET, "net.py": "class Net:\n  def training_step(self): import cupy"},
    "class body": {"train.py": "import net", "net.py": "class Net: import cupy"},
    "dictionary": {"train.py": "from net import build\nmodels = {'a': build()}", "net.py": "def build(): import cupy"},
    "renamed twice": {**NET, "net.py": "from a import build as Net", "a.py": "def build(): import cupy"},
    "registry": {
        "train.py": "import nets",
        "nets/__init__.py": "import importlib\nfor name in names: importlib.import_module(name)",
        "nets/a.py": "import cupy",
    },
    "own triton folder": {"ops/a.py": "import triton" + MAIN, "ops/__init__.py": "", "ops/triton/__init__.py": ""},
    "HybridAdam": {"train.py": "from colossalai.nn.optimizer import HybridAdam\nHybridAdam(weights)"},
    "not the CPU": {"train.py": "if x.device.type != 'cpu': import cupy"},
    "count of cards": {"train.py": "if torch.cuda.device_count() > 0: import cupy"},
    "first rank": {"train.py": "if dist.is_available():\n  if rank == 0: import cupy"},
    "NVML": {"train.py": "try:\n  import pynvml\n  pynvml.nvmlInit()\nexcept ImportError: pass"},
    "first use": {
        "train.py": "from torch.utils.cpp_extension import load\ns = ['a.cu']\nif m is None: m = load('a', s)"
    },
    "shell variable": {"run.sh": 'cd job\nCMD="python train.py"\nsrun $CMD', "job/train.py": "import cupy"},
    "second shell": {"run.sh": "bash b/go.sh", "b/go.sh": 'python $(dirname "$0")/a.py', "b/a.py": "import cupy"},
}


@pytest.mark.parametrize("name", STOPPING)
def test_a_job_that_stops_has_a_blocker_from_its_folder_and_from_its_script(scanned, tmp_path, name):
    for result in scanned(STOPPING[name]), scan(tmp_path / next(iter(STOPPING[name]))):
        assert not all(found.guarded for found in result.findings)


def test_an_installed_command_is_an_entry_point(scanned):
    files = {"pyproject.toml": "[project.scripts]\ngo = 'lib.cli:main'", "convert.py": MAIN, "lib/__init__.py": ""}
    assert [found.guarded for found in scanned({**files, "lib/cli.py": "def main(): import cupy"}).findings] == [False]


def test_a_folders_examples_and_plug_ins_stop_no_job(scanned):
    reasons = {each.file: each.why_guarded for each in scanned(DETECTOR).findings if "model" not in each.file}
    assert reasons == {
        "export.py": None,
        "examples/serve.py": "only in an example or tool",
        "src/detector/plugin.py": "not reached",
    }


def test_one_cause_is_one_blocker_however_many_places_it_has(scanned, tmp_path, capsys):
    scanned({f"job{number}.py": "import cupy" for number in range(30)})
    assert main(["scan", str(tmp_path)]) == 1
    printed = capsys.readouterr().out
    assert "and 20 more" in printed and printed.endswith("1 blocker at 30 places.\n")


def test_a_guard_reaches_through_several_modules(scanned):
    files = {"src/lib/ops/__init__.py": "from .fused import *", "src/lib/ops/fused.py": "import cupy"}
    result = scanned({**files, "train.py": "try:\n  from lib import ops\nexcept ImportError:\n  ops = None"})
    assert [found.why_guarded for found in result.findings] == ["guarded by its callers"]


@pytest.mark.parametrize(
    "files",
    [
        {"README.md": "text", "requirements.txt": ""},
        {"train.py": "import triton\nprint 'hello'"},
        {"train.py": "print 'hello'", "__init__.py": "", "requirements.txt": "numpy"},
        {"a.ipynb": notebook("print 'hello'")},
    ],
    ids=["no code", "one bad file", "only requirements", "only bad cells"],
)
def test_there_is_no_all_clear_when_no_code_was_read(scanned, tmp_path, capsys, files):
    scanned(files)
    assert main(["scan", str(tmp_path)]) == main(["scan", str(tmp_path), "--json"]) == 2
    printed = capsys.readouterr()
    assert "no code could be read" in printed.err and "cannot fix" not in printed.out


def test_the_summary_counts_the_files_that_were_not_read(scanned, tmp_path, capsys):
    scanned({"old.py": "print 'hello'", "new.py": "print('hello')"})
    assert main(["scan", str(tmp_path)]) == 0
    assert capsys.readouterr().out.endswith("Read 1 file: 0 blockers; 1 file could not be read in full.\n")
