"""Lets transformers 4.40 to 4.53 take the route to flash-attn that they take on CUDA.

These releases choose their attention in a class method and build their own masks, so there is no "npu_fused".
"""

# Compat: transformers < 4.54. The whole file.

from __future__ import annotations

import importlib
import inspect
import sys
from collections.abc import Callable
from typing import Any

from npu_compat.core import routes, signatures
from npu_compat.core.edits import Edits
from npu_compat.core.library_releases import predates
from npu_compat.integrations.transformers import sdpa
from npu_compat.integrations.transformers.attention import FLASH, FUSED, is_another_flash

_HELPERS = "transformers.modeling_flash_attention_utils"
# What a module of transformers imports if it finds flash-attn, by the name that it gives it.
_IMPORTS = {
    "flash_attn_func": ("flash_attn", "flash_attn_func"),
    "flash_attn_2_func": ("flash_attn", "flash_attn_func"),
    "flash_attn_varlen_func": ("flash_attn", "flash_attn_varlen_func"),
    "flash_attn_2_varlen_func": ("flash_attn", "flash_attn_varlen_func"),
    "apply_rotary_emb": ("flash_attn.layers.rotary", "apply_rotary_emb"),
    "index_first_axis": ("flash_attn.bert_padding", "index_first_axis"),
    "pad_input": ("flash_attn.bert_padding", "pad_input"),
    "unpad_input": ("flash_attn.bert_padding", "unpad_input"),
}
_ASCEND_CODE = ("transformers.integrations.npu_flash_attention", "torch_npu", "torch._ops")
# These describe a prefix or an image span only in a dense mask, which they do not build under flash-attn.
_HAVE_BIDIRECTIONAL_SPANS = ("paligemma", "gemma3")


def is_in_use() -> bool:
    return predates("transformers", (4, 54))


def install(edits: Edits, modeling: Any) -> None:
    model_class = modeling.PreTrainedModel
    name = "_autoset_attn_implementation"
    original = vars(model_class)[name].__func__
    edits.set(model_class, name, classmethod(signatures.wraps(original)(_choosing(original))))
    bind_flash_attn(edits)
    functions = getattr(modeling, "ALL_ATTENTION_FUNCTIONS", None)  # It came in 4.48, as a plain dict at first.
    if functions is not None:
        sdpa.keep_keys_grouped(edits, getattr(functions, "_global_mapping", functions))


def _choosing(original: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(original)

    def choose(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs)
        config, release = given.arguments["config"], sys.modules["transformers"].__version__
        if config._attn_implementation == FUSED:
            raise ValueError(f'"{FUSED}" needs transformers 4.54 or later. With {release}, use "{FLASH}".')
        if is_another_flash(config._attn_implementation):
            config._attn_implementation = FLASH
        name = config.model_type
        if config._attn_implementation == FLASH and name in _HAVE_BIDIRECTIONAL_SPANS:
            why = f'under "{FLASH}", {name} attends causally to its images, as on CUDA. "sdpa" does not.'
            routes.fallback("wrong", f"{name} attention", why)
        # https://github.com/huggingface/transformers/blob/v4.42.4/src/transformers/models/gemma2/modeling_gemma2.py#L467
        loses_its_window = name == "gemma2" and (predates("transformers", (4, 44)) or release == "4.44.0")
        if config._attn_implementation == FLASH and loses_its_window:
            why = f'under "{FLASH}", gemma2 loses its window and misreads its cache, as on CUDA.'
            routes.fallback("wrong", "gemma2 attention", f'{why} Use "eager", or transformers 4.53 or later.')
        if given.arguments.get("device_map") is None:  # The check then only asks for a CUDA device, and raises.
            given.arguments["check_device_map"] = False
        return original(*given.args, **given.kwargs)

    return choose


def bind_flash_attn(edits: Edits) -> None:
    """Gives each loaded module that looked for flash-attn the stand-in's functions, if it does not hold them.

    A module that was imported before the layer found none. From 4.51, one may hold transformers' own Ascend functions
    instead, which drop windows and take other arguments.
    """
    for name, module in list(sys.modules.items()):
        if name != _HELPERS and not name.startswith("transformers.models."):
            continue
        namespace = vars(module)
        if namespace.keys().isdisjoint(("is_flash_attn_2_available", "is_flash_attn_available")):
            continue
        for alias, (source, function) in _IMPORTS.items():
            held = namespace.get(alias)
            if held is None or getattr(held, "__module__", "").startswith(_ASCEND_CODE):
                stand_in = importlib.import_module(f"npu_compat.standins.{source}")
                edits.set_item(namespace, alias, getattr(stand_in, function))
        edits.set_item(namespace, "_flash_supports_window_size", True)
        if "_flash_attention_forward" not in namespace and not predates("transformers", (4, 43)):
            helper = importlib.import_module(_HELPERS)._flash_attention_forward
            edits.set_item(namespace, "_flash_attention_forward", helper)
