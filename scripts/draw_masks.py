"""Draws docs/masks.svg from the engine's own patterns:  python scripts/draw_masks.py"""

from pathlib import Path

from npu_compat.attention.key_ranges import Shape, of_pattern
from npu_compat.attention.pattern import CAUSAL, Band, Pattern, packed_samples

PICTURE = Path(__file__).parents[1] / "docs" / "masks.svg"
BOUNDS, SPANS = (0, 9, 16), ((2, 6), (11, 14))
TOKENS, CELL, MARGIN = BOUNDS[-1], 11, 24
SAMPLES = packed_samples(BOUNDS, BOUNDS, TOKENS, TOKENS)
PATTERNS = {
    "causal=True": Pattern(SAMPLES, CAUSAL),
    "window=(2, 0)": Pattern(SAMPLES, Band(2, 0)),
    'span_sees="prefix"': Pattern(SAMPLES, CAUSAL, SPANS, "prefix"),
    'span_sees="itself"': Pattern(SAMPLES, CAUSAL, SPANS, "itself"),
}
TEXT, IMAGE, HIDDEN = "#2f6db5", "#e08a1e", "#e9ecef"
LEGEND = "Two packed samples. Rows are queries and columns are keys; orange rows are in a span."


def panel(title, pattern):
    side, rows = TOKENS * CELL, of_pattern(Shape(1, TOKENS, TOKENS), pattern)
    yield f'<text x="{side // 2}" y="-8" text-anchor="middle" font-family="monospace">{title}</text>'
    yield f'<rect width="{side}" height="{side}" fill="{HIDDEN}"/>'
    for query, (first, end) in enumerate(zip(rows.start, rows.stop, strict=True)):
        colour = IMAGE if any(start <= query < stop for start, stop in pattern.spans) else TEXT
        yield f'<path d="M{first * CELL} {query * CELL}H{end * CELL}v{CELL}H{first * CELL}z" fill="{colour}"/>'
    lines = "".join(f"M{place} 0v{side}M0 {place}h{side}" for place in range(CELL, side, CELL))
    yield f'<path d="{lines}" stroke="white"/>'


def picture():
    step = TOKENS * CELL + MARGIN
    width, height = len(PATTERNS) * step + MARGIN, step + 2 * MARGIN
    parts = [f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-size="13">']
    parts.append(f'<rect width="{width}" height="{height}" fill="white"/>')
    for number, (title, pattern) in enumerate(PATTERNS.items()):
        parts += [f'<g transform="translate({MARGIN + number * step} {MARGIN + 8})">', *panel(title, pattern), "</g>"]
    parts.append(f'<text x="{MARGIN}" y="{height - 16}" font-family="sans-serif">{LEGEND}</text>')
    return "\n".join([*parts, "</svg>", ""])


if __name__ == "__main__":
    PICTURE.write_text(picture())
