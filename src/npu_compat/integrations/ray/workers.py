"""Gets the layer into Ray workers that do not inherit this process's environment."""

import copy
import os
from typing import Any

from npu_compat.core.edits import Edits
from npu_compat.processes import startup


def _with_layer(runtime_env: Any) -> Any:
    # NPU_COMPAT_REQUIRE is not passed on, because it would stop every worker on a machine that has only CPUs.
    settings = {
        name: value
        for name, value in os.environ.items()
        if name.startswith("NPU_COMPAT_") and not name.startswith("NPU_COMPAT_EMULAT") and name != "NPU_COMPAT_REQUIRE"
    }
    # Ray expands ${PYTHONPATH} on the worker's machine.
    variables = {"PYTHONPATH": "${PYTHONPATH}", **settings, **(runtime_env.get("env_vars") or {})}
    changed = copy.copy(runtime_env)
    changed["env_vars"] = {**variables, **startup.hook_variables(variables)}
    return changed


def reach_workers(edits: Edits) -> None:
    from ray._private import worker
    from ray.job_config import JobConfig
    from ray.runtime_env import RuntimeEnv

    def connecting(original: Any, node: Any, *args: Any, **kwargs: Any) -> Any:
        # A cluster that this process started has inherited its environment, and needs nothing.
        if kwargs.get("mode") == worker.SCRIPT_MODE and not node.head:
            job = kwargs["job_config"] = kwargs.get("job_config") or JobConfig()
            job.set_runtime_env(_with_layer(job.runtime_env))
        return original(node, *args, **kwargs)

    def serializing(original: Any, runtime_env: Any) -> Any:
        replaces_our_hook = "PYTHONPATH" in (runtime_env.get("env_vars") or {})
        return original(_with_layer(runtime_env) if replaces_our_hook else runtime_env)

    edits.wrap_with(worker, "connect", connecting)
    edits.wrap_with(RuntimeEnv, "serialize", serializing)
