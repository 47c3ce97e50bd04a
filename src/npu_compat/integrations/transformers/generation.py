"""transformers compiles the decoding step only for a list of devices, and the NPU is not on it."""
# https://github.com/huggingface/transformers/blob/v5.27.1/src/transformers/generation/utils.py#L2475

import copy
from collections.abc import Callable
from typing import Any

from npu_compat.core.edits import Edits
from npu_compat.core.library_releases import predates
from npu_compat.core.table import Skip


def obey_compile_config(edits: Edits) -> None:
    from transformers.generation.utils import GenerationMixin

    # Compat: transformers < 4.52. Its compile config has a default, so a user's request cannot be told from none.
    if predates("transformers", (4, 52)):
        raise Skip("this transformers is older than 4.52")
    edits.wrap_with(GenerationMixin, "_valid_auto_compile_criteria", _on_the_npu_too)


def _on_the_npu_too(
    original: Callable[..., bool], model: Any, model_kwargs: dict[str, Any], generation_config: Any
) -> bool:
    if generation_config.compile_config is not None and model.device.type == "npu":
        # `generate` has copied the generation config, but may share the user's compile config.
        generation_config.compile_config = copy.copy(generation_config.compile_config)
        generation_config.compile_config._compile_all_devices = True
    return original(model, model_kwargs, generation_config)
