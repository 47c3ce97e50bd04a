"""Each test runs the real pip, in an environment of its own, on wheels made here and with no index."""

import importlib.metadata
import importlib.util
import os
import venv
import zipfile
from pathlib import Path

import pytest

from support import REPOSITORY, laptop_environment, run

pytestmark = pytest.mark.torch_free

LINUX_WHEEL = f"py3-none-linux_{os.uname().machine}"
# A build backend with no dependencies, which hands over a wheel that lies in the project.
BACKEND = """
import glob, os, shutil
def build_wheel(folder, *arguments, **options):
    return os.path.basename(shutil.copy(glob.glob("*.whl")[0], folder))
build_editable = build_wheel
"""


def files_of(name, version, requires, tag="py3-none-any"):
    folder = f"{name}-{version}.dist-info"
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", "Provides-Extra: fast"]
    files = {
        f"{folder}/METADATA": "\n".join([*lines, *(f"Requires-Dist: {each}" for each in requires), ""]),
        f"{folder}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
    }
    return {**files, f"{folder}/RECORD": "".join(f"{file},,\n" for file in [*files, f"{folder}/RECORD"])}


class Machine:
    def __init__(self, folder):
        self.folder, self.wheels = folder, folder / "wheels"
        self.wheels.mkdir()
        venv.create(folder / "env", symlinks=True)
        (self.site,) = folder.glob("env/lib/python*/site-packages")
        (self.site / "pip").symlink_to(Path(importlib.util.find_spec("pip").origin).parent)
        (self.site / "npu_compat").symlink_to(REPOSITORY / "src" / "npu_compat")

    def has(self, name, version, *requires):
        for file, text in files_of(name, version, requires).items():
            (self.site / file).parent.mkdir(exist_ok=True)
            (self.site / file).write_text(text)

    def offers(self, name, version, *requires, tag="py3-none-any", folder=None, source=None):
        with zipfile.ZipFile((folder or self.wheels) / f"{name}-{version}-{tag}.whl", "w") as wheel:
            for file, text in files_of(name, version, requires, tag).items():
                wheel.writestr(file, text + f"{name}/__init__.py,,\n" * bool(source and file.endswith("RECORD")))
            if source:
                wheel.writestr(f"{name}/__init__.py", source)

    def project(self, folder, name, version, *requires):
        (folder := self.folder / folder).mkdir(exist_ok=True)
        settings = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
        (folder / "pyproject.toml").write_text(settings)
        (folder / "backend.py").write_text(BACKEND)
        self.offers(name, version, *requires, folder=folder)

    def installed(self):
        return {each.name: each.version for each in importlib.metadata.distributions(path=[str(self.site)])}

    def install(self, *arguments, status=0, **variables):
        """Returns the packages that were added or changed, and the output."""
        environment = {name: value for name, value in laptop_environment().items() if not name.startswith("PIP_")}
        environment |= {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(self.wheels)}
        environment |= {"PIP_DISABLE_PIP_VERSION_CHECK": "1", "PIP_NO_CACHE_DIR": "1", **variables}
        before = self.installed()
        command = [self.folder / "env/bin/python", "-m", "npu_compat", "install", *arguments]
        done = run(*command, env=environment, cwd=self.folder, status=status)
        assert before.keys() <= self.installed().keys() and "Traceback" not in done.stderr
        return dict(self.installed().items() - before.items()), (done.stdout + done.stderr).replace(
            f"{self.folder}/", ""
        )


@pytest.fixture
def bare(tmp_path):
    machine = Machine(tmp_path)
    machine.offers("torch", "2.3.1", "nvidia-cublas-cu12")
    for name, version in [("torch", "2.9.0"), ("nvidia_cublas_cu12", "12"), ("triton", "3"), ("small", "1")]:
        machine.offers(name, version)
    (machine.wheels / "flash_attn-2.8.3.tar.gz").write_text("pip fails if it opens this")
    return machine


@pytest.fixture
def machine(bare):
    bare.has("torch", "2.7.1+cpu", "sympy>=1.13.3")
    bare.has("torch_npu", "2.7.1", "torch==2.7.1+cpu")
    bare.has("sympy", "1.13.3")
    return bare


def test_a_project_is_installed_around_the_torch_that_is_there(machine):
    for version, torch in [
        ("0.18.1", "2.3.1"),
        ("0.22.1+cpu", "2.7.1"),
        ("0.22.1+cu126", "2.7.1"),
        ("0.24.0", "2.9.0"),
    ]:
        machine.offers("torchvision", version, f"torch=={torch}")
    machine.offers("torchaudio", "2.7.1", "torch==2.7.1")
    machine.offers("sympy", "1.12")
    machine.offers("av", "15")
    machine.offers("model", "1", "torch==2.3.1", "torchaudio", "nvidia-cublas-cu12", "Flash_Attn; extra == 'fast'")
    machine.project(".", "project", "1", "model[fast]", "torch==2.8.0", "xformers", "cupy", "decord")
    files = {
        "requirements.txt": "# 依赖\r\ntorch==2.3.1\r\n-r more.txt\r\n-e .\r\ntorch==1.0; python_version < '3'\r\n",
        "more.txt": "small\ntorchvision==0.18.1\nflash_attn>=2.5 \\\n  # attention\nsympy==1.12\n"
        "git+file:///nowhere/NVlabs/nvdiffrast.git@master\n",
    }
    for name, text in files.items():
        (machine.folder / name).write_bytes(text.encode("utf-8-sig"))

    changed, planned = machine.install("--dry-run", "-r", "requirements.txt")
    assert changed == {} and "torchvision-0.22.1+cpu" in planned
    changed, printed = machine.install("-r", "requirements.txt")
    ordinary = {"project": "1", "model": "1", "small": "1"}
    assert changed == {**ordinary, "torchvision": "0.22.1+cpu", "torchaudio": "2.7.1", "av": "15"}
    listing = printed.partition("Set aside")[2]
    assert listing == planned.partition("Set aside")[2] and "ERROR" not in printed
    assert {line.strip() for line in listing.splitlines() if ", from " in line} == {
        "torch==2.3.1, from requirements.txt (line 2)",
        "torchvision==0.18.1, from more.txt (line 2)",
        "flash_attn>=2.5, from more.txt (line 3)",
        "sympy==1.12, from more.txt (line 5)",
        "nvdiffrast.git@master, from more.txt (line 6)",
        *(f"{each}, from project 1" for each in ("torch==2.8.0", "xformers", "cupy", "decord")),
        *(f"{each}, from model 1" for each in ("torch==2.3.1", "nvidia-cublas-cu12", "Flash_Attn")),
    }
    assert all((machine.folder / name).read_bytes() == text.encode("utf-8-sig") for name, text in files.items())


def test_a_release_that_accepts_this_torch_is_preferred(machine):
    machine.offers("library", "2", "torch>=2.9", "triton")
    machine.offers("library", "1", "torch>=2.1")
    changed, printed = machine.install("library")
    assert changed == {"library": "1"} and "Set aside" not in printed


def test_a_constraint_holds_unless_it_excludes_what_torch_needs(machine):
    for name, version in [("torchvision", "0.22.1+cpu"), ("small", "2"), ("av", "15")]:
        machine.offers(name, version)
    (machine.folder / "pins.txt").write_text("small==1\ntorch==2.3.1\ntorchvision==0.18.1\ndecord==0.6.0")
    changed, printed = machine.install("-c", "pins.txt", "small", "torchvision")
    assert changed == {"small": "1", "torchvision": "0.22.1+cpu"}
    assert "torchvision==0.18.1, from pins.txt (line 3)" in printed and "decord" not in printed


def test_no_option_of_pip_replaces_torch(machine):
    machine.offers("library", "1", "torch")
    wheel = machine.wheels / "torch-2.9.0-py3-none-any.whl"
    changed, printed = machine.install("-U", "--force-reinstall", "torch", wheel, "library")
    assert changed == {"library": "1"} and wheel.name in printed


def test_a_folder_that_turns_out_to_hold_torch_is_refused(machine):
    machine.project("fork", "torch", "2.9.0")
    assert machine.install("small", "./fork", status=1)[0] == {}


def test_a_failure_is_pips_own_and_changes_nothing(machine):
    (machine.folder / "\x1b[2J.txt").write_text("small\nflash-attn\nno-such-package")
    changed, printed = machine.install("-r", "\x1b[2J.txt", status=1)
    assert changed == {} and "No matching distribution found for no-such-package" in printed
    assert "\x1b" not in printed and r"\x1b[2J.txt (line 2)" in printed


def test_a_cuda_build_of_torchvision_is_not_put_beside_a_cpu_torch(bare):
    bare.has("torch", "2.13.0+cpu")
    bare.offers("torchvision", "0.28.0", "torch==2.13.0", tag=LINUX_WHEEL)
    bare.offers("torchaudio", "2.11.0+cpu", tag=LINUX_WHEEL)
    changed, printed = bare.install("torchvision", "torchaudio", "torch-npu", status=1)
    assert changed == {"torchaudio": "2.11.0+cpu"}
    assert "only its CUDA build" in printed and "still lacks torchvision, torch-npu" in printed


@pytest.mark.parametrize("extra", ["", "[fast]"])
def test_only_the_extras_that_were_asked_for_are_listed(machine, extra):
    machine.offers("model", "1", "cupy", 'flash-attn; extra == "fast"')
    listed = machine.install(f"model{extra}")[1].partition("Set aside")[2]
    assert "cupy, from model 1" in listed and ("flash-attn" in listed) == bool(extra)


def test_gpu_builds_give_way_to_cpu_builds_or_are_named(machine):
    for name, version in [("onnxruntime", "1.18"), ("onnxruntime", "1.20"), ("faiss_cpu", "2"), ("scatter", "2+cu121")]:
        machine.offers(name, version)
    machine.offers("model", "1", "faiss-gpu-cu12==1", "tensorrt-cu12-libs", "tensorrt_cu12_bindings")
    changed, printed = machine.install("onnxruntime-gpu==1.18", "model", "scatter")
    assert changed == {"onnxruntime": "1.18", "faiss_cpu": "2", "model": "1", "scatter": "2+cu121"}
    assert "scatter==2+cu121, from the command line\n      It is installed, but it is a CUDA build" in printed


@pytest.mark.parametrize("held_back_by", ["a pin", "the installed one"])
def test_decord_is_not_called_supplied_beside_an_old_pyav(machine, held_back_by):
    (machine.offers if held_back_by == "a pin" else machine.has)("av", "12.3.0")
    machine.offers("av", "15")
    machine.offers("model", "1", "decord", *["av==12.3.0"] * (held_back_by == "a pin"))
    printed = machine.install("--dry-run", "model", status=1)[1]
    assert "av 12.3.0 is used" in printed and "supplies it." not in printed


def test_an_extra_index_outlasts_the_index_url_of_a_file(machine):
    (machine.folder / "cpu/torchaudio").mkdir(parents=True)
    machine.offers("torchaudio", "2.7.1+cpu", folder=machine.folder / "cpu/torchaudio")
    wheel = "torchaudio-2.7.1%2Bcpu-py3-none-any.whl"
    (machine.folder / "cpu/torchaudio/index.html").write_text(f'<!DOCTYPE html><a href="{wheel}">{wheel}</a>')
    (machine.folder / "all.txt").write_text(f"--index-url {machine.wheels.as_uri()}\ntorchaudio")
    extra = ["--extra-index-url", (machine.folder / "cpu").as_uri()]
    changed, _ = machine.install(*extra, "-r", "all.txt", PIP_NO_INDEX="0", PIP_INDEX_URL=machine.wheels.as_uri())
    assert changed == {"torchaudio": "2.7.1+cpu"}


OPTIONAL_TRITON = "try: import triton\nexcept ImportError: pass"


@pytest.mark.parametrize(
    ("source", "requires", "is_installed"),
    [("import triton", [], True), (None, ["triton==2"], True), (OPTIONAL_TRITON, ["triton"], False)],
    ids=["only imported", "only declared", "optional"],
)
def test_triton_is_installed_for_a_package_that_stops_without_it(machine, source, requires, is_installed):
    machine.offers("model", "1", *requires, source=source)
    changed, printed = machine.install("model")
    assert ("triton" in changed) == is_installed and "  triton" in printed.partition("Set aside")[2]


@pytest.mark.parametrize("has_ascends", [False, True])
def test_triton_is_installed_for_a_checkout_unless_triton_ascend_is_there(machine, has_ascends):
    (machine.folder / "requirements.txt").write_text("small")
    (machine.folder / "train.py").write_text("import triton.language as tl")
    if has_ascends:
        machine.has("triton_ascend", "3.2")
    assert ("triton" in machine.install("-r", "requirements.txt")[0]) != has_ascends


@pytest.mark.parametrize(("source", "is_installed"), [("import triton", True), ("def fast(): import triton", False)])
def test_triton_is_installed_for_a_dependency_that_imports_it_undeclared(machine, source, is_installed):
    machine.offers("norms", "1", source=source)
    machine.offers("layers", "1", "norms")
    machine.offers("model", "1", "layers")
    assert ("triton" in machine.install("model")[0]) == is_installed


def test_an_optional_triton_stays_out_when_the_command_is_repeated(machine):
    machine.offers("model", "1", "triton", source="try: import triton\nexcept ImportError: pass")
    assert [machine.install("model")[0] for _ in range(2)] == [{"model": "1"}, {}]


def test_no_deps_brings_no_triton(machine):
    machine.offers("model", "1", "triton", source="import triton")
    assert machine.install("--no-deps", "model")[0] == {"model": "1"}


def test_the_users_pin_of_a_cpu_build_wins_over_that_of_its_gpu_build(machine):
    machine.offers("onnxruntime", "1.17")
    machine.offers("onnxruntime", "1.20")
    assert machine.install("onnxruntime-gpu==1.20", "onnxruntime==1.17")[0] == {"onnxruntime": "1.17"}


def test_a_missing_torch_is_not_installed(bare):
    changed, printed = bare.install("torch", "torchvision", status=1)
    assert changed == {} and "torch is NOT installed" in printed


def test_without_a_usable_pip_or_arguments_it_says_so(bare):
    assert "say what to install" in bare.install("--dry-run", status=2)[1]
    (bare.site / "pip").unlink()
    assert "ensurepip" in bare.install("small", status=2)[1]
    (bare.site / "pip.py").write_text("__version__ = '22.0.2'")
    assert "--upgrade pip" in bare.install("small", status=2)[1]
