import itertools
import os
import shutil
import signal
import subprocess
import sys
import types

import pytest
import torch

import support
from checkpoint_support import INDEX, command, contents, edit_json, edit_shard, fp8_folder, read, report, save
from npu_compat.checkpoint import shard
from npu_compat.checkpoint.destination import RECORD

SHARDS = [f"model-{n:05}-of-00003.safetensors" for n in (1, 2, 3)]
WEIGHT = "model.layers.0.mlp.gate_proj.weight"


@pytest.fixture
def source(tmp_path):
    fp8_folder(tmp_path / "source")
    return tmp_path / "source"


@pytest.fixture
def refusal(tmp_path, capsys):
    """The message of a conversion that must fail and change nothing."""

    def run(source, destination=tmp_path / "out", to="bf16", status=2):
        before = sorted(tmp_path.rglob("*")), contents(tmp_path)
        message = command(capsys, "convert", source, destination, "--to", to, status=status).err
        assert (sorted(tmp_path.rglob("*")), contents(tmp_path)) == before
        return message

    return run


@pytest.fixture
def unfinished(source, tmp_path, capsys, monkeypatch):
    """A conversion that ran out of disk after its first shard."""
    write, calls = shard.write, itertools.count()

    def write_once(path, tensors):
        write(path, tensors)
        if next(calls):
            raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(shard, "write", write_once)
        assert "No space" in command(capsys, "convert", source, tmp_path / "out", "--to", "bf16", status=2).err
    return tmp_path / "out"


def holder(folder, name):
    return next(folder / file for file in SHARDS if name in (t.name for t in shard.read_tensors(folder / file, file)))


def test_destinations_that_are_refused(source, tmp_path, refusal):
    (tmp_path / "link").symlink_to(source)
    for inside in (source, source / "bf16", tmp_path / "link" / "a" / "b"):
        assert "never changed" in refusal(source, inside)
    assert "holds other files" in refusal(source, tmp_path)
    (tmp_path / "file").write_text("mine")
    assert "not a folder" in refusal(source, tmp_path / "file")
    shutil.copytree(source, tmp_path / "out")
    assert "holds other files (config.json" in refusal(source)


def test_too_little_disk_is_refused(source, tmp_path, capsys, refusal, monkeypatch):
    size = report(capsys, "convert", source, tmp_path / "measured", "--to", "bf16")["bytes"]
    monkeypatch.setattr(shutil, "disk_usage", lambda path: types.SimpleNamespace(free=size))
    assert "too little disk" in refusal(source)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"quant_method": "awq"}, "'awq'"),
        ({"quant_method": "compressed-tensors", "format": "pack-quantized"}, "pack-quantized"),
        ({"fmt": "e2m1"}, "e2m1"),
        ({"expert_dtype": "fp4"}, "fp4"),
        ({"weight_block_size": [16, 0]}, "block size"),
        (None, "no quantization_config"),
    ],
)
def test_unknown_schemes_are_refused(source, refusal, change, words):
    def edit(config):
        config["quantization_config"] = change and config["quantization_config"] | change

    edit_json(source / "config.json", edit)
    message = refusal(source)
    assert "unknown quantisation scheme" in message and words in message


def test_our_own_int8_is_refused(source, tmp_path, capsys, refusal):
    command(capsys, "convert", source, tmp_path / "int8", "--to", "w8a8")
    assert "int-quantized" in refusal(tmp_path / "int8")


def test_models_without_linear_layers_are_refused(tmp_path, refusal):
    gpt2 = save(tmp_path / "gpt2", {"h.0.attn.c_attn.weight": torch.ones(4, 12)}, {"model_type": "gpt2"})
    assert "Conv1D" in refusal(gpt2, to="w8a8")
    assert "no linear layer" in refusal(save(tmp_path / "bare", {"w": torch.ones(4, 4)}, {}), to="w8a8")


@pytest.mark.parametrize("way", ["..", "absolute", "link"])
def test_an_index_that_leaves_the_folder_is_refused(source, tmp_path, refusal, way):
    (source / SHARDS[0]).rename(tmp_path / SHARDS[0])
    (source / "link").symlink_to(tmp_path)
    outside = f"{tmp_path if way == 'absolute' else way}/{SHARDS[0]}"
    (source / INDEX).write_text((source / INDEX).read_text().replace(SHARDS[0], outside))
    assert f"{outside}' is outside the folder" in refusal(source)


def test_a_damaged_source_is_refused(source, refusal):
    edit_json(source / "config.json", lambda config: config["quantization_config"].update(weight_block_size=[32, 32]))
    assert "_scale_inv: its shape is" in refusal(source, status=1)
    os.truncate(source / SHARDS[2], 3000)
    assert f"{SHARDS[2]}: " in refusal(source, status=1)


@pytest.mark.parametrize("name", [WEIGHT, f"{WEIGHT}_scale_inv", "model.layers.2.shared_head.head.weight"])
@pytest.mark.parametrize("to", ["bf16", "w8a8"])
def test_nan_stops_the_conversion(source, tmp_path, capsys, name, to):
    edit_shard(holder(source, name), lambda tensors: tensors[name][-1].fill_(float("nan")))
    assert f"{name}: it holds NaN" in command(capsys, "convert", source, tmp_path / "out", "--to", to, status=1).err
    assert "unfinished" in command(capsys, "verify", tmp_path / "out", status=1).out


def test_resuming_keeps_what_is_done(source, unfinished, tmp_path, capsys):
    kept = (unfinished / SHARDS[0]).stat()
    resumed = report(capsys, "convert", source, unfinished, "--to", "bf16")
    unbroken = report(capsys, "convert", source, tmp_path / "unbroken", "--to", "bf16")
    assert resumed["resumed_shards"] == 1 and resumed["worst_relative_error"] == unbroken["worst_relative_error"]
    assert (unfinished / SHARDS[0]).stat().st_ino == kept.st_ino
    assert contents(unfinished) == contents(tmp_path / "unbroken")
    assert report(capsys, "convert", source, unfinished, "--to", "bf16")["resumed_shards"] == 3
    os.truncate(unfinished / SHARDS[1], 100)
    assert report(capsys, "convert", source, unfinished, "--to", "bf16")["resumed_shards"] == 2
    assert contents(unfinished) == contents(tmp_path / "unbroken")


def test_running_a_complete_conversion_again_keeps_later_edits(source, tmp_path, capsys):
    command(capsys, "convert", source, tmp_path / "out", "--to", "bf16")
    edit_json(tmp_path / "out" / "config.json", lambda config: config.update(use_cache=False))
    edited = contents(tmp_path / "out")
    command(capsys, "convert", source, tmp_path / "out", "--to", "bf16")
    assert contents(tmp_path / "out") == edited


def test_resuming_something_else_is_refused(source, unfinished, refusal):
    assert "to bf16, not to w8a8" in refusal(source, to="w8a8")
    (unfinished / "notes.txt").write_text("mine")
    assert "notes.txt" in refusal(source)
    (unfinished / "notes.txt").unlink()
    os.utime(source / SHARDS[0], ns=(0, 0))
    assert f"before {SHARDS[0]} changed" in refusal(source)
    edit_json(source / "config.json", lambda config: config.update(hidden_size=1))
    assert "before it changed" in refusal(source)
    edit_json(unfinished / RECORD, lambda record: record.update(version=2))
    assert "another version" in refusal(source)
    (unfinished / RECORD).write_text("{")
    assert "cannot be read" in refusal(source)


def test_a_bad_source_shard_can_be_replaced_without_starting_again(tmp_path, capsys):
    tensors = {"a": torch.ones(2).bfloat16(), "b": torch.full((2,), float("nan")).bfloat16()}
    source = save(tmp_path / "source", tensors, {}, shards=2)
    command(capsys, "convert", source, tmp_path / "out", "--to", "bf16", status=1)
    edit_shard(source / "model-00002-of-00002.safetensors", lambda held: held["b"].fill_(2))
    assert report(capsys, "convert", source, tmp_path / "out", "--to", "bf16")["resumed_shards"] == 1
    assert read(tmp_path / "out")["b"].tolist() == [2, 2]


# Each child signals itself just before its Nth change to the disk.
SIGNALLED = """
import itertools, os, sys
from npu_compat.checkpoint import convert
from npu_compat.cli import main

def run(signal, moment, destination):
    changes = itertools.count()
    def watch(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (writes or event in ("os.rename", "os.remove", "os.mkdir", "os.rmdir")) and next(changes) == moment:
            os.kill(os.getpid(), signal)
    sys.addaudithook(watch)
    os._exit(main(["checkpoint", "convert", "source", destination, "--to", "bf16"]))
"""
KILL_AT_EVERY_MOMENT = """
for moment in itertools.count():
    if not os.fork():
        run(9, moment, f"killed{moment}")
    if os.wait()[1] != 9:
        break
print(moment)
"""


@pytest.mark.parametrize("shards", [1, 3])
def test_sigkill_at_any_moment(tmp_path, capsys, shards):
    source = tmp_path / "source"
    fp8_folder(source, shards)
    command(capsys, "convert", source, tmp_path / "unbroken", "--to", "bf16")
    whole = contents(tmp_path / "unbroken")
    done = support.python(SIGNALLED + KILL_AT_EVERY_MOMENT, env=support.laptop_environment(), cwd=tmp_path)
    moments = int(done.stdout.split()[-1])
    assert moments > 15
    for folder in (tmp_path / f"killed{moment}" for moment in range(moments)):
        if (folder / "config.json").exists():
            assert contents(folder).items() >= whole.items()
        else:
            command(capsys, "verify", folder, status=1 if folder.exists() and any(folder.iterdir()) else 2)
        command(capsys, "convert", source, folder, "--to", "bf16")
        assert contents(folder) == whole


def test_a_second_run_at_once_is_refused(source, tmp_path, capsys, refusal):
    script = SIGNALLED + f"run({signal.SIGSTOP.value}, 14, 'out')"
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, env=support.laptop_environment()) as first:
        try:
            assert os.WIFSTOPPED(os.waitpid(first.pid, os.WUNTRACED)[1])
            assert "another conversion is writing" in refusal(source)
        finally:
            first.send_signal(signal.SIGCONT)
    assert first.returncode == 0
    assert report(capsys, "verify", tmp_path / "out")["whole"]


def test_ctrl_c_says_how_to_resume(source, tmp_path):
    # A shell's background job inherits an ignored SIGINT.
    script = SIGNALLED + "import signal; signal.signal(2, signal.default_int_handler); run(2, 14, 'out')"
    done = support.python(script, env=support.laptop_environment(), cwd=tmp_path, status=130)
    assert "again to resume" in done.stderr and "Traceback" not in done.stderr
