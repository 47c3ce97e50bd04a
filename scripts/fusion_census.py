"""Counts the norms, rotary functions and gated MLPs of the installed transformers that run fused.

    HF_HUB_OFFLINE=1 npu-compat run --emulate=1 -- python scripts/fusion_census.py [--models llama,t5] [--list]

Definitions are listed by their names and source text, which the layer does not use. Each is built small and called on
the card. It counts as fused if a fused operator reached the emulator, and its result must equal that on the CPU.
A few configurations would ask the Hub for their backbone's, unless it is switched off as above.
"""

import argparse
import collections
import contextlib
import copy
import importlib
import inspect
import logging
import re
import warnings
from pathlib import Path

import torch
import transformers

import npu_compat
from npu_compat.emulator import counters

WIDTH = 32
OPERATORS = {
    "Norms": ["npu_rms_norm"],
    "Rotary functions": ["npu_rotary_mul"],
    "Gated MLPs": ["npu_swiglu", "npu_geglu"],
}
# The shapes of the channels and of a table without its width: text, vision, multimodal, and sequence first.
LAYOUTS = [((2, 3, 5), (2, 5)), ((5, 3), (5,)), ((2, 3, 5), (3, 2, 5)), ((2, 3, 5), (2, 1, 5)), ((2, 5, 3), (2, 5)),
           ((2, 3, 5), (5,)), ((1, 5, 3), (5,))]  # fmt: skip


def kind_of(name, source):
    if source.startswith("def"):
        return "Rotary functions" if re.search(r"apply\w*(rotary|rope)", name) else None
    if "def forward" not in source:
        return None
    if re.search("RMS_?Norm|RmsNorm", name) or ("Norm" in name and re.search(r"pow\(2\)\.mean.*rsqrt", source, re.S)):
        return "Norms"
    is_mlp = re.search("MLP|Mlp|FeedForward|FFN|GatedActDense", name) and "nn.Linear" in source
    has_product = " * " in source.partition("def forward")[2]
    return "Gated MLPs" if is_mlp and has_product and re.search("gate|chunk|w3|wi_1|glu", source, re.I) else None


def definitions(path):
    for block in re.split(r"\n\n\n(?=\S)", path.read_text()):
        found = re.search(r"^(?:class|def) (\w+)", block, re.M)
        if found and (kind := kind_of(found[1], block[found.start() :])):
            yield kind, found[1]


class SmallConfig:
    """The defaults of any configuration in a modelling module, with small sizes."""

    def __init__(self, module):
        self._configs = []
        for value in vars(module).values():
            if isinstance(value, type) and issubclass(value, transformers.PretrainedConfig):
                with contextlib.suppress(Exception):
                    self._configs.append(value())

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        if re.search(r"(size|dim|d_model|d_ff|n_embd|channels|width|features)$", name):
            return WIDTH
        for config in self._configs:
            if hasattr(config, name):
                return getattr(config, name)
        raise AttributeError(name)


def required(function):
    parameters = inspect.signature(function).parameters.values()
    return [each.name for each in parameters if each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD]


def module_calls(cls, config):
    guesses = {"config": config, "eps": 1e-5, "act": "silu", "idx": 0, "bias": False, "drop": 0.0, "groups": 2}
    guess = {name: next((guesses[word] for word in guesses if word in name), WIDTH) for name in required(cls)}
    if not guess and (sizes := [name for name in inspect.signature(cls).parameters if re.search("size|dim", name)]):
        guess = {sizes[0]: WIDTH}
    module = cls(**guess).eval()
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    width = next((each.in_features for each in module.modules() if isinstance(each, torch.nn.Linear)), WIDTH)
    gates = inspect.signature(module.forward).parameters.keys() & {"gate"}
    yield module, {name: torch.randn(2, 3, width) for name in [*required(module.forward), *gates]}


def rotary_calls(function):
    original = function
    if isinstance(function, torch.nn.Module):  # The `kernels` package has made a module of it.
        original = inspect.getclosurevars(type(function).forward).nonlocals["func"]
    names = required(original) + [
        name for name in ("k", "cos", "sin") if name in inspect.signature(original).parameters
    ]
    for width in (WIDTH, WIDTH // 2):
        for channels, table in LAYOUTS:
            arguments = {}
            for name in names:
                if name.startswith(("cos", "sin")) or name == "freqs":
                    arguments[name] = torch.rand(*table, width)
                elif name.startswith("freqs_ci"):
                    arguments[name] = torch.rand(*table, width, dtype=torch.cfloat)
                elif name == "position_ids":
                    arguments[name] = torch.arange(5).expand(2, 5)
                elif name == "mrope_section":
                    arguments[name] = [4, 6, 6]
                else:
                    arguments[name] = torch.randn(*channels, WIDTH)
            yield function, arguments


def first(result):
    return result[0] if isinstance(result, tuple) else result


def outcome(kind, calls):
    """Whether the first call that works on the CPU is fused on the card. None if no call works."""
    for function, arguments in calls:
        try:
            expected = first(function(**arguments))
        except Exception:
            continue
        if kind == "Rotary functions" and expected.shape != next(iter(arguments.values())).shape:
            continue
        on_card = copy.deepcopy(function).cuda() if kind != "Rotary functions" else function
        arguments = {name: each.cuda() if torch.is_tensor(each) else each for name, each in arguments.items()}
        on_card(**arguments)
        counters().reset()
        actual = first(on_card(**arguments))
        is_fused = any(counters().calls[operator] for operator in OPERATORS[kind])
        torch.testing.assert_close(actual.cpu(), expected, atol=1e-4, rtol=1e-4)
        return is_fused
    return None


def census(models=None):
    """For each kind, the definitions under "fused", "own code" and "not built"."""
    results = {kind: collections.defaultdict(list) for kind in OPERATORS}
    for path in sorted((Path(transformers.__file__).parent / "models").glob("*/modeling_*.py")):
        if re.match("modeling_(tf|flax)_", path.name) or (models and path.parent.name not in models):
            continue
        if not (found := list(definitions(path))):
            continue
        try:
            module = importlib.import_module(f"transformers.models.{path.parent.name}.{path.stem}")
            config = SmallConfig(module)
        except ImportError:
            module = None
        for kind, name in found:
            try:
                thing = getattr(module, name)
                calls = list(rotary_calls(thing) if kind == "Rotary functions" else module_calls(thing, config))
            except Exception:
                calls = []
            verdict = {True: "fused", False: "own code", None: "not built"}[outcome(kind, calls)]
            results[kind][verdict].append(f"{path.parent.name}.{name}")
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", type=lambda text: text.split(","), help="folders of transformers/models")
    parser.add_argument("--list", action="store_true", help="name each definition that is not fused, with the reason")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    torch.manual_seed(0)
    results = census(options.models)
    print(f"transformers {transformers.__version__}, torch {torch.__version__}\n")
    print("| | Found | Not built | Own code | Fused | Share of those built |\n|---|--:|--:|--:|--:|--:|")
    for kind, names in results.items():
        unbuilt, own, fused = (len(names[verdict]) for verdict in ("not built", "own code", "fused"))
        print(f"| {kind} | {unbuilt + own + fused} | {unbuilt} | {own} | {fused} | {fused / max(own + fused, 1):.0%} |")
    if options.list:
        entries = npu_compat.report()["fusions"]
        reasons = {re.sub(r"transformers\.models\.|modeling_\w+\.", "", name): entries[name]["why"] for name in entries}
        for kind, names in results.items():
            print(f"\n{kind} that were not built: {', '.join(names['not built'])}")
            for name in names["own code"]:
                print(f"  {name}: {reasons.get(name, 'it was not traced')}")


if __name__ == "__main__":
    main()
