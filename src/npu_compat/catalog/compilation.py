"""Patches for ``torch.compile`` and graph capture."""

from npu_compat.core.table import Patch

PATCHES: tuple[Patch, ...] = (
    Patch(
        "torch-compile",
        "torch",
        "patches.compile.compilation:apply",
        "Without a working inductor, `torch.compile` replays NPU graphs for `reduce-overhead`, and is otherwise eager.",
    ),
    Patch(
        "graph-backend",
        "torch_npu.npu._graph_tree",
        "patches.compile.graph_backend:apply",
        "`reduce-overhead` and the `cudagraphs` back end capture and replay on torch_npu's graph trees.",
        since="2.5",
    ),
    Patch(
        "graphs",
        "torch",
        "patches.compile.graphs:apply",
        "Convolutions can be captured in a graph, and attention reads its lengths again after a replay.",
    ),
    Patch(
        "generate-in-graph",
        "transformers.generation.utils",
        "integrations.transformers.generation:obey_compile_config",
        "`generate` with a static cache and a `compile_config` compiles its decoding step, as it does on CUDA.",
        since="4.52",
    ),
    Patch(
        "dynamo",
        "torch._dynamo",
        "patches.compile.dynamo:apply",
        "Code that is really compiled has no graph break at our wrappers, and gets the same answers about its device.",
    ),
)
