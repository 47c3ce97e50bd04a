import json
import os
import venv
from pathlib import Path

import pytest

import npu_compat
from npu_compat.diagnosis.doctor import machine as machines
from npu_compat.diagnosis.doctor.machine import LIBRARIES, Machine
from npu_compat.diagnosis.doctor.rules import judge
from support import card_environment, laptop_environment, run

NO_CANN = "ImportError: libhccl.so: cannot open shared object file"
CONTROL_FILES = {"davinci_manager", "devmm_svm", "hisi_hdc"}


def healthy(variables=(), probes=(), **changes):
    """The facts of an eight-card machine in good order."""
    works = {"installed": True, "imports": True}
    facts = {
        "driver": {
            "count": 8,
            "cards": [{"index": index, "name": "Ascend910B3", "health": "OK"} for index in range(8)],
        },
        "torch": {**works, "version": "2.7.1+cpu"},
        "torch_npu": {**works, "version": "2.7.1.post2", "count": 8, "chip": "Ascend910B3", "started": True},
        **{name: {**works, "version": "1.0"} for name in LIBRARIES},
    }
    for name, change in dict(probes).items():
        facts[name] = {**facts.get(name, {}), **change}
    environment = {"ASCEND_HOME_PATH": "/", "ASCEND_OPP_PATH": "/", **dict(variables)}
    fields = {
        "device_files": frozenset({"davinci0", *CONTROL_FILES}),
        "driver_version": "24.1.rc3",
        "cann_home": "/opt/cann",
        "cann_version": "8.5.0",
        "set_env": "/opt/cann/set_env.sh",
        "interfaces": ("lo", "enp1s0", "docker0"),
        "shared_memory_bytes": 64 << 30,
    }
    return Machine({name: value for name, value in environment.items() if value is not None}, facts, **fields | changes)


def stack(torch, torch_npu, cann, **plugin):
    return healthy(
        probes={"torch": {"version": torch}, "torch_npu": {"version": torch_npu, **plugin}}, cann_version=cann
    )


def refusing(chip, torch_npu, cann):
    error = f"RuntimeError: Unsupported soc version: {chip}"
    return stack(torch_npu, torch_npu, cann, error=error, chip=None, started=False)


NO_CARD_SEEN = {"driver": {"count": None, "cards": []}, "torch_npu": {"count": 0, "chip": None, "started": False}}
FAULTS = [
    (stack("2.4.0", "2.4.0.post2", "8.0.0"), "torch", "problem", "needs torch 2.5.1 or later"),
    (stack("2.8.0+cpu", "2.7.1.post2", "8.5.0"), "versions", "problem", "torch_npu==2.8.0.post2"),
    (stack("2.7.1", "2.7.1.post2", "8.3.RC1"), "versions", "problem", "CANN 8.5.0, or `pip install torch_npu==2.7.1`"),
    (stack("2.4.0", "2.4.0.post2", "8.0.RC3"), "versions", "problem", "Install CANN 8.0.0"),
    (stack("2.7.1", "2.7.1", "9.0.0-beta.1"), "versions", "warning", "torch_npu==2.7.1.post4"),
    (refusing("Ascend910B4-1", "2.1.0.post5", "8.0.RC1"), "cards", "problem", "2.1.0.post6, 2.2.0.post2, 2.3.1"),
    (refusing("Ascend910 9362", "2.4.0", "8.0.RC3"), "cards", "problem", "2.4.0.post4"),
    (refusing("Ascend990Z", "2.12.0", "9.1.0"), "cards", "problem", "newest torch_npu"),
    (healthy(probes={"torch_npu": {"chip": "Ascend910B"}}), "cards", "warning", "float16"),
    (healthy(probes={"torch": {"built_for": "CUDA 12.4"}}), "torch", "problem", "2.7.1+cpu"),
    (healthy(probes={"torch": {"version": "2.7.1+cu126", "error": "OSError"}}), "torch", "problem", "CUDA build"),
    (healthy(probes={"torch_npu": {"error": NO_CANN, "imports": False}}), "torch_npu", "problem", "set_env.sh"),
    (healthy(probes={"torch_npu": {"installed": False}}), "torch_npu", "problem", "torch_npu==2.7.1.post2"),
    (healthy(probes={"torch_npu": {"count": 0}}), "torch_npu", "problem", "none of the 8"),
    (healthy({"ASCEND_OPP_PATH": None}), "CANN", "problem", "source /opt/cann/set_env.sh"),
    (healthy({"ASCEND_HOME_PATH": "/no/such/cann"}), "CANN", "problem", "does not exist"),
    (healthy(probes={"driver": {"cann_error": "libascendcl.so: cannot open"}}), "CANN", "problem", "set_env.sh"),
    (healthy(probes=NO_CARD_SEEN, device_files={"davinci0"}), "device files", "problem", "/dev/davinci_manager, "),
    (healthy(probes=NO_CARD_SEEN, device_files=CONTROL_FILES), "device files", "problem", "--device /dev/davinci0"),
    (healthy(probes={"tensorflow": {"installed": True}}), "TensorFlow", "warning", "USE_TF=0"),
    (healthy(probes={"torchcodec": {"error": "Could not load libtorchcodec"}}), "torchcodec", "warning", "PyAV"),
    (healthy({"HCCL_SOCKET_IFNAME": "eth0"}), "HCCL_SOCKET_IFNAME", "problem", "lo, enp1s0"),
    (healthy({"HCCL_SOCKET_IFNAME": "=enp"}), "HCCL_SOCKET_IFNAME", "problem", "matches no"),
    (healthy({"NCCL_SOCKET_IFNAME": "^lo,enp,docker"}), "NCCL_SOCKET_IFNAME", "problem", "matches no"),
    (healthy({"ASCEND_RT_VISIBLE_DEVICES": "1,0"}), "ASCEND_RT_VISIBLE_DEVICES", "problem", "strictly ascending"),
    (healthy({"ASCEND_RT_VISIBLE_DEVICES": "0-7"}), "ASCEND_RT_VISIBLE_DEVICES", "warning", "digits and commas"),
    (healthy({"ASCEND_RT_VISIBLE_DEVICES": ""}), "ASCEND_RT_VISIBLE_DEVICES", "problem", "hides every card"),
    (healthy({"CUDA_VISIBLE_DEVICES": "8"}), "CUDA_VISIBLE_DEVICES", "problem", "does not exist"),
    (healthy({"NPU_VISIBLE_DEVICES": "0"}), "NPU_VISIBLE_DEVICES", "warning", "ASCEND_RT_VISIBLE_DEVICES"),
    (healthy({"HCCL_BUFFSIZE": "4194304"}), "HCCL_BUFFSIZE", "problem", "megabytes"),
    (healthy(shared_memory_bytes=64 << 20), "/dev/shm", "warning", "--shm-size"),
]


@pytest.mark.parametrize(("machine", "name", "status", "words"), FAULTS, ids=[fault[1] for fault in FAULTS])
def test_each_fault_is_found_with_its_remedy(machine, name, status, words):
    (verdict,) = [verdict for verdict in judge(machine) if verdict.name == name and verdict.needs_attention]
    assert verdict.status == status and verdict.remedy
    assert words in f"{verdict.detail} {verdict.remedy}"


@pytest.mark.parametrize(
    "machine",
    [
        healthy(),
        stack("2.7.1+cpu", "2.7.1.post2+git5f2a", "8.5.1"),
        stack("2.8.0+cpu", "2.8.0.post1", "8.3.RC2"),
        stack("2.6.0", "2.6.0.post2", "8.2.RC1"),
        stack("2.10.0", "2.10.0.post2", "9.0.0"),
        stack("2.13.0+cpu", "2.13.0", "9.1.0"),
        stack("2.8.0", "2.8.0", "8.3.RC2.alpha001", chip="Ascend910B4-1"),
        healthy({"HCCL_SOCKET_IFNAME": "eth,enp", "ASCEND_RT_VISIBLE_DEVICES": "2,5", "HCCL_BUFFSIZE": "1024"}),
        healthy({"HCCL_SOCKET_IFNAME": "^=lo", "ASCEND_VISIBLE_DEVICES": "0-7"}, in_container=True),
        healthy({"USE_TF": "0"}, probes={"tensorflow": {"installed": True}}),
    ],
)
def test_a_healthy_machine_is_all_ok(machine):
    assert {verdict.status for verdict in judge(machine)} == {"ok"}


@pytest.mark.parametrize(
    "machine",
    [
        stack("2.20.0+cpu", "2.20.0", "9.1.0"),
        stack("2.7.1", "2.7.1.post30", "8.5.0"),
        stack("2.12.0", "2.12.0", "10.0.0"),
        stack("2.12.0", "2.12.0", "nightly"),
        stack("2.12.0", "2.12.0", "9.1.0", chip="Ascend990Z"),
    ],
)
def test_what_is_newer_than_the_tables_is_unknown_and_not_wrong(machine):
    assert {verdict.status for verdict in judge(machine)} == {"ok", "unknown"}


@pytest.mark.parametrize(
    ("file", "text", "version"),
    [
        (
            "ascend-toolkit/latest/aarch64-linux/ascend_toolkit_install.info",
            "innerversion=V1\nversion=8.2.RC1",
            "8.2.RC1",
        ),
        ("ascend-toolkit/latest/version.cfg", "# version: 1.0\nruntime_running_version=[7.6.0.1.220:8.0.0]", "8.0.0"),
        ("cann/runtime/version.info", "Version=9.0.0\r\n", "9.0.0"),
        ("ascend-toolkit/latest/version.cfg", "", None),
    ],
)
def test_versions_are_read_from_each_layout(tmp_path, file, text, version):
    prefix = tmp_path / "usr/local/Ascend"
    for name, content in {file: text, "driver/version.info": "ascendhal_Version=7\nVersion=24.1.rc3"}.items():
        (prefix / name).parent.mkdir(parents=True)
        (prefix / name).write_text(content)
    machine = machines.read_files({}, tmp_path)
    assert (machine.cann_version, machine.driver_version) == (version, "24.1.rc3")


@pytest.fixture
def doctor_with(tmp_path):
    """Runs the doctor in an environment that has only the given modules."""

    def examine(modules, *options):
        venv.create(tmp_path / "env", symlinks=True)
        (tmp_path / "npu_compat").symlink_to(Path(npu_compat.__file__).parent)
        for name, source in modules.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(source)
        command = [tmp_path / "env/bin/python", "-m", "npu_compat", "doctor", "--json", *options]
        document = json.loads(run(*command, cwd=tmp_path, env=laptop_environment(), status=1).stdout)
        assert document["version"] == 1 and not document["ok"]
        return {check["name"]: (check["status"], check["detail"]) for check in document["checks"]}

    return examine


@pytest.mark.parametrize(("visible", "status"), [("1", "ok"), ("7", "problem")])
def test_on_the_cards_under_a_cuda_list(visible, status):
    machine = machines.examine(card_environment(CUDA_VISIBLE_DEVICES=visible), 120, import_libraries=False)
    statuses = {verdict.name: verdict.status for verdict in judge(machine)}
    assert (statuses["CUDA_VISIBLE_DEVICES"], statuses["torch_npu"]) == (status, "ok")
    assert machine.probe("torch_npu")["count"] == (status == "ok")


def test_on_a_laptop_without_torch(doctor_with):
    checks = doctor_with({})
    assert checks["cards"] == ("problem", "no Ascend card was found")
    assert checks["torch"] == ("problem", "not installed")
    assert {checks[name][0] for name in ("CANN", "torch_npu", *LIBRARIES)} == {"absent"}


def test_a_torch_that_segfaults_hides_nothing_else(doctor_with):
    modules = {
        "torch.py": "import ctypes; ctypes.string_at(0)",
        "torch_npu.py": "import torch",
        "av.py": "__version__='14'",
    }
    checks = doctor_with(modules)
    assert checks["torch"][0] == "problem" and "SIGSEGV" in checks["torch"][1]
    assert checks["torch_npu"][0] == "unknown"
    assert checks["av"] == ("ok", "14")


def test_libraries_that_hang_exit_or_fail_are_each_reported_and_leave_no_process(doctor_with, tmp_path):
    modules = {
        "torch.py": "print('{noise'); __version__ = '2.6.0+cu124'",
        "deepspeed.py": "import os, time; open('pid', 'w').write(str(os.getpid())); time.sleep(600)",
        "accelerate.py": "raise SystemExit('no luck')",
        "torchcodec/__init__.py": "",
        "torchcodec/decoders.py": "raise RuntimeError('Could not load libtorchcodec')",
        "transformers.py": "__version__ = '5.0'",
    }
    checks = doctor_with(modules, "--timeout", "8")
    assert "CUDA build" in checks["torch"][1]
    assert "no answer in 8 s" in checks["deepspeed"][1]
    assert "no luck" in checks["accelerate"][1]
    assert "libtorchcodec" in checks["torchcodec"][1]
    assert checks["transformers"] == ("ok", "5.0")
    assert not os.path.exists(f"/proc/{(tmp_path / 'pid').read_text()}")


def test_it_says_which_installed_kernel_packages_give_way_to_a_stand_in(tmp_path, monkeypatch):
    for name, source in {"causal_conv1d": "import causal_conv1d_cuda", "apex": "import amp_C, torch_npu"}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    said = {verdict.name: verdict.detail for verdict in judge(healthy(kernel_packages=machines._kernel_packages()))}
    assert "stand-in takes its place" in said["causal_conv1d"] and "left alone" in said["apex"]
