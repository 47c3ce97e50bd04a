"""The real liger-kernel is installed, without Triton. The reference is the same model on the CPU, with no request."""

import copy
import functools
import pickle
import sys

import pytest
import torch
import transformers

import npu_compat
from npu_compat.core import routes
from npu_compat.core.edits import Edits
from support import close
from tiny_transformers import TEXT, text

pytestmark = pytest.mark.filterwarnings("ignore:.*Liger's Triton kernels")


def twins(family="Llama", **options):
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**{**TEXT, **options})
    theirs = getattr(transformers, f"{family}ForCausalLM")(config).train()
    return theirs, copy.deepcopy(theirs).cuda()


def request(model, **options):
    from liger_kernel.transformers.monkey_patch import _apply_liger_kernel_to_instance

    _apply_liger_kernel_to_instance(model=model, **options)


def same_training(theirs, ours, tolerance=2e-4, **options):
    ids = text(2, 19)
    labels = ids.masked_fill(ids % 3 == 0, -100)
    expected, actual = theirs(ids, labels=labels), ours(ids.cuda(), labels=labels.cuda(), **options)
    close(actual.loss, expected.loss, tolerance)
    (expected.loss / 3).backward(), (actual.loss / 3).backward()
    for our, their in zip(ours.parameters(), theirs.parameters(), strict=True):
        if their.requires_grad:
            close(our.grad, their.grad, tolerance)
    assert not [each["why"] for each in routes.snapshot()["fallbacks"] if "switched off" in each["why"]]
    return expected, actual, labels


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("Llama", {"tie_word_embeddings": True}),
        ("Gemma2", {"final_logit_softcapping": 2.0, "attn_logit_softcapping": None}),
        ("Granite", {"logits_scaling": 3.0}),
    ],
)
def test_training_skips_the_logits_and_evaluation_has_them(family, options):
    theirs, ours = twins(family, **options)
    request(ours, fused_linear_cross_entropy=True)
    expected, actual, labels = same_training(theirs, ours, return_token_accuracy=True)
    assert actual.logits is None and "logits" not in actual
    wanted = labels[:, 1:]
    close(actual.token_accuracy, (expected.logits[:, :-1].argmax(-1) == wanted)[wanted != -100].float().mean())
    ids = text(2, 19).cuda()
    close(ours.eval()(ids, labels=ids).logits, expected.logits)
    with torch.no_grad():
        assert ours(ids, labels=ids, skip_logits=True).logits is None
    assert [each["count"] for each in routes.snapshot()["fallbacks"] if each["what"] == "Liger"] == [1]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_with_a_bias_and_a_frozen_weight(dtype):
    theirs, ours = twins(initializer_range=0.05)
    for model in (theirs, ours):
        model.lm_head.bias = torch.nn.Parameter(torch.linspace(-1, 1, 64, device=model.device))
        model.lm_head.weight.requires_grad_(dtype == torch.float16)
    request(ours)
    with torch.autocast("cuda", dtype):
        assert same_training(theirs, ours, 5e-3)[1].logits is None


def test_under_two_bytes_for_each_logit():
    _, model = twins(vocab_size=16000, hidden_size=8, num_hidden_layers=1)
    request(model.bfloat16())
    ids = text(1, 512).cuda()
    model(ids, labels=ids).loss.backward()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    model(ids, labels=ids).loss.backward()
    assert (torch.cuda.max_memory_allocated() - before) / (512 * 16000) < 2


def test_a_hooked_projection_keeps_its_logits_with_a_notice():
    theirs, ours = twins()
    for model in (theirs, ours):
        model.lm_head.register_forward_hook(lambda *seen: 2 * seen[2])
    request(ours)
    with pytest.warns(npu_compat.FallbackWarning, match="holds all its logits"):
        assert same_training(theirs, ours)[1].logits is not None


def test_the_option_is_obeyed_and_copies_work():
    theirs, ours = twins()
    request(ours, fused_linear_cross_entropy=False, not_an_option=1)
    assert "forward" not in vars(ours)
    request(ours)
    assert same_training(copy.deepcopy(theirs), copy.deepcopy(ours))[1].logits is None
    same_training(theirs, pickle.loads(pickle.dumps(ours)))


@pytest.mark.parametrize("is_dispatched", [False, True])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_uses_its_own_weights(duplicate, is_dispatched):
    theirs, ours = twins()
    if is_dispatched:  # This is the form of accelerate's hooks.
        ours.forward = functools.partial(call_forward, ours)
    request(ours)
    twin = duplicate(ours)
    ours.lm_head.weight.data.mul_(3)
    assert same_training(theirs, twin)[1].logits is None


def call_forward(model, *args, **kwargs):
    return type(model).forward(model, *args, **kwargs)


def test_a_request_for_one_model_leaves_the_others_and_subclasses_their_logits():
    class WithZLoss(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels):
            outputs = super().forward(input_ids, labels=labels)
            outputs.loss = outputs.loss + outputs.logits.logsumexp(-1).mean()
            return outputs

    request(twins()[1])
    theirs, ours = twins()
    assert same_training(theirs, ours)[1].logits is not None
    theirs.__class__ = ours.__class__ = WithZLoss
    request(ours)
    with pytest.warns(npu_compat.FallbackWarning, match="not transformers' own"):
        same_training(theirs, ours)


def test_the_loss_sees_a_write_to_deferred_logits_after_a_look_without_gradients():
    from transformers.loss import loss_utils

    from npu_compat.integrations.transformers.deferred_logits import DeferredLogits

    results, labels = [], text(2, 5)
    for device, project in (("cuda", DeferredLogits), ("cpu", torch.nn.functional.linear)):
        torch.manual_seed(0)
        hidden, weight = (torch.randn(shape).to(device).requires_grad_() for shape in ((2, 5, 8), (64, 8)))
        logits = project(hidden, weight, None)
        with torch.no_grad():
            logits.argmax(-1)
        logits[..., :32] = -3
        loss = loss_utils.ForCausalLMLoss(logits, labels.to(device), 64)
        results.append([loss, *torch.autograd.grad(loss, [hidden, weight])])
    for ours, theirs in zip(*results, strict=True):
        close(ours, theirs)


def test_a_wrapper_round_the_loss_function_gets_real_logits():
    theirs, ours = twins()
    own = theirs.loss_function
    wrapper = functools.wraps(own)(lambda logits, **rest: own(2 * logits, **rest))
    theirs.loss_function = ours.loss_function = wrapper
    request(ours)
    with pytest.warns(npu_compat.FallbackWarning, match="chunked causal loss"):
        assert same_training(theirs, ours)[1].logits is not None


def test_a_request_before_the_model_is_built(tmp_path):
    from liger_kernel.transformers import AutoLigerKernelForCausalLM, apply_liger_kernel_to_qwen2

    for family, load in (("Qwen2", None), ("Mistral", AutoLigerKernelForCausalLM.from_pretrained)):
        cls, edits = getattr(transformers, f"{family}ForCausalLM"), Edits()
        theirs, ours = twins(family)
        edits.set(cls, "forward", cls.forward)
        try:
            if load:
                theirs.save_pretrained(tmp_path)
                ours = load(tmp_path, rope=True).cuda().train()
            else:
                apply_liger_kernel_to_qwen2(rms_norm=False)
            expected, actual, _ = same_training(theirs, ours)
        finally:
            edits.undo()
        assert actual.logits is None and expected.logits is not None


def test_the_trainer_with_lora(tmp_path):
    import peft

    def losses(use_liger_kernel):
        model = peft.get_peft_model(twins()[0], peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"))
        settings = transformers.TrainingArguments(
            tmp_path,
            max_steps=2,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            learning_rate=0.01,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            use_liger_kernel=use_liger_kernel,
        )
        data = [{"input_ids": row, "labels": row} for row in text(8, 12)]
        trainer = transformers.Trainer(model, settings, train_dataset=data, eval_dataset=data)
        trainer.train()
        return [each["loss"] for each in trainer.state.log_history[:2]] + [trainer.evaluate()["eval_loss"]]

    routes.FUSIONS.clear()
    assert losses(True) == pytest.approx(losses(False), abs=2e-3)
    fused = {name.rpartition(".")[2] for name, each in routes.FUSIONS.items() if each["fused"]}
    assert {"ForCausalLMLoss with its projection", "LlamaMLP", "LlamaRMSNorm", "apply_rotary_pos_emb"} <= fused


def test_ligers_layers_say_why_they_are_missing():
    with pytest.raises(ImportError, match=r"Liger does not load here .*triton"):
        from liger_kernel.transformers import LigerJSD  # noqa: F401


def test_a_liger_that_can_run_is_left_alone(tmp_path, monkeypatch):
    from npu_compat.core import hardware
    from npu_compat.core.table import Skip
    from npu_compat.integrations import liger

    (tmp_path / "triton" / "backends" / "ascend").mkdir(parents=True)
    (tmp_path / "triton" / "__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "triton", raising=False)
    monkeypatch.setattr(hardware, "is_emulated", lambda: False)
    with pytest.raises(Skip, match="its own Ascend kernels"):
        liger.serve(Edits())
