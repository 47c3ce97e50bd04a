"""What the tests share: assertions that the layer cannot answer for itself, and fresh processes."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

HELPERS = Path(__file__).parent
JOBS = HELPERS.with_name("jobs")
REPOSITORY = HELPERS.parents[1]
SLOWDOWN = 8 if os.uname().machine == "aarch64" else 1  # That stack may run under qemu.


def on_card(*tensors):
    import torch

    assert tensors
    for tensor in tensors:
        assert torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.PrivateUse1), "the tensor is not on an NPU"


def close(actual, expected, tolerance=1e-4):
    import torch

    actual, expected = (tensor.detach().cpu().double() for tensor in (actual, expected))
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def registered_patches():
    """The patches that stand at each operator and dispatch key, oldest first."""
    from npu_compat.torch_internals import registry

    return {place: [link.owner for link in slot.links] for place, slot in registry._slots.items()}


def _without(environment, variable, *fragments):
    entries = environment.pop(variable, "").split(os.pathsep)
    if kept := [entry for entry in entries if entry and not any(part in entry for part in fragments)]:
        environment[variable] = os.pathsep.join(kept)


def _with(environment, variables):
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [environment.get("PYTHONPATH"), str(HELPERS)]))
    return {name: str(value) for name, value in {**environment, **variables}.items() if value is not None}


def _start_environment():
    """The variables that this process was started with, less what switches the layer on in children."""
    entries = Path("/proc/self/environ").read_text().split("\0")
    environment = dict(entry.split("=", 1) for entry in entries if "=" in entry)
    for variable in ("PYTHONPATH", "PATH"):
        _without(environment, variable, "npu_compat/processes/")
    # Each variable that the layer worked out has a marker beside it.
    ours = [name for name in environment if name.startswith("_NPU_COMPAT_")]
    derived = [name.removeprefix("_NPU_COMPAT_SET_") for name in ours]
    for variable in (*ours, *derived, "USE_TF", "TORCH_DEVICE_BACKEND_AUTOLOAD", "NPU_COMPAT_REPORT"):
        environment.pop(variable, None)
    hub = {name: os.environ.get(name) for name in ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY")}
    return {**environment, **hub, "OMP_NUM_THREADS": "1"}


def card_environment(**variables):
    """A machine with two (emulated) cards, on which nothing has imported npu_compat. None unsets a variable."""
    return _with(_start_environment(), variables)


def laptop_environment(**variables):
    """A machine with no card and no emulation."""
    environment = {
        name: value
        for name, value in _start_environment().items()
        if not name.startswith(("ASCEND_", "HOST_CANN_", "NPU_COMPAT_EMULATED", "TASK_QUEUE_", "HCCL_"))
    }
    for variable in ("PYTHONPATH", "LD_LIBRARY_PATH"):
        environment.pop(variable, None)
    return _with(environment, variables)


def run(*command, env=None, cwd=None, status=0, timeout=300 * SLOWDOWN, **options):
    """Runs a command, by default on the cards, and checks its exit status unless that is None."""
    done = subprocess.run(
        list(map(str, command)),
        env=card_environment() if env is None else env,
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=timeout,
        **options,
    )
    assert status is None or done.returncode == status, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def python(source, **options):
    """Runs source code in a fresh interpreter."""
    return run(sys.executable, "-c", textwrap.dedent(source), **options)


def cli(*arguments, **options):
    return run(sys.executable, "-m", "npu_compat", *arguments, **options)


def torchrun(script, *arguments, ranks=2, **options):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    return run(sys.executable, *launcher, script, *arguments, **options)
