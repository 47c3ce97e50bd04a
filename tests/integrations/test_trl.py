"""TRL's trainers and QLoRA on the card. Each step's loss and gradient norm are those of the same job on the CPU."""

import os

import pytest
import torch

from npu_compat.core import routes
from support import on_card

pytestmark = pytest.mark.filterwarnings("ignore:npu_compat")

WORDS = ["<pad>", "<eos>", *(f"w{index}" for index in range(30))]


def sentence(first, length):
    return " ".join(WORDS[2 + (first + index) % 30] for index in range(length))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    folder = tmp_path_factory.mktemp("llama")
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=len(WORDS), pad_token_id=0, eos_token_id=1, initializer_range=0.1, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    names = ["input_ids", "attention_mask"]
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<eos>", model_input_names=names
    )
    tokenizer.save_pretrained(folder)
    return str(folder)


def reset_accelerate():
    """accelerate keeps its device for the whole process, and transformers 4 keeps its precision in the environment."""
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)
    for name in [name for name in os.environ if name.startswith("ACCELERATE_")]:
        del os.environ[name]


@pytest.fixture
def train(folder, tmp_path):
    """Returns a function that runs one of TRL's trainers, and gives its model and its log."""
    import trl
    from datasets import Dataset
    from transformers import AutoTokenizer

    def train(method, device, rows, loading=None, parts=None, **settings):
        reset_accelerate()
        torch.manual_seed(0)
        config = getattr(trl, f"{method}Config")(
            str(tmp_path),
            max_steps=4,
            learning_rate=3e-3,
            per_device_train_batch_size=4,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            use_cpu=device == "cpu",
            model_init_kwargs={"device_map": device, **(loading or {})},
            **{"bf16": device == "cuda", **settings},
        )
        trainer = getattr(trl, f"{method}Trainer")(
            folder,
            args=config,
            train_dataset=Dataset.from_list(rows),
            processing_class=AutoTokenizer.from_pretrained(folder),
            **(parts or {}),
        )
        trainer.train()
        if device == "cuda":
            on_card(*trainer.model.parameters())
        return trainer.model, [entry for entry in trainer.state.log_history if "loss" in entry]

    yield train
    reset_accelerate()


def same_logs(actual, expected, tolerance, names=("loss", "grad_norm")):
    assert len(actual) == len(expected) == 4
    for name in names:
        wanted = pytest.approx([entry[name] for entry in expected], rel=tolerance, abs=tolerance / 10)
        assert [entry[name] for entry in actual] == wanted, name


TEXTS = [{"text": sentence(first, 3 + first % 7)} for first in range(24)]


def test_sft_with_packing(train):
    packing = {"packing": True, "max_length": 24}
    _, actual = train("SFT", "cuda", TEXTS, {"attn_implementation": "flash_attention_2"}, **packing)
    assert any("TND" in route for route in routes.ATTENTION), routes.ATTENTION
    _, expected = train("SFT", "cpu", TEXTS, {"attn_implementation": "eager"}, **packing)
    same_logs(actual, expected, 0.02)
    assert actual[-1]["loss"] < actual[0]["loss"] - 0.3


def test_dpo(train):
    rows = [
        {
            "prompt": sentence(first, 2 + first),
            "chosen": f" {sentence(9, 4)}",
            "rejected": f" {sentence(20, 2 + first)}",
        }
        for first in range(4)
    ]
    (_, actual), (_, expected) = (train("DPO", device, rows) for device in ("cuda", "cpu"))
    same_logs(actual, expected, 0.03)
    assert actual[-1]["loss"] < actual[0]["loss"] - 0.2


def test_grpo(train, monkeypatch):
    """The card's random stream is not the CPU's, so both runs draw their tokens from one generator on the host."""
    generator, multinomial = torch.Generator(), torch.multinomial

    def draw(weights, num_samples):
        return multinomial(weights.cpu(), num_samples, generator=generator).to(weights.device)

    def reward(completion_ids, **_):
        return [sum(tokens) / 100 for tokens in completion_ids]

    def run(device):
        generator.manual_seed(0)
        rows = [{"prompt": sentence(first, 2 + first)} for first in range(4)]
        sizes = {"num_generations": 2, "max_completion_length": 6}
        return train("GRPO", device, rows, parts={"reward_funcs": reward}, bf16=False, beta=0.1, **sizes)[1]

    monkeypatch.setattr(torch, "multinomial", draw)
    actual = run("cuda")
    same_logs(actual, run("cpu"), 1e-3, ("loss", "grad_norm", "reward", "kl"))
    assert actual[-1]["kl"] > 0


@pytest.mark.parametrize("bits", [4, 8])
def test_lora_on_quantised_weights_with_a_paged_optimizer(train, bits):
    from peft import LoraConfig
    from transformers import BitsAndBytesConfig

    def run(device):
        nf4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": "bfloat16"}
        quantisation = BitsAndBytesConfig(load_in_4bit=bits == 4, load_in_8bit=bits == 8, **nf4)
        # Matrices of this rank are large enough for 8-bit state.
        lora = LoraConfig(r=64, lora_alpha=64, target_modules="all-linear", task_type="CAUSAL_LM")
        loading = {"quantization_config": quantisation}
        return train("SFT", device, TEXTS[:4], loading, {"peft_config": lora}, optim="paged_adamw_8bit")

    (model, actual), (_, expected) = run("cuda"), run("cpu")
    stored = model.get_base_model().model.layers[0].mlp.up_proj.base_layer.weight
    assert stored.dtype == {4: torch.uint8, 8: torch.int8}[bits]
    same_logs(actual, expected, 0.05)
    assert actual[-1]["loss"] < actual[0]["loss"] - 0.3
