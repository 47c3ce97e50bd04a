"""Tells the emulated HCCL which processes make up a job, so that it notices one that dies before any collective."""

from __future__ import annotations

import os
from typing import Any

import torch.distributed as dist

from .counting import CANN


def watch_process_groups() -> None:
    plugins = dist.Backend._plugins if dist.is_available() else {}
    if (plugin := plugins.get("HCCL")) is None:
        return

    def create(group: Any, options: Any) -> Any:
        if not dist.is_initialized():  # The first group holds every rank.
            _join(group.store, group.group_size, group.group_rank)
        return plugin.creator_fn(group, options)

    plugins["HCCL"] = plugin._replace(creator_fn=create)


def _join(store: Any, size: int, rank: int) -> None:
    # A store outlives a restart of the ranks, so each attempt has its own key, and ignores earlier failures.
    key = f"emulated_job/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '')}"
    CANN.emulatorJoinJob(store.compare_set(key, "", os.urandom(8).hex()), size, rank)
