import os

import pytest
import torch

import support
from checkpoint_support import command, edit_json, edit_shard, report, save, save_model_twice, tiny_model


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "deepseek_v3"])
def test_whole_models_are_rebuilt(tmp_path, capsys, kind):
    model = tiny_model(kind)
    for folder in save_model_twice(tmp_path, model):
        expected = {"class": type(model).__name__, "missing": [], "unexpected": [], "mismatched": []}
        assert report(capsys, "verify", folder, "--load")["load"] == expected


def test_missing_unexpected_and_misshapen_weights_are_named(tmp_path, capsys):
    def harm(tensors):
        del tensors["model.norm.weight"]
        tensors["model.stray.weight"] = torch.ones(2)
        tensors["model.layers.1.mlp.up_proj.weight"] = torch.ones(3, 48)
        tensors["model.layers.2.enorm.weight"] = torch.ones(48)

    tiny_model("llama").save_pretrained(tmp_path)
    edit_shard(tmp_path / "model.safetensors", harm)
    edit_json(tmp_path / "config.json", lambda config: config.update(num_nextn_predict_layers=1))
    assert report(capsys, "verify", tmp_path)["whole"]
    found = report(capsys, "verify", tmp_path, "--load", status=1)
    assert [problem["tensor"] for problem in found["problems"]] == [
        *found["load"]["missing"], *found["load"]["unexpected"], *found["load"]["mismatched"]
    ] == ["model.norm.weight", "model.stray.weight", "model.layers.1.mlp.up_proj.weight"]  # fmt: skip
    assert "multi-token prediction" in found["notes"][0]


def test_a_missing_expert_is_damage(tmp_path, capsys):
    tiny_model("qwen3_moe").save_pretrained(tmp_path)
    edit_shard(tmp_path / "model.safetensors", lambda held: held.pop("model.layers.1.mlp.experts.1.up_proj.weight"))
    assert "model.layers.1.mlp.experts" in command(capsys, "verify", tmp_path, "--load", status=1).out


OWN_CODE = """
import pathlib, torch, transformers
pathlib.Path({mark!r}).touch()
print("the model's code says hello")

class OwnConfig(transformers.PretrainedConfig):
    model_type = "own"

class OwnModel(transformers.PreTrainedModel):
    config_class = OwnConfig
    def __init__(self, config):
        super().__init__(config)
        self.layer = torch.nn.Linear(2, 3, bias=False)
        self.post_init()
"""


def test_own_code_runs_only_when_trusted_and_cann_is_not_needed(tmp_path, capsys):
    code = {"AutoConfig": "own.OwnConfig", "AutoModel": "own.OwnModel"}
    config = {"model_type": "own", "architectures": ["OwnModel"], "auto_map": code}
    folder, mark = save(tmp_path / "model", {"layer.weight": torch.ones(3, 2)}, config), tmp_path / "ran"
    (folder / "own.py").write_text(OWN_CODE.format(mark=str(mark)))
    assert "--trust-remote-code" in command(capsys, "verify", folder, "--load", status=2).err
    assert not mark.exists()

    # torch_npu is installed, and cannot load.
    import torch_npu

    site = os.path.dirname(torch_npu.__path__[0])
    environment = support.laptop_environment(PYTHONPATH=site, HF_MODULES_CACHE=tmp_path / "modules")
    done = support.cli("checkpoint", "verify", folder, "--load", "--trust-remote-code", "--json", env=environment)
    assert mark.exists()
    assert done.stdout.startswith("{") and '"class": "OwnModel"' in done.stdout


def test_an_unknown_architecture_could_not_run(tmp_path, capsys):
    save(tmp_path, {"w": torch.ones(1)}, {"model_type": "nothing_known"})
    assert "nothing_known" in command(capsys, "verify", tmp_path, "--load", status=2).err
