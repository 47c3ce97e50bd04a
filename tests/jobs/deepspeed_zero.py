"""ZeRO stages 2 and 3, started by DeepSpeed's launcher. There is no import of npu_compat."""

import os
from pathlib import Path

import deepspeed
import torch
from small_training import LEARNING_RATE, STEPS, is_trained, network, rows_of

rank = int(os.environ["LOCAL_RANK"])
assert os.environ["CUDA_VISIBLE_DEVICES"] == os.environ["ASCEND_RT_VISIBLE_DEVICES"] == "1,2"
torch.cuda.set_device(rank)
deepspeed.init_distributed(dist_backend="nccl")


def engine_for(stage, **options):
    zero = {"stage": stage, "reduce_bucket_size": 1e4, "allgather_bucket_size": 1e4, "overlap_comm": True}
    if stage == 3:
        zero |= {"stage3_param_persistence_threshold": 0, "stage3_prefetch_bucket_size": 1e4}
    config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": zero, "gradient_clipping": 0, **options}
    model = network()
    optimizer = None if "optimizer" in options else torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE)
    return deepspeed.initialize(model=model, model_parameters=model.parameters(), optimizer=optimizer, config=config)[0]


FUSED_ADAM = {"optimizer": {"type": "AdamW", "params": {"lr": LEARNING_RATE, "weight_decay": 0.01}}}
for stage, options in ((2, {}), (3, {}), (2, FUSED_ADAM)):
    engine = engine_for(stage, **options)
    for _ in range(STEPS):
        engine.backward(engine(rows_of(rank)).square().mean())
        engine.step()
    engine.save_checkpoint("saved", tag=f"stage{stage}")
    restored = engine_for(stage, **options)
    restored.load_checkpoint("saved", tag=f"stage{stage}")
    is_trained(engine, torch.optim.AdamW)
    is_trained(restored, torch.optim.AdamW)
Path(f"rank{rank}").touch()
torch.distributed.destroy_process_group()
