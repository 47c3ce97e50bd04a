"""decord's arrays and devices."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

_CPU, _GPU = 1, 2


class DECORDContext(NamedTuple):
    device_type: int
    device_id: int

    def __repr__(self) -> str:
        return f"{'cpu' if self.device_type == _CPU else 'gpu'}({self.device_id})"


def cpu(dev_id: int = 0) -> DECORDContext:
    return DECORDContext(_CPU, dev_id)


def gpu(dev_id: int = 0) -> DECORDContext:
    return DECORDContext(_GPU, dev_id)


_HOST = cpu()


class NDArray:
    """The data stays on the host until it is handed to torch, which receives it on the array's device."""

    def __init__(self, data: Any, ctx: DECORDContext = _HOST) -> None:
        self._data = data
        self.ctx = self.context = ctx
        self.shape, self.dtype = data.shape, str(data.dtype)

    def __len__(self) -> int:
        return math.prod(self.shape)

    def __repr__(self) -> str:
        return f"<decord.NDArray shape={self.shape}, {self.ctx}>\n{self._data!r}"

    def asnumpy(self) -> Any:
        """A copy."""
        return self._data.copy()

    def to_dlpack(self) -> Any:
        if self.ctx.device_type == _CPU:
            return self._data.__dlpack__()
        import torch.utils.dlpack

        return torch.utils.dlpack.to_dlpack(self._to_torch())

    def _to_torch(self) -> Any:
        import torch

        tensor = torch.from_numpy(self._data)
        return tensor if self.ctx.device_type == _CPU else tensor.to(torch.device("npu", self.ctx.device_id))


def array(arr: Any, ctx: DECORDContext = _HOST) -> NDArray:
    """A copy of `arr`."""
    return NDArray(arr.asnumpy() if isinstance(arr, NDArray) else np.array(arr), ctx)
