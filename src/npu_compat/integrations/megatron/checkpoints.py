"""Lets a distributed checkpoint that was saved without transformer_engine load now that it can be imported.

Even with local layers, Megatron then takes transformer_engine's final norm, and expects that norm's `_extra_state`
in the checkpoint. The stand-in has no use for that state, so this patch leaves it out of the request.
https://github.com/NVIDIA/Megatron-LM/blob/core_v0.16.1/megatron/core/transformer/transformer_block.py#L61
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from typing import Any

from npu_compat.core.edits import Edits
from npu_compat.core.table import Skip
from npu_compat.standins.finder import is_served


def apply(edits: Edits) -> None:
    if not is_served("transformer_engine"):
        raise Skip("transformer_engine is not npu_compat's stand-in")
    edits.wrap(sys.modules["megatron.core.dist_checkpointing.serialization"], "load", _without_norm_states)


def _without_norm_states(original: Callable[..., Any]) -> Callable[..., Any]:
    from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace
    from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject, ShardedObject

    def kept_local(entry: Any) -> Any:
        is_of_norm = isinstance(entry, ShardedObject) and entry.key.endswith("norm._extra_state")
        is_empty = is_of_norm and getattr(entry.data, "shape", None) == (0,)
        return LocalNonpersistentObject(entry.data) if is_empty else entry

    def load(*args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(original).bind(*args, **kwargs)
        call.apply_defaults()
        strict = call.arguments["strict"]
        # The other modes compare the keys on purpose, and report what differs.
        if getattr(strict, "value", strict) == "assume_ok_unexpected":
            wanted = call.arguments["sharded_state_dict"]
            call.arguments["sharded_state_dict"] = dict_list_map_outplace(kept_local, wanted)
        return original(*call.args, **call.kwargs)

    return load
