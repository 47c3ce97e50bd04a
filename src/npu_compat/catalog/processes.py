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
        "patches.hidden_cards:explain",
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
    Patch(
        "hccl-timeouts",
        "torch_npu",
        "patches.timeouts:follow_group_timeout",
        "HCCL's connect and execution timeouts follow the process group's.",
    ),
    Patch(
        "torchrun",
        "torch.distributed.run",
        "integrations.launchers:let_torchrun_count_gpus",
        "`torchrun --nproc-per-node=gpu` starts a rank for each card.",
    ),
    Patch(
        "deepspeed-launcher",
        "deepspeed.accelerator.npu_accelerator",
        "integrations.launchers:steer_deepspeed_launcher",
        "The `deepspeed` command reads and sets `CUDA_VISIBLE_DEVICES`, and passes the layer to other machines.",
    ),
    Patch(
        "deepspeed-accelerator",
        "deepspeed.accelerator.real_accelerator",
        "integrations.launchers:choose_deepspeed_accelerator",
        "`DS_ACCELERATOR=cuda` selects DeepSpeed's NPU support.",
    ),
    Patch(
        "trainer-tf32",
        "transformers.training_args",
        "integrations.trainer:accept_tf32",
        "`TrainingArguments(tf32=True)` is accepted, and the NPU computes in float32.",
    ),
    Patch(
        "trainer-one-card",
        "transformers.trainer",
        "integrations.trainer:announce_one_card",
        "Trainer says when it uses one card where CUDA would spread the batch over several.",
    ),
    Patch(
        "tensorflow-found-early",
        "transformers.utils.import_utils",
        "integrations.trainer:forget_tensorflow",
        "A transformers 4 that was imported before the layer does not go on to load TensorFlow.",
    ),
    Patch(
        "npu-grad-scaler",
        "torch_npu",
        "integrations.hugging_face:scale_fused_optimizers",
        "accelerate's and Trainer's fp16 works with fused optimizers, which torch_npu's own `GradScaler` fails on.",
    ),
    Patch(
        "diffusers-device-map",
        "diffusers.pipelines.pipeline_utils",
        "integrations.hugging_face:accept_cuda_device_map",
        'A diffusers pipeline takes `device_map="cuda"`.',
    ),
    Patch(
        "ray-resources",
        "ray",
        "integrations.ray_resources:translate",
        'Ray\'s `num_gpus`, "GPU" bundles, `get_gpu_ids` and resource totals mean the NPUs.',
    ),
    Patch(
        "ray-workers",
        "ray",
        "integrations.ray_workers:reach_workers",
        "Ray workers get the layer, also on a cluster that was started without it.",
    ),
    Patch(
        "ray-train-device",
        "ray.train.torch.config",
        "integrations.ray_train:select_each_workers_card",
        "Under Ray Train's `use_gpu`, each worker's current device is its own card.",
    ),
    Patch(
        "ray-train-sharing",
        "ray.train.v2._internal.callbacks.accelerators",
        "integrations.ray_train:share_cards",
        "Ray Train's workers on one machine see each other's cards, as on CUDA.",
    ),
    Patch(
        "ray-train-v1-sharing",
        "ray.train._internal.backend_executor",
        "integrations.ray_train:share_cards_in_first_version",
        "In Ray Train's first version too, the workers on one machine see each other's cards.",
    ),
)
