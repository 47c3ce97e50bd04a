"""Which torch_npu goes with which CANN and which chips, from torch_npu's compatibility table and its source."""

from __future__ import annotations

import re

# The sources are COMPATIBILITY.md in Ascend/pytorch, version.txt at each of its release tags, and each wheel's README.
# Post numbers do not sort by CANN, so each release is listed. The first one for a torch is the one to recommend.
_RELEASES_BY_CANN = {
    "7.0.RC1": "2.1.0rc1",
    "7.0.0": "2.1.0 2.1.0.post1 2.1.0.post2",
    "8.0.RC1": "2.1.0.post3 2.1.0.post4 2.1.0.post5 2.2.0 2.2.0.post1 2.2.0rc1",
    "8.0.RC2": "2.1.0.post6 2.2.0.post2 2.3.1 2.1.0.post7 2.2.0.post3 2.3.1.post1 2.3.1rc1",
    "8.0.RC3": "2.1.0.post8 2.3.1.post2 2.4.0 2.4.0rc1",
    "8.0.0": "2.1.0.post10 2.3.1.post4 2.4.0.post2 2.1.0.post11 2.3.1.post5 2.4.0.post3 2.5.1rc1",
    "8.1.RC1": "2.1.0.post12 2.3.1.post6 2.4.0.post4 2.5.1 2.1.0.post15 2.4.0.post5 2.6.0rc1",
    "8.2.RC1": "2.1.0.post13 2.5.1.post1 2.6.0 2.1.0.post14 2.1.0.post16 2.5.1.post2 2.5.1.post3 2.6.0.post1 "
    "2.6.0.post2 2.7.1rc1",
    "8.3.RC1": "2.1.0.post17 2.6.0.post3 2.7.1 2.8.0 2.1.0.post18 2.6.0.post4 2.7.1.post1 2.8.0.post1 2.8.0rc1 "
    "2.9.0rc1",
    "8.5.0": "2.6.0.post5 2.7.1.post2 2.8.0.post2 2.9.0 2.6.0.post6 2.7.1.post3 2.8.0.post3 2.9.0.post1 2.10.0rc2 "
    "2.10.0rc1 2.11.0rc1 2.12.0rc1",
    "9.0.0": "2.7.1.post4 2.8.0.post4 2.9.0.post2 2.9.1 2.10.0 2.7.1.post6 2.8.0.post5 2.9.0.post4 2.10.0.post2",
    # The releases of October 2026 are in no table yet. The README of one of them, 2.14.0, names CANN 9.1.0.
    "9.1.0": "2.7.1.post8 2.9.0.post6 2.10.0.post4 2.11.0 2.12.0 2.13.0 2.14.0 2.7.1.post10 2.7.1.post11 2.9.0.post8 "
    "2.9.0.post9 2.10.0.post6 2.10.0.post7 2.11.0.post2 2.11.0.post3 2.12.0.post2 2.12.0.post3 2.13.0rc1",
}
_CANN_BY_RELEASE = {release: cann for cann, releases in _RELEASES_BY_CANN.items() for release in releases.split()}
NEWEST_CANN = "9.1.0"

FIRST_GENERATION = "910(Premium|Pro)?[AB]"
# A pattern for the name after "Ascend": its family, and the CANN of the first torch_npu releases that know it.
_CHIPS = {
    FIRST_GENERATION: ("first-generation 910", "7.0.0"),
    "910B([1-4]|2C)": ("A2", "7.0.0"),
    "910B4-1": ("A2", "8.0.RC2"),
    "910_93(9[12]|8[12]|72)": ("A3", "8.0.RC3"),
    "910_9362": ("A3", "8.1.RC1"),
    "910_9363": ("A3", "9.2.0"),
    "310P[1-4]": ("310P", "7.0.0"),
    "310P[57]": ("310P", "8.1.RC1"),
    "310B[1-3]": ("310B", "7.0.0"),
    "310B4": ("310B", "8.0.RC1"),
    "950.*": ("950", "9.0.0"),
}
FAMILIES_WITH_FUSED_ATTENTION = ("A2", "A3", "950")  # chips.py knows the same families by torch_npu's numbers.


def cann_line(version: str) -> tuple[int, int, int] | None:
    """A key that sorts CANN's release lines, and is equal within one. None for a version of no known form."""
    match = re.match(r"(\d+)\.(\d+)(?:\.RC(\d+))?", version, re.IGNORECASE)
    if match is None:
        return None
    major, minor = int(match[1]), int(match[2])
    # Up to 8.0 each release candidate was a line of its own, before the final one.
    return major, minor, int(match[3]) if match[3] and (major, minor) <= (8, 0) else 99


def is_older(cann: str, than: str) -> bool:
    return (cann_line(cann) or ()) < (cann_line(than) or ())


def base_version(version: str) -> str | None:
    """2.7.1 of 2.7.1.post2, 2.7.1+cpu and 2.7.1a0+git1234."""
    match = re.match(r"\d+\.\d+\.\d+", version)
    return match[0] if match else None


def cann_for(torch_npu: str) -> str | None:
    return _CANN_BY_RELEASE.get(torch_npu.partition("+")[0].replace(".rc", "rc"))


def releases_for(cann: str) -> dict[str | None, str]:
    """The torch_npu release to recommend with this CANN, by the version of torch."""
    recommended: dict[str | None, str] = {}
    for release, made_for in _CANN_BY_RELEASE.items():
        if cann_line(made_for) == cann_line(cann):
            recommended.setdefault(base_version(release), release)
    return recommended


def release_for(torch: str, cann: str | None) -> str | None:
    """The torch_npu for this torch and this CANN, if there is one."""
    return releases_for(cann or "").get(base_version(torch))


def chip_facts(name: str) -> tuple[str, str] | None:
    """The family of a chip, and the CANN of the first torch_npu that knows it."""
    short = name.removeprefix("Ascend").replace(" ", "_")
    return next((facts for pattern, facts in _CHIPS.items() if re.fullmatch(pattern, short)), None)
