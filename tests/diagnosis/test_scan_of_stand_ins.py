import importlib
import pkgutil

from npu_compat.diagnosis.scan.repository import scan


def test_no_name_that_the_flash_attn_stand_in_has_is_listed(tmp_path):
    import flash_attn

    modules = ["flash_attn", *(module.name for module in pkgutil.walk_packages(flash_attn.__path__, "flash_attn."))]
    imports = [f"from {module} import {name}" for module in modules for name in dir(importlib.import_module(module))]
    public = [line for line in imports if " _" not in line]
    (tmp_path / "a.py").write_text("\n".join(public))
    assert len(public) > 50 and scan(tmp_path).findings == []
