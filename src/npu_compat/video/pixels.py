"""Turns decoded frames into RGB arrays.

A filter graph does it, as in torchcodec and decord. PyAV's own conversion places chroma differently, which moves 10-bit
pixels by up to 100 levels, and its older versions ignore the stream's colour matrix.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import av

from npu_compat.video.forks import OwnsThreads, free_graph

Filter = tuple[str, str]  # An FFmpeg filter's name and arguments.

# Values of AVColorSpace and AVColorRange.
_RGB, _UNSPECIFIED, _BT2020_NCL, _BT2020_CL = 0, 2, 9, 10
_KNOWN_MATRICES = frozenset({1, 4, 5, 6, 7, _BT2020_NCL})
_LIMITED_RANGE = 1

TO_RGB: Sequence[Filter] = (("scale", "flags=bicubic:threads=1"), ("format", "rgb24"))


def quarter_turns(degrees: float) -> int:
    """How many anticlockwise quarter turns make the picture upright."""
    return int((abs(degrees) + 45) // 90 * (1 if degrees > 0 else -1)) % 4


def turning(turns: int) -> list[Filter]:
    return [[], [("transpose", "cclock")], [("hflip", ""), ("vflip", "")], [("transpose", "clock")]][turns]


class Recipe(NamedTuple):
    filters: Sequence[Filter]
    assume_limited_range: bool = False


class Converter(OwnsThreads):
    def __init__(self) -> None:
        super().__init__()
        self._made_for: tuple[Any, ...] | None = None
        self._graph: Any = None
        self._reformatter = av.video.reformatter.VideoReformatter()

    def release(self) -> None:
        free_graph(self._graph)

    def convert_as_pyav_does(self, frame: Any) -> Any:
        return self._reformatter.reformat(frame, format="rgb24").to_ndarray()

    def convert(self, frame: Any, recipe: Recipe) -> Any:
        """A height x width x 3 view. It may share memory with the decoder, so the caller copies it."""
        pixel_format = frame.format
        if frame.colorspace == _BT2020_CL:
            frame.colorspace = _BT2020_NCL
        elif frame.colorspace not in _KNOWN_MATRICES:  # FFmpeg 7 refuses what earlier ones read as BT.601.
            frame.colorspace = _RGB if pixel_format.is_rgb else _UNSPECIFIED
        if recipe.assume_limited_range and pixel_format.name.startswith(("yuv4", "yuva", "nv")):
            frame.color_range = _LIMITED_RANGE
        wanted = (frame.width, frame.height, pixel_format.name, frame.colorspace, frame.color_range, recipe)
        if wanted != self._made_for:
            self._build(*wanted)
            self._made_for = wanted
        self._first.push(frame)
        return self._last.pull().to_ndarray()

    def _build(self, width: int, height: int, pixel_format: str, matrix: int, levels: int, recipe: Recipe) -> None:
        self.release()
        self._graph = graph = av.filter.Graph()
        if hasattr(graph, "threads"):
            graph.threads = 1
        given = f"video_size={width}x{height}:pix_fmt={pixel_format}:time_base=1/1:colorspace={matrix}:range={levels}"
        chain = [("buffer", given), *recipe.filters, ("buffersink", "")]
        nodes = [graph.add(name, arguments or None) for name, arguments in chain]
        graph.link_nodes(*nodes).configure()
        self._first: Any = nodes[0]
        self._last: Any = nodes[-1]
