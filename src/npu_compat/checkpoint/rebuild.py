"""Has transformers build the model and match the checkpoint's tensors to it.

Both are on the meta device, so this takes no memory for a model of any size. The values are checked apart.
"""

from __future__ import annotations

import importlib.util
import os
import re
import sys
import traceback
from collections.abc import Mapping
from typing import Any, NamedTuple

from npu_compat.checkpoint import floats, fp8, w8a8
from npu_compat.checkpoint.errors import Problem, Refused
from npu_compat.checkpoint.folder import CONFIG, Checkpoint
from npu_compat.checkpoint.shard import Tensor


class Rebuilt(NamedTuple):
    summary: dict[str, Any]
    problems: list[Problem]
    notes: list[str]


def rebuild(checkpoint: Checkpoint, trust_remote_code: bool) -> Rebuilt:
    if checkpoint.config_file != CONFIG:
        raise Refused("--load rebuilds whole models, and this folder holds an adapter")
    if missing := [name for name in ("torch", "transformers", "accelerate") if not importlib.util.find_spec(name)]:
        raise Refused(f"--load needs {' and '.join(missing)}: `pip install {' '.join(missing)}`")
    _keep_off_the_cards()
    try:
        name, found = _load(checkpoint, trust_remote_code)
    except Refused:
        raise
    except Exception as error:
        raise Refused(f"transformers could not rebuild the model ({type(error).__name__}: {error})") from error

    unexpected = sorted(found["unexpected_keys"])
    drafts = [key for key in unexpected if _is_draft_layer(key, checkpoint.config)]
    summary = {
        "class": name,
        "missing": sorted({*found["missing_keys"], *found.get("conversion_errors", ())}),
        "unexpected": sorted(set(unexpected).difference(drafts)),
        "mismatched": sorted(entry if isinstance(entry, str) else entry[0] for entry in found["mismatched_keys"]),
    }
    messages = {
        "missing": f"missing, whole or in part: {name} needs it",
        "unexpected": f"unexpected: {name} has no place for it",
        "mismatched": f"its shape is not the one that {CONFIG} gives {name}",
    }
    problems = [
        Problem(checkpoint.tensors[key].file if key in checkpoint.tensors else None, key, message)
        for kind, message in messages.items()
        for key in summary[kind]
    ]
    notes = [f"{len(drafts)} tensors are for multi-token prediction, which {name} does not use"] if drafts else []
    if _has_int8_experts(checkpoint):
        notes.append(w8a8.EXPERTS_NOTE)
    return Rebuilt(summary, problems, notes)


def _keep_off_the_cards() -> None:
    """torch and transformers each import torch_npu if they find it, and that fails where CANN is not loaded."""
    if "torch" not in sys.modules:
        os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
        os.environ.setdefault("USE_TF", "0")
        sys.modules["torch_npu"] = None  # type: ignore[assignment]


def _load(checkpoint: Checkpoint, trust_remote_code: bool) -> tuple[str, dict[str, Any]]:
    import torch
    import transformers

    model_class, config = _class_and_config(checkpoint, trust_remote_code)
    dense = _dense_tensors(checkpoint)
    if dense is not None:
        fp8.forget_quantisation(config)
    state = {
        name: torch.empty(tensor.shape, dtype=getattr(torch, floats.NAMES[tensor.dtype]), device="meta")
        for name, tensor in (dense or checkpoint.tensors).items()
    }
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        _, found = model_class.from_pretrained(
            None,
            config=config,
            state_dict=state,
            device_map={"": "meta"},
            attn_implementation="eager",  # The one that config.json asks for may need a card, or be remote code.
            use_kernels=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    except RuntimeError as error:
        # 5.x raises when it cannot stack a layer's experts, and says which only in its log.
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        info = frames[-1].f_locals.get("loading_info")
        if not getattr(info, "conversion_errors", None):
            raise
        found = vars(info)
    return model_class.__name__, found


def _dense_tensors(checkpoint: Checkpoint) -> dict[str, Tensor] | None:
    """The tensors as npu_compat dequantises them on loading. None for a scheme that is left to transformers."""
    tensors = checkpoint.tensors
    if _has_int8_experts(checkpoint):
        scales = {f"{name}_scale" for name, tensor in tensors.items() if tensor.dtype == "I8"}
        tensors = {name: tensor for name, tensor in tensors.items() if name not in scales}
    else:
        try:
            weights = fp8.pair_with_scales(tensors, fp8.read_scheme(checkpoint.config))
        except Refused:
            return None
        tensors = {name: weight.tensor for name, weight in weights.items()}
    narrow = (*floats.FP8, "I8")
    return {name: each._replace(dtype="BF16") if each.dtype in narrow else each for name, each in tensors.items()}


def _has_int8_experts(checkpoint: Checkpoint) -> bool:
    return w8a8.is_format_of(checkpoint.config) and w8a8.has_experts(
        name for name, tensor in checkpoint.tensors.items() if tensor.dtype == "I8"
    )


def _class_and_config(checkpoint: Checkpoint, trust_remote_code: bool) -> tuple[Any, Any]:
    import transformers
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    settings, path = checkpoint.config, str(checkpoint.path)
    name = next(iter(settings.get("architectures") or []), None)
    remote = [code for auto, code in (settings.get("auto_map") or {}).items() if auto.startswith("AutoModel")]
    is_built_in = settings.get("model_type") in transformers.CONFIG_MAPPING and (
        hasattr(transformers, name) if name else not remote
    )
    if remote and not is_built_in and not trust_remote_code:
        raise Refused("this model is defined by code of its own, which runs only with --trust-remote-code")
    config = transformers.AutoConfig.from_pretrained(path, trust_remote_code=trust_remote_code and bool(remote))
    if remote and trust_remote_code:
        reference = next((code for code in remote if code.endswith(f".{name}")), remote[0])
        return get_class_from_dynamic_module(reference, path), config
    if name:
        if not is_built_in:
            raise Refused(f"transformers {transformers.__version__} has no {name}")
        return getattr(transformers, name), config
    has_body = any("." in key and key.split(".")[0] in ("model", "transformer") for key in checkpoint.tensors)
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return (causal if has_body and type(config) in causal else transformers.MODEL_MAPPING)[type(config)], config


def _is_draft_layer(name: str, config: Mapping[str, Any]) -> bool:
    """DeepSeek and GLM number their multi-token prediction layers after the last; Qwen names them mtp."""
    config = config.get("text_config") or config
    layer = re.search(r"\blayers\.(\d+)\.", name)
    first = config.get("num_hidden_layers") or 0
    drafts = range(first, first + (config.get("num_nextn_predict_layers") or 0))
    return bool(re.match(r"(model\.)?mtp[._]", name) or (layer and int(layer[1]) in drafts))
