"""Imports npu_compat at the moment when a process first looks for a package that the layer patches or supplies.

Every Python that a job starts runs this, and most never use torch. So it imports nothing that is not loaded already.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
# The table is run by its path, because importing it would switch the layer on.
_table: "dict[str, Any]" = {}
_path = os.path.join(_PACKAGE, "standins", "table.py")
exec(sys.modules["_frozen_importlib_external"].SourceFileLoader("table", _path).get_code("table"), _table)
SUPPLIED = frozenset(_table["STAND_INS"])
# The other patched packages import torch, and are patched when their own import ends.
TRIGGERS = SUPPLIED | {"torch", "torch_npu", "transformers", "datasets", "ray"}


class _Trigger:
    def find_spec(
        self, name: str, path: "Sequence[str] | None", target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name not in TRIGGERS or not self._fire():
            return None
        import importlib.util

        # The import under way still holds the old list of finders, which lacks the layer's, so ask again.
        return importlib.util.find_spec(name)

    def find_distributions(self, context: "Any" = None) -> "list[Any]":
        name = getattr(context, "name", None) or ""
        if name.lower().replace("-", "_") not in SUPPLIED or not self._fire():
            return []
        from importlib.metadata import Distribution

        return list(Distribution.discover(context=context))[:1]

    def _fire(self) -> bool:
        if self not in sys.meta_path:
            return False
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        try:
            _import_layer()
        except Exception:
            sys.meta_path = [self, *sys.meta_path]  # A second try must fail too, not run without the layer.
            raise
        return True


def _import_layer() -> None:
    import importlib.util

    if "npu_compat" in sys.modules:
        return
    if importlib.util.find_spec("npu_compat") is not None:
        importlib.import_module("npu_compat")
    elif importlib.util.find_spec("torch_npu") is not None:
        # This Python is of another environment. It borrows npu_compat alone, not the packages installed beside it.
        spec = importlib.util.spec_from_file_location("npu_compat", os.path.join(_PACKAGE, "__init__.py"))
        assert spec is not None and spec.loader is not None
        module = sys.modules["npu_compat"] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except Exception:
            for name in [name for name in sys.modules if name.partition(".")[0] == "npu_compat"]:
                del sys.modules[name]
            raise
    elif os.environ.get("_NPU_COMPAT_SET_USE_TF") == os.environ.get("USE_TF") == "0":
        del os.environ["USE_TF"]  # The layer set it, but without torch_npu TensorFlow does no harm.


sys.meta_path.insert(0, _Trigger())
