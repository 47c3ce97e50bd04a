"""Finds obstacles in shell scripts and in lists of requirements."""

from __future__ import annotations

import re
from collections.abc import Iterator

from npu_compat.diagnosis.scan import obstacles
from npu_compat.diagnosis.scan.obstacles import Hit, Obstacle

_COMMENT = re.compile(r"(?:^|\s)#.*")
_CUDA_TORCH = re.compile(r"^torch\w*\s*==\s*[\d.]+\+cu\d+|/whl/(?:nightly/)?cu\d+|^pytorch-cuda\b")
_REQUIREMENT = re.compile(r"(?:[\w-]+::)?([A-Za-z0-9][\w.-]*)\s*(?:$|[\[(<>=!~;@\\]|\s\d)")
# A repository or a wheel is named by the end of its address.
_ADDRESS = re.compile(r".*egg=([\w.-]+)|.*/([\w.]+)-\d[^/]*\.whl|.*://.*/([\w-]+?)(?:\.git)?(?:[@#].*)?/?$")
_REPOSITORY_NAMES = {"flash-attention": "flash-attn", "transformerengine": "transformer-engine"}
_WORD = re.compile(r"""(?:"[^"]*"|'[^']*'|[^\s;&|()`"'])+|&&|\|\||[;&|()`]""")
_SEPARATORS = frozenset({"&&", "||", ";", "&", "|", "(", ")", "`"})
_INSTALLER = re.compile(r"pip[\d.]*|uv|conda|mamba|micromamba|poetry|pdm")
_BEFORE_A_COMMAND = re.compile(r"\w+=.*|sudo|time|exec|env|then|do|else|if|RUN|\{|\$")


def of_requirement(text: str) -> Obstacle | None:
    text = text.strip()
    if _CUDA_TORCH.search(text):
        return obstacles.CUDA_TORCH
    if named := _REQUIREMENT.match(text):
        return obstacles.of_package(named[1])
    if address := _ADDRESS.match(text):
        name = address[address.lastindex or 0]
        return obstacles.of_package(_REPOSITORY_NAMES.get(name.lower(), name))
    return None


def _is_for_another_machine(requirement: str) -> bool:
    return bool(re.search(r";.*(sys_platform|platform_system)\s*==\s*.?(win32|darwin|Windows|Darwin)", requirement))


def in_requirements(text: str) -> Iterator[Hit]:
    """A pip requirements file, or the list in a conda environment file."""
    for number, line in enumerate(text.split("\n"), 1):
        requirement = re.sub(r"^\s*(?:- +|-e +)*", "", _COMMENT.sub("", line)).strip("\"' \t")
        if obstacle := of_requirement(requirement):
            yield Hit(number, obstacle, _is_for_another_machine(requirement))


def in_pyproject(text: str) -> Iterator[Hit]:
    """Read by line, since a TOML parser keeps no line numbers. An extra or a group counts as guarded."""
    table = key = ""
    for number, raw in enumerate(text.split("\n"), 1):
        line = _COMMENT.sub("", raw).strip()
        if heading := re.fullmatch(r"\[+([\w.\"-]+)\]+", line):
            table, key = heading[1], ""
            continue
        if assignment := re.match(r"[\"']?([\w.-]+)[\"']?\s*=", line):
            key = assignment[1]
        optional = table.endswith(("optional-dependencies", "dependency-groups"))
        requirements = []
        if optional or key in ("dependencies", "requires"):
            requirements = [quoted[1:-1] for quoted in re.findall(r"\"[^\"]*\"|'[^']*'", line)]
        elif assignment and table.startswith("tool.poetry") and table.endswith("dependencies"):
            requirements, optional = [key], "optional" in line or "group" in table
        for requirement in requirements:
            if obstacle := of_requirement(requirement):
                yield Hit(number, obstacle, optional or _is_for_another_machine(requirement))


def _commands(text: str) -> Iterator[tuple[list[tuple[int, str]], bool]]:
    """Each command as its words with their lines, and whether ``||`` follows it."""
    words: list[tuple[int, str]] = []
    for number, raw in enumerate(text.split("\n"), 1):
        line = _COMMENT.sub("", raw).rstrip()
        for word in _WORD.findall(line.removesuffix("\\")):
            if word in _SEPARATORS:
                yield words, word == "||"
                words = []
            elif words or not _BEFORE_A_COMMAND.fullmatch(word):
                words.append((number, word.replace('"', "").replace("'", "")))
        if not line.endswith("\\"):
            yield words, False
            words = []
    yield words, False


def _in_command(words: list[tuple[int, str]]) -> Iterator[tuple[int, Obstacle | None]]:
    texts = [word for _, word in words]
    program = texts[0].rpartition("/")[2]
    if program in ("echo", "printf"):
        return
    if program == "nvcc" and not {"--version", "-V"} & set(texts):
        yield words[0][0], obstacles.CUDA_EXTENSION
    installing = False
    for index, (number, word) in enumerate(words):
        if installing:
            yield number, of_requirement(word)
        elif word in ("install", "add"):
            installing = any(_INSTALLER.fullmatch(earlier.rpartition("/")[2]) for earlier in texts[:index])
        elif word.startswith("--"):
            name, _, value = word[2:].partition("=")
            following = texts[index + 1] if index + 1 < len(texts) else "-"
            yield number, obstacles.of_option(name, value or ("true" if following.startswith("-") else following))


def in_shell(text: str) -> Iterator[Hit]:
    for words, may_fail in _commands(text):
        for number, obstacle in _in_command(words) if words else ():
            if obstacle:
                yield Hit(number, obstacle, may_fail)
