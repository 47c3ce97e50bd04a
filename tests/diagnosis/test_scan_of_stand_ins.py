import importlib
import pkgutil

import pytest

from npu_compat.diagnosis.scan.repository import scan
from npu_compat.standins.table import STAND_INS


def modules_and_imports(package):
    path = importlib.import_module(package).__path__
    modules = [package, *(module.name for module in pkgutil.walk_packages(path, f"{package}."))]
    imports = [f"from {module} import {name}" for module in modules for name in dir(importlib.import_module(module))]
    return modules, [line for line in imports if " _" not in line]


# The names are listed before any test runs, since dynamo adds its own to the modules that it traces.
FOUND = {package: modules_and_imports(package) for package in STAND_INS}


@pytest.mark.parametrize("package", STAND_INS)
def test_the_scan_lists_exactly_the_names_that_a_stand_in_lacks(package, tmp_path):
    modules, public = FOUND[package]
    absent = [f"from {module} import stand" for module in modules] + [f"import {package}.absent"]
    (tmp_path / "a.py").write_text("\n".join(public + absent))
    assert len(public) > 5 and [finding.text for finding in scan(tmp_path).findings] == absent
