"""What ``importlib.metadata`` says of a stand-in."""

from __future__ import annotations

import importlib.metadata
from pathlib import Path
from typing import Any

from npu_compat.standins.table import StandIn


class StandInDistribution(importlib.metadata.Distribution):
    def __init__(self, row: StandIn, folder: str) -> None:
        name, version = row.distribution, row.version
        self._folder = folder
        self._texts = {
            "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\nSummary: npu_compat's stand-in\n",
            "top_level.txt": f"{row.package}\n",
        }

    def read_text(self, filename: str) -> str | None:
        return self._texts.get(filename)

    def locate_file(self, path: Any) -> Path:
        return Path(self._folder, path)
