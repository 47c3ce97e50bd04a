"""What ``importlib.metadata`` says of a stand-in."""

from __future__ import annotations

import importlib.metadata
from pathlib import Path
from typing import Any


class StandInDistribution(importlib.metadata.Distribution):
    def __init__(self, name: str, package: str, version: str, folder: str) -> None:
        self._folder = folder
        self._texts = {
            "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\nSummary: npu_compat's stand-in\n",
            "top_level.txt": f"{package}\n",
        }

    def read_text(self, filename: str) -> str | None:
        return self._texts.get(filename)

    def locate_file(self, path: Any) -> Path:
        return Path(self._folder, path)
