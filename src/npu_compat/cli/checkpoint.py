"""``npu-compat checkpoint verify`` and ``convert``."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from npu_compat.checkpoint.errors import Damaged, Problem, Refused
from npu_compat.cli import output
from npu_compat.core.extras import INSTALL_CHECKPOINT

_JSON_VERSION = 1
_EXTRA = ("safetensors", "numpy", "tqdm")
_MOST_PROBLEMS = 30
_INTERRUPTED = 130


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    verify = actions.add_parser(
        "verify",
        help="check that a saved model is whole",
        description="Check the index against the shards, and every value. Exits 0 if whole, 1 if damaged, "
        "2 if it could not run.",
    )
    verify.add_argument("folder", type=Path, metavar="DIR", help="a Hugging Face folder of safetensors files")
    verify.add_argument("--load", action="store_true", help="also rebuild the model with transformers")
    verify.add_argument("--trust-remote-code", action="store_true", help="let --load run the model's own code")
    convert = actions.add_parser(
        "convert",
        help="rewrite FP8 or bf16 weights as bf16 or int8",
        description="Rewrite a checkpoint for cards without FP8. Run it again to resume. Exits 0 when done, "
        "1 if the source is damaged, 2 if it could not run.",
    )
    convert.add_argument("source", type=Path, metavar="SRC", help="an FP8 or unquantised Hugging Face folder")
    convert.add_argument("destination", type=Path, metavar="DST", help="a new or empty folder")
    convert.add_argument(
        "--to",
        required=True,
        choices=("bf16", "w8a8"),
        help="bf16, or int8 weights with dynamic int8 activations in the compressed-tensors format",
    )
    for action in (verify, convert):
        action.add_argument("--json", action="store_true", help="print the result as JSON")


def run(options: argparse.Namespace) -> int:
    try:
        if missing := [name for name in _EXTRA if importlib.util.find_spec(name) is None]:
            raise Refused(f"this command needs {', '.join(missing)}: `{INSTALL_CHECKPOINT}`")
        return _verify(options) if options.action == "verify" else _convert(options)
    except Damaged as damage:
        if options.json:
            problems = [problem._asdict() for problem in damage.problems]
            output.print_json({"error": "the source is damaged", "problems": problems}, _JSON_VERSION)
        print("npu-compat: the source is damaged", *_listing(damage.problems), sep="\n", file=sys.stderr)
        return output.PROBLEM_FOUND
    except (Refused, OSError) as error:
        if options.json:
            output.print_json({"error": str(error)}, _JSON_VERSION)
        return output.could_not_run(error)
    except KeyboardInterrupt:
        resume = ": run the same command again to resume" if options.action == "convert" else ""
        print(f"npu-compat: interrupted{resume}", file=sys.stderr)
        return _INTERRUPTED


def _verify(options: argparse.Namespace) -> int:
    from npu_compat.checkpoint.verify import verify

    if options.trust_remote_code and not options.load:
        raise Refused("--trust-remote-code is for --load, without which no code runs")
    with contextlib.redirect_stdout(sys.stderr):  # A model's own code may print.
        report = verify(options.folder, options.load, options.trust_remote_code)
    if options.json:
        output.print_json(report, _JSON_VERSION)
    else:
        _print_verdict(report)
    return output.ALL_WELL if report["whole"] else output.PROBLEM_FOUND


def _print_verdict(report: dict[str, Any]) -> None:
    rows = [
        ("model type", report["model_type"] or "unknown"),
        ("shards", report["shards"]),
        ("bytes", f"{report['bytes']:,}"),
        ("tensors", f"{report['tensors']:,}"),
        ("parameters", f"{report['parameters']:,}"),
        ("dtypes", ", ".join(f"{dtype} ({count:,})" for dtype, count in report["dtypes"].items())),
    ]
    if load := report["load"]:
        counts = ", ".join(f"{len(load[kind])} {kind}" for kind in ("missing", "unexpected", "mismatched"))
        rows.append(("rebuilt as", f"{load['class']}: {counts}"))
    output.print_table(rows + [("note", note) for note in report["notes"]])
    verdict = output.paint("whole", "green") if report["whole"] else output.paint("damaged", "red")
    print(
        f"\n{output.one_line(report['path'])} is {verdict}",
        *_listing([Problem(**each) for each in report["problems"]]),
        sep="\n",
    )


def _listing(problems: Sequence[Problem]) -> list[str]:
    hidden = len(problems) - _MOST_PROBLEMS
    more = [f"  and {hidden:,} more, which --json lists"] if hidden > 0 else []
    return [f"  {output.one_line(problem)}" for problem in problems[:_MOST_PROBLEMS]] + more


def _convert(options: argparse.Namespace) -> int:
    from npu_compat.checkpoint.convert import convert

    report = convert(options.source, options.destination, options.to)
    if options.json:
        output.print_json(report, _JSON_VERSION)
        return output.ALL_WELL
    resumed = f" ({report['resumed_shards']} from an earlier run)" if report["resumed_shards"] else ""
    where = f" in {report['worst_tensor']}" if report["worst_tensor"] else ""
    labels = {"int8": "to int8", "bf16": "to bf16", "unchanged": "unchanged"}
    rows = [
        ("shards", f"{report['shards']}{resumed}"),
        ("bytes", f"{report['bytes']:,}"),
        ("tensors", ", ".join(f"{count:,} {labels[kind]}" for kind, count in report["tensors"].items() if count)),
        ("worst relative error", f"{report['worst_relative_error']:.3g}{where}"),
        ("copied", ", ".join(report["copied"])),
        ("not copied", ", ".join(report["not_copied"])),
        *(("note", note) for note in report["notes"]),
    ]
    output.print_table([row for row in rows if row[1]])
    print(f"\n{output.one_line(report['destination'])} is {output.paint('complete', 'green')}")
    return output.ALL_WELL
