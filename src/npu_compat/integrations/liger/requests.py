"""Liger's ``apply_liger_kernel_to_*`` functions, with the names, parameters and defaults of the installed release."""

from __future__ import annotations

import ast
import importlib
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from npu_compat.core import routes
from npu_compat.core.edits import Edits

_PREFIX, _TABLE = "apply_liger_kernel_to_", "MODEL_TYPE_TO_APPLY_LIGER_FN"


def functions(edits: Edits, monkey_patch_file: str) -> dict[str, Any]:
    """The file is read and not run, since running it needs Triton."""
    statements = ast.parse(Path(monkey_patch_file).read_bytes()).body
    [table] = (
        each.value for each in statements if isinstance(each, ast.Assign) and ast.unparse(each.targets[0]) == _TABLE
    )
    assert isinstance(table, ast.Dict)
    names = {
        ast.literal_eval(key): ast.unparse(value) for key, value in zip(table.keys, table.values, strict=True) if key
    }
    served: dict[str, Any] = {
        each.name: _request(edits, each, [model_type for model_type in names if names[model_type] == each.name])
        for each in statements
        if isinstance(each, ast.FunctionDef) and each.name.startswith(_PREFIX)
    }
    by_type = {model_type: served[name] for model_type, name in names.items()}

    def to_type(model_type: str | None, **options: Any) -> None:
        """Like Liger, it passes over a type that Liger does not know, and options that the type does not have."""
        if model_type in by_type:
            apply = by_type[model_type]
            apply(**{name: options[name] for name in options.keys() & inspect.signature(apply).parameters})

    def to_instance(model: Any, **options: Any) -> None:
        to_type(getattr(getattr(model, "config", None), "model_type", None), model=model, **options)

    return {**served, _TABLE: by_type, "_apply_liger_kernel": to_type, "_apply_liger_kernel_to_instance": to_instance}


def _request(edits: Edits, definition: ast.FunctionDef, model_types: list[str]) -> Callable[..., None]:
    names, defaults = [each.arg for each in definition.args.args], definition.args.defaults
    values = [inspect.Parameter.empty] * (len(names) - len(defaults)) + list(map(ast.literal_eval, defaults))
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature([inspect.Parameter(n, kind, default=v) for n, v in zip(names, values, strict=True)])

    def request(*args: Any, **kwargs: Any) -> None:
        from npu_compat.integrations.liger import skipped_logits

        options = signature.bind(*args, **kwargs)
        options.apply_defaults()
        why = (
            "Liger's Triton kernels cannot run here, so npu_compat's fused norms, rotary embedding, gated MLPs and "
            "chunked loss serve the request. To run Liger's own kernels, install triton-ascend."
        )
        routes.fallback("changed", "Liger", why)
        if not options.arguments.get("fused_linear_cross_entropy"):
            return
        model = options.arguments.get("model")
        if model is not None:
            skipped_logits.in_model(edits, model)
            return
        for cls in _language_models(model_types):
            skipped_logits.in_class(edits, cls)

    request.__name__ = request.__qualname__ = definition.name
    request.__module__ = "liger_kernel.transformers.monkey_patch"
    request.__signature__ = signature  # type: ignore[attr-defined]
    return request


def _language_models(model_types: list[str]) -> set[type]:
    from transformers.models.auto import modeling_auto

    transformers = importlib.import_module("transformers")
    tables = (modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
    return {getattr(transformers, table[each]) for table in tables for each in model_types if each in table}
