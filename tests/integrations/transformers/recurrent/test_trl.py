"""TRL trains hybrid models on packed rows, with the losses that their separate samples give on the CPU."""

import copy
import os

import pytest
import torch

from tiny_hybrids import OPTIONS, hybrid_twins

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:npu_compat")]


@pytest.fixture(autouse=True)
def _accelerate_chooses_its_device_again():
    from accelerate.state import AcceleratorState

    before = dict(os.environ)
    AcceleratorState._reset_state(reset_partial_state=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    for name in os.environ.keys() - before.keys():
        del os.environ[name]


def tokenizer():
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"<pad>": 0, "<s>": 1, "</s>": 2}, "<pad>"))
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", bos_token="<s>", eos_token="</s>")


@pytest.mark.parametrize("family", [name for name in ("Qwen3_5Text", "Qwen3Next", "Bamba") if name in OPTIONS])
def test_packed_training_and_then_generation(family, tmp_path):
    import trl
    from datasets import Dataset

    reference, model = hybrid_twins(family, "flash_attention_2")
    samples = [torch.randint(8, 60, (length,)) for length in (20, 2, 9, 30, 3, 17)]
    steps, rate = 3, 0.1
    settings = trl.SFTConfig(
        str(tmp_path),
        packing=True,
        max_length=48,
        per_device_train_batch_size=len(samples),  # Every step sees every sample.
        max_steps=steps,
        optim="sgd",
        learning_rate=rate,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        bf16=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    rows = Dataset.from_list([{"input_ids": sample.tolist()} for sample in samples])
    trainer = trl.SFTTrainer(copy.deepcopy(model), settings, train_dataset=rows, processing_class=tokenizer())
    trainer.train()

    optimizer, expected = torch.optim.SGD(reference.parameters(), rate), []
    for _ in range(steps):
        logits = torch.cat([reference(sample[None], use_cache=False).logits[0, :-1] for sample in samples])
        loss = torch.nn.functional.cross_entropy(logits, torch.cat([sample[1:] for sample in samples]))
        optimizer.zero_grad(), loss.backward(), optimizer.step()
        expected.append(loss.item())
    assert [entry["loss"] for entry in trainer.state.log_history[:steps]] == pytest.approx(expected, rel=2e-4)
    assert expected[-1] < expected[0] - 0.1

    options = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False, "use_cache": True}
    tokens = trainer.model.eval().generate(samples[2][None].cuda(), **options)
    assert tokens.tolist() == reference.generate(samples[2][None], **options).tolist()
