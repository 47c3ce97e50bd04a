"""The place where torch makes each HCCL backend, through the function that torch_npu has registered for it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from npu_compat.core.edits import Edits


def wrap_creation(edits: Edits, handler: Callable[[Any, Callable[[], Any]], Any]) -> None:
    """Have ``handler(group, create)`` make each HCCL backend. `group` holds the store, rank, size and timeout."""
    plugins = dist.Backend._plugins
    plugin = plugins["HCCL"]

    def create(group: Any, options: Any) -> Any:
        return handler(group, functools.partial(plugin.creator_fn, group, options))

    edits.set_item(plugins, "HCCL", plugin._replace(creator_fn=create))
