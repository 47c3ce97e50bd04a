"""Records which dtypes each ATen operator is refused in, for the installed torch_npu, in ascend/card_rules.tsv.

    NPU_COMPAT=0 npu-compat run --emulate -- python scripts/card_rules.py

It collects a few calls of each of torch_npu's kernels from torch's OpInfo samples, on the emulator. It then replays
them in every dtype through torch_npu's real C++ over the recorder, which says what CANN would refuse. Only the
recorded rows of this release line change. The rows that name another evidence are kept. The smallest
call of each operator in the table goes to selftest/rule_calls.jsonl, if that lacks one.
"""

from __future__ import annotations

import collections
import contextlib
import csv
import itertools
import json
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import torch_npu
from torch.utils._pytree import tree_map, tree_map_only

from npu_compat.ascend import releases, rules
from npu_compat.selftest import bare_card

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/helpers"))
import opinfo_samples as opinfo
import recorder

OP_PLUGIN = "op-plugin, the kernels of torch_npu"
CALLS_KEPT = 4
# For kernels that the first OpInfo samples do not reach.
MORE_CALLS = """
    F.batch_norm(x, None, None, c, c, True); F.dropout(x); torch.native_dropout(x, 0.5, True); F.unfold(x, 2);
    F.fold(x[0].reshape(1, 12, 4), 3, 2); torch._weight_norm(x, x[:, :1, :1, :1], 0); x % 2; 2 % x; x.fmod(2);
    x.xlogy(2); torch.xlogy(2, x); x.clamp_max(1); torch.floor_divide(x, 2); n & 1; n | 1; n ^ 1; n << 1; n >> n;
    F.pad(x, [1] * 6, "reflect"); F.pad(x, [1] * 6, "replicate"); F.soft_margin_loss(x, x.detach());
    F.interpolate(x, 3, mode="bicubic", antialias=True); torch.randperm(4, device="npu"); n.random_(); n.random_(3);
    torch.normal(0.0, x); torch.bucketize(1, c); torch.searchsorted(c, 1); torch.isin(x, 1); x.norm(2, dtype=x.dtype);
    torch.batch_norm_stats(x, 1e-5); torch.batch_norm_elemt(x, c, c, c, c, 1e-5); torch.inverse(x); torch.slogdet(x);
    torch.batch_norm_backward_reduce(x, x, c, c, c, True, True, True); torch.cdist(x, x); F.logsigmoid(x);
    F.affine_grid(x[:, :2, 0, :3], x.shape, False); x.detach().bernoulli_(x); x.detach()[0, 0].fill_diagonal_(1)
"""


def find(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)


def kernels_of_torch_npu():
    keys = ("PrivateUse1", "AutogradPrivateUse1")
    names = {name for key in keys for name in torch._C._dispatch_get_registrations_for_dispatch_key(key)}
    names = {name.removeprefix("aten::") for name in names if name.startswith("aten::")}
    return sorted(name for name in names if find(name))  # torch_npu also names some that this torch lacks.


def main_dtype(call):
    """The dtype that a call computes in."""
    dtypes = [tensor.dtype for tensor in opinfo.tensors(call)] or [call[1].get("dtype") or torch.float32]
    return next((dtype for dtype in dtypes if dtype.is_floating_point or dtype.is_complex), dtypes[0])


def collect():
    """Some calls of each kernel, with their tensors on the CPU."""
    from npu_compat_emulator import internals, kernels, memory, registration, result_dtypes

    # The calls are replayed on the CPU too, whose backward kernels refuse a pool's indices in the card's form.
    result_dtypes.as_on_a_card = lambda operator, kernel: kernel
    calls = collections.defaultdict(dict)

    def keep(operator, call):
        call = call[0], {key: value for key, value in call[1].items() if key not in ("layout", "memory_format")}
        tensors, seen = opinfo.tensors(call), calls[operator.name().removeprefix("aten::")]
        form = (main_dtype(call) != torch.float32, *(t.dim() for t in tensors))
        if len(seen) < 10 * CALLS_KEPT and form not in seen and all(t.numel() for t in tensors[:1]):
            with torch.no_grad():
                seen[form] = tree_map_only(
                    torch.Tensor, lambda t: (memory.host_view(t).detach().clone(), t.is_cpu), call
                )

    def hook(operands, compute, proceed):
        if not any(out.is_cpu for out in opinfo.tensors(operands.given[1])):  # Not a direct call of CANN.
            keep(operands.operator, operands.given)
        return proceed()

    def decomposed(operator):
        return lambda *args, **kw: (keep(operator, (args, kw)), internals.decomposition(operator)(*args, **kw))[1]

    kernels.HOOKS.append(hook)
    for name in registration.DECOMPOSED:
        internals.register(f"aten::{name}", "AutogradPrivateUse1", decomposed(find(name)))
    database = opinfo.database()
    foreach = [
        op
        for name in dir(database)
        if name.startswith("foreach_") and name.endswith("_db")
        for op in getattr(database, name)
    ]
    for op in opinfo.operators():
        dtype = next((d for d in (torch.float32, torch.int64, torch.complex64, torch.bool) if d in op.dtypes), None)
        for call in opinfo.samples(op, dtype, 6, among=40) if dtype else ():
            for requires_grad in (True, False):
                with contextlib.suppress(Exception):
                    args, kwargs = opinfo.placed(call, "npu", requires_grad)
                    results = [t for t in opinfo.tensors(op.op(*args, **kwargs)) if t.requires_grad]
                    torch.autograd.backward(results, [torch.ones_like(t) for t in results])
                    break
    for op in foreach:
        lists = [[torch.rand(2, 3).npu() for _ in range(2)] for _ in range(3)]
        for count, extra in itertools.product((1, 2, 3), ([], [2], [[2, 2]], [torch.tensor(2.0).npu()])):
            with contextlib.suppress(Exception):
                getattr(torch, op.name)(*lists[:count], *extra)
    weight = torch.rand(5, 2, 3).npu().requires_grad_()
    for layer in (torch.nn.LSTM(3, 3), torch.nn.GRU(3, 3), torch.nn.LSTMCell(3, 3)):
        layer.npu()(weight if hasattr(layer, "num_layers") else weight[0])[0].sum().backward()
    with contextlib.suppress(RuntimeError):
        torch.optim.AdamW([weight], fused=True).step()
    for source in MORE_CALLS.split(";"):
        x = torch.rand(2, 3, 4, 4).npu().requires_grad_()
        with contextlib.suppress(Exception):
            names = {"torch": torch, "F": torch.nn.functional, "x": x, "c": x[0, :, 0, 0], "n": (x * 9).long()}
            sum(t.sum() for t in opinfo.tensors(eval(source.strip(), names))).backward()
    kernels.HOOKS.remove(hook)
    # float32 comes first. Of the others, some have the most dimensions and some the fewest.
    ordered = {name: [seen[form] for form in sorted(seen, key=str)] for name, seen in calls.items()}
    ordered = {name: [c for c in each if main_dtype(c) == main_dtype(each[0])] for name, each in ordered.items()}
    return {name: each[:: -max(1, len(each) // CALLS_KEPT)][:CALLS_KEPT] for name, each in ordered.items() if each}


def inputs_of(name):
    operator = find(name)
    plain = [str(argument.type) for argument in operator._schema.arguments if not argument.is_out]
    return name.partition(".")[0].rstrip("_"), tuple(plain)


def outs_of(name):
    return [argument.name for argument in find(name)._schema.arguments if argument.is_out]


def is_pair(value):
    return isinstance(value, tuple) and len(value) == 2 and isinstance(value[0], torch.Tensor)


def in_dtype(call, dtype, device):
    before = main_dtype(call)

    def convert(value):
        if is_pair(value):
            tensor, stays = value
            is_step = not tensor.dim() and len(call[0]) > 5 and isinstance(call[0][5], list)  # Of a fused optimizer.
            tensor = (tensor.to(dtype) if tensor.dtype == before and not is_step else tensor).clone()
            return tensor if stays else tensor.to(device)
        if isinstance(value, torch.device):
            return torch.device(device)
        return dtype if value is before else value

    args, kwargs = tree_map(convert, call, is_leaf=is_pair)
    return args, {**kwargs, **({"dtype": dtype} if not opinfo.tensors(call) else {})}


def findings(name, sampled, call, dtype):
    """What goes wrong in one call, each as (rule, result, source). None if the CPU refuses the call too."""
    operator, (args, kwargs) = find(name), in_dtype(call, dtype, "cpu")
    plain = {key: value for key, value in kwargs.items() if key not in outs_of(sampled)}
    outs, expected = {}, None
    try:
        if outs_of(name):
            made = opinfo.tensors(find(sampled)(*args, **kwargs))
            outs = dict(zip(outs_of(name), made, strict=True))
        expected = opinfo.tensors(operator(*args, **plain, **outs))
    except Exception as error:
        is_for_accelerators = "Could not run" in str(error) and not outs_of(name)
        if not is_for_accelerators or not (dtype.is_floating_point or dtype.is_complex):
            return None
    args, given = in_dtype(call, dtype, "npu")
    kwargs = {**{key: given[key] for key in plain}, **{key: out.npu() for key, out in outs.items()}}
    recorder.calls()
    found = []
    try:
        actual = opinfo.tensors(operator(*args, **kwargs))
        if expected and actual and actual[-1].dtype != expected[-1].dtype and not rules.INTERNAL_RESULTS.search(name):
            found.append(("gives", "input" if actual[-1].dtype == dtype else opinfo.short(actual[-1].dtype), OP_PLUGIN))
    except Exception as error:
        if recorder.OWN_REFUSAL.search(str(error)):
            found.append(("refuses", "", OP_PLUGIN))
    refusals = recorder.refusals(recorder.calls())
    # A pool's backward pass is handed the emulator's indices here, and would get the card's own.
    refusals = [r for r in refusals if not ("max_pool" in name and r.what == "int64" and dtype != torch.int64)]
    return [("refuses", "", f"{refusal.operator} in {refusal.source}") for refusal in refusals] + found


def judge(task):
    """The first finding for each dtype that has one."""
    name, sampled, calls = task
    verdicts = {}
    for dtype in opinfo.DTYPES:
        if "backward" not in name or dtype.is_floating_point or dtype.is_complex:
            found = (finding for call in calls for finding in findings(name, sampled, call, dtype) or ())
            verdicts[opinfo.short(dtype)] = next(found, None)
    return {dtype: verdict for dtype, verdict in verdicts.items() if verdict}


def samplers(calls, names):
    """For each name, the operator whose calls serve it. One form also serves the in-place and out= forms."""
    by_inputs = {}
    for name in sorted(calls, key=lambda name: (name.partition(".")[0].endswith("_"), bool(outs_of(name)))):
        by_inputs.setdefault(inputs_of(name), name)
    return {name: name if name in calls else by_inputs.get(inputs_of(name)) for name in names}


def replay(calls):
    names = kernels_of_torch_npu()
    sampled = samplers(calls, names)
    tasks = [(name, other, calls[other]) for name, other in sampled.items() if other]
    print(f"{len(tasks)} of {len(names)} kernels have a sample. The others:", *(n for n in names if not sampled[n]))
    return dict(zip((task[0] for task in tasks), recorder.each_in_a_child(judge, tasks), strict=True))


def write(verdicts, line):
    """Replace this release line's recorded rows, and join the rows that differ only in their operators or lines."""
    with open(rules.TABLE, encoding="utf-8") as file:
        table = list(csv.DictReader(file, delimiter="\t"))
    lines_of = collections.defaultdict(set)
    for row in table:
        for name in row["operators"].split() if row["evidence"] == "recorded" else ():
            lines_of[row["source"], row["rule"], row["result"], row["dtypes"], name] = {*row["cann"].split()} - {line}
    for name, by_dtype in verdicts.items():
        if by_dtype and by_dtype.get("float32", [""])[0] == "refuses":
            # It was handed a mask or indices in the CPU's form, and would get the card's own.
            by_dtype = {key: value for key, value in by_dtype.items() if key not in ("float32", "bfloat16", "float16")}
        for rule, result, source in {*map(tuple, (by_dtype or {}).values())}:
            dtypes = " ".join(dtype for dtype, verdict in by_dtype.items() if verdict == [rule, result, source])
            lines_of[source, rule, result, dtypes, name].add(line)
    joined = collections.defaultdict(list)
    for (*rest, name), lines in sorted(lines_of.items()):
        if lines:
            joined[(*rest, " ".join(sorted(lines)))].append(name)
    with open(rules.TABLE, "w", encoding="utf-8") as file:
        writer = csv.writer(file, delimiter="\t", lineterminator="\n")
        writer.writerows([list(table[0]), *(row.values() for row in table if row["evidence"] != "recorded")])
        for (source, rule, result, dtypes, lines), names in sorted(joined.items(), key=lambda item: item[1]):
            writer.writerow([" ".join(names), rule, dtypes, result, lines, "recorded", source])


def stored_call(name, sampled, call):
    """The call without its values, as bare_card.py reads it."""
    main = main_dtype(call)
    args, kwargs = call[0], {key: value for key, value in call[1].items() if key not in outs_of(sampled)}
    try:
        host_args, host_kwargs = in_dtype(call, main, "cpu")
        made = opinfo.tensors(find(sampled)(*host_args, **host_kwargs))
    except Exception:
        made = None
    if outs_of(name):
        kwargs.update(
            {key: (out, False) for key, out in zip(outs_of(name), made or opinfo.tensors(call), strict=False)}
        )
    if not opinfo.tensors(call):
        kwargs["dtype"] = main

    def encode(value):
        if is_pair(value):
            tensor, stays = value
            is_step = not tensor.dim() and "fused" in name
            described = {"shape": list(tensor.shape), **encode(tensor.dtype), **({"cpu": True} if stays else {})}
            if tensor.dtype != main and tensor.numel() and not tensor.is_complex():
                # Offsets start at zero, and the bytes of a pool's mask are no index by themselves.
                described["fill"] = 0 if "bag" in name or tensor.dtype == torch.int8 else tensor.max().item()
            return {**described, "dtype": "float32"} if is_step else described
        if isinstance(value, torch.dtype):
            return {"dtype": "*" if value == main else opinfo.short(value)}
        if isinstance(value, list | tuple):
            return list(map(encode, value))
        return {"device": True} if isinstance(value, torch.device) else value

    arguments = {"args": encode(list(args)), "kwargs": {key: encode(value) for key, value in kwargs.items()}}
    return {"operator": name, "runs_on_cpu": made is not None, **arguments}


def write_calls(calls):
    """One form of each operator that a row names."""
    stored = {call["operator"]: call for call in map(json.loads, bare_card.CALLS.read_text().splitlines())}
    for row in rules.all_rows.__wrapped__():
        names = [name for name in row.operators if row.rule in ("refuses", "gives") and name != "*" and find(name)]
        sampled, families = samplers(calls, names), {inputs_of(name)[0] for name in names if name in stored}
        for name in names:
            if sampled[name] and inputs_of(name)[0] not in families:
                families.add(inputs_of(name)[0])
                call = min(calls[sampled[name]], key=lambda c: [(not t.dim(), t.numel()) for t in opinfo.tensors(c)])
                stored[name] = stored_call(name, sampled[name], call)
    bare_card.CALLS.write_text("".join(json.dumps(stored[name]) + "\n" for name in sorted(stored)))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if recorder.VARIABLE in os.environ:
        collected = torch.load(sys.argv[1], weights_only=False)
        write(replay(collected), releases.cann_for(torch_npu.__version__))
        write_calls(collected)
    else:
        with tempfile.TemporaryDirectory() as folder:
            saved = f"{folder}/calls"
            torch.save({name: calls for name, calls in collect().items() if "::" not in name}, saved, pickle_protocol=4)
            subprocess.run([sys.executable, __file__, saved], env=recorder.environment(folder, os.environ), check=True)
