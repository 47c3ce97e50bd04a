"""The layer itself."""

from __future__ import annotations

import npu_compat
from npu_compat.selftest.checks.common import Setting, Yields, holds


def patches(setting: Setting) -> Yields:
    states = npu_compat.status()["patches"]
    for name, patch in states.items():
        if patch["state"] == "failed":
            yield holds(f"the patch {name} applies ({patch['reason']})", False)
    yield f"{sum(patch['state'] == 'applied' for patch in states.values())} of {len(states)} patches applied"
