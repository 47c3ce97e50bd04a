"""axolotl's LoRA kernels, on a module that is reduced to the rule by which axolotl switches them on."""

import sys
import types

import pytest

from npu_compat.core.edits import Edits
from npu_compat.core.routes import FallbackWarning
from npu_compat.integrations import axolotl

KERNELS = ("lora_mlp_kernel", "lora_qkv_kernel", "lora_o_kernel", "lora_embedding_kernel")


def validate_config(cfg):
    is_automatic = cfg.get("adapter") and all(cfg.get(name) is None for name in KERNELS)
    return [name for name in KERNELS if is_automatic or cfg.get(name)]


def test_they_run_only_if_the_config_asks_for_them(monkeypatch):
    config = types.SimpleNamespace(validate_config=validate_config)
    monkeypatch.setitem(sys.modules, "axolotl.utils.config", config)
    axolotl.leave_lora_kernels_off(Edits())
    with pytest.warns(FallbackWarning, match="LoRA kernels"):
        assert config.validate_config({"adapter": "qlora"}) == []
    assert config.validate_config({"adapter": "lora", "lora_mlp_kernel": True}) == ["lora_mlp_kernel"]
