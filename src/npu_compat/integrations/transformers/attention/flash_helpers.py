"""Serves code that calls transformers' flash-attention helpers itself."""

from __future__ import annotations

import importlib.util
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from npu_compat.core.edits import Edits
from npu_compat.core.library_releases import predates
from npu_compat.integrations.transformers.attention import old_releases

LAYER_KEYWORD = "npu_compat_layer"

_BUILT_IN = "transformers.integrations.npu_flash_attention"
_FUNCTIONS = ("flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache")
# Where transformers keeps the functions that it has chosen.
_CHOSEN = ("_loaded_implementation", "_flash_fn", "_flash_varlen_fn", "_process_flash_kwargs_fn")
# Trainers replace these, to give masks or positions a meaning of their own.
_HOOKS = ("_get_unpad_data", "_upad_input", "_prepare_from_posids", "prepare_fa_kwargs_from_position_ids")
# Compat: transformers < 4.56. These are the earlier names of the last two.
_HOOKS_OF_OLD_RELEASES = ("prepare_fa2_from_position_ids", "_prepare_flash_attention_from_position_ids")


def route(edits: Edits) -> None:
    helpers = sys.modules["transformers.modeling_flash_attention_utils"]
    if old_releases.is_in_use():
        old_releases.bind_flash_attn(edits)
    elif not predates("transformers", (4, 55)):  # Compat: transformers < 4.55. Release 4.54 prefers flash_attn.
        _replace_built_in_functions(edits, helpers)
    # Modules imported from now on keep our function for good, so it must know when the layer is off.
    is_on = [True]
    edits.on_undo(is_on.clear)
    edits.wrap(helpers, "_flash_attention_forward", lambda original: _on_the_engine(original, helpers, is_on))


def _replace_built_in_functions(edits: Edits, helpers: ModuleType) -> None:
    """transformers' own NPU functions drop windows, and version 5 picks them even if flash_attn is there."""
    # https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/modeling_flash_attention_utils.py#L189
    if importlib.util.find_spec(_BUILT_IN):
        built_in, stand_in = map(importlib.import_module, (_BUILT_IN, "npu_compat.standins.flash_attn"))
        for name in _FUNCTIONS:
            if hasattr(built_in, f"npu_{name}"):
                edits.set(built_in, f"npu_{name}", getattr(stand_in, name))

    def choose_again() -> None:
        vars(helpers).update({name: None for name in _CHOSEN if hasattr(helpers, name)})

    loaded = getattr(helpers, "_loaded_implementation", None)
    choose_again()
    edits.on_undo(choose_again)
    if loaded:  # Version 5 needs one for callers that name none.
        helpers.lazy_import_flash_attention(loaded)


def _on_the_engine(original: Callable[..., Any], helpers: ModuleType, is_on: list[bool]) -> Callable[..., Any]:
    from npu_compat.integrations.transformers.attention import model_call
    from npu_compat.integrations.transformers.attention.forward import attend
    from npu_compat.integrations.transformers.attention.packing import Packing

    signature = inspect.signature(original)

    def is_hooked() -> bool:
        own = vars(helpers)
        return any(getattr(own.get(name), "__globals__", own) is not own for name in _HOOKS + _HOOKS_OF_OLD_RELEASES)

    def forward(*args: Any, **kwargs: Any) -> Any:
        layer = kwargs.pop(LAYER_KEYWORD, None)
        # The original gives the same result on the flash_attn stand-in, but reads from the card in every layer.
        if not is_on or kwargs.get("block_table") is not None or is_hooked():
            call = model_call.current()
            if call is not None and any(kwargs.get(name) is not None for name in Packing._fields):
                call.note_packed_attention()
            return original(*args, **kwargs)
        given = signature.bind(*args, **kwargs).arguments
        given.update(given.pop("kwargs", {}))
        q, k, v = (given[name].transpose(1, 2) for name in ("query_states", "key_states", "value_states"))
        if given.get("target_dtype") is not None:
            q, k, v = helpers.fa_peft_integration_check(q, k, v, given["target_dtype"])
        return attend(layer, q, k, v, given["attention_mask"], given)

    return forward
