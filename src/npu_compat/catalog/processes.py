"""Patches for child processes, the environment, launchers and frameworks."""

from npu_compat.core.table import Patch

PATCHES: tuple[Patch, ...] = (
    Patch(
        "children",
        None,
        "processes.startup:reach_children",
        "Each Python that this process starts gets the layer when it first imports torch.",
    ),
    Patch(
        "nvidia_smi",
        None,
        "processes.startup:provide_nvidia_smi",
        "In child processes, `nvidia-smi -L` and `--query-gpu` list the NPUs.",
    ),
    Patch(
        "visible_devices",
        None,
        "processes.card_selection:follow_cuda_variable",
        "`CUDA_VISIBLE_DEVICES` selects cards, also when it is set after the import.",
    ),
    Patch(
        "hidden_cards",
        "torch_npu",
        "processes.card_selection:explain_missing_card",
        "Using a card when a visible-device list leaves none raises an error that names the list.",
    ),
    Patch(
        "variables",
        None,
        "processes.variables:carry_over",
        "The network interface, launch blocking and allocator options are carried over to Ascend's variables.",
    ),
    Patch(
        "tensorflow",
        None,
        "processes.variables:keep_tensorflow_out",
        "transformers and datasets do not load TensorFlow, unless it is asked for.",
    ),
)
