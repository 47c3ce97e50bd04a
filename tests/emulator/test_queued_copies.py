"""The emulator counts a wait where a card's host would wait, which for a queued copy is not at the copy."""

import pytest
import torch

from npu_compat.emulator import counters


@pytest.mark.parametrize("waiter", [lambda: torch.cuda, torch.cuda.current_stream, torch.cuda.Event])
def test_a_queued_copy_is_counted_at_the_synchronisation(waiter):
    source, pinned = torch.ones(4, device="cuda"), torch.empty(4, pin_memory=True)
    counters().reset()
    pinned.copy_(source, non_blocking=True)
    assert not counters().calls["host_sync"]
    waiter().synchronize()
    assert counters().calls["host_sync"] == 1
    torch.empty(4).copy_(source, non_blocking=True)
    assert counters().calls["host_sync"] == 2
