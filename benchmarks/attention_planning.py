"""Host time to plan attention over 131,072 tokens in 2,000 samples. It needs no card and no torch kernel.

    python benchmarks/attention_planning.py

A pattern is planned once, for all layers. Every cache is emptied before each run.
"""

import itertools
import random
import time

from npu_compat.attention.pattern import CAUSAL, Band, Pattern, checked_spans, packed_samples
from npu_compat.attention.plan import plan

TOKENS, SAMPLES, SHORTEST, RUNS = 131_072, 2_000, 32, 51


def boundaries():
    cuts = sorted(random.Random(0).choices(range(TOKENS - SAMPLES * SHORTEST + 1), k=SAMPLES - 1))
    return (0, *(cut + number * SHORTEST for number, cut in enumerate(cuts, 1)), TOKENS)


def images(bounds, count):
    return tuple((start + 2 + 10 * n, start + 10 + 10 * n) for start in bounds[:-1] for n in range(count))


def plan_from_scratch(bounds, band, spans, sees):
    for cached in (packed_samples, checked_spans, plan):
        cached.cache_clear()
    start = time.process_time()
    samples = packed_samples(bounds, bounds, TOKENS, TOKENS)
    launches = plan(Pattern(samples, band, checked_spans(spans, samples) if spans else (), sees)).launches
    return time.process_time() - start, len(launches)


def main():
    bounds = boundaries()
    cases = {"causal": (CAUSAL, (), "prefix"), "window of 16": (Band(15, 0), (), "prefix")}
    for count, sees in itertools.product((1, 3), ("prefix", "itself")):
        cases[f"{count * SAMPLES:,} spans, `{sees}`"] = (CAUSAL, images(bounds, count), sees)
    print(f"| Pattern | Launches | Milliseconds, best of {RUNS} |\n|---|--:|--:|")
    for name, case in cases.items():
        seconds, launches = zip(*(plan_from_scratch(bounds, *case) for _ in range(RUNS)), strict=True)
        print(f"| {name} | {launches[0]} | {min(seconds) * 1e3:.1f} |")


if __name__ == "__main__":
    main()
