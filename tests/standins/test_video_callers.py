"""Libraries that decode video, unchanged."""

import numpy as np
import pytest

import video_probe
from support import card_environment, python
from video_clips import clip, numbers_of, sound


@pytest.mark.parametrize("backend", ["torchcodec", "decord", "torchvision"])
def test_transformers_loads_video(backend):
    if backend == "torchvision":
        pytest.importorskip("torchvision")
    from transformers.video_utils import load_video

    frames, metadata = load_video(clip("plain.mp4"), num_frames=4, backend=backend)
    assert numbers_of(frames) == [0, 15, 30, 45] and (metadata.total_num_frames, metadata.fps) == (60, 30)


def test_transformers_loads_audio():
    from transformers.audio_utils import load_audio

    assert np.abs(load_audio(clip("pcm.wav"), sampling_rate=8000) - sound(8000, 1, 2)[0]).mean() < 0.001


def test_transformers_forgets_that_it_found_no_decoder():
    python("""
        from transformers.utils import is_decord_available, is_torchcodec_available
        assert not is_decord_available() and not is_torchcodec_available()
        import npu_compat
        assert is_decord_available() and is_torchcodec_available()
        npu_compat.deactivate()
        assert not is_torchcodec_available()
    """)


LEROBOT = """
import npu_compat, sys
sys.path.append({folder!r})
import datasets, io, numpy as np, torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from video_clips import clip, numbers_of, picture

camera = "observation.images.top"
features = {{
    camera: {{"dtype": "video", "shape": (64, 128, 3), "names": ["height", "width", "channels"]}},
    "action": {{"dtype": "float32", "shape": (2,), "names": None}},
}}
recording = LeRobotDataset.create("local/bars", fps=30, features=features, root="bars")
for episode in range(2):
    for number in range(episode * 10, episode * 10 + 10):
        recording.add_frame({{camera: picture(number, 128, 64), "action": np.zeros(2, "f"), "task": "count"}})
    recording.save_episode()
recording.finalize()

for backend in (None, "pyav"):
    dataset = LeRobotDataset("local/bars", "bars", delta_timestamps={{camera: [-1 / 30, 0]}}, video_backend=backend)
    assert dataset.video_backend == (backend or "torchcodec")
    # torchvision's own reader, up to 0.25, would leave PyAV with threads that a forked worker waits for in vain.
    if backend is None or npu_compat.status()["patches"]["torchvision-readers"]["state"] == "applied":
        assert numbers_of(dataset[13][camera] * 255) == [12, 13]  # The workers inherit the decoder that this caches.
    seen = []
    for batch in torch.utils.data.DataLoader(dataset, batch_size=4, shuffle=True, num_workers=2, timeout=100):
        assert numbers_of(batch[camera][:, 1] * 255) == batch["index"].tolist()
        seen += batch["index"].tolist()
    assert sorted(seen) == list(range(20))

# LeRobot brings datasets, which builds on both decoders and the encoder.
tone = {{"array": np.full(800, 0.25, "f"), "sampling_rate": 8000}}
columns = datasets.Features(video=datasets.Video(), audio=datasets.Audio())
row = datasets.Dataset.from_list([columns.encode_example({{"video": clip("plain.mp4"), "audio": tone}})], columns)[0]
assert numbers_of(row["video"][3:5]) == [3, 4] and np.allclose(row["audio"]["array"], tone["array"], atol=1e-4)
"""


def test_a_lerobot_dataset_with_its_default_backend_and_with_pyav(tmp_path):
    pytest.importorskip("torchvision", reason="LeRobot needs torchvision, which the torch 2.10 stack has")
    source = LEROBOT.format(folder=str(video_probe.installed("lerobot")))
    python(source, cwd=tmp_path, env=card_environment(HF_HUB_OFFLINE=1, HF_HOME=tmp_path / "cache"))
