"""Generates small programs around norms, rotary functions, MLPs and experts, and runs each with and without fusion.

    npu-compat run --emulate=1 -- python tests/helpers/generated_modules.py [--minutes 60] [--first-seed 0] [--show]

Both runs are on the card, and must give the same results, gradients, side effects and errors. A seed fixes a program.
"""

import argparse
import collections
import contextlib
import gc
import itertools
import linecache
import random
import sys
import time
import traceback
import types
import warnings

import torch

from npu_compat.emulator import counters
from npu_compat.kernels import checked

FUSED = ("npu_rms_norm", "npu_rotary_mul", "npu_swiglu", "npu_geglu", "npu_grouped_matmul")

PRELUDE = """
import copy, functools, io, math, pickle, weakref
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

LOG, KEPT, SCALE = [], [], 1.0

def note(value):
    LOG.append(value.detach().clone() if torch.is_tensor(value) else value)

def alias(x):
    return x.data

def zero_what_was_kept(module, args):
    while KEPT:
        KEPT.pop().detach().zero_()

class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.flag, self.factor, self.options, self.act = 0, False, 1.0, {"scale": 1.0}, nn.SiLU()

    @property
    def counted(self):
        self.calls += 1
        return 1.0

class Penalised(nn.Linear):
    count = 0
    def forward(self, x):
        self.count += 1
        self.penalty = super().forward(x)
        return self.penalty.clone()

class Scaling(nn.Linear):
    def forward(self, x):
        return super().forward(x if x.requires_grad or torch.is_grad_enabled() else x.mul_(0.5))
"""

# Statements that may stand anywhere in a forward. `x` is a tensor, and `self` is the module.
EXTRAS = [
    "self.calls += 1",
    "note(x.shape[0])",
    "note(x)",
    "LOG.append(self.factor)",
    "x = x * SCALE",
    "x = x * self.factor",
    "x = x * self.counted",
    "x = x * self.options['scale']",
    "x = x * getattr(self, 'later', 1.0)",
    "x = x + 1 if self.flag else x",
    "x = x * 2 if self.training else x",
    "x = x * 2 if x.shape[0] > 2 else x",
    "x = x * 2 if x.device.type == 'cuda' else x",
    "x = x * 2 if x.is_cuda else x",
    "x = x * 2 if x.requires_grad else x",
    "x = x * 2 if x.dtype == torch.float32 else x",
    "x = x * 2 if isinstance(x.shape[0], int) else x",
    "x = x * 2 if isinstance(x.shape, torch.Size) else x",
    "x = x * 2 if any(each is self.act for each in [self.act]) else x",
    "x = x * 2 if [each for each in (x,) if each is x] else x",
    "x = x * 2 if torch.is_grad_enabled() else x",
    "x = x / math.sqrt(x.shape[0])",
    "x = sum(x / 2 for _ in range(x.size(0)))",
    "x = x.detach() + x",
    "x = F.dropout(x, 0.5, self.training)",
    "x = x.clamp(-1, 1)",
    "x = x.transpose(0, -2).contiguous().transpose(0, -2)",
    "try:\n    x = x.view(3, -1).view(x.shape) * 2\nexcept RuntimeError:\n    pass",
    "with torch.no_grad():\n    y = x * 0.5\nx = x + y",
    "assert x.shape[0] < 4",
]
NORMS = [
    ["dtype = x.dtype", "x = x.float()", "x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)",
     "x = self.weight * x.to(dtype)"],
    ["w = x.float()", "x = (w * (w.square().mean(-1, True) + self.eps).rsqrt() * (1 + self.weight.float())).to(x)"],
    ["w = x.float()", "x = (self.weight.float() * w / ((w * w).sum(-1, keepdim=True) / 16 + self.eps).sqrt()).to(x)"],
    ["x = (x * (x.float().pow(2).mean(-1, keepdim=True) + self.eps) ** -0.5).to(x.dtype)"],
    ["x = x / (x.square().mean(-1, keepdim=True).sqrt() + self.eps) * self.weight"],
    ["x = F.rms_norm(x, (16,), self.weight, self.eps)"],
]  # fmt: skip
MLPS = [
    ["x = self.down(self.act(self.gate(x)) * self.up(x))"],
    ["x = self.down(self.up(x) * F.silu(self.gate(x)))"],
    ["g = self.gate(x)", "x = self.down(F.gelu(g, approximate='tanh') * self.up(x))"],
    ["g = self.act(self.gate(x))", "u = self.up(x)", "x = self.down(g * u)"],
    ["g = self.act(self.gate(x))", "u = self.up(x)", "x = self.down(g * u) + g"],
    ["g = self.gate(x)", "x = self.down(self.act(g) * self.up(g))"],
    ["g, u = self.both(x).chunk(2, dim=-1)", "x = self.down(u * self.act(g))"],
    ["u, g = self.both(x).chunk(2, dim=-1)", "x = self.down(self.act(g) * u)"],
    ["g, u = self.gate(x), self.up(x)", "x = self.down(g * torch.sigmoid(g) * u)"],
    ["h = F.silu(self.gate(x)) * self.up(x)", "x = self.down(h) * (1 + getattr(self.gate, 'count', 0) % 2)"],
    ["x = torch.cat([x, F.silu(self.gate(x)) * self.up(x)], -1)", "x = x[..., :16] + x[..., 16:]"],
]
HALVES = "torch.cat((-x[..., 8:], x[..., :8]), -1)"
ROTARIES = [
    [f"x = x * cos + {HALVES} * sin"],
    [f"x = x * cos.type_as(x) + {HALVES} * sin.type_as(x)"],
    ["a, b = x.reshape(*x.shape[:-1], -1, 2).unbind(-1)", "t = torch.stack([-b, a], -1).reshape(x.shape)",
     "x = (x.float() * cos + t.float() * sin).to(x.dtype)"],
    ["a, b = x.reshape(2, -1, 3, 8, 2).unbind(-1)", "t = torch.stack([-b, a], -1).reshape(x.shape)",
     "x = x * cos + t * sin"],
    ["a, b = x.chunk(2, -1)", "c, s = cos[..., :8], sin[..., :8]", "x = torch.cat([a * c - b * s, b * c + a * s], -1)"],
    ["z = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2).contiguous())",
     "turns = torch.view_as_complex(torch.stack([cos[..., :8], sin[..., :8]], -1).float())",
     "x = torch.view_as_real(z * turns).flatten(-2).type_as(x)"],
    ["m = torch.stack([cos[..., :8], sin[..., :8], sin[..., 8:], cos[..., 8:]], -1).unflatten(-1, (2, 2)).float()",
     "p = x.float().reshape(*x.shape[:-1], -1, 1, 2)",
     "x = (m[..., 0] * p[..., 0] + m[..., 1] * p[..., 1]).reshape(*x.shape).type_as(x)"],
]  # fmt: skip
EXPERT_EXTRAS = ["pass", "pass", "pass", "note(token.numel())", "if number == 0: continue", "self.calls += 1"]
MODULES = """
{rope_above}
class Norm(Base):
    __module__ = HOME
    def __init__(self):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.rand(16) + 0.5), 1e-3
    def forward(self, x):
{norm}

class MLP(Base):
    __module__ = HOME
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down, self.both = {gate}, {up}, nn.Linear(16, 16), nn.Linear(16, 32)
        del self.act
        self.act = {act}
    def forward(self, x):
{mlp}

class Expert(nn.Module):
    __module__ = HOME
    def __init__(self):
        super().__init__()
        self.w1, self.w3, self.w2 = (nn.Linear(16, 16, bias=False) for _ in range(3))
    def forward(self, x):
        return self.w2(F.silu(self.w1(x)) * self.w3(x))

class Mixture(Base):
    __module__ = HOME
    def __init__(self):
        super().__init__()
        self.num_experts, self.router = 4, nn.Linear(16, 4, bias=False)
        self.experts = nn.ModuleList(Expert() for _ in range(4))
    def forward(self, x):
        weights, chosen = torch.topk(self.router(x).softmax(-1), 2, dim=-1)
        total = torch.zeros_like(x)
        mask = F.one_hot(chosen, num_classes=self.num_experts).permute(2, 1, 0)
        for number in range({first_expert}self.num_experts):
            place, token = torch.where(mask[number])
            if token.shape[0] == 0:
                continue
{expert_extra}
            out = self.experts[number](x[token]) * weights[token, place, None]
            total.index_add_(0, token, out)
        return total

class Block(Base):
    __module__ = HOME
    def __init__(self):
        super().__init__()
        self.norm, self.mlp, self.mixture = Norm(), MLP(), Mixture()
    def forward(self, x, cos, sin):
{block}
{rope_below}
"""
BLOCKS = [
    ["x = x + self.mlp(apply_rope(self.norm(x), cos, sin, self))"],
    ["x = x * 1", "x += self.mlp(apply_rope(self.norm(x), cos, sin, self))"],
    ["x = x * 1", "h = self.norm(x)", "h += 1", "x.mul_(0.5)", "x = x + self.mlp(apply_rope(h, cos, sin, self))"],
    ["x = x * 1", "h = self.mlp(self.norm(x))", "if self.flag: x += h", "x = apply_rope(x + h, cos, sin, self)"],
    [
        "x = x * 1",
        "h = self.mlp(self.norm(x))",
        "if self.flag: alias(x).neg_()",
        "x = apply_rope(x + h, cos, sin, self)",
    ],
    ["x = x + apply_rope(x, cos, sin, self)", "x = x + self.mlp(self.norm(x))"],
]
# What a program does between two calls.
CHANGES = [
    "model.eval()",
    "model.train()",
    "SCALE = 1.5",
    "{part}.flag = not {part}.flag",
    "{part}.factor += 0.25",
    "{part}.later = 0.5",
    "{part}.options['scale'] = 2.0",
    "model.norm.eps = 0.5",
    "model.norm.weight.data.mul_(1.5)",
    "model.norm.weight = nn.Parameter(model.norm.weight.detach() + 1)",
    "model.norm.weight.requires_grad_(False)",
    "model.norm.weight.register_hook(note) if model.norm.weight.requires_grad else None",
    "[each.register_hook(lambda g: note(g.shape)) for each in model.parameters() if each.requires_grad]",
    "model.mlp.act = nn.GELU()",
    "del model.mlp.act; model.mlp.act = torch.tanh",
    "model.mlp.act = nn.SiLU(); model.mlp.act.forward = torch.sin",
    "model.mlp.act = nn.SiLU(); model.mlp.act.register_forward_hook(lambda m, a, out: note(out) or out * 2)",
    "model.mlp.up = nn.Sequential(model.mlp.up, nn.Tanh())",
    "model.mlp.gate.register_forward_hook(lambda m, a, out: note(out))",
    "model.mlp.gate.register_forward_hook(lambda m, a, out: KEPT.append(out));"
    " model.mlp.up.register_forward_pre_hook(zero_what_was_kept)",
    "model.mlp.gate.register_forward_hook(lambda m, a, out: setattr(model.mlp, 'factor', model.mlp.factor + 0.125))",
    "{part}.register_forward_pre_hook(lambda m, a: note(len(a)))",
    "model.mixture.experts[1].w2.register_forward_hook(lambda m, a, out: note(len(out)))",
    "undo.callback(nn.modules.module.register_module_forward_hook(lambda m, a, out: note(type(m).__name__)).remove)",
    "patch(F, 'silu', functools.wraps(F.silu)(lambda x, inplace=False: torch.tanh(x)))",
    "patch(torch, 'rsqrt', functools.wraps(torch.rsqrt)(lambda x: 0.5 / x.sqrt()))",
    "patch(torch.Tensor, 'pow', lambda x, n: note(n) or x**n)",
    "model = copy.deepcopy(model)",
    "note(pickle.loads(pickle.dumps(EARLY_ROPE or apply_rope)) is apply_rope)",
]
CALLS = [
    "model(x, cos, sin)",
    "model(x, cos, sin)",
    "model(x, cos=cos, sin=sin)",
    "checkpoint(model, x, cos, sin, use_reentrant=False)",
    "checkpoint(model, x, cos, sin, use_reentrant=True)",
    "torch.no_grad()(model)(x, cos, sin)",
    "torch.inference_mode()(model)(x, cos, sin)",
    "torch.autocast('cuda', torch.bfloat16)(model)(x, cos, sin)",
]


def indented(lines, depth):
    return "\n".join(" " * depth + line for each in lines for line in each.splitlines())


def body(rng, forms, depth):
    lines = list(rng.choice(forms))
    for _ in range(rng.choice([0, 0, 1, 1, 2])):
        lines.insert(rng.randint(0, len(lines)), rng.choice(EXTRAS))
    return indented([*lines, "return x"], depth)


def generate(seed):
    """The source of a user's file, the dtype of its model, and the program's steps."""
    rng = random.Random(seed)
    has_experts = rng.random() < 0.15
    # The experts come first and in float32, so that rounding cannot change which are chosen.
    dtype = torch.float32 if has_experts else rng.choice([torch.float32, torch.bfloat16])
    mixture = ["x = x + self.mixture(x.flatten(0, -2)).view(x.shape)"] if has_experts else []
    rope = f"def apply_rope(x, cos, sin, self):\n{body(rng, ROTARIES, 4)}\nEARLY_ROPE = (lambda f=apply_rope: f)()"
    is_below = rng.random() < 0.3
    expert_extra = rng.choice(EXPERT_EXTRAS)
    source = PRELUDE + MODULES.format(
        rope_above="" if is_below else rope,
        rope_below=rope if is_below else "",
        norm=body(rng, NORMS, 8),
        mlp=body(rng, MLPS, 8),
        gate=rng.choice(["nn.Linear(16, 16)", "nn.Linear(16, 16, bias=False)", "Penalised(16, 16)", "nn.Identity()"]),
        up=rng.choice(["nn.Linear(16, 16)", "nn.Linear(16, 16)", "Scaling(16, 16)"]),
        act=rng.choice(["nn.SiLU()", "nn.SiLU()", "nn.GELU()", "F.silu", "lambda x: F.silu(x * self.factor)"]),
        first_expert=rng.choice(["", "", "", "1, "]),
        expert_extra="" if expert_extra == "pass" else indented([expert_extra], 12),
        block=indented([*mixture, *rng.choice(BLOCKS), "return x"], 8),
    )
    steps = []
    for _ in range(rng.randint(2, 5)):
        changes = rng.sample(CHANGES, rng.choice([0, 1, 1, 2])) if steps else []
        changes = [each.replace("{part}", rng.choice(["model", "model.norm", "model.mlp"])) for each in changes]
        call = rng.choice(CALLS[:-1] if has_experts else CALLS)
        steps.append((changes, call, (rng.randint(1, 4), 2, 3, 16), rng.random() < 0.3))
    return source, dtype, steps


def run(seed, is_fused, hides_writes=True):
    """What the program observes, as pairs of a label and a value, and how often each fused operator ran."""
    source, dtype, steps = generate(seed)
    home = types.ModuleType(f"generated_{seed}_{is_fused}")
    filename, space, seen = f"<{home.__name__}>", vars(home), []
    with contextlib.ExitStack() as undo:

        def patch(owner, name, value):
            before = vars(owner).get(name)
            undo.callback(lambda: delattr(owner, name) if before is None else setattr(owner, name, before))
            setattr(owner, name, value)

        linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
        sys.modules[home.__name__] = home
        undo.callback(linecache.cache.pop, filename, None)
        undo.callback(sys.modules.pop, home.__name__)
        undo.enter_context(contextlib.nullcontext() if is_fused else checked.suspended())
        # The layer does not look into classes that claim to be its own.
        space.update(HOME=home.__name__ if is_fused else "npu_compat.unfused", undo=undo, patch=patch)
        exec(compile(source, filename, "exec"), space)
        if not hides_writes:
            space["alias"] = torch.Tensor.detach
            space["checkpoint"] = lambda function, *args, use_reentrant: function(*args)
        torch.manual_seed(seed)
        space["model"] = space["Block"]().to("cuda", dtype)
        counters().reset()
        for number, step in enumerate(steps):
            try:
                seen += [(f"step {number}: {label}", value) for label, value in run_step(space, dtype, *step)]
            except Exception as error:
                # On older torch, a checkpoint that raised keeps its saved-tensor hooks on while its frame lives.
                traceback.clear_frames(error.__traceback__)
                seen.append((f"step {number}: error", error))
                break
        return seen, {name: counters().calls[name] for name in FUSED}


def run_step(space, dtype, changes, call, shape, tables_for_each_row):
    for change in changes:
        exec(change, space)
    model = space["model"]
    angles = torch.randn(shape[0] if tables_for_each_row else 1, 1, *shape[2:])
    x, cos, sin = (each.to("cuda", dtype) for each in (torch.randn(shape), angles.cos(), angles.sin()))
    out = eval(call, space, {"x": x.requires_grad_(), "cos": cos, "sin": sin})
    yield "result", out.detach()
    if out.requires_grad:
        model.zero_grad()
        out.backward(torch.randn(out.shape).to(out))
        yield "gradient of x", x.grad
        yield from ((f"gradient of {name}", each.grad) for name, each in model.named_parameters())
    yield "entries in the log", len(space["LOG"])
    yield from ((f"log entry {index}", each) for index, each in enumerate(space["LOG"]))
    yield "counters", [getattr(each, name, 0) for each in model.modules() for name in ("calls", "count")]
    yield "next random number", float(torch.rand((), device="cuda"))
    space["LOG"].clear()


def differs(actual, expected, tolerance):
    if not (torch.is_tensor(actual) and torch.is_tensor(expected)):
        return type(actual) is not type(expected) or actual != expected
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return True
    actual, expected = actual.cpu().double(), expected.cpu().double()
    return not (actual - expected).norm() <= tolerance * expected.norm() + tolerance / 100


def is_forbidden_write(value):
    return isinstance(value, Exception) and "inplace" in str(value).lower().replace("-", "")


def check(seed):
    """The first difference between the two runs or None, and the fused run's launches."""
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        (theirs, unfused_launches), (ours, launches) = run(seed, is_fused=False), run(seed, is_fused=True)
    assert not any(unfused_launches.values()), f"the reference of seed {seed} was fused: {unfused_launches}"
    _, dtype, steps = generate(seed)
    is_rounded = dtype is torch.bfloat16 or any("autocast" in call for _, call, *_ in steps)
    for (label, expected), (our_label, actual) in zip(theirs, ours, strict=False):
        # Fused code may accept a write in place at which autograd stops the user's own code.
        if is_forbidden_write(expected):
            break
        if isinstance(expected, Exception) or isinstance(actual, Exception):
            if (label, type(expected)) != (our_label, type(actual)):
                return f"{our_label}: {str(actual)[:200]} in place of {label}: {str(expected)[:200]}", launches
        elif label != our_label or differs(actual, expected, 0.15 if is_rounded else 1e-3):
            # Autograd misses such a write under checkpointing or through `.data`, and the user's own gradient is wrong.
            if "gradient" in label and is_forbidden_write(run(seed, is_fused=False, hides_writes=False)[0][-1][1]):
                break
            return f"{label} differs", launches
    switched_off = [str(each.message) for each in heard if "switched off" in str(each.message)]
    return next(iter(switched_off), None), launches


def show(seed):
    source, dtype, steps = generate(seed)
    print(source.removeprefix(PRELUDE), dtype, *steps, sep="\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=1)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--show", action="store_true", help="print and run the program of the first seed only")
    options = parser.parse_args()
    end, faults, fused = time.monotonic() + 60 * options.minutes, 0, collections.Counter()
    gc.freeze()
    for count, seed in enumerate(itertools.count(options.first_seed), 1):
        difference, launches = check(seed)
        fused.update(name for name in FUSED if launches[name])
        if difference:
            faults += 1
            print(f"seed {seed}: {difference}", flush=True)
        if options.show:
            show(seed)
        if options.show or time.monotonic() > end:
            print(f"{faults} of {count} programs differ. Programs that ran each fused operator: {dict(fused)}")
            break
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main())
