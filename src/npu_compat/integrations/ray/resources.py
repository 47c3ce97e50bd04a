"""Makes Ray's "GPU" resource mean the cluster's "NPU" resource.

Requests for GPUs become requests for NPUs, and reports list the NPUs under both names. The scheduler keeps one pool,
so a card is never given both to a "GPU" task and to an "NPU" task.
"""

import importlib.util
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

from npu_compat.core import callers
from npu_compat.core.edits import Edits, rebind_early_imports
from npu_compat.core.library_releases import predates
from npu_compat.core.table import Lost
from npu_compat.processes import cards
from npu_compat.processes.visible_devices import ASCEND, CUDA, in_ascending_order

_SUBMITTERS = ("ray.actor", "ray.remote_function")


def as_npu(request: Mapping[str, Any]) -> dict[str, Any]:
    """Return a resource request with its GPUs renamed to NPUs."""
    translated = dict(request)
    if gpus := translated.pop("GPU", None):
        # A request that was copied from a bundle or a total names the same cards under both keys, so do not add them.
        translated["NPU"] = max(gpus, translated.get("NPU", 0))
    return translated


def with_gpu(resources: Mapping[str, Any]) -> dict[str, Any]:
    """Return a resource report that also lists its NPUs as GPUs."""
    return {**resources, "GPU": resources["NPU"]} if resources.get("NPU") else dict(resources)


class _Cluster:
    """Knows whether the cluster calls its cards "GPU", as after ``ray start --num-gpus`` without the layer."""

    def __init__(self) -> None:
        from ray._private import state, worker

        self._state, self._worker = state.state, worker.global_worker
        self._node_table = state.GlobalState.node_table
        self._known: tuple[object, bool] = (None, True)

    def has_npu_resource(self) -> bool:
        node = self._worker.node
        if node is None or self._known[0] is node:
            return self._known[1]
        names = {name for row in self._node_table(self._state) if row["Alive"] for name in row["Resources"]}
        answer = "NPU" in names or "GPU" not in names
        if not names.isdisjoint(("NPU", "GPU")):  # Cache the answer only once a machine with cards has joined.
            self._known = (node, answer)
        return answer


def _assigned_ids(resource: str) -> list[Any]:
    from ray._private.worker import global_worker

    if not global_worker.connected:
        return []
    ids = global_worker.get_accelerator_ids_for_accelerator_resource(resource, f"^{resource}_group_[0-9A-Za-z]+$")
    return sorted(ids, key=lambda card: (len(str(card)), str(card)))


def _replace_static(edits: Edits, manager: type, name: str, function: Callable[..., Any]) -> None:
    if not hasattr(manager, name):
        raise Lost(f"Ray's {manager.__name__} no longer has {name}")
    edits.set(manager, name, staticmethod(function))


def _count_cards(edits: Edits) -> None:
    from ray._private.accelerators.npu import NPUAcceleratorManager
    from ray._private.node import Node

    def chip_name() -> str | None:
        return next((card.name for card in cards.list_cards() if " " not in card.name), None)

    def starting(original: Any, node: Any, ray_params: Any, *args: Any, **kwargs: Any) -> None:
        if ray_params.num_gpus is not None:
            ray_params.resources = {"NPU": ray_params.num_gpus, **(ray_params.resources or {})}
            ray_params.num_gpus = None
        original(node, ray_params, *args, **kwargs)

    _replace_static(edits, NPUAcceleratorManager, "get_current_node_num_accelerators", cards.count)
    # Ray asks CANN's Python module for the chip's name, and logs a traceback if that module is missing.
    # https://github.com/ray-project/ray/blob/ray-2.61.0/python/ray/_private/accelerators/npu.py#L82
    if importlib.util.find_spec("acl") is None:
        _replace_static(edits, NPUAcceleratorManager, "get_current_node_accelerator_type", chip_name)
    edits.wrap_with(Node, "__init__", starting)


def _translate_requests(edits: Edits) -> None:
    cluster = _Cluster()

    def requesting(original: Any, *args: Any, **kwargs: Any) -> Any:
        resources = original(*args, **kwargs)
        # Ray Data and Serve call this function to track their usage in "GPU", so only submissions are translated.
        submits_gpus = resources.get("GPU") and callers.calling_module() in _SUBMITTERS
        return as_npu(resources) if submits_gpus and cluster.has_npu_resource() else resources

    def grouping(original: Any, bundles: Any, *args: Any, **kwargs: Any) -> Any:
        well_formed = isinstance(bundles, list) and all(isinstance(bundle, dict) for bundle in bundles)
        if well_formed and any(bundle.get("GPU") for bundle in bundles) and cluster.has_npu_resource():
            bundles = [as_npu(bundle) if bundle.get("GPU") else bundle for bundle in bundles]
        return original(bundles, *args, **kwargs)

    homes = [sys.modules.get(name) for name in ("ray._common.utils", "ray._private.utils")]
    home = next((module for module in homes if hasattr(module, "resources_from_ray_options")), homes[-1])
    edits.wrap_with(home, "resources_from_ray_options", requesting)
    edits.wrap_with(sys.modules["ray.util.placement_group"], "placement_group", grouping)


def _with_result_changed(change: Callable[[Any], Any]) -> Callable[[Any], Callable[..., Any]]:
    return lambda original: lambda *args, **kwargs: change(original(*args, **kwargs))


def _values_with_gpu(table: Mapping[Any, Any]) -> dict[Any, Any]:
    return {key: with_gpu(resources) for key, resources in table.items()}


def _nodes_with_gpu(nodes: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{**node, "Resources": with_gpu(node.get("Resources", {}))} for node in nodes]


def _groups_with_gpu(table: dict[str, Any]) -> dict[str, Any]:
    if "bundles" in table:
        return {**table, "bundles": _values_with_gpu(table["bundles"])}
    return {key: _groups_with_gpu(group) for key, group in table.items()}


def _report_gpus(edits: Edits) -> None:
    from ray._private import state, worker
    from ray.runtime_context import RuntimeContext

    def identifying(original: Any) -> Callable[..., Any]:
        def get_accelerator_ids(context: Any) -> Any:
            ids = original(context)
            # Ray's device manager fails if it sees two kinds of accelerator, so Ray itself is shown only the NPUs.
            # Ray Train is the exception, because it sorts its ranks by their GPU ids.
            # https://github.com/ray-project/ray/blob/ray-2.61.0/python/ray/air/_internal/device_manager/__init__.py#L58
            wants_gpu = callers.sees_cuda() or callers.calling_module().startswith("ray.train.")
            return {**ids, "GPU": list(map(str, _assigned_ids("NPU")))} if wants_gpu and ids.get("NPU") else ids

        return get_accelerator_ids

    for name in ("total_resources_per_node", "available_resources_per_node"):
        # Compat: ray < 2.40. It may lack the method, and then totals the node table.
        if hasattr(state.GlobalState, name) or not predates("ray", (2, 40)):
            edits.wrap(state.GlobalState, name, _with_result_changed(_values_with_gpu))
    edits.wrap(state.GlobalState, "node_table", _with_result_changed(_nodes_with_gpu))
    edits.wrap(state.GlobalState, "placement_group_table", _with_result_changed(_groups_with_gpu))
    edits.wrap(RuntimeContext, "get_assigned_resources", _with_result_changed(with_gpu))
    edits.wrap(RuntimeContext, "get_accelerator_ids", identifying)
    for module in (worker, sys.modules["ray"]):  # ray.get_gpu_ids is Ray's own wrapper of the unpatched function.
        edits.wrap(module, "get_gpu_ids", _with_result_changed(lambda ids: ids or _assigned_ids("NPU")))
    group = sys.modules["ray.util.placement_group"].PlacementGroup
    bundle_specs = group.bundle_specs.fget
    edits.set(group, "bundle_specs", property(lambda self: [with_gpu(bundle) for bundle in bundle_specs(self)]))


def _show_assigned_cards(edits: Edits) -> None:
    from ray._private.accelerators.npu import NPUAcceleratorManager
    from ray._private.accelerators.nvidia_gpu import NvidiaGPUAcceleratorManager

    setter = "set_current_process_visible_accelerator_ids"
    show_npus, show_gpus = getattr(NPUAcceleratorManager, setter), getattr(NvidiaGPUAcceleratorManager, setter)

    # Ray can hide the NPUs from a worker that asked for GPUs, and the reverse. Ray 2.61 does so only under
    # RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO. Here both name the same cards.
    # https://github.com/ray-project/ray/blob/ray-2.61.0/python/ray/_private/utils.py#L310
    def set_npus(ids: list[str]) -> None:
        if ids or not _assigned_ids("GPU"):
            value = in_ascending_order(",".join(map(str, ids)))
            show_npus(value.split(",") if value else [])
            if value and os.environ.get(ASCEND) == value:
                os.environ[CUDA] = value  # CUDA actors read this variable to learn their card.

    def set_gpus(ids: list[str]) -> None:
        if ids or not _assigned_ids("NPU"):
            show_gpus(ids)

    edits.set(NPUAcceleratorManager, setter, staticmethod(set_npus))
    edits.set(NvidiaGPUAcceleratorManager, setter, staticmethod(set_gpus))


def translate(edits: Edits) -> None:
    _count_cards(edits)
    _translate_requests(edits)
    _report_gpus(edits)
    _show_assigned_cards(edits)
    rebind_early_imports([edits])  # Ray exports its functions under several names.
