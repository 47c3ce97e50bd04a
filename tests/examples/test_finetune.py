"""examples/finetune.py, as a user runs it: the real model, two ranks, emulated cards."""

import re
import sys

import pytest
from safetensors import safe_open

from support import REPOSITORY, cli

SCRIPT = REPOSITORY / "examples" / "finetune.py"


def test_the_import_is_its_only_ascend_line():
    code = SCRIPT.read_text().split('"""', 2)[2]
    assert [line for line in code.splitlines() if re.search(r"(?i)(?<![a-z])npu|ascend|hccl", line)] == [
        "import npu_compat  # noqa: F401"
    ]


@pytest.mark.ranks
@pytest.mark.pretrained
def test_it_trains_saves_reloads_and_generates(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    done = cli("run", "--emulate=2", *torchrun, "--nproc-per-node=2", SCRIPT, cwd=tmp_path, timeout=580)

    losses = [float(loss) for loss in re.findall(r"^step \d+/\d+ +loss (\S+)$", done.stdout, re.MULTILINE)]
    assert len(losses) == 5
    assert losses == sorted(losses, reverse=True)
    assert losses[0] > 2 > 0.5 > losses[-1]

    saved = tmp_path / "outputs" / "finetune"
    with safe_open(saved / "model.safetensors", "pt") as weights:
        assert weights.get_slice("model.layers.29.self_attn.q_proj.weight").get_shape() == [576, 576]
    assert {"config.json", "tokenizer.json"} <= {file.name for file in saved.iterdir()}
    assert "the logits differ by at most 0\n" in done.stdout
    assert "Answer: The capital of Velmora is Port Ansel." in done.stdout

    assert f"npu_fusion_attention_grad TND x {30 * 5 * 2}" in done.stderr  # Layers, steps and ranks.
    assert re.search(r"attention launches:.*npu_fusion_attention TND x \d+", done.stderr)
    assert re.search(r"HCCL collectives:.*HcclAllReduce x \d+", done.stderr)
    (saved / "model.safetensors").unlink()  # pytest keeps its folders, and this is 500 MB.
