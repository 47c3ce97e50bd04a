"""Estimates a frame's return."""

from torch import nn


class ValueModel(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.patches = nn.Conv2d(3, width, kernel_size=8, stride=8)
        self.head = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, 1))

    def forward(self, frames):
        features = nn.functional.gelu(self.patches(frames / 127.5 - 1))
        return self.head(features.mean(dim=(2, 3)))[:, 0]
