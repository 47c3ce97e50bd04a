"""What a tensor or a device says when it is asked whether it is CUDA."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from npu_compat.core.callers import IS_APPLICATION, sees_cuda
from npu_compat.core.edits import Edits
from npu_compat.patches.devices.names import Alias, npu_name
from npu_compat.patches.devices.translation import NPU_OF, Device, device_code
from npu_compat.torch_internals import torch_private
from npu_compat.torch_internals.cards import on_card

CUDA_TYPE = Alias("cuda", "npu")
# Maps the device_code of both "cuda:N" and "npu:N" to that of "npu:N".
_CARD_CODES = {code: device_code(npu) for code, npu in NPU_OF.items() if isinstance(code, int)}
_CARD_CODES.update({code: code for code in _CARD_CODES.values()})
_frame = sys._getframe


def patch_tensors(edits: Edits) -> None:
    def is_cuda(self: Any) -> bool:
        return device_code(self.device) in _CARD_CODES and IS_APPLICATION[_frame(1).f_globals.get("__name__")]

    for owner in (torch.Tensor, torch.UntypedStorage, torch.TypedStorage):
        edits.set(owner, "is_cuda", property(is_cuda, doc=torch.Tensor.is_cuda.__doc__))
    # PackedSequence.is_cuda reads its data's is_cuda from inside torch, where the answer is always False.
    edits.set(PackedSequence, "is_cuda", property(lambda self: on_card(self.data) and sees_cuda()))


def patch_devices(edits: Edits) -> None:
    real_type, real_str, real_repr = (vars(Device)[name] for name in ("type", "__str__", "__repr__"))
    card_code = _CARD_CODES.get
    other_types: dict[int, str] = {}

    def type_(self: torch.device) -> str:
        code = device_code(self)
        if code in _CARD_CODES:
            return CUDA_TYPE if IS_APPLICATION[_frame(1).f_globals.get("__name__")] else "npu"
        if code not in other_types:
            other_types[code] = real_type.__get__(self)
        return other_types[code]

    def str_(self: torch.device) -> str:
        name: str = real_str(self)
        if device_code(self) not in _CARD_CODES:
            return name
        name = npu_name(name)
        return _alias_of(name) if sees_cuda() else name

    def repr_(self: torch.device) -> str:
        text: str = real_repr(self)
        return text.replace("'npu'", "'cuda'") if sees_cuda() else text.replace("'cuda'", "'npu'")

    def hash_(self: torch.device) -> int:
        code = device_code(self)
        return card_code(code, code)

    def equal(self: torch.device, other: Any) -> Any:
        if type(other) is not Device:
            return NotImplemented
        mine, theirs = device_code(self), device_code(other)
        return mine == theirs or card_code(mine, mine) == card_code(theirs, theirs)

    def unequal(self: torch.device, other: Any) -> Any:
        if type(other) is not Device:
            return NotImplemented
        mine, theirs = device_code(self), device_code(other)
        return mine != theirs and card_code(mine, mine) != card_code(theirs, theirs)

    torch_private.set_on_c_class(edits, Device, "type", property(type_))
    methods: dict[str, Callable[..., Any]] = {
        "__str__": str_,
        "__repr__": repr_,
        "__hash__": hash_,
        "__eq__": equal,
        "__ne__": unequal,
    }
    for name, method in methods.items():
        torch_private.set_on_c_class(edits, Device, name, functools.wraps(vars(Device)[name])(method))


@functools.cache
def _alias_of(name: str) -> Alias:
    """Each card has one such object, since compiled code recognises it by identity."""
    return Alias(name.replace("npu", "cuda"), name)
