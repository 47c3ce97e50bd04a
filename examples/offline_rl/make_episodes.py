"""Films a clumsy agent pushing a bar to the right edge, and computes each frame's return."""

import json
import random
import sys
from pathlib import Path

import av
import numpy as np
import settings


def play(chance, most_frames):
    """The bar's position in each frame, from 0 to 1. Some agents slip back more often than others."""
    slip, stride = chance.uniform(0.05, 0.35), 2.5 / most_frames
    positions = [0.0]
    while positions[-1] < 1 and len(positions) < most_frames:
        positions.append(min(1.0, max(0.0, positions[-1] + (-stride if chance.random() < slip else stride))))
    return positions


def film(path, positions, size):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=10, options={"g": "4"})
        stream.width, stream.height, stream.pix_fmt = size, size, "yuv420p"
        for position in positions:
            picture = np.full((size, size, 3), 30, np.uint8)
            picture[size // 4 : -size // 4, : 2 + round(position * (size - 2))] = (240, 160, 40)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, format="rgb24")))
        container.mux(stream.encode())


def main(out):
    data, chance = settings.load(out)["data"], random.Random(0)
    (out / "videos").mkdir(exist_ok=True)
    episodes = []
    for number in range(data["episodes"]):
        positions = play(chance, data["frames"])
        film(out / f"videos/{number}.mp4", positions, data["image_size"])
        # Each step costs one, and failing costs more. The scale keeps returns between -1 and 0.
        costs = [1] * (len(positions) - 1) + [0 if positions[-1] == 1 else data["failure_penalty"]]
        rewards = -np.array(costs) / (data["frames"] + data["failure_penalty"])
        returns = rewards[::-1].cumsum()[::-1]
        record = {"positions": positions, "rewards": rewards.tolist(), "returns": returns.tolist()}
        episodes.append({"id": number, "video": f"videos/{number}.mp4", **record})
    (out / "episodes.json").write_text(json.dumps(episodes))
    print(f"{len(episodes)} episodes, {sum(len(episode['returns']) for episode in episodes)} frames")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
