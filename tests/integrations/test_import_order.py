"""Each patched library works whether it is imported first, before the layer, after it, or while the layer is off."""

import sys

import pytest

from npu_compat import catalog
from npu_compat.core.import_watch import is_installed
from support import JOBS, run

TARGETS = {patch.target.partition(".")[0] for patch in catalog.PATCHES if patch.target}
LIBRARIES = sorted(name for name in TARGETS - {"torch", "torch_npu", *sys.stdlib_module_names} if is_installed(name))


def checks_passed(*steps, launcher=()):
    done = run(*launcher, sys.executable, JOBS / "import_order.py", *steps)
    assert "This is lost" not in done.stderr
    return done.stdout.splitlines()


@pytest.mark.parametrize("library", LIBRARIES)
def test_as_the_first_import_under_the_launcher(library):
    checks_passed(library, "check", launcher=(sys.executable, "-m", "npu_compat", "run", "--"))


@pytest.mark.parametrize(
    ("steps", "states"),
    [
        pytest.param(["torch", *LIBRARIES, "on", "check", "off", "check", "on", "check"], "on off on", id="before"),
        pytest.param(["on", "torch", *LIBRARIES, "check", "off", "check", "on", "check"], "on off on", id="after"),
        pytest.param(["on", "torch", "off", *LIBRARIES, "check", "on", "check"], "off on", id="while-off"),
    ],
)
def test_around_the_layer(steps, states):
    assert [line.split()[1] for line in checks_passed(*steps) if line.startswith("safetensors ")] == states.split()
