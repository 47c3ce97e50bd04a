"""One row of the doctor's report."""

from __future__ import annotations

from typing import Literal, NamedTuple

from npu_compat.diagnosis.errors.search import likely_causes
from npu_compat.diagnosis.isolation import Message

# A problem stops work on the cards. A warning stops some of it, or defeats a setting. The rest are only facts.
Status = Literal["ok", "absent", "unknown", "warning", "problem"]


class Verdict(NamedTuple):
    name: str
    status: Status
    detail: str
    remedy: str | None = None

    @property
    def needs_attention(self) -> bool:
        return self.status in ("warning", "problem")


def first_line(text: str) -> str:
    line = text.strip().partition("\n")[0]
    return line if len(line) <= 300 else f"{line[:300]}..."


def failure_of(probe: Message) -> str | None:
    """Why a probe did not get to its end, in one line."""
    if "error" in probe:
        return first_line(probe["error"])
    return f"its probe {probe['trouble']}" if "trouble" in probe else None


def remedy_for(probe: Message, otherwise: str) -> str:
    """That of the known error behind a probe's failure, if there is one."""
    if causes := likely_causes(probe.get("error", "") + "\n" + probe.get("output", "")):
        return f"{causes[0].cause} {causes[0].remedy}"
    if "no answer" in probe.get("trouble", ""):
        return f"If this machine is only slow, give --timeout more seconds. Otherwise: {otherwise}"
    return otherwise
