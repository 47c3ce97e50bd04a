"""``torch.profiler`` keeps its class, schedule and handlers; torch_npu's profiler does the recording."""

from __future__ import annotations

import contextlib
import functools
import gzip
import json
import os
import shutil
import tempfile
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import torch
import torch_npu
from torch.autograd.profiler_util import EventList, FunctionEvent
from torch.profiler import ProfilerActivity

from npu_compat.core import hardware, routes
from npu_compat.core.edits import Edits
from npu_compat.patches.devices.translation import to_npu

_SCRATCH_FOLDER = "export_only_prof_dir"  # torch_npu's temporary folder. Data under ASCEND_WORK_PATH is kept.
_OPTIONS = ("record_shapes", "profile_memory", "with_stack", "with_flops", "with_modules")


class _NpuProfile(torch_npu.profiler._KinetoProfile):  # type: ignore[misc, name-defined]
    def __del__(self) -> None:
        """Remove this profile's data. torch_npu's own __del__ removes the newest profile's instead."""
        # https://github.com/Ascend/pytorch/blob/9e73e70/torch_npu/profiler/profiler.py#L64
        folder = self.prof_if.prof_path
        if folder and os.path.basename(parent := os.path.dirname(folder)) == _SCRATCH_FOLDER:
            shutil.rmtree(folder, ignore_errors=True)
            with contextlib.suppress(OSError):
                os.rmdir(parent)


class _Recording:
    """One cycle of a profile on the NPU."""

    def __init__(self, profile: Any) -> None:
        theirs: Any = torch_npu.profiler
        self._npu = _NpuProfile(
            # An emulated card writes no device data, and torch_npu 2.7.1 cannot read a profile that lacks it.
            activities=[theirs.ProfilerActivity.CPU] if hardware.is_emulated() else None,
            experimental_config=theirs._ExperimentalConfig(export_type="text"),  # Some releases warn at their default.
            **{name: getattr(profile, name) for name in _OPTIONS},
        )
        self._events: EventList | None = None

    def start(self) -> bool:
        self._npu.start()  # torch_npu only logs a failure to start.
        return bool(torch.autograd._profiler_enabled())

    def stop_trace(self) -> None:
        self._npu.stop()

    def add_metadata(self, key: str, value: str) -> None:
        self._npu.add_metadata(key, value)

    def add_metadata_json(self, key: str, value: str) -> None:
        self._npu.add_metadata_json(key, value)

    def export_stacks(self, path: str, metric: str = "self_cpu_time_total") -> None:
        self._npu.export_stacks(path, metric.replace("cuda", "npu").replace("device", "npu"))

    def export_memory_timeline(self, path: str, device: str | None = None) -> None:
        self._npu.export_memory_timeline(path, to_npu(device))

    def export_chrome_trace(self, path: str, use_python_export: bool = False) -> None:
        """`use_python_export` chooses between two of torch's writers of the same trace."""
        with tempfile.TemporaryDirectory() as folder:
            trace = os.path.join(folder, "trace.json")
            self._npu.export_chrome_trace(trace)
            if not os.path.exists(trace):
                raise RuntimeError("torch_npu's profiler wrote no trace; its log lines above give the cause")
            opener = gzip.open if os.fspath(path).endswith(".gz") else open
            with open(trace, "rb") as source, opener(path, "wb") as target:
                shutil.copyfileobj(source, target)

    def events(self) -> EventList:
        routes.fallback(
            "changed",
            "profiler table",
            "the profiler's table holds host times only. The NPU's kernel times are in export_chrome_trace().",
        )
        if self._events is None:
            with tempfile.NamedTemporaryFile(suffix=".json") as file:
                self.export_chrome_trace(file.name)
                self._events = _host_events(json.load(file))
        return self._events

    def key_averages(self, group_by_input_shape: bool = False, *args: Any, **kwargs: Any) -> Any:
        return self.events().key_averages(group_by_input_shape, *args, **kwargs)


def _host_events(trace: Any) -> EventList:
    rows = [row for row in (trace["traceEvents"] if isinstance(trace, dict) else trace) if row.get("cat") == "cpu_op"]
    # Microseconds since 1970 lose their fraction in a float.
    origin = min((Decimal(row["ts"]) for row in rows), default=Decimal())
    events = EventList()
    for number, row in enumerate(rows):
        start = float(Decimal(row["ts"]) - origin)
        shapes = [part.strip() for part in row.get("args", {}).get("Input Dims", "").split(";")]
        events.append(
            FunctionEvent(
                id=number,
                name=row["name"],
                thread=row["tid"],
                start_us=start,
                end_us=start + float(row["dur"]),
                input_shapes=[[int(size) for size in shape.split(",") if size.isdigit()] for shape in shapes],
                stack=[],
            )
        )
    events._build_tree()
    return events


def apply(edits: Edits) -> None:
    base = torch.profiler.profiler._KinetoProfile
    prepare_on_cpu = base.prepare_trace
    edits.wrap_with(base, "__init__", _init)
    edits.wrap_with(base, "prepare_trace", _prepare_trace)
    edits.wrap_with(base, "start_trace", functools.partial(_start_trace, prepare_on_cpu))
    for name in vars(_Recording):
        if not name.startswith("_") and name != "start":
            edits.wrap_with(base, name, _served_by_the_recording)
    for name in ("__enter__", "__exit__"):  # emit_nvtx labels operators for Nsight, which needs a GPU.
        edits.wrap(torch.autograd.profiler.emit_nvtx, name, lambda original: lambda self, *exception: None)


def _init(original: Callable[..., None], self: Any, *, activities: Any = None, **options: Any) -> None:
    activities = None if activities is None else list(activities)
    self._wants_card = not activities or ProfilerActivity.CUDA in activities
    self._recording = None
    original(self, activities=[ProfilerActivity.CPU] if self._wants_card else activities, **options)


def _prepare_trace(original: Callable[[Any], None], self: Any) -> None:
    if not getattr(self, "_wants_card", False):
        original(self)


def _start_trace(prepare_on_cpu: Callable[[Any], None], original: Callable[[Any], None], self: Any) -> None:
    if getattr(self, "_wants_card", False):
        self._recording = _Recording(self)
        if self._recording.start():
            return
        routes.fallback("cpu", "profiler", "torch_npu's profiler did not start, so only the CPU is profiled.")
        self._wants_card, self._recording = False, None
        prepare_on_cpu(self)
    original(self)


def _served_by_the_recording(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    recording = getattr(self, "_recording", None)
    if recording is None:
        return original(self, *args, **kwargs)
    return getattr(recording, original.__name__)(*args, **kwargs)
