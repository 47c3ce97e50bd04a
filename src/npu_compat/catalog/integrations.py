"""Patches for launchers, frameworks and other libraries."""

from npu_compat.core.table import Patch

PATCHES: tuple[Patch, ...] = (
    # torchrun asks torch.cuda for the number of GPUs. As a part of torch, it would be told that there are none.
    Patch(
        "torchrun",
        "torch.distributed.run",
        "core.callers:tell_cuda",
        "`torchrun --nproc-per-node=gpu` starts a rank for each card.",
        arguments=("torch.distributed.run",),
    ),
    Patch(
        "deepspeed-launcher",
        "deepspeed.accelerator.npu_accelerator",
        "integrations.deepspeed:steer_launcher",
        "The `deepspeed` command reads and sets `CUDA_VISIBLE_DEVICES`, and passes the layer to other machines.",
    ),
    Patch(
        "deepspeed-accelerator",
        "deepspeed.accelerator.real_accelerator",
        "integrations.deepspeed:choose_accelerator",
        "`DS_ACCELERATOR=cuda` selects DeepSpeed's NPU support.",
    ),
    Patch(
        "trainer-tf32",
        "transformers.training_args",
        "integrations.transformers.trainer:accept_tf32",
        "`TrainingArguments(tf32=True)` is accepted, and the NPU computes in float32.",
    ),
    Patch(
        "trainer-one-card",
        "transformers.trainer",
        "integrations.transformers.trainer:announce_one_card",
        "Trainer says when it uses one card where CUDA would spread the batch over several.",
    ),
    Patch(
        "tensorflow-found-early",
        "transformers.utils.import_utils",
        "integrations.transformers.trainer:forget_tensorflow",
        "A transformers 4 that was imported before the layer does not go on to load TensorFlow.",
    ),
    Patch(
        "transformers-hides-npu",
        "transformers.utils.import_utils",
        "integrations.one_machine:hide_the_npu",
        "`is_torch_npu_available()` is false for axolotl, which then accepts flash attention, sdpa and quantisation.",
        arguments=("transformers.utils.import_utils", "is_torch_npu_available"),
    ),
    Patch(
        "torch-hides-npu",
        "torch_npu",
        "integrations.one_machine:hide_the_npu",
        "`torch.npu.is_available()` is false for axolotl and xfuser, and true for all other code.",
        arguments=("torch_npu.npu", "is_available"),
    ),
    Patch(
        "axolotl-lora",
        "axolotl.utils.config",
        "integrations.axolotl:leave_lora_kernels_off",
        "axolotl does not switch on its Triton kernels for LoRA, unless the config asks for them.",
    ),
    Patch(
        "xtuner-experts",
        "xtuner.v1.ops.moe.protocol",
        "integrations.xtuner:supply_grouped_matmul",
        "xtuner's Ascend path runs without MindSpeed.",
        since="0.3",
    ),
    Patch(
        "verl-platform",
        "verl.plugin.platform.platform_cuda",
        "integrations.one_machine:hide_nvidia_smi_from_verl",
        "verl takes its Ascend platform, although `nvidia-smi` answers.",
        since="0.9",
    ),
    Patch(
        "npu-grad-scaler",
        "torch_npu",
        "integrations.accelerate:scale_fused_optimizers",
        "accelerate's and Trainer's fp16 works with fused optimizers, which torch_npu's own `GradScaler` fails on.",
    ),
    Patch(
        "diffusers-device-map",
        "diffusers.pipelines.pipeline_utils",
        "integrations.diffusers:accept_cuda_device_map",
        'A diffusers pipeline takes `device_map="cuda"`.',
    ),
    Patch(
        "bitsandbytes-paged",
        "bitsandbytes",
        "integrations.bitsandbytes:run_unpaged",
        "bitsandbytes' paged optimizers run unpaged, with a notice.",
    ),
    Patch(
        "bitsandbytes-8bit-update",
        "bitsandbytes",
        "integrations.bitsandbytes:update_8bit_state_on_the_card",
        "bitsandbytes' 8-bit optimizers update their state on the card.",
    ),
    Patch(
        "torchvision-operators",
        "torchvision",
        "integrations.torchvision.operators:register",
        "`nms`, `roi_align` and torchvision's other operators work in half precision and under autocast.",
    ),
    Patch(
        "torchvision-jpeg",
        "torchvision",
        "integrations.torchvision.jpeg:register",
        '`decode_jpeg(device="cuda")` returns images on the card, and `encode_jpeg` takes them.',
    ),
    Patch(
        "ray-resources",
        "ray",
        "integrations.ray.resources:translate",
        'Ray\'s `num_gpus`, "GPU" bundles, `get_gpu_ids` and resource totals mean the NPUs.',
    ),
    Patch(
        "ray-workers",
        "ray",
        "integrations.ray.workers:reach_workers",
        "Ray workers get the layer, also on a cluster that was started without it.",
    ),
    # These modules call set_device and allow FSDP only if CUDA is available.
    Patch(
        "ray-train-device",
        "ray.train.torch.config",
        "core.callers:tell_cuda",
        "Under Ray Train's `use_gpu`, each worker's current device is its own card.",
        arguments=("ray.train.torch.config", "ray.train.torch.train_loop_utils", "ray.train.v2.torch.train_loop_utils"),
    ),
    Patch(
        "ray-train-sharing",
        "ray.train.v2._internal.callbacks.accelerators",
        "integrations.ray.train:share_cards",
        "Ray Train's workers on one machine see each other's cards, as on CUDA.",
        since="2.43",
    ),
    Patch(
        "ray-train-v1-sharing",
        "ray.train._internal.backend_executor",
        "integrations.ray.train:share_cards_in_v1",
        "In Ray Train V1 too, the workers on one machine see each other's cards.",
    ),
    Patch(
        "yaml",
        "yaml",
        "integrations.config_files:pyyaml",
        "PyYAML writes a card's type and a group's backend as plain text.",
    ),
    Patch(
        "omegaconf",
        "omegaconf",
        "integrations.config_files:omegaconf",
        "OmegaConf and Hydra store a card's type and a group's backend as plain text.",
    ),
    Patch(
        "safetensors",
        "safetensors",
        "integrations.safetensors:apply",
        '`safe_open`, `load_file` and `load_model` take `device="cuda"`.',
    ),
    Patch(
        "transformers-fp8",
        "transformers.modeling_utils",
        "integrations.transformers.fp8:dequantise_on_load",
        "from_pretrained dequantises an FP8 checkpoint to bf16 on the host, and says how much memory that takes.",
    ),
    Patch(
        "transformers-int8-experts",
        "transformers.integrations.compressed_tensors",
        "integrations.transformers.int8_experts:dequantise_experts",
        "transformers 5 dequantises the experts of a w8a8 checkpoint, instead of leaving them randomly initialised.",
        since="5.13",
    ),
)
