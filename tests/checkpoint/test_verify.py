import json
import os
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

import support
from checkpoint_support import INDEX, command, deepseek_like, edit_json, edit_shard, fp8_folder, report, save

FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"  # In the first shard, and in the second.


@pytest.fixture
def folder(tmp_path):
    return save(tmp_path / "model", deepseek_like(), {"model_type": "deepseek_v3"}, shards=2)


@pytest.mark.parametrize("shards", [1, 3])
def test_a_whole_folder_is_described(tmp_path, capsys, shards):
    tensors = deepseek_like()
    save(tmp_path, tensors, {"model_type": "deepseek_v3"}, shards)
    found = report(capsys, "verify", tmp_path)
    assert (found["version"], found["whole"], found["problems"]) == (1, True, [])
    assert (found["model_type"], found["shards"], found["tensors"]) == ("deepseek_v3", shards, len(tensors))
    assert found["bytes"] == sum(file.stat().st_size for file in tmp_path.glob("*.safetensors"))
    assert found["parameters"] == sum(tensor.numel() for tensor in tensors.values())
    assert found["dtypes"] == {"bfloat16": len(tensors) - 1, "float32": 1}
    text = command(capsys, "verify", tmp_path).out
    assert all(part in text for part in ("deepseek_v3", f"{found['parameters']:,}", "bfloat16", "is whole"))


def test_scales_are_not_parameters_and_may_not_be_missing(tmp_path, capsys):
    dense = fp8_folder(tmp_path, shards=1)
    assert report(capsys, "verify", tmp_path)["parameters"] == sum(tensor.numel() for tensor in dense.values())
    scale = "model.layers.0.mlp.gate_proj.weight_scale_inv"
    edit_shard(tmp_path / "model.safetensors", lambda tensors: tensors.pop(scale))
    assert scale in command(capsys, "verify", tmp_path, status=1).out


def cut(path, size):
    os.truncate(path, size % path.stat().st_size)


def list_twice(folder):
    text = (folder / INDEX).read_text()
    (folder / INDEX).write_text(text.replace('"weight_map": {', f'"weight_map": {{"{HEAD}": "{SECOND}", '))


def point_at(folder, file):
    edit_json(folder / INDEX, lambda index: index["weight_map"].update({HEAD: str(file)}))


def add(path, **tensors):
    edit_shard(path, lambda held: held.update(tensors))


def replace(path, make):
    path.unlink()
    make(path)


def recode(path, encoding):
    path.write_text(path.read_text(), encoding)


def load_copy(path):
    return {name: tensor.clone() for name, tensor in load_file(path).items()}


DAMAGE = {
    "shard missing": (lambda f: (f / FIRST).unlink(), FIRST, HEAD, "missing"),
    "tensor missing": (lambda f: edit_shard(f / FIRST, lambda t: t.pop(HEAD)), FIRST, HEAD, "missing"),
    "tensor extra": (lambda f: add(f / FIRST, stray=torch.ones(1)), FIRST, "stray", "extra"),
    "tensor doubled": (lambda f: add(f / SECOND, **{HEAD: torch.ones(1)}), SECOND, HEAD, "doubled"),
    "tensor elsewhere": (lambda f: point_at(f, SECOND), SECOND, HEAD, f"it is in {FIRST}"),
    "listed twice": (list_twice, INDEX, HEAD, "doubled"),
    "data cut": (lambda f: cut(f / FIRST, -1), FIRST, "model.layers.2.self_attn.o_proj.weight", "truncated"),
    "header cut": (lambda f: cut(f / FIRST, 30), FIRST, HEAD, "truncated"),
    "empty file": (lambda f: cut(f / FIRST, 0), FIRST, HEAD, "truncated"),
    "zeroed file": (lambda f: (f / FIRST).write_bytes(bytes(999)), FIRST, HEAD, "header"),
    "bytes appended": (lambda f: os.truncate(f / FIRST, 99_999), FIRST, HEAD, "rejects"),
    "LFS pointer": (lambda f: (f / FIRST).write_text("version 1\noid 0\n"), FIRST, HEAD, "git lfs pull"),
    "index missing": (lambda f: (f / INDEX).unlink(), INDEX, None, "missing"),
    "index cut": (lambda f: cut(f / INDEX, -5), INDEX, None, "JSON"),
    "index without map": (lambda f: (f / INDEX).write_text('{"weight_map": []}'), INDEX, None, "weight_map"),
    "index leads up": (lambda f: point_at(f, f"../model/{FIRST}"), INDEX, HEAD, "outside"),
    "index absolute": (lambda f: point_at(f, f / FIRST), INDEX, HEAD, "outside"),
    "config missing": (lambda f: (f / "config.json").unlink(), "config.json", None, "missing"),
    "config not an object": (lambda f: (f / "config.json").write_text("[]"), "config.json", None, "object"),
    "config is a folder": (lambda f: replace(f / "config.json", os.mkdir), "config.json", None, "regular"),
    "config is a pipe": (lambda f: replace(f / "config.json", os.mkfifo), "config.json", None, "regular"),
    "config with a mark": (lambda f: recode(f / "config.json", "utf-8-sig"), "config.json", None, "byte-order"),
    "config in GBK": (lambda f: (f / "config.json").write_text('{"模型": 1}', "gbk"), "config.json", None, "UTF-8"),
    "model type a list": (lambda f: (f / "config.json").write_text('{"model_type": []}'), "config.json", None, "str"),
    "no model type": (lambda f: (f / "config.json").write_text('{"architectures": []}'), "config.json", None, "type"),
    "index in UTF-16": (lambda f: recode(f / INDEX, "utf-16"), INDEX, None, "UTF-16"),
    "index without metadata": (lambda f: edit_json(f / INDEX, lambda i: i.pop("metadata")), INDEX, None, "metadata"),
    "index renamed": (lambda f: (f / INDEX).rename(f / f"my-{INDEX}"), f"my-{INDEX}", None, "rename"),
    "no format": (lambda f: save_file(load_copy(f / FIRST), f / FIRST, {"step": "9"}), FIRST, None, "format"),
    "tokenizer cut": (lambda f: (f / "tokenizer.json").write_text('{"a": [1, '), "tokenizer.json", None, "JSON"),
    "tokenizer a pointer": (lambda f: (f / "tokenizer.json").write_text("version 1"), "tokenizer.json", None, "lfs"),
    "tokenizer's config with a mark": (
        lambda f: (f / "tokenizer_config.json").write_text("{}", "utf-8-sig"),
        *("tokenizer_config.json", None, "byte-order"),
    ),
    "stale single file": (
        lambda f: save_file({"old": torch.ones(1)}, f / "model.safetensors"),
        *("model.safetensors", "old", "would load this"),
    ),
    "stale shard": (
        lambda f: save_file({"old": torch.ones(1)}, f / "model-00003-of-00003.safetensors"),
        *("model-00003-of-00003.safetensors", "old", "extra"),
    ),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_is_named(folder, capsys, kind):
    harm, file, tensor, words = DAMAGE[kind]
    harm(folder)
    problems = report(capsys, "verify", folder, status=1)["problems"]
    assert any((p["file"], p["tensor"]) == (file, tensor) and words in p["message"] for p in problems), problems
    assert ": ".join(filter(None, [file, tensor])) in command(capsys, "verify", folder, status=1).out


def test_a_conversion_mends_what_only_stops_transformers(folder, tmp_path, capsys):
    for kind in ("config with a mark", "index without metadata", "index in UTF-16", "no format"):
        DAMAGE[kind][0](folder)
    command(capsys, "convert", folder, tmp_path / "out", "--to", "bf16")
    assert report(capsys, "verify", tmp_path / "out")["whole"]


@pytest.mark.parametrize("file", ["config.json", INDEX])
@pytest.mark.parametrize(
    ("harm", "words"),
    [
        (lambda path: path.write_text('{"a":' * 65 + "1" + "}" * 65), "64 levels"),
        (lambda path: path.write_text('{"a":' + "[" * 200_000), "64 levels"),
        (lambda path: os.truncate(path, 10**11), "limit"),
    ],
    ids=["deep", "deeper than Python's stack", "large"],
)
def test_a_file_beyond_the_limits_is_refused(folder, tmp_path, capsys, file, harm, words):
    harm(folder / file)
    for arguments in (["verify", folder], ["convert", folder, tmp_path / "out", "--to", "bf16"]):
        message = command(capsys, *arguments, status=2).err
        assert file in message and words in message
    assert not (tmp_path / "out").exists()


def test_a_config_at_the_limit_of_nesting_is_converted(folder, tmp_path, capsys):
    (folder / "config.json").write_text('{"a":' * 64 + "1" + "}" * 64)
    command(capsys, "convert", folder, tmp_path / "out", "--to", "bf16")


def test_names_and_contents_are_printed_as_text(folder, capsys):
    (folder / "config.json").write_text(json.dumps({"model_type": "llama\x1b[2J\x9b"}))
    (folder / "\x1b[31m\nhead.safetensors").touch()
    printed = command(capsys, "verify", folder).out
    assert r"llama\x1b[2J\x9b" in printed and r"\x1b[31m\nhead" in printed


FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e5m2, torch.float8_e4m3fn]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_nan_and_infinity_are_counted_to_the_last_value(tmp_path, capsys, dtype):
    values = torch.full((1_100_001,), torch.finfo(dtype).min, dtype=torch.float64)
    others = {"ids": torch.full((3,), -1), "scalar": torch.tensor(1.0), "empty": torch.empty(0, 4)}
    save(tmp_path, {"w": values.to(dtype), **others}, {})
    assert report(capsys, "verify", tmp_path)["whole"]
    values[0], values[-2], values[-1] = float("nan"), -float("nan"), -float("inf")
    stored = values.to(dtype)
    nans, infinities = int(stored.double().isnan().sum()), int(stored.double().isinf().sum())
    save(tmp_path, {"w": stored, **others}, {})
    (problem,) = report(capsys, "verify", tmp_path, status=1)["problems"]
    assert (problem["file"], problem["tensor"]) == ("model.safetensors", "w")
    assert problem["message"].startswith(f"{nans} NaN" + (f" and {infinities} infinite" if infinities else " among"))


def test_weights_that_zero3_left_empty_are_damage(tmp_path, capsys):
    save(tmp_path, {"a.weight": torch.empty(0), "b.weight": torch.empty(0), "b.bias": torch.ones(2)}, {})
    assert "ZeRO-3" in command(capsys, "verify", tmp_path, status=1).out


def test_companion_files_are_noted(folder, capsys):
    save_file({"value.weight": torch.ones(2)}, folder / "value_head.safetensors")
    shutil.copy(folder / FIRST, folder / "model.fp16.safetensors")
    assert len(report(capsys, "verify", folder)["notes"]) == 2


def test_an_adapter_is_verified(tmp_path, capsys):
    save_file({"lora_A.weight": torch.ones(2, 3)}, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text("{}")
    assert report(capsys, "verify", tmp_path)["parameters"] == 6


def test_what_is_no_checkpoint_could_not_run(tmp_path, folder, capsys):
    assert "no folder" in command(capsys, "verify", tmp_path / "absent", status=2).err
    assert "not a folder" in report(capsys, "verify", folder / FIRST, status=2)["error"]
    torch.save(load_file(folder / FIRST), tmp_path / "pytorch_model.bin")
    assert "pickled" in command(capsys, "verify", tmp_path, status=2).err
    assert "--load" in command(capsys, "verify", folder, "--trust-remote-code", status=2).err


@pytest.mark.parametrize("package", ["safetensors", "numpy", "tqdm"])
def test_a_missing_extra_is_named(folder, capsys, monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    message = command(capsys, "verify", folder, status=2).err
    assert package in message and "npu-compat[checkpoint]" in message


def test_verify_and_convert_need_neither_torch_nor_a_card(tmp_path):
    fp8_folder(tmp_path / "fp8")
    done = support.python(
        """
        import sys
        sys.modules["torch"] = None
        from npu_compat.cli import main
        assert main(["checkpoint", "convert", "fp8", "out", "--to", "w8a8"]) == 0
        print("---")
        assert main(["checkpoint", "verify", "out", "--json"]) == 0
        assert main(["checkpoint", "verify", "out", "--load"]) == 2
        """,
        env=support.laptop_environment(),
        cwd=tmp_path,
    )
    assert json.loads(done.stdout.split("---")[1])["dtypes"]["int8"] == 6
    assert "--load needs torch" in done.stderr
