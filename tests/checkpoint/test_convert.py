import json
import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from checkpoint_support import (
    command,
    contents,
    deepseek_like,
    fp8_folder,
    fp8_settings,
    quantise,
    quantise_projections,
    read,
    report,
    save,
)
from npu_compat.checkpoint import floats, fp8, plan
from npu_compat.checkpoint.convert import convert

WEIGHT = "model.layers.0.mlp.up_proj.weight"


def relative_error(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def int8_modules(folder):
    return {name.removesuffix(".weight") for name, tensor in read(folder).items() if tensor.dtype == torch.int8}


needs_e8m0 = pytest.mark.skipif(not hasattr(torch, "float8_e8m0fnu"), reason="this torch has no float8_e8m0fnu")


@pytest.mark.parametrize("code", ["F8_E4M3", "F8_E5M2", pytest.param("F8_E8M0", marks=needs_e8m0)])
def test_every_byte_decodes_as_in_torch(code):
    expected = torch.arange(256, dtype=torch.uint8).view(getattr(torch, floats.NAMES[code])).float()
    np.testing.assert_array_equal(floats.to_float32(np.arange(256, dtype=np.uint8), code), expected.numpy())


def test_bf16_rounds_as_in_torch():
    upper = np.arange(1 << 16, dtype=np.uint32)[:, None] << 16
    values = (upper | np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)).view(np.float32)
    values = values[np.isfinite(values)]
    np.testing.assert_array_equal(floats.to_bf16(values), torch.from_numpy(values).bfloat16().view(torch.uint16))


sides = st.tuples(st.integers(1, 40), st.integers(1, 40))


@given(shape=sides, block=sides, piece=st.integers(1, 300), exponent=st.integers(-30, 25))
def test_any_shape_and_block(tmp_path_factory, shape, block, piece, exponent):
    root = tmp_path_factory.mktemp("shapes")
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(piece)) * 10.0**exponent
    weight[0, 0] = 1e-12 + weight.abs().max()
    codes, scales, dense = quantise(weight, block)
    save(root / "fp8", {WEIGHT: codes, f"{WEIGHT}_scale_inv": scales}, {"quantization_config": fp8_settings(block)}, 2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fp8, "_PIECE_ELEMENTS", piece)
        errors = {to: convert(root / "fp8", root / to, to)["worst_relative_error"] for to in ("bf16", "w8a8")}
    assert torch.equal(read(root / "bf16")[WEIGHT], dense.bfloat16())
    assert errors["bf16"] == pytest.approx(relative_error(dense.bfloat16(), dense), rel=1e-3, abs=1e-7)
    steps, scale = (read(root / "w8a8")[name] for name in (WEIGHT, f"{WEIGHT}_scale"))
    assert steps.dtype == torch.int8 and scale.shape == (shape[0], 1) and (scale > 0).all()
    assert ((steps * scale.double() - dense).abs() <= scale.double() * 0.5001).all()
    assert (steps.abs().amax(1)[dense.abs().amax(1) > 1e-30] >= 126).all()
    assert errors["w8a8"] == pytest.approx(relative_error(steps * scale.double(), dense), rel=1e-3, abs=1e-7)


def test_fp8_to_bf16(tmp_path, capfd):
    source, result = tmp_path / "fp8", tmp_path / "new" / "bf16"
    dense = fp8_folder(source)
    for file in ("templates/tools.jinja", "original/consolidated.pth", "original/params.json", "pytorch_model.bin"):
        (source / file).parent.mkdir(exist_ok=True)
        (source / file).write_text(file)
    before = contents(source)
    printed = command(capfd, "convert", source, result, "--to", "bf16")

    written = read(result)
    assert written.keys() == dense.keys()
    for name, tensor in dense.items():
        expected = tensor if name.endswith("correction_bias") else tensor.bfloat16()
        assert written[name].dtype == expected.dtype and torch.equal(written[name], expected)
    worst, where = max((relative_error(written[name], dense[name]), name) for name in dense)
    assert re.search(f"worst relative error +{worst:.3g} in {where}", printed.out)
    assert re.search("not copied +original, pytorch_model.bin", printed.out)
    assert "100%" in printed.err
    assert config_of(result) == {"model_type": "deepseek_v3", "torch_dtype": "bfloat16"}
    assert all(contents(result)[file] == before[file] for file in ("tokenizer.json", "templates/tools.jinja"))
    assert len({file.stat().st_mode for file in [*result.glob("*.*"), source / "tokenizer.json"]}) == 1
    assert contents(source) == before
    assert report(capfd, "verify", result)["whole"]


PROJECTIONS = {
    "model.layers.0.self_attn.kv_a_proj_with_mqa",
    "model.layers.0.mlp.gate_proj",
    "model.layers.1.mlp.experts.0.down_proj",
    "model.layers.1.mlp.experts.1.down_proj",
    "model.layers.1.mlp.shared_experts.up_proj",
    "model.layers.2.self_attn.o_proj",
}


def is_ignored(module, folder):
    ignore = config_of(folder)["quantization_config"]["ignore"]
    return any(re.match(entry[3:], module) if entry.startswith("re:") else entry == module for entry in ignore)


@pytest.mark.parametrize("source", ["fp8", "bf16"])
def test_w8a8_leaves_embeddings_heads_norms_and_routers(tmp_path, capsys, source):
    fp8_folder(tmp_path / "fp8")
    tensors = deepseek_like()
    save(tmp_path / "bf16", tensors, {})
    command(capsys, "convert", tmp_path / source, tmp_path / "out", "--to", "w8a8")
    assert int8_modules(tmp_path / "out") == PROJECTIONS
    written = read(tmp_path / "out")
    assert written.keys() == tensors.keys() | {f"{module}.weight_scale" for module in PROJECTIONS}
    for name, tensor in tensors.items():
        module = name.removesuffix(".weight")
        assert module in PROJECTIONS or torch.equal(written[name], tensor)
        assert tensor.ndim != 2 or is_ignored(module, tmp_path / "out") == (module not in PROJECTIONS)
    assert report(capsys, "verify", tmp_path / "out")["whole"]
    scale = "model.layers.0.mlp.gate_proj.weight_scale"
    save(
        tmp_path / "unscaled",
        {name: each for name, each in written.items() if name != scale},
        config_of(tmp_path / "out"),
    )
    assert scale in command(capsys, "verify", tmp_path / "unscaled", status=1).out


@pytest.mark.parametrize(
    ("key", "entry", "left"),
    [
        ("modules_to_not_convert", "model.layers.0.mlp.gate_proj", "gate_proj"),
        ("modules_to_not_convert", "mlp.gate", "nothing"),
        ("ignored_layers", "model.layers.1", "layers.1."),
        ("ignore", "re:.*shared_experts.*", "shared_experts"),
        ("exclude_modules", "*.self_attn.*", "self_attn"),
    ],
)
def test_what_the_source_excluded_stays_wide(tmp_path, capsys, key, entry, left):
    fp8_folder(tmp_path / "fp8", **{key: [entry]})
    command(capsys, "convert", tmp_path / "fp8", tmp_path / "out", "--to", "w8a8")
    assert int8_modules(tmp_path / "out") == {module for module in PROJECTIONS if left not in module}
    assert all(is_ignored(module, tmp_path / "out") == (left in module) for module in PROJECTIONS)


def test_a_layer_left_wide_stays_so_though_no_list_names_it(tmp_path, capsys):
    stored, _ = quantise_projections({WEIGHT: torch.randn(8, 8)}, (4, 4))
    wide = {f"{name}.weight": torch.randn(8, 8).bfloat16() for name in ("layers.1.mlp.up_proj", "visual.blocks.0.qkv")}
    text = {"dtype": "bfloat16", "quantization_config": fp8_settings([4, 4])}
    save(tmp_path / "fp8", stored | wide, {"text_config": text})
    command(capsys, "convert", tmp_path / "fp8", tmp_path / "out", "--to", "w8a8")
    assert int8_modules(tmp_path / "out") == {"model.layers.0.mlp.up_proj"}
    assert config_of(tmp_path / "out")["text_config"] == {"dtype": "bfloat16"}
    # Under the names that transformers gives them.
    for module, ignored in [("language_model.layers.1.mlp.up_proj", True), ("visual.blocks.0.qkv", True)]:
        assert is_ignored(f"model.{module}", tmp_path / "out") == ignored
    assert not is_ignored("model.language_model.layers.0.mlp.up_proj", tmp_path / "out")


def converted(tmp_path, tensors, settings):
    save(tmp_path / "fp8", tensors, {"quantization_config": settings})
    convert(tmp_path / "fp8", tmp_path / "out", "bf16")
    (result,) = read(tmp_path / "out").values()
    return result


@pytest.mark.parametrize(
    "stored_as", ["float32", "bfloat16", pytest.param("float8_e8m0fnu", marks=needs_e8m0), "uint8"]
)
@pytest.mark.parametrize("scale_name", ["m.weight_scale_inv", "m.scale"])
def test_ue8m0_scales(tmp_path, stored_as, scale_name):
    codes, scales, dense = quantise(torch.randn(20, 30), (8, 8), power_of_two=True)
    scales = (scales.log2() + 127 if stored_as == "uint8" else scales).to(getattr(torch, stored_as))
    result = converted(tmp_path, {"m.weight": codes, scale_name: scales}, fp8_settings([8, 8], scale_fmt="ue8m0"))
    assert torch.equal(result.float(), dense)


def test_one_scale_for_a_tensor_with_static_activations(tmp_path):
    codes, scales, dense = quantise(torch.randn(20, 30), (20, 30))
    tensors = {"m.weight": codes, "m.weight_scale_inv": scales[0, 0], "m.activation_scale": torch.tensor(0.5)}
    assert torch.equal(converted(tmp_path, tensors, fp8_settings(None, activation_scheme="static")), dense.bfloat16())


def test_fp8_by_channel_in_compressed_tensors(tmp_path):
    codes, scales, dense = quantise(torch.randn(20, 30), (1, 30))
    group = {"weights": {"type": "float", "num_bits": 8, "strategy": "channel"}}
    settings = {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}
    assert torch.equal(converted(tmp_path, {"m.weight": codes, "m.weight_scale": scales}, settings), dense.bfloat16())


def test_stacked_experts(tmp_path, capsys):
    codes, scales, dense = map(
        torch.stack, zip(*(quantise(torch.randn(20, 30), (8, 8)) for _ in range(3)), strict=True)
    )
    tensors = {"layers.0.experts.down_proj": codes, "layers.0.experts.down_proj_scale_inv": scales}
    assert torch.equal(converted(tmp_path, tensors, fp8_settings([8, 8])), dense.bfloat16())
    assert "--to bf16" in command(capsys, "convert", tmp_path / "fp8", tmp_path / "int8", "--to", "w8a8", status=2).err


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_wide_model_is_cast(tmp_path, dtype):
    tensors = {"w": torch.randn(5, 3), "scalar": torch.tensor(1.1), "empty": torch.empty(0, 3)}
    tensors = {name: tensor.to(getattr(torch, dtype)) for name, tensor in tensors.items()}
    save(tmp_path / "wide", {**tensors, "ids": torch.arange(3)}, {"dtype": dtype})
    convert(tmp_path / "wide", tmp_path / "out", "bf16")
    expected = {name: tensor.bfloat16() for name, tensor in tensors.items()} | {"ids": torch.arange(3)}
    torch.testing.assert_close(read(tmp_path / "out"), expected, rtol=0, atol=0)
    assert config_of(tmp_path / "out") == {"dtype": "bfloat16"}


def test_a_shard_that_grows_is_split(tmp_path, capsys, monkeypatch):
    dense = fp8_folder(tmp_path / "fp8", shards=1)
    monkeypatch.setattr(plan, "_UNSPLIT_BYTES", 0)
    assert report(capsys, "convert", tmp_path / "fp8", tmp_path / "out", "--to", "bf16")["shards"] == 2
    assert report(capsys, "verify", tmp_path / "out")["tensors"] == len(dense)


def test_a_cache_folder_of_links_gives_real_files(tmp_path, capsys):
    dense, snapshot = fp8_folder(tmp_path / "blobs"), tmp_path / "snapshots" / "abc"
    snapshot.mkdir(parents=True)
    for number, file in enumerate(sorted((tmp_path / "blobs").iterdir())):
        file.rename(file.with_name(str(number)))
        (snapshot / file.name).symlink_to(f"../../blobs/{number}")
    assert report(capsys, "verify", snapshot)["whole"]
    command(capsys, "convert", snapshot, tmp_path / "out", "--to", "bf16")
    assert read(tmp_path / "out").keys() == dense.keys()
    assert (tmp_path / "out" / "tokenizer.json").is_file()
    assert not any(file.is_symlink() for file in (tmp_path / "out").iterdir())
