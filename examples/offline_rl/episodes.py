"""Reads the episodes' frames from their videos."""

import json

from torch.utils.data import Dataset
from torchcodec.decoders import VideoDecoder


class Frames(Dataset):
    """Each frame of each episode, with its return."""

    def __init__(self, out):
        self.out = out
        self.episodes = json.loads((out / "episodes.json").read_text())
        self.places = [(episode, index) for episode in self.episodes for index in range(len(episode["returns"]))]

    def __len__(self):
        return len(self.places)

    def __getitem__(self, number):
        episode, index = self.places[number]
        return self.decode(episode, [index])[0], episode["returns"][index]

    def decode(self, episode, indices):
        decoder = VideoDecoder(str(self.out / episode["video"]), seek_mode="approximate")
        return decoder.get_frames_at(indices=list(indices)).data
