"""Random packs for the property tests of attention."""

from typing import NamedTuple

from hypothesis import strategies as st

from dense_attention import boundaries, packed_mask
from npu_compat.attention import checks
from npu_compat.attention.pattern import Pattern, packed_samples

WINDOWS = st.none() | st.tuples(st.integers(-1, 6), st.integers(-1, 6))


class Pack(NamedTuple):
    q_lengths: list
    k_lengths: list
    causal: bool = False
    window: tuple | None = None
    spans: tuple = ()
    span_sees: str = "prefix"
    window_cuts_spans: bool = False

    def mask(self):
        return packed_mask(*self)

    def pattern(self):
        q_ends, k_ends = tuple(boundaries(self.q_lengths)), tuple(boundaries(self.k_lengths))
        samples = packed_samples(q_ends, k_ends, q_ends[-1], k_ends[-1])
        return Pattern(samples, checks.band(self.causal, self.window), tuple(self.spans), *self[5:])

    def arguments(self):
        ends = {"cu_seqlens": boundaries(self.q_lengths), "cu_seqlens_k": boundaries(self.k_lengths)}
        return {**ends, "causal": self.causal, "window": self.window, "spans": self.spans, "span_sees": self.span_sees}


@st.composite
def spans_within(draw, first, end):
    spans, longest = [], draw(st.sampled_from([2, 4, 12]))
    while (first := first + draw(st.integers(0, 3))) < end:
        spans.append((first, first := min(end, first + draw(st.integers(1, longest)))))
    return spans


@st.composite
def packs(draw, with_spans, longest=24):
    q_lengths = draw(st.lists(st.integers(0, longest), min_size=1, max_size=4))
    k_lengths = q_lengths if draw(st.booleans()) else [draw(st.integers(0, longest)) for _ in q_lengths]
    spans = []
    for end, queries, keys in zip(boundaries(q_lengths)[1:], q_lengths, k_lengths, strict=True):
        spans += draw(spans_within(end - min(queries, keys), end)) if with_spans else []
    causal = draw(st.sampled_from([True, True, False]))
    return Pack(q_lengths, k_lengths, causal, draw(WINDOWS), tuple(spans), draw(st.sampled_from(["prefix", "itself"])))
