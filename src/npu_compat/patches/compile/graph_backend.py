"""The torch.compile back end that stands for CUDA graphs: it captures and replays with torch_npu's graph trees.

torch_npu's own "npugraphs" back end drives the same trees, but it cannot serve here. It copies every parameter at each
replay, it skips any graph that writes to a cache, and an operator that cannot be captured ends the program.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch
import torch_npu
from torch import Tensor
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.cudagraphs import get_device_node_mapping, get_stack_traces
from torch._dynamo.backends.debugging import boxed_nop
from torch._dynamo.exc import RestartAnalysis, SkipFrame
from torch._inductor import config
from torch._inductor.cudagraph_utils import get_placeholder_info
from torch._inductor.utils import count_tangents
from torch.fx import GraphModule
from torch_npu.npu import _graph_tree as trees

from npu_compat.core import routes
from npu_compat.core.edits import Edits
from npu_compat.patches.compile import graph_loader
from npu_compat.patches.compile.passes import GRAPH_PASSES
from npu_compat.torch_internals import capture, trial

# Compat: torch < 2.6. Its trees cannot be told which inputs a graph writes to.
_TAKES_MUTATIONS = "mutated_input_idxs" in inspect.signature(trees.npugraphify).parameters
_INDUCTOR = "torch_npu._inductor"
_DEFAULT_SETTINGS: Any = SimpleNamespace(
    config=SimpleNamespace(npugraph_trees=SimpleNamespace(disable_cpu_input_check=False))
)


def apply(edits: Edits) -> None:
    edits.set(graph_loader, "backend", npugraphs)


@contextlib.contextmanager
def _without_inductor() -> Iterator[None]:
    """The trees import torch_npu's inductor to read one setting. In 2.10 that import fails without Triton."""
    # https://github.com/Ascend/pytorch/blob/9e73e70/torch_npu/npu/_graph_tree.py#L1302
    is_absent = sys.modules.setdefault(_INDUCTOR, _DEFAULT_SETTINGS) is _DEFAULT_SETTINGS
    try:
        yield
    finally:
        if is_absent:
            sys.modules.pop(_INDUCTOR, None)


def npugraphs(model: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    forwards: list[_Graphed] = []

    def compile_forward(graph: GraphModule, examples: Sequence[Any], is_inference: bool = False) -> _Graphed:
        # Parameters, buffers and tensors marked with mark_static_address are used in place. The rest is copied in.
        metadata: Any = torch._guards.TracingContext.get().fw_metadata
        # In training, the tensors that are saved for backward follow the results.
        visible = slice(None if is_inference else metadata.num_forward_returns)
        forwards.append(_Graphed(graph, examples, metadata.static_input_indices, visible, None, is_inference))
        return forwards[-1]

    def compile_backward(graph: GraphModule, examples: Sequence[Any]) -> _Graphed:
        return _Graphed(graph, examples, range(count_tangents(graph)), slice(None), forwards[-1], is_inference=False)

    compile_ = aot_autograd(
        fw_compiler=compile_forward,
        bw_compiler=compile_backward,
        inference_compiler=functools.partial(compile_forward, is_inference=True),
        keep_inference_input_mutations=True,
    )
    try:
        for rewrite in GRAPH_PASSES.values():
            rewrite(model)
        return compile_(model, inputs)
    except (RestartAnalysis, SkipFrame):  # These are dynamo's own control flow.
        raise
    except Exception as error:
        if trial.is_fatal(error):
            raise
        _announce(f"tracing failed with {trial.summary(error)}")
        return model.forward


vars(npugraphs)["reset"] = trees.reset_npugraph_trees  # torch.compiler.reset() calls it.


class _Graphed:
    """One forward or backward graph. The first call with each set of sizes runs eagerly, and then tries a capture."""

    def __init__(
        self,
        graph: GraphModule,
        examples: Sequence[Any],
        static: Sequence[int],
        visible: slice,
        forward: _Graphed | None,
        is_inference: bool,
    ) -> None:
        self._boxed_call = True  # AOTAutograd then passes the inputs as one list.
        self._eager, self._forward, self._visible = boxed_nop(graph, list(examples)), forward, visible
        self._sizes = [place for place, example in enumerate(examples) if isinstance(example, int | torch.SymInt)]
        # For each set of sizes that has been tried, the places of the results that a replay must copy.
        self._tried: dict[tuple[int, ...], list[int]] = {}
        devices = [device for device in get_device_node_mapping(graph) if device.type != "meta"]
        mutated = sorted(_written_inputs(graph))
        self._card: int = forward._card if forward else next((each.index for each in devices if each.type == "npu"), 0)
        self._is_eager = False
        if not devices:  # The graph only passes its inputs on, so there is nothing to replay.
            self._is_eager = True
        elif len(devices) != 1 or devices[0].type != "npu":
            self._give_up(f"it uses {' and '.join(map(str, devices))}, and a graph runs on one card")
        elif not set(mutated) <= set(static):
            self._give_up("it writes to an input whose address may change (see torch._dynamo.mark_static_address)")
        elif mutated and not _TAKES_MUTATIONS:
            self._give_up("it writes to an input, which needs torch_npu 2.6")
        else:
            mutations = {"placeholders": get_placeholder_info(graph.graph), "mutated_input_idxs": tuple(mutated)}
            self._replay = trees.npugraphify_impl(
                self._eager,
                [0 if place in self._sizes else example for place, example in enumerate(examples)],
                static,
                device_index=self._card,
                is_backward=forward is not None,
                is_inference=is_inference,
                stack_traces=get_stack_traces(graph),
                **mutations if _TAKES_MUTATIONS else {},
            )

    def __call__(self, inputs: list[Any]) -> Any:
        if self._is_eager or capture.is_capturing() or (self._forward and self._forward._is_eager):
            return self._run_eagerly(inputs)
        sizes = tuple(inputs[place] for place in self._sizes)
        if sizes in self._tried:
            # The trees would warm up inside their memory pool, where our caches must not put their tensors.
            with config.patch({"triton.skip_cudagraph_warmup": True}), _without_inductor():
                results = list(self._replay(inputs))
            return _copied(results, self._tried[sizes])
        results = self._run_eagerly(list(inputs))
        # AOTAutograd makes anew each result of a forward graph that is a view of an input, such as a slice of a cache.
        uncopied = {None} if self._forward else {None, *map(_memory, inputs)}
        visible = enumerate(results[self._visible])
        self._tried[sizes] = [place for place, result in visible if _memory(result) not in uncopied]
        self._try_to_capture(inputs)
        return results

    def _run_eagerly(self, inputs: list[Any]) -> Any:
        # The trees keep a forward's memory until they hear of its backward.
        manager = trees.get_manager(self._card, create_if_none_exists=False) if self._forward else None
        if manager:
            manager.set_to_running_backward()
        return self._eager(inputs)

    def _try_to_capture(self, inputs: list[Any]) -> None:
        """A capture runs nothing, so this one is harmless. The trees would not recover from a failure in theirs."""
        try:
            with trial.on(torch.device("npu", self._card)):
                graph = torch_npu.npu.NPUGraph()
                graph.capture_begin(capture_error_mode="thread_local")
                try:
                    results = self._eager(inputs)
                finally:
                    graph.capture_end()
        except trial.RefusedError as refusal:
            self._give_up(f"its capture failed with {refusal}")
            return
        if any(isinstance(each, Tensor) and each.is_cpu for each in results):
            self._give_up("an operator gives a result on the CPU, which a replay would not compute")

    def _give_up(self, reason: str) -> None:
        self._is_eager = True
        _announce(reason)


def _memory(value: object) -> int | None:
    return value.untyped_storage().data_ptr() if isinstance(value, Tensor) and value.numel() else None


def _copied(results: list[Any], places: list[int]) -> list[Any]:
    """Copies what the program gets out of the graph's memory, which the next replay overwrites.

    torch_npu refuses a stale result itself, but not an alias of it, such as a `.grad` or a detached loss.
    """
    copies: dict[tuple[int | None, torch.dtype], Tensor] = {}
    for place in places:
        result = results[place]
        key = _memory(result), result.dtype  # Results that share memory go on sharing it.
        if key not in copies:
            length = result.untyped_storage().nbytes() // result.element_size()
            copies[key] = result.as_strided([length], [1], 0).clone()
        results[place] = copies[key].as_strided(result.shape, result.stride(), result.storage_offset()).detach()
    return results


def _written_inputs(graph: GraphModule) -> set[int]:
    """AOTAutograd leaves a graph functional, but for one `copy_` at its end into each input that it changes."""
    inputs = graph.graph.find_nodes(op="placeholder")
    copies = graph.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    return {inputs.index(copy.args[0]) for copy in copies if copy.args[0] in inputs}


def _announce(reason: str) -> None:
    why = f"a part of the compiled code runs eagerly instead of as an NPU graph, because {reason}."
    routes.fallback("eager", f"npugraphs: {' '.join(reason.split()[:2])}", why)
