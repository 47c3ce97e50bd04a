"""Keeps `generate` from giving flash attention boundaries that cut every row of a batch but the first short."""

# Compat: transformers < 4.56. The whole file.
# https://github.com/huggingface/transformers/blob/v4.54.1/src/transformers/generation/utils.py#L683

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from npu_compat.core.edits import Edits
from npu_compat.core.library_releases import predates
from npu_compat.core.table import Skip

_BOUNDARIES = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


def drop_boundaries(edits: Edits) -> None:
    if predates("transformers", (4, 54)) or not predates("transformers", (4, 56)):
        raise Skip("this transformers derives no boundaries in generate")
    mixin = sys.modules["transformers.generation.utils"].GenerationMixin
    edits.wrap_with(mixin, "prepare_inputs_for_generation", _prepare)


def _prepare(original: Callable[..., dict[str, Any]], *args: Any, **kwargs: Any) -> dict[str, Any]:
    """Each row is one sample, so attention needs no boundaries. Those that the user gave are kept."""
    inputs = original(*args, **kwargs)
    for name in _BOUNDARIES:
        inputs.pop(name, None)
        if name in kwargs:
            inputs[name] = kwargs[name]
    return inputs
