"""Runs the checks in worker processes. One that crashes or hangs costs its check, and a new one takes the rest."""

from __future__ import annotations

import contextlib
import json
import os
import tempfile
import time
from collections import Counter
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import NamedTuple

from npu_compat.diagnosis import isolation
from npu_compat.diagnosis.doctor.verdict import first_line
from npu_compat.diagnosis.errors.search import likely_causes
from npu_compat.diagnosis.isolation import Message
from npu_compat.selftest import plan
from npu_compat.selftest.results import Figure, Measure, Result

_MOST_LOSSES_IN_A_GROUP = 3
_LEAST_SECONDS_TO_START = 120
_SECONDS_TO_EXIT = 20
_LOG_KEPT = 4000


class Options(NamedTuple):
    environment: Mapping[str, str]
    cards: int
    is_emulated: bool
    seconds: float


class _Team:
    """The workers that go through a list of checks together: one on its card, or one for each rank."""

    def __init__(self, checks: Sequence[str], card: int | None, options: Options, folder: str) -> None:
        self._waiting, self._card, self._options, self._folder = list(checks), card, options, folder
        self._workers: list[isolation.Child] = []
        self._inboxes: list[list[Message]] = []
        self._has_started = False
        self._since = 0.0
        self._losses: Counter[str] = Counter()

    @property
    def is_done(self) -> bool:
        return not self._waiting and not self._workers

    def close(self) -> None:
        while self._workers:
            self._workers.pop().close()

    def _launch(self) -> None:
        together = self._card is None
        cards = range(self._options.cards) if self._card is None else [self._card]
        store = os.path.join(self._folder, f"store{self._losses.total()}") if together else None
        job = {"checks": self._waiting, "emulated": self._options.is_emulated, "store": store}
        job.update(ranks=len(cards), folder=self._folder)
        for card in cards:
            rank = {"RANK": str(card), "LOCAL_RANK": str(card), "WORLD_SIZE": str(len(cards))} if together else {}
            # Each worker would otherwise take every core for its small CPU references.
            environment = {"OMP_NUM_THREADS": "4", **self._options.environment, **rank}
            self._workers.append(
                isolation.Child("npu_compat.selftest.worker", [json.dumps({**job, "card": card})], environment)
            )
        self._inboxes = [[] for _ in cards]
        self._has_started, self._since = False, time.monotonic()

    def poll(self) -> Iterator[Result]:
        if self._waiting and not self._workers:
            self._launch()
        endings = [worker.ending() for worker in self._workers]  # First, so that no last word is missed.
        for worker, inbox in zip(self._workers, self._inboxes, strict=False):
            inbox += worker.new_messages()
        while self._waiting and self._workers and all(self._inboxes) and not self._fatal_error():
            messages = [inbox.pop(0) for inbox in self._inboxes]
            if self._has_started:
                yield self._result(self._waiting.pop(0), messages)
            self._has_started, self._since = True, time.monotonic()
        if not self._waiting:
            if all(endings) or time.monotonic() - self._since > _SECONDS_TO_EXIT:
                self.close()
        elif loss := self._loss(endings):
            self.close()
            yield from self._after_loss(*loss)

    def _who(self, index: int) -> str:
        return "the process" if self._card is not None else f"rank {index}"

    def _fatal_error(self) -> tuple[str, str] | None:
        """An error after which these workers cannot go on: the others would wait for a rank that has left."""
        for index, inbox in enumerate(self._inboxes):
            message = inbox[0] if inbox else {}
            if "error" in message and (self._card is None or not self._has_started or message.get("spoilt")):
                prefix = f"{self._who(index)}: " if self._card is None else ""
                return prefix + first_line(message["error"]), message["log"]
        return None

    def _loss(self, endings: list[str | None]) -> tuple[str, str] | None:
        """Why the current step will never end, and a log. A death comes first: it causes the others' errors."""
        silent = [index for index, inbox in enumerate(self._inboxes) if not inbox]
        for index in silent:
            if endings[index]:
                return f"{self._who(index)} {endings[index]}", self._workers[index].output()
        if error := self._fatal_error():
            return error
        limit = self._options.seconds if self._has_started else max(self._options.seconds, _LEAST_SECONDS_TO_START)
        if time.monotonic() - self._since > limit:
            who = " and ".join(map(self._who, silent))
            return f"{who} gave no answer in {limit:g} s", self._workers[silent[0]].output()
        return None

    def _after_loss(self, reason: str, log: str) -> Iterator[Result]:
        check = self._waiting.pop(0)
        group = plan.group_of(check)
        self._losses[group] += 1
        yield self._failed(check, reason if self._has_started else f"could not start: {reason}", log)
        if not self._has_started:
            given_up, why = list(self._waiting), f"not run: the workers could not start for {check}"
        elif self._losses[group] == _MOST_LOSSES_IN_A_GROUP:
            given_up = [other for other in self._waiting if plan.group_of(other) == group]
            why = f"not run: {_MOST_LOSSES_IN_A_GROUP} {group} checks have already ended their process"
        else:
            return
        for other in given_up:
            self._waiting.remove(other)
            yield Result(other, self._card, "skip", why)

    def _failed(self, check: str, reason: str, log: str) -> Result:
        remedy = next((f"{cause.cause} {cause.remedy}" for cause in likely_causes(log)), None)
        return Result(check, self._card, "fail", reason, remedy, log=log[-_LOG_KEPT:])

    def _result(self, check: str, messages: list[Message]) -> Result:
        first = messages[0]
        if "error" in first:
            return self._failed(check, first_line(first["error"]), first["log"])
        if "skip" in first:
            return Result(check, self._card, "skip", first["skip"])
        measures = tuple(
            Measure(what if self._card is not None else f"{what}, rank {index}", error, tolerance)
            for index, message in enumerate(messages)
            for what, error, tolerance in message["measures"]
        )
        figures = tuple(Figure(*figure) for figure in first["figures"])
        result = Result(check, self._card, "pass", measures=measures, figures=figures, notes=tuple(first["notes"]))
        if broken := [measure.what for measure in measures if not measure.holds]:
            more = f" and {len(broken) - 3} more" if len(broken) > 3 else ""
            return result._replace(status="fail", reason=f"beyond the tolerance: {'; '.join(broken[:3])}{more}")
        return result


def _run_together(teams: Sequence[_Team]) -> Iterator[Result]:
    with contextlib.ExitStack() as cleanup:
        for team in teams:
            cleanup.callback(team.close)
        while not all(team.is_done for team in teams):
            for team in teams:
                yield from team.poll()
            time.sleep(isolation.POLL_SECONDS)


def run(checks: Sequence[str], options: Options) -> Generator[list[Result], None, None]:
    """The results of each check, for all its cards, as soon as the last is in."""
    alone = [check for check in checks if not plan.needs_all_cards(check)]
    together = [check for check in checks if plan.needs_all_cards(check)]
    with tempfile.TemporaryDirectory(prefix="npu-compat-selftest-") as folder:
        by_check: dict[str, list[Result]] = {check: [] for check in alone}
        for result in _run_together([_Team(alone, card, options, folder) for card in range(options.cards)]):
            by_check[result.check].append(result)
            if len(by_check[result.check]) == options.cards:
                yield sorted(by_check[result.check], key=lambda each: each.card or 0)
        if options.cards < 2:
            yield from ([Result(check, None, "skip", "it takes two cards, and one is visible")] for check in together)
        else:
            yield from ([result] for result in _run_together([_Team(together, None, options, folder)]))
