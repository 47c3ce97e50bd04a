"""Makes from_pretrained load an FP8 checkpoint as a plain bf16 model.

transformers 4.57 refuses such a checkpoint without CUDA. 5.x dequantises it on the model's device, where the cast
from float8 fails, and only if the blocks divide every matrix. So this patch turns transformers' quantiser off, and
gives the loader a state dict whose weights are dequantised on the host, one at a time, as they are read.
https://github.com/huggingface/transformers/blob/v4.57.6/src/transformers/quantizers/quantizer_finegrained_fp8.py#L47
"""

import inspect
import sys
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from npu_compat.core import signatures
from npu_compat.core.edits import Edits
from npu_compat.core.library_releases import require


@dataclass
class _Loading:
    """One call of from_pretrained."""

    name: object
    scheme: Any = None  # Set while a model that was built unquantised still waits for its weights.


_loading: ContextVar[_Loading | None] = ContextVar("npu_compat FP8 loading", default=None)


def dequantise_on_load(edits: Edits) -> None:
    modeling = sys.modules["transformers.modeling_utils"]
    # Compat: transformers < 4.56. It lacks this function, and refuses an FP8 checkpoint with an error of its own.
    get_quantizer = require(modeling.__name__, "get_hf_quantizer", since=(4, 56))
    edits.set_item(vars(modeling), "get_hf_quantizer", _without_fp8_quantiser(get_quantizer))
    for name, wrapper_of in (("from_pretrained", _tracked), ("_load_pretrained_model", _with_dequantised_weights)):
        method = vars(modeling.PreTrainedModel)[name]  # Compat: transformers < 5. There the second is a classmethod.
        wrapper = signatures.wraps(method.__func__)(wrapper_of(method.__func__))
        edits.set(modeling.PreTrainedModel, name, type(method)(wrapper))


def _tracked(original: Callable[..., Any]) -> Callable[..., Any]:
    def from_pretrained(cls: type, *args: Any, **kwargs: Any) -> Any:
        loading = _Loading(args[0] if args else kwargs.get("pretrained_model_name_or_path"))
        token = _loading.set(loading)
        try:
            model = original(cls, *args, **kwargs)
        finally:
            _loading.reset(token)
        if loading.scheme is not None:
            raise RuntimeError(
                f"npu_compat: {cls.__name__} read {loading.name} in a way of its own, so the FP8 scales were not "
                "applied. Convert it first: `npu-compat checkpoint convert SRC DST --to bf16`."
            )
        return model

    return from_pretrained


def _without_fp8_quantiser(original: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(original)

    @signatures.wraps(original)
    def get_hf_quantizer(*args: Any, **kwargs: Any) -> Any:
        call, loading = signature.bind(*args, **kwargs), _loading.get()
        config = call.arguments["config"]
        if loading is not None and (settings := _quantization_settings(config)):
            from npu_compat.integrations.transformers import fp8_weights

            loading.scheme = fp8_weights.describe_as_bf16(settings, call.arguments)
        return original(*call.args, **call.kwargs)

    return get_hf_quantizer


def _quantization_settings(config: Any) -> Any:
    parts = [config, *(part for part in vars(config).values() if hasattr(part, "model_type"))]
    return next(filter(None, (getattr(part, "quantization_config", None) for part in parts)), None)


def _with_dequantised_weights(original: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(original)

    def _load_pretrained_model(*args: Any, **kwargs: Any) -> Any:
        loading = _loading.get()
        if loading is None or loading.scheme is None:
            return original(*args, **kwargs)
        from npu_compat.integrations.transformers import fp8_weights

        call = signature.bind(*args, **kwargs)
        fp8_weights.supply_state_dict(call.arguments, loading.scheme, str(loading.name))
        loading.scheme = None
        return original(*call.args, **call.kwargs)

    return _load_pretrained_model
