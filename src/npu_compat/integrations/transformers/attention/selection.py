"""Gives each part of a model the one of our two names under which its code reaches the engine."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch

from npu_compat.core import routes
from npu_compat.core.edits import Edits
from npu_compat.integrations.transformers.attention import FLASH, FUSED


def install(edits: Edits, model_class: type) -> None:
    # Version 4.57 calls only the second method for the parts of a model that is switched after loading.
    for name in ("_check_and_adjust_attn_implementation", "get_correct_attn_implementation"):
        edits.wrap(model_class, name, _choosing)


def _choosing(check: Callable[..., str]) -> Callable[..., str]:
    signature = inspect.signature(check)

    def choose(*args: Any, **kwargs: Any) -> str:
        given = signature.bind(*args, **kwargs)
        given.apply_defaults()
        self, name, is_init_check, *rest = given.args
        model = type(self).__name__
        if name == FUSED and _packs_only_under_flash(self):
            return FLASH
        if name == FUSED and not _uses_the_registry(self):
            if _takes_flash(self):
                return FLASH
            name = check(self, None, is_init_check, *rest, **given.kwargs)
            routes.fallback(
                "unfused", f"{model} attention", f'{model} has attention code of its own, and runs "{name}".'
            )
            return name
        if name == FLASH and not _takes_flash(self) and getattr(self, "_supports_attention_backend", False):
            routes.fallback(
                "changed",
                f"{model} attention",
                f'{model} needs more than "{FLASH}" can express, so it runs "{FUSED}", on the same fused operator.',
            )
            _rename(self.config)
            name = FUSED
        # The later check only asks for a CUDA device, and transformers 4 raises for want of one.
        return check(self, name, is_init_check or name == FLASH, *rest, **given.kwargs)

    return choose


def _takes_flash(model: Any) -> bool:
    declared = getattr(model, "_supports_flash_attn", False) or getattr(model, "_supports_flash_attn_2", False)
    return bool(declared) and FLASH in (getattr(model, "_compatible_flash_implementations", None) or [FLASH])


def _attention_classes(model: Any) -> tuple[dict[str, Any], list[Any]]:
    """The namespace of the nearest file that defines attention for this model, and the classes that do it."""
    for base in type(model).__mro__:
        namespace = getattr(sys.modules.get(base.__module__), "__dict__", {})
        classes = [
            value
            for name, value in namespace.items()
            if "Attention" in name and isinstance(value, type) and issubclass(value, torch.nn.Module)
            if value.__module__ == base.__module__
        ]
        if classes:
            return namespace, classes
    return {}, []


def _uses_the_registry(model: Any) -> bool:
    namespace, classes = _attention_classes(model)
    return not classes or "ALL_ATTENTION_FUNCTIONS" in namespace


def _packs_only_under_flash(model: Any) -> bool:
    """Towers like Qwen2.5-VL's attend to each image or window in a call of its own, under any other name."""
    if not _takes_flash(model) or "input_ids" in inspect.signature(model.forward).parameters:
        return False
    return any("cu_seqlens" in inspect.signature(c.forward).parameters for c in _attention_classes(model)[1])


def _rename(config: Any) -> None:
    for part in filter(None, (getattr(config, key, None) for key in config.sub_configs)):
        if part._attn_implementation == FLASH:
            part._attn_implementation_internal = FUSED
        _rename(part)
