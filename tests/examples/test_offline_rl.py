"""The offline RL recipe, on two emulated cards."""

import json
import runpy
import sys

import av
import numpy as np
import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import loopback
import support

pytestmark = [pytest.mark.frameworks, pytest.mark.ranks]
RECIPE = support.REPOSITORY / "examples" / "offline_rl"


def run_recipe(*options, status=0):
    script = [RECIPE / "run.sh", *options]
    command = loopback.only(sys.executable, "-m", "npu_compat", "run", "--emulate=2", "bash", *script)
    return support.run(*command, env=support.card_environment(**loopback.RAY_VARIABLES), status=status)


def read_json(path):
    return json.loads(path.read_text())


def frames_of(video):
    with av.open(str(video)) as container:
        pictures = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    return torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2)


def test_the_whole_recipe(tmp_path):
    done = run_recipe("--out", tmp_path, "data.episodes=7", "train.steps=40", "train.batch_size=8")
    assert "using 2 cards" in done.stdout
    assert "HcclAllReduce" in done.stderr
    training = read_json(tmp_path / "training.json")
    assert len(training["losses"]) == 40 and np.mean(training["losses"][-5:]) < training["losses"][0] / 4
    assert sorted(rank["card"] for rank in training["ranks"]) == ["0", "1"]
    assert all(rank["name"].startswith("Ascend") for rank in training["ranks"])
    # They began with other weights and saw other frames.
    assert len({rank["weight_norm"] for rank in training["ranks"]}) == 1

    full = torch.load(tmp_path / "full_weights.pt")
    dcp_to_torch_save(tmp_path / "checkpoint", tmp_path / "gathered.pt")
    gathered = torch.load(tmp_path / "gathered.pt")
    torch.testing.assert_close(gathered["model"], full, rtol=0, atol=0)
    assert gathered["optimizer"]["state"].keys() == full.keys()

    model = runpy.run_path(RECIPE / "value_model.py")["ValueModel"](width=32)
    model.load_state_dict(full)
    shards = [read_json(tmp_path / f"advantages/shard{rank}.json") for rank in (0, 1)]
    assert [shard["device"] for shard in shards] == ["cuda:0", "cuda:1"]
    assert [[episode["id"] for episode in shard["episodes"]] for shard in shards] == [[0, 2, 4, 6], [1, 3, 5]]
    results = {episode["id"]: episode for shard in shards for episode in shard["episodes"]}
    progress, advantages = [], []
    for episode in read_json(tmp_path / "episodes.json"):
        values, rewards = model(frames_of(tmp_path / episode["video"])).tolist(), episode["rewards"]
        expected = [sum(rewards[t : t + 5]) + sum(values[t + 5 : t + 6]) - value for t, value in enumerate(values)]
        assert results[episode["id"]]["advantages"] == pytest.approx(expected, abs=1e-4)
        progress += list(np.subtract(episode["positions"][5:], episode["positions"][:-5]))
        advantages += expected[:-5]
    assert np.corrcoef(progress, advantages)[0, 1] > 0.7
    assert np.mean([label for each in results.values() for label in each["positive"]]) == pytest.approx(0.3, abs=0.03)


def test_a_misspelt_setting_is_refused(tmp_path):
    assert "no setting train.step" in run_recipe("--out", tmp_path, "train.step=3", status=1).stderr
