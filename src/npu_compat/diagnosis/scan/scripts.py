"""Finds incompatibilities in shell scripts and in lists of requirements."""

from __future__ import annotations

import functools
import importlib.metadata
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from npu_compat.core.versions import release_of
from npu_compat.diagnosis.scan import incompatibilities
from npu_compat.diagnosis.scan.conditions import Guard
from npu_compat.diagnosis.scan.facts import Hit
from npu_compat.diagnosis.scan.incompatibilities import Incompatibility

_COMMENT = re.compile(r"(?:^|\s)#.*")
_CUDA_TORCH = re.compile(r"^torch\w*\s*==\s*[\d.]+\+cu\d+|/whl/(?:nightly/)?cu\d+|^pytorch-cuda\b")
_REQUIREMENT = re.compile(r"(?:[\w-]+::)?([A-Za-z0-9][\w.-]*)\s*(?:$|[\[(<>=!~;@\\]|\s\d)")
TORCHVISION_MINOR_OFFSET = 15  # torchvision 0.22 goes with torch 2.7.
_TORCH_FAMILY = ("torch", "pytorch", "torchvision", "torchaudio", "torch-npu")
# A pin is an exact version or an address. conda writes "=2.3" or " 2.3".
_PIN = re.compile(r"==|~=|@|^\s*=?\d")
_BOUND = re.compile(r"([<>]=?) ?(\d{1,3})(?:\.(\d{1,3}))?")
_REPOSITORY_NAMES = {"flash-attention": "flash-attn", "transformerengine": "transformer-engine"}
_WORD = re.compile(r"""(?:"[^"]*"|'[^']*'|[^\s;&|()`"'])+|&&|\|\||[;&|()`]""")
_SEPARATORS = frozenset({"&&", "||", ";", "&", "|", "(", ")", "`"})
_INSTALLER = re.compile(r"pip[\d.]*|uv|conda|mamba|micromamba|poetry|pdm")
_BEFORE_A_COMMAND = re.compile(r"\w+=.*|sudo|time|exec|env|then|do|else|RUN|\{|\$")
_HOLDS_OPTIONS = re.compile(r"""\w+\+?=["'](?= *(?:\$\S+ +)*--\w)(.*)["']""")
_ENDS_THE_SCRIPT = re.compile(r"\b(exit|die)\b(?! 0)")
_ASSIGNMENT = re.compile(r"""(?<![\w.-])(\w+)\+?=["']?(?:\$\{\w+:?[-=]["']?)?([\w.$/{-]*)""")
_VARIABLE = re.compile(r"\$\{(\w+)\}|\$(\w+)")
_OVERRIDE = re.compile(r"\+*(?:[\w/]+\.)*([a-z]\w*)=([^=]+)")  # Hydra's form of an option.
_ONLY_NAMES_FILES = re.compile(r"^[ \t]*(echo|printf|cp|mv|rm) [^|;&\n]*$", re.MULTILINE)
_STARTS_PYTHON = re.compile(r"python[\d.]*|torchrun|deepspeed|accelerate|srun|mpirun|[\w-]+-cli")
_STARTS_NO_JOB = frozenset({"-c", "-V", "--version", "venv", "huggingface-cli"})
_NESTING = {"if": 1, "case": 1, "fi": -1, "esac": -1}


def package_at(address: str) -> str:
    """The package that a repository, a folder or a wheel holds, to judge by the end of its address."""
    if egg := re.search(r"egg=([\w.-]+)", address):
        return egg[1]
    path = address.partition("#")[0].partition("?")[0]
    host_and_path = path.rpartition("://")[2].partition("/")
    last = host_and_path[2].partition("@")[0].rstrip("/").rpartition("/")[2].removesuffix(".git")
    return last.partition("-")[0] if last.endswith(".whl") else _REPOSITORY_NAMES.get(last.lower(), last)


@functools.cache
def _installed_torch() -> tuple[int, ...] | None:
    try:
        return release_of(importlib.metadata.version("torch"))
    except (importlib.metadata.PackageNotFoundError, ValueError):
        return None


def _replaces_torch(name: str, versions: str) -> bool:
    """A range is compared with the torch of this Python. If there is none, any upper bound counts."""
    if name not in _TORCH_FAMILY:
        return False
    installed = _installed_torch()
    for operator, major, minor in _BOUND.findall(versions):
        bound = (int(major), int(minor or 0))
        if name == "torchvision":
            bound = (2 + bound[0], bound[1] - TORCHVISION_MINOR_OFFSET)
        if operator.startswith(">"):
            excludes = installed is not None and installed < bound
        else:
            excludes = installed is None or installed > bound or (installed == bound and operator == "<")
        if excludes:
            return True
    return bool(_PIN.search(versions))


def of_requirement(text: str) -> Incompatibility | None:
    text = text.strip()
    if _CUDA_TORCH.search(text):
        return incompatibilities.CUDA_TORCH
    if named := _REQUIREMENT.match(text):
        name, versions = named[1], text[named.end(1) :].partition(";")[0]
    elif "://" in text or text.endswith(".whl"):
        name, versions = package_at(text), "@"
    else:
        return None
    if "torch" in name.lower() and _replaces_torch(name.lower().replace("_", "-"), versions):
        return incompatibilities.PINNED_TORCH
    return incompatibilities.of_package(name)


def _is_for_another_machine(requirement: str) -> bool:
    markers = requirement.partition(";")[2]
    return bool(re.search(r"(sys_platform|platform_system)\s*==\s*['\"]?(win32|darwin|Windows|Darwin)", markers))


def in_requirements(text: str) -> Iterator[Hit]:
    """A pip requirements file, or the list in a conda environment file."""
    for number, line in enumerate(text.split("\n"), 1):
        requirement = re.sub(r"^\s*(?:- +|-e +)*", "", _COMMENT.sub("", line)).strip("\"' \t")
        if incompatibility := of_requirement(requirement):
            yield Hit(number, incompatibility, _is_for_another_machine(requirement))


def in_pyproject(text: str) -> Iterator[Hit]:
    """Read by line, since a TOML parser keeps no line numbers. An extra or a group counts as guarded."""
    table = key = ""
    for number, raw in enumerate(text.split("\n"), 1):
        line = _COMMENT.sub("", raw).strip()
        if heading := re.fullmatch(r"\[+([\w.\"-]+)\]+", line):
            table, key = heading[1], ""
            continue
        if assignment := re.match(r"[\"']?([\w.-]+)[\"']?\s*=(?!=)", line):
            key = assignment[1]
        optional = table.endswith(("optional-dependencies", "dependency-groups"))
        requirements = []
        if optional or key in ("dependencies", "requires"):
            requirements = [quoted[1:-1] for quoted in re.findall(r"\"[^\"]*\"|'[^']*'", line)]
        elif assignment and table.startswith("tool.poetry") and table.endswith("dependencies"):
            exact = re.search(r"[\"'][=~]{0,2}(\d[\w.+]*)", line)  # Poetry reads a bare version as an exact one.
            requirements = [f"{key}=={exact[1]}" if exact else key]
            optional = "optional" in line or "group" in table
        for requirement in requirements:
            if incompatibility := of_requirement(requirement):
                yield Hit(number, incompatibility, optional or _is_for_another_machine(requirement))


def _expanded(text: str) -> str:
    """The script without its comments, and with the value of each variable that it sets once, to a plain word."""
    text = "\n".join(_COMMENT.sub("", line) for line in text.split("\n"))
    values = defaultdict(list)
    for name, value in _ASSIGNMENT.findall(text):
        values[name].append(value)
    plain = {name: same[0] for name, same in values.items() if len(same) == 1 and re.fullmatch(r"\w[\w./-]*", same[0])}
    return _VARIABLE.sub(lambda found: plain.get(found[1] or found[2], found[0]), text)


class _Command(NamedTuple):
    words: list[tuple[int, str]]  # Each with its line.
    may_fail: bool  # `||` follows it, and the script goes on.
    is_conditional: bool


def _commands(text: str) -> Iterator[_Command]:
    words: list[tuple[int, str]] = []
    depth, follows_a_test = 0, False
    for number, raw in enumerate([*_expanded(text).split("\n"), ""], 1):
        line = raw.rstrip()
        goes_on = not _ENDS_THE_SCRIPT.search(line.partition("||")[2])
        for word in _WORD.findall(line.removesuffix("\\")) + [";"] * (not line.endswith("\\")):
            if word in _SEPARATORS:
                if words:
                    yield _Command(words, word == "||" and goes_on, depth > 0 or follows_a_test)
                is_test = bool(words) and words[0][1] in ("[", "[[", "test")
                follows_a_test, words = word != ";" and (follows_a_test or is_test), []
            elif not words and word in _NESTING:
                depth = max(depth + _NESTING[word], 0)
            elif not words and (held := _HOLDS_OPTIONS.fullmatch(word)):
                words += ((number, each) for each in held[1].split())
            elif words or not _BEFORE_A_COMMAND.fullmatch(word):
                words.append((number, word.replace('"', "").replace("'", "")))


def _options_in(words: list[tuple[int, str]]) -> Iterator[tuple[int, str, str]]:
    """Each option's line, name and value."""
    for (number, word), (_, following) in itertools.pairwise([*words, (0, "-")]):
        if word.startswith("--"):
            name, _, value = word[2:].partition("=")
            yield number, name.replace("-", "_"), value or ("true" if following.startswith("-") else following)
        elif override := _OVERRIDE.fullmatch(word):
            yield number, override[1], override[2]


def settings_in(text: str) -> dict[str, str]:
    """The variables that a shell script sets, and the options that it always passes."""
    commands = (command.words for command in _commands(text) if not command.is_conditional)
    variables = dict(re.findall(r"\b([A-Z]\w*)=[\"']?(?:\$\{\w+:-)?([\w.$-]*)", _COMMENT.sub("", text)))
    return variables | {name: value for words in commands for _, name, value in _options_in(words)}


def _in_command(words: list[tuple[int, str]]) -> Iterator[tuple[int, Incompatibility | None, bool]]:
    """Each word's line, its incompatibility, and whether it is a use of that and not a requirement."""
    texts = [word for _, word in words]
    program = texts[0].rpartition("/")[2]
    if program in ("echo", "printf"):
        return
    if program == "nvcc" and not {"--version", "-V"} & set(texts):
        yield words[0][0], incompatibilities.CUDA_EXTENSION, True
    installing = has_installer = False
    for number, word in words:
        if installing:
            yield number, of_requirement(word), False
        elif word in ("install", "add"):
            installing = has_installer
        elif _INSTALLER.fullmatch(word.rpartition("/")[2]):
            has_installer = True
    for number, name, value in () if installing else _options_in(words):
        yield number, incompatibilities.of_option(name, value), True


def in_shell(text: str) -> Iterator[Hit]:
    for words, may_fail, is_conditional in _commands(text):
        for number, incompatibility, is_use in _in_command(words):
            if incompatibility:
                yield Hit(number, incompatibility, may_fail, is_use, guard=Guard(is_choice=is_conditional))


def python_targets(text: str) -> Iterator[str]:
    """The scripts and modules that a shell script names, also in a variable or a quoted command."""
    module_is_variable = re.search(r" (-m|--module) \W?\$", text)  # Then any dotted name may be its value.
    for before, word in itertools.pairwise(["", *_bare_words(text)]):
        is_module = before in ("-m", "--module") or (module_is_variable and "." in word.strip("."))
        if word.endswith((".py", ".sh")) or (is_module and word.replace(".", "").isidentifier()):
            yield word


def python_commands(text: str) -> Iterator[tuple[int, str]]:
    """Each command that starts a Python job, with its line."""
    for command in _commands(text):
        words = [word for _, word in command.words]
        is_no_job = any(_INSTALLER.fullmatch(word) or word in _STARTS_NO_JOB for word in words)
        if _STARTS_PYTHON.fullmatch(words[0].rpartition("/")[2]) and not is_no_job:
            yield command.words[0][0], " ".join(words)


def programs_in(text: str) -> set[str]:
    return {command.words[0][1] for command in _commands(text)}


def import_path(text: str) -> list[str]:
    """The folders that a shell script adds to PYTHONPATH, each without the variable that it starts with."""
    entries = (each for value in re.findall(r"PYTHONPATH=(.*)", _expanded(text)) for each in re.split("[: ]", value))
    return [re.sub(r"^.*\$[\w{(]*[})]*", "", each.replace('"', "")).lstrip("/") for each in entries]


def folders_entered(text: str) -> list[str]:
    return [word for before, word in itertools.pairwise(_bare_words(text)) if before in ("cd", "pushd")]


def _bare_words(text: str) -> list[str]:
    return re.findall(r"[\w./-]+", _ONLY_NAMES_FILES.sub("", _expanded(text)))
