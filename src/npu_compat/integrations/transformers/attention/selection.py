"""Chooses "npu_fused" or "flash_attention_2" for each part of a model, whichever lets its code reach the engine."""

from __future__ import annotations

import inspect
import math
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch

from npu_compat.core import routes
from npu_compat.core.edits import Edits
from npu_compat.core.library_releases import predates
from npu_compat.integrations.transformers.attention import FLASH, FUSED, is_another_flash
from npu_compat.integrations.transformers.attention.model_call import ASKED_FOR_FUSED

# These models tell flash-attn less than their masks say, on CUDA too.
_MISINFORMS_FLASH = {
    "pegasus_x",  # The decoder is not causal.
    "t5gemma",  # The encoder's window is one token short.
    "moshi",  # A static cache is cut to a window that the layers do not have.
}
# Compat: transformers < 5. GPT-2's padded batch is not causal, and SEW does not shorten its padding mask.
# https://github.com/huggingface/transformers/blob/v4.57.6/src/transformers/models/gpt2/modeling_gpt2.py#L333
_MISINFORMED_FLASH_IN_VERSION_4 = {"gpt2", "sew"}
# The configs in which "npu_fused" was replaced, by id and new name. Inner models that share one see only that name.
_renamed_configs: weakref.WeakValueDictionary[tuple[int, str | None], Any] = weakref.WeakValueDictionary()


def install(edits: Edits, model_class: type) -> None:
    # Version 4.57 calls only the second method for the parts of a model that is switched after loading.
    edits.wrap(model_class, "_check_and_adjust_attn_implementation", _choosing)
    if not predates("transformers", (4, 55)):  # Compat: transformers < 4.55. It has only the first method.
        edits.wrap(model_class, "get_correct_attn_implementation", _choosing)


def _choosing(check: Callable[..., str]) -> Callable[..., str]:
    signature = inspect.signature(check)

    def choose(*args: Any, **kwargs: Any) -> str:
        given = signature.bind(*args, **kwargs)
        given.apply_defaults()
        self, name, is_init_check, *rest = given.args
        _rename(self.config, is_another_flash, FLASH)
        wanted = FLASH if is_another_flash(name) else name
        name = _chosen(self, wanted)
        # A check after __init__ only asks for a CUDA device, and transformers 4 raises for want of one.
        checked = check(self, name, is_init_check or name == FLASH, *rest, **given.kwargs)
        if wanted == FUSED and name is None:
            title = type(self).__name__
            why = f'{title} has attention code of its own, and runs "{checked}".'
            routes.fallback("unfused", f"{title} attention", why)
        is_inner = is_init_check and _renamed_configs.get((id(self.config), wanted)) is self.config
        _mark(self, checked, (wanted == FUSED or is_inner) and checked != FUSED)
        return checked

    return choose


def _mark(model: Any, name: str, asked_for_fused: bool) -> None:
    vars(model).pop(ASKED_FOR_FUSED, None)
    _renamed_configs.pop((id(model.config), name), None)
    if asked_for_fused:
        vars(model)[ASKED_FOR_FUSED] = True
        _renamed_configs[id(model.config), name] = model.config


def _chosen(model: Any, name: str | None) -> str | None:
    """The name under which the model runs. None stands for its default, if it cannot reach the engine."""
    title, lost = type(model).__name__, _lost_by_its_flash_class(model)
    if name in (FUSED, FLASH) and _rounds_to_bfloat16(model):
        why = f"{title} computes its fused attention in bfloat16, although the model is float32, as it does on CUDA."
        routes.fallback("precision", f"{model.config.model_type} attention", why)
    if name == FUSED and _packs_only_under_flash(model):
        return FLASH
    if name == FUSED and not _uses_the_registry(model):
        return FLASH if _takes_flash(model) and not lost else None
    if name == FLASH and lost:
        why = f'under "{FLASH}", {model.config.model_type} loses {lost}, as it does on CUDA. "{FUSED}" keeps it.'
        routes.fallback("wrong", f"{model.config.model_type} attention", why)
    is_refused = name == FLASH and not _takes_flash(model) and getattr(model, "_supports_attention_backend", False)
    if is_refused or (name == FLASH and (_withholds_its_window(model) or _misinforms_flash(model))):
        routes.fallback(
            "changed",
            f"{title} attention",
            f'{title} needs more than "{FLASH}" can express, so it runs "{FUSED}", on the same fused operator.',
        )
        _rename(model.config, lambda name: name == FLASH, FUSED)
        return FUSED
    return name


def _lost_by_its_flash_class(model: Any) -> str | None:
    """Names what a model's own flash-attn class gets wrong. All those in transformers misplace a window."""
    config = model.config
    if config.model_type == "gpt_neo":
        return "the window of its local layers"
    window = getattr(config, "use_sliding_window", True) and getattr(config, "sliding_window", None)
    hides_keys = isinstance(window, int) and 0 < window < (getattr(config, "max_position_embeddings", None) or math.inf)
    is_known = type(model).__module__.startswith("transformers.")
    return "the window of its eager attention" if hides_keys and is_known and not _uses_the_registry(model) else None


def _rounds_to_bfloat16(model: Any) -> bool:
    # Compat: transformers < 5. While it builds a model, torch's default dtype is the model's.
    is_float32 = torch.get_default_dtype() == torch.float32
    return is_float32 and model.config.model_type == "modernbert" and not _uses_the_registry(model)


def _misinforms_flash(model: Any) -> bool:
    is_listed = model.config.model_type in _MISINFORMS_FLASH
    is_listed |= model.config.model_type in _MISINFORMED_FLASH_IN_VERSION_4 and predates("transformers", (5, 0))
    return is_listed and _uses_the_registry(model)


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
    has_a_class_for_each_name = any(name.endswith("_ATTENTION_CLASSES") for name in namespace)
    return not classes or ("ALL_ATTENTION_FUNCTIONS" in namespace and not has_a_class_for_each_name)


def _withholds_its_window(model: Any) -> bool:
    """Whether only the model's mask function knows of its window, which flash-attn's 2-D mask cannot hold."""
    namespace, classes = _attention_classes(model)
    if not getattr(model.config, "sliding_window", None) or "create_sliding_window_causal_mask" not in namespace:
        return False
    constants = [value for each in classes for value in inspect.unwrap(each.forward).__code__.co_consts]
    names = {name for value in constants for name in (value if isinstance(value, tuple) else (value,))}
    return "sliding_window" not in names and _uses_the_registry(model)


def _packs_only_under_flash(model: Any) -> bool:
    """Towers like Qwen2.5-VL's attend to each image or window in a call of its own, under any other name."""
    if not _takes_flash(model) or "input_ids" in inspect.signature(model.forward).parameters:
        return False
    return any("cu_seqlens" in inspect.signature(c.forward).parameters for c in _attention_classes(model)[1])


def _rename(config: Any, is_replaced: Callable[[Any], bool], name: str) -> None:
    for part in filter(None, (getattr(config, key, None) for key in config.sub_configs)):
        if is_replaced(part._attn_implementation):
            part._attn_implementation_internal = name
        _rename(part, is_replaced, name)
