"""Finds the known errors in a text, in constant memory, and folds their repeats."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from npu_compat.diagnosis.errors import tracebacks
from npu_compat.diagnosis.errors.known import KNOWN_ERRORS
from npu_compat.diagnosis.errors.known.entry import ECHO, KnownError

_REACH = 2000  # How much of a line is read on either side of a fragment.
_NEAR = 30  # Findings this many lines apart, or fewer, are taken to be about one failure.
_MOST_DETAILS = 5
_MOST_RANKS = 4096
_KIND_ORDER = ("cause", "symptom", "warning")

_COLOUR = re.compile(rb"\x1b(?:\[[0-9;?]*[A-Za-z]|\(B)")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ufeff]+")
_OUR_OWN_WORDS = re.compile(rb"npu_compat: (cause|remedy): ")
_LINE_END = re.compile(rb"[\r\n]")
_RANK = re.compile(rb"\[(?:[Rr]ank|default) ?(\d{1,6})\]|RankID:(\d{1,6})\b|^ *(\d{1,6}): |^\[\d+,(\d{1,6})\]<std")
# A bare number is as likely a step, a pid or the end of a loss, so the words before it must call it a code.
_CODE = re.compile(
    rb"(?:code(?: is)?|Code|ret(?<!\wret)(?:[Vv]al)?|runtime result|, result|"
    rb"error|Error|ERROR|errno|error no is|failed(?: with)?|status|Status)"
    rb"[ :=\[(]{1,4}(\d{6})(?!\w|\.\d)"
)
_MESSAGE_CODE = re.compile(rb"E(?<![A-Za-mo-z\d]E)[A-Z\d]\d{4}(?!\w)")  # The letter n may end an escaped line break.
_DIGITS_ALIKE = bytes.maketrans(b"123456789\r", b"000000000\n")

_BY_CODE = {b"%d" % code: error for error in KNOWN_ERRORS for code in error.codes}
_FAMILIES = [(family.encode(), error) for error in KNOWN_ERRORS for family in error.families]
_FRAGMENTS = [(fragment.encode(), error) for error in KNOWN_ERRORS for fragment in error.fragments]
_SHAPES = {fragment: fragment.translate(_DIGITS_ALIKE) for fragment, _ in _FRAGMENTS}
_LONGEST_WORDS = {shape: max(shape.split(), key=len) for shape in _SHAPES.values()}


@dataclass
class Finding:
    error: KnownError
    line: int
    text: str
    count: int = 0
    ranks: dict[int, None] = field(default_factory=dict)  # The ranks that reported the error, in order.
    details: dict[str, None] = field(default_factory=dict)

    def _filled(self, sentence: str) -> str:
        return sentence.replace("{}", ", ".join(self.details) or self.error.no_detail)

    @property
    def cause(self) -> str:
        return self._filled(self.error.cause)

    @property
    def remedy(self) -> str:
        return self._filled(self.error.remedy)

    def add_detail(self, detail: str) -> None:
        detail = self.error.meanings.get(detail, detail)
        if detail.isdigit():  # A number is a required buffer size, of which only the largest matters.
            self.details = {max([*self.details, detail], key=int): None}
        elif len(self.details) < _MOST_DETAILS:
            self.details[detail] = None
        elif detail not in self.details:
            self.details["and more"] = None

    def as_json(self) -> dict[str, Any]:
        about = {"name": self.error.name, "kind": self.error.kind, "cause": self.cause, "remedy": self.remedy}
        return {**about, "line": self.line, "text": self.text, "count": self.count, "ranks": list(self.ranks)}


def _whole_lines(blocks: Iterable[bytes]) -> Iterator[tuple[bytes, bool]]:
    """Pieces of whole lines. A longer line is cut (True), and the next piece repeats its end so no match is split."""
    rest = b""
    for block in blocks:
        piece = rest + block
        end = max(piece.rfind(b"\n"), piece.rfind(b"\r")) + 1
        if len(piece) - end > 4 * _REACH:
            yield piece, True
            rest = piece[-3 * _REACH :]
        else:
            frame = piece.rfind(tracebacks.FRAME_START, max(end - _REACH, 0), end)
            if frame >= 0:  # A traceback's last frame stays with the exception that follows it.
                end = max(piece.rfind(b"\n", 0, frame), piece.rfind(b"\r", 0, frame)) + 1
            yield piece[:end], False
            rest = piece[end:]
    yield rest, False


def _plain(text: bytes) -> bytes:
    """Without a terminal's colours, and without the no-break spaces of a log copied from a web page."""
    return _COLOUR.sub(b"", text).replace(b"\xc2\xa0", b" ")


def _lacks_detail(error: KnownError, fragment: bytes, lines: bytes) -> bool:
    return not any(_details(error, line) for line in lines.split(b"\n") if fragment in line)


def _sightings(piece: bytes) -> tuple[bytes, list[tuple[int, KnownError, bool]]]:
    """The piece without colour, and where each error shows in it, by its text (True) or by a number."""
    # Most lines of a log differ only in their digits. Searching its few distinct words first rules out most fragments.
    shapes = _plain(b"\n".join(set(piece.translate(_DIGITS_ALIKE).split(b"\n"))))
    words = b" ".join(set(shapes.split()))
    words_seen = {word for word in set(_LONGEST_WORDS.values()) if word in words}
    shapes_seen = {shape for shape, word in _LONGEST_WORDS.items() if word in words_seen and shape in shapes}
    candidates = [
        (fragment, error)
        for fragment, error in _FRAGMENTS
        if _SHAPES[fragment] in shapes_seen and not (error.needs_detail and _lacks_detail(error, fragment, shapes))
    ]
    has_code = b"000000" in shapes and _CODE.search(shapes)
    has_message_code = _MESSAGE_CODE.search(words)
    if not (candidates or has_code or has_message_code):
        return piece, []
    piece = _plain(piece)
    found = []
    for fragment, error in candidates:
        at = piece.find(fragment)
        while at >= 0:
            before, after = piece[max(at - 1, 0) : at], piece[at + len(fragment) : at + len(fragment) + 1]
            # EI0002 inside a hash is no error, though it may follow an escaped line break.
            if not (fragment[-1:].isdigit() and (after.isalnum() or (before.isalnum() and before != b"n"))):
                found.append((at, error, True))
            at = piece.find(fragment, at + len(fragment))
    if has_code:
        found += [(code.start(1), _BY_CODE[code[1]], False) for code in _CODE.finditer(piece) if code[1] in _BY_CODE]
    if has_message_code:
        for code in _MESSAGE_CODE.finditer(piece):
            found += [(code.start(), error, True) for family, error in _FAMILIES if code[0].startswith(family)]
    return piece, sorted(found, key=lambda sighting: sighting[0])


def _line_around(piece: bytes, at: int) -> tuple[int, int]:
    floor = max(at - _REACH, 0)
    start = max(piece.rfind(b"\n", floor, at) + 1, piece.rfind(b"\r", floor, at) + 1, floor)
    end = _LINE_END.search(piece, at, at + _REACH)
    return start, end.start() if end else min(at + _REACH, len(piece))


def _traceback_ending(piece: bytes, start: int, end: int) -> tuple[int, int]:
    """The span from a traceback's innermost frame to its exception, if this line is part of one, or else the line."""
    frame = piece.rfind(tracebacks.FRAME_START, max(start - _REACH, 0), end)
    ending = tracebacks.LAST_FRAME.match(piece, frame, end + _REACH) if frame >= 0 else None
    return ending.span() if ending and ending.end() >= end else (start, end)


def _details(error: KnownError, line: bytes) -> list[str]:
    text = line.decode(errors="ignore")
    if callable(error.detail):
        return error.detail(text)
    return re.findall(error.detail, text, re.ASCII) if error.detail else []


def _excerpt(piece: bytes, start: int, at: int, end: int) -> str:
    before, after = (_CONTROL.sub(" ", part.decode(errors="ignore")) for part in (piece[start:at], piece[at:end]))
    return (("..." + before[-120:] if len(before) > 123 else before) + after[:240] + "..." * (len(after) > 240)).strip()


def _fits(error: KnownError, line: bytes) -> bool:
    if error.only_if and not re.search(error.only_if.encode(), line):
        return False
    if error.unless and re.search(error.unless.encode(), line):
        return False
    return not error.needs_detail or bool(_details(error, line))


def _rank(finding: Finding) -> tuple[int, int]:
    return _KIND_ORDER.index(finding.error.kind), finding.error.vagueness


def _says_more(one: Finding, other: Finding) -> bool:
    is_near = abs(one.line - other.line) <= _NEAR
    return is_near and one.error.vagueness < other.error.vagueness and _rank(one) < _rank(other)


class _Search:
    def __init__(self) -> None:
        self._found: dict[str, Finding] = {}
        self._line_feeds = self._returns = 0
        self._line_by_returns: dict[str, int] = {}
        self._counted_on_open_line: set[str] = set()

    def read(self, piece: bytes, is_cut: bool) -> None:
        piece, sightings = _sightings(piece)
        counted, previous = self._counted_on_open_line, 0
        for at, error, by_fragment in sightings:
            if counted and _LINE_END.search(piece, previous, at):
                counted.clear()
            previous = at
            # A match at the end of a cut piece is left for the next piece, which has the rest of its text.
            if not is_cut or at <= len(piece) - _REACH // 4:
                self._note(piece, at, error, by_fragment)
        if counted and _LINE_END.search(piece, previous):
            counted.clear()
        if not self._line_feeds:
            self._returns += piece.count(b"\r")
        # The next piece repeats the end of a cut one, which holds no line end.
        self._line_feeds += piece.count(b"\n")

    def _note(self, piece: bytes, at: int, error: KnownError, by_fragment: bool) -> None:
        start, end = _line_around(piece, at)
        line = piece[start:end]
        if _OUR_OWN_WORDS.search(line):
            return
        about = piece[slice(*_traceback_ending(piece, start, end))] if error.reads_traceback else line
        if by_fragment and not _fits(error, about):
            return
        finding = self._found.get(error.name)
        if finding is None:
            number = self._line_feeds + piece.count(b"\n", 0, at) + 1
            finding = self._found[error.name] = Finding(error, number, _excerpt(piece, start, at, end))
            self._line_by_returns[error.name] = self._returns + piece.count(b"\r", 0, at) + 1
        if error.name not in self._counted_on_open_line:
            self._counted_on_open_line.add(error.name)
            finding.count += 1
        if len(finding.ranks) < _MOST_RANKS and (rank := _RANK.search(line)):
            finding.ranks[int(rank[rank.lastindex or 0])] = None
        for detail in _details(error, about):
            finding.add_detail(_CONTROL.sub(" ", detail[:300]))

    def findings(self) -> list[Finding]:
        found = self._found.values()
        if not self._line_feeds:  # In a log with line feeds, a carriage return only redraws a progress bar.
            for finding in found:
                finding.line = self._line_by_returns[finding.error.name]
        kept = [finding for finding in found if finding.error.only_with in ("", *self._found)]
        replaced = {name for finding in kept for name in (finding.error.only_with, *finding.error.replaces.split())}
        kept = [finding for finding in kept if finding.error.name not in replaced]
        return sorted((finding for finding in kept if not any(_says_more(one, finding) for one in kept)), key=_rank)


def find_in_blocks(blocks: Iterable[bytes]) -> list[Finding]:
    """Causes in the order of their first appearance, then symptoms, then warnings. Vague ones end each kind."""
    search = _Search()
    for piece, is_cut in _whole_lines(blocks):
        search.read(piece, is_cut)
    return search.findings()


def find_in_text(text: str) -> list[Finding]:
    return find_in_blocks([text.encode(errors="replace")])


def likely_causes(text: str) -> list[Finding]:
    """The few findings that say why something failed: its causes, or else its first symptom."""
    findings = [finding for finding in find_in_text(text) if finding.error.vagueness < ECHO]
    causes = [finding for finding in findings if finding.error.kind == "cause"]
    return causes[:3] or [finding for finding in findings if finding.error.kind == "symptom"][:1]
