"""``nccl`` becomes ``hccl``, and CUDA devices reach process groups, meshes and FSDP."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch_npu
from torch.distributed import device_mesh, distributed_c10d

from npu_compat.core.callers import sees_cuda, tell_cuda
from npu_compat.core.edits import Edits
from npu_compat.core.library_releases import predates
from npu_compat.patches.devices.names import Alias
from npu_compat.patches.devices.translation import translate_parameters
from npu_compat.torch_internals import torch_private

_TO_ASCEND = {"nccl": "hccl", "cuda": "npu"}
_TO_CUDA = {ascend: cuda for cuda, ascend in _TO_ASCEND.items()}


def _respelled(backend: str, words: dict[str, str]) -> str:
    """A backend name, or a list such as "cpu:gloo,cuda:nccl", with each whole word replaced."""
    pairs = (pair.split(":") for pair in backend.split(","))
    return ",".join(dict.fromkeys(":".join(words.get(word.strip().lower(), word) for word in pair) for pair in pairs))


def _for_application(backend: str) -> str:
    cuda_name = _respelled(backend, _TO_CUDA)
    return backend if cuda_name == backend else Alias(cuda_name, backend)


def patch_backend(edits: Edits) -> None:
    real_new = dist.Backend.__new__

    # Every way of making a group passes its backend's name to Backend().
    def new(cls: Any, name: Any) -> Any:
        backend = real_new(cls, _respelled(name, _TO_ASCEND) if isinstance(name, str) else name)
        return _for_application(backend) if sees_cuda() else backend

    edits.set(dist.Backend, "__new__", staticmethod(new))
    for module in (distributed_c10d, dist):
        translate_parameters(edits, module, "init_process_group", "device_id")
        edits.wrap(module, "get_backend", _answering_nccl)
        edits.wrap(module, "get_backend_config", _answering_nccl)
        if not predates("torch", (2, 6)):  # Compat: torch < 2.6. It lacks this parameter and this function.
            translate_parameters(edits, module, "new_group", "device_id")
            edits.wrap(module, "get_default_backend_for_device", _answering_nccl)
        edits.wrap(module, "is_nccl_available", _is_nccl_available)
        edits.wrap(module, "is_backend_available", _is_backend_available)
    edits.wrap(dist.ProcessGroup, "_get_backend", _in_the_groups_spelling)
    hccl = torch_npu._C._distributed_c10d.ProcessGroupHCCL
    edits.set(dist, "ProcessGroupNCCL", hccl)
    edits.set(hccl.Options, "__init__", _taking_a_priority(hccl.Options.__init__))
    edits.wrap(torch.nn.parallel.DistributedDataParallel, "_check_comm_hook", _allowing_bf16_hooks)
    if predates("torch", (2, 7)):
        edits.wrap(distributed_c10d, "_new_process_group_helper", _binding_the_device_afterwards)
        if hasattr(device_mesh, "split_group"):
            edits.set(device_mesh, "split_group", _make_a_group_for_each)


# Compat: torch < 2.7. It refuses a `device_id` whose type is not "cuda".
# https://github.com/pytorch/pytorch/blob/v2.6.0/torch/distributed/distributed_c10d.py#L1862
def _binding_the_device_afterwards(original: Callable[..., Any]) -> Callable[..., Any]:
    def new_group(*args: Any, device_id: Any = None, **kwargs: Any) -> Any:
        if device_id is None or device_id.type != "npu" or device_id.index is None:
            return original(*args, device_id=device_id, **kwargs)
        group, store = original(*args, **kwargs)
        if isinstance(group, dist.ProcessGroup):  # A rank outside the group gets a marker instead.
            group.bound_device_id = device_id
        return group, store

    return new_group


# Compat: torch < 2.7. On 2.6 a mesh splits a default group that is bound to a device, which only NCCL can do.
# https://github.com/pytorch/pytorch/blob/v2.6.0/torch/distributed/device_mesh.py#L568
def _make_a_group_for_each(parent_pg: Any, split_ranks: list[list[int]], **options: Any) -> Any:
    return dist.new_subgroups_by_enumeration(split_ranks, **options)[0]


def _in_the_groups_spelling(original: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Ask a group for its backend under the name that it knows: "npu" for HCCL, and "cuda" for gloo or a fake one."""

    def get_backend(group: Any, device: Any) -> Any:
        if not isinstance(device, torch.device) or device.type != "npu":
            return original(group, device)
        kinds = torch_private.backend_device_types(group)
        return original(group, torch.device("cuda" if "cuda" in kinds and "npu" not in kinds else "npu"))

    return get_backend


def _answering_nccl(original: Callable[..., str]) -> Callable[..., str]:
    def backend_of(*args: Any, **kwargs: Any) -> str:
        backend = _respelled(original(*args, **kwargs), _TO_ASCEND)
        return _for_application(backend) if sees_cuda() else backend

    return backend_of


def _is_nccl_available(original: Callable[[], bool]) -> Callable[[], bool]:
    return lambda: bool(torch_npu.distributed.is_hccl_available()) if sees_cuda() else original()


def _is_backend_available(original: Callable[[str], bool]) -> Callable[[str], bool]:
    return lambda backend: original(_respelled(backend, _TO_ASCEND) if sees_cuda() else backend)


def _taking_a_priority(original: Callable[..., None]) -> Callable[..., None]:
    def init(self: Any, is_high_priority_stream: bool = False) -> None:
        original(self)
        self.is_high_priority_stream = is_high_priority_stream

    return init


def _allowing_bf16_hooks(original: Callable[..., None]) -> Callable[..., None]:
    """DDP refuses hooks named bf16_compress_* without a CUDA build. HCCL reduces bf16, so the name is hidden."""
    # https://github.com/pytorch/pytorch/blob/v2.13.0/torch/nn/parallel/distributed.py#L2485

    def check(self: Any, hook: Any) -> None:
        nameless = functools.update_wrapper(functools.partial(hook), hook)
        nameless.__name__ = "hook"  # type: ignore[attr-defined]
        original(self, nameless)

    return check


def patch_meshes(edits: Edits) -> None:
    mesh = device_mesh.DeviceMesh
    translate_parameters(edits, mesh, "__init__", "device_type")
    real = vars(mesh).get("device_type")
    if isinstance(real, property):  # Compat: torch < 2.10. Its meshes have a plain attribute, which says "npu" to all.

        def device_type(self: Any) -> Any:
            kind = real.__get__(self)
            return Alias("cuda", "npu") if kind == "npu" and sees_cuda() else kind

        edits.set(mesh, "device_type", real.getter(device_type))


def patch_fsdp(edits: Edits) -> None:
    translate_parameters(edits, torch.distributed.fsdp.FullyShardedDataParallel, "__init__", "device_id")
    if predates("torch", (2, 6)):  # Compat: torch < 2.6. These parts of FSDP2 work only on what they take for CUDA.
        for name in ("_fsdp_init", "_fsdp_param_group", "_fsdp_state"):
            tell_cuda(edits, f"torch.distributed._composable.fsdp.{name}")
    scaler = torch.distributed.fsdp.sharded_grad_scaler.ShardedGradScaler  # type: ignore[attr-defined]
    if "device" not in inspect.signature(scaler.__init__).parameters:
        edits.set(scaler, "__init__", _ignoring_a_device(scaler.__init__))


# Compat: torch < 2.11. Its torch_npu replaces ShardedGradScaler by a class that lacks the first parameter.
# https://github.com/Ascend/pytorch/blob/v7.2.0-pytorch2.7.1/torch_npu/npu/amp/sharded_grad_scaler.py#L89
def _ignoring_a_device(original: Callable[..., None]) -> Callable[..., None]:
    def init(self: Any, *args: Any, device: Any = None, **kwargs: Any) -> None:
        starts_with_a_device = bool(args) and isinstance(args[0], str | torch.device)
        original(self, *(args[1:] if starts_with_a_device else args), **kwargs)

    return init
