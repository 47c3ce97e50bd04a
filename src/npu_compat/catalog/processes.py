"""Patches for child processes and the environment."""

from npu_compat.core.table import Patch

PATCHES: tuple[Patch, ...] = (
    Patch(
        "children",
        None,
        "processes.startup:reach_children",
        "Each Python that this process starts gets the layer when it first imports torch.",
    ),
    Patch(
        "nvidia-smi",
        None,
        "processes.startup:provide_nvidia_smi",
        "In child processes, `nvidia-smi -L` and `--query-gpu` list the NPUs.",
    ),
    Patch(
        "visible-devices",
        None,
        "processes.card_selection:follow_cuda_variable",
        "`CUDA_VISIBLE_DEVICES` selects cards, also when it is set after the import.",
    ),
    Patch(
        "hidden-cards",
        "torch_npu",
        "patches.cuda.hidden_cards:explain",
        "Using a card when a visible-device list leaves none raises an error that names the list.",
    ),
    Patch(
        "variables",
        None,
        "processes.variables:carry_over",
        "The network interface, launch blocking and allocator options are carried over to Ascend's variables.",
    ),
    Patch(
        "hccl-ports",
        "torch_npu",
        "patches.distributed.ports:apply",
        "In Ray's workers HCCL takes free ports, so that several of them can share a card.",
    ),
    Patch(
        "tensorflow",
        None,
        "processes.variables:keep_tensorflow_out",
        "transformers and datasets do not load TensorFlow, unless it is asked for.",
    ),
    Patch(
        "hccl-timeouts",
        "torch_npu",
        "patches.distributed.timeouts:follow_group_timeout",
        "HCCL's connect and execution timeouts follow the process group's.",
    ),
)
