import pytest

import support
from checkpoint_support import save_model_twice, tiny_model

JOB = """
import npu_compat
import importlib.util, os, sys, torch, transformers
from transformers import AutoModelForCausalLM

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.distributed.init_process_group("nccl")
fp8, reference = sys.argv[1:]
tokens = torch.arange(9)[None].cuda()
if hasattr(transformers.PreTrainedModel, "maybe_distribute_model"):
    options = {"distributed_config": transformers.distributed.DistributedConfig(tp_size=2)}
else:
    options = {"tp_plan": "auto"}
actual, expected = (AutoModelForCausalLM.from_pretrained(each, dtype="auto", **options) for each in (fp8, reference))
assert torch.equal(actual(tokens).logits, expected(tokens).logits)

if importlib.util.find_spec("deepspeed"):
    import deepspeed
    from transformers.integrations import HfDeepSpeedConfig

    weights = AutoModelForCausalLM.from_pretrained(reference, dtype="auto").state_dict()
    settings = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}, "zero_optimization": {"stage": 3}}
    keep_alive = HfDeepSpeedConfig(settings)
    model = AutoModelForCausalLM.from_pretrained(fp8)
    assert model.lm_head.weight.numel() == 0
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        assert all(torch.equal(each.cpu(), weights[name]) for name, each in model.named_parameters())
torch.distributed.destroy_process_group()
"""


@pytest.mark.ranks
@pytest.mark.frameworks
def test_fp8_under_tensor_parallelism_and_zero3(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    done = support.torchrun(tmp_path / "job.py", *save_model_twice(tmp_path, tiny_model("llama")))
    assert "dequantised to bf16" in done.stderr
