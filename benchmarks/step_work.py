"""The work that a model hands to the card: under transfer_to_npu, ported by hand, and under npu_compat.

    npu-compat run --emulate=1 -- python benchmarks/step_work.py [--json] [--models llama,qwen3]

transfer_to_npu and npu_compat run the model unchanged. The hand port runs on bare torch_npu, and replaces the norms,
rotary embedding, MLPs and transformers 5's experts by their names. Each of the three has a process of its own.

A layer's work is that of two layers minus that of one, in bf16, for 256 tokens, after a warm-up. Widths are about a
sixteenth of the real model's. A launch is one operator call that reaches the emulated CANN, and its bytes are its
operands plus its results. Work inside a CANN operator is not seen. These are counts, and say nothing of speed.

The last two tables time the host alone: every kernel in them is replaced by one that returns at once. The processes
take turns, so that a busy machine slows them alike. The whole steps are those of a narrow Llama with 24 layers.
"""

import argparse
import collections
import contextlib
import functools
import importlib.util
import itertools
import json
import math
import os
import subprocess
import sys
import time
import timeit

import torch
import torch_npu
import transformers
from overhead import LAYERS, answer, start
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

WAYS = {"transfer_to_npu": "transfer_to_npu", "hand port": "bare", "npu_compat": "npu_compat"}
TOKENS, MIB = 256, 2**20
TEXT = {"vocab_size": 64, "hidden_size": 256, "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 32}
EXPERTS = {"hidden_size": 128, "moe_intermediate_size": 48, "num_experts": 128, "num_experts_per_tok": 8}
VISION = {"hidden_size": 80, "intermediate_size": 214, "num_heads": 2, "patch_size": 2, "out_hidden_size": 16}
VISION |= {"window_size": 8, "fullatt_block_indexes": []}
DELTA = {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "intermediate_size": 768, "mlp_only_layers": [0, 1, 2]}
MODELS = {
    "llama": ("LlamaModel", TEXT | {"intermediate_size": 896}),
    "qwen3": ("Qwen3Model", TEXT | {"intermediate_size": 768}),
    "qwen3_moe": ("Qwen3MoeModel", TEXT | EXPERTS | {"norm_topk_prob": True}),
    "qwen3_next": ("Qwen3NextModel", TEXT | DELTA),
    "qwen2_5_vl": ("Qwen2_5_VisionTransformerPretrainedModel", VISION),
}
HYBRIDS = {"qwen3_next"}  # A hand port of these needs Triton kernels, so they have no such row.
DIFFUSION_BLOCKS = ("wan", "flux")
COLUMNS = ["training launches", "training waits", "training MiB moved", "training peak MiB"]
COLUMNS += ["decoding launches", "decoding waits", "decoding MiB moved"]
CALLS, STEPS = ("norm", "rotary, of q and k", "gated MLP"), ("decoding step", "training step")


GATHERS = ("embedding", "index", "index_select", "gather")  # They read only as much as they write.
# These do not read their first operand.
OVERWRITES = ("copy_", "fill_", "zero_", "zeros_like", "ones_like", "full_like", "new_zeros", "new_ones")


def size(*values):
    """Bytes on the card. An expanded dimension counts once."""
    tensors = (t for t in tree_leaves(values) if isinstance(t, torch.Tensor) and not t.is_cpu and t.numel())
    return sum(
        t.element_size() * math.prod(n for n, step in zip(t.shape, t.stride(), strict=True) if step) for t in tensors
    )


def card_calls():
    from npu_compat.emulator import counters

    return counters().calls


class BytesMoved(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        before, name = card_calls().total(), func.overloadpacket.__name__
        result = func(*args, **(kwargs or {}))
        if card_calls().total() == before:
            return result
        written = [value for spec, value in zip(func._schema.arguments, args, strict=False) if spec.is_write]
        read = size(args[1:], result) if name in GATHERS else size(args[name in OVERWRITES :], kwargs)
        if name == "matmul_backward" and all(args[3]):  # It is two products, and each reads the gradient.
            read += size(args[0])
        elif name == "_grouped_mm" and args[1].dim() == 3:
            read -= unread_experts(args[1], args[2].cpu().diff(prepend=torch.zeros(1)))
        elif name == "npu_grouped_matmul" and args[1][0].dim() == 3 and kwargs.get("group_list_type"):
            read -= unread_experts(args[1][0], kwargs["group_list"].cpu())
        self.total += read + size(written or result)
        return result


def unread_experts(weight, counts):
    """The bytes of the experts that got no token."""
    return size(weight) // len(weight) * int((counts == 0).sum())


def work_of(step):
    """Launches, waits, bytes moved and peak bytes. Bytes take a run of their own, since a mode can change the route."""
    step()
    before = torch.npu.memory_allocated()
    torch.npu.reset_peak_memory_stats()
    card_calls().clear()
    step()
    calls, peak = card_calls().copy(), torch.npu.max_memory_allocated() - before
    with BytesMoved() as moved:
        step()
    waits = calls.pop("host_sync", 0)
    return [calls.total() + calls["matmul_backward"], waits, moved.total / MIB, peak / MIB]


def norm_forward(self, x):
    return torch_npu.npu_rms_norm(x, self.weight, self.variance_epsilon)[0]


def mlp_forward(self, x):
    return self.down_proj(torch_npu.npu_swiglu(torch.cat((self.gate_proj(x), self.up_proj(x)), -1)))


def rotary(q, k, cos, sin):
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    if q.shape[2] > 1:
        return torch_npu.npu_rotary_mul(q, cos, sin), torch_npu.npu_rotary_mul(k, cos, sin)
    # A card refuses a decoding step with the heads first.
    return tuple(torch_npu.npu_rotary_mul(t.transpose(1, 2), cos, sin).transpose(1, 2) for t in (q, k))


def vision_rotary(q, k, cos, sin):
    """In float32, like the original, since the operator would round the tables to the input's dtype."""
    cos, sin = cos[None, :, None].float(), sin[None, :, None].float()
    return tuple(torch_npu.npu_rotary_mul(t[None].float(), cos, sin)[0].to(t.dtype) for t in (q, k))


def grouped(x, weight, counts, group_type=0):
    options = {"group_list": counts, "group_list_type": 1, "group_type": group_type, "split_item": 2}
    return torch_npu.npu_grouped_matmul([x], [weight], **options)[0]


class GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows, weight, counts):
        ctx.save_for_backward(rows, weight, counts)
        return grouped(rows, weight.mT, counts)

    @staticmethod
    def backward(ctx, grad):
        rows, weight, counts = ctx.saved_tensors
        return grouped(grad, weight, counts), grouped(grad.T, rows, counts, group_type=2), None


def experts_forward(self, x, indices, probs):
    counts = torch.histc(indices, self.num_experts, 0, self.num_experts).long()
    rows, order = torch_npu.npu_moe_token_permute(x, indices)
    rows = torch_npu.npu_swiglu(GroupedLinear.apply(rows, self.gate_up_proj, counts))
    return torch_npu.npu_moe_token_unpermute(GroupedLinear.apply(rows, self.down_proj, counts), order, probs)


def port_by_hand(home):
    forwards = {"RMSNorm": norm_forward, "MLP": mlp_forward, "Experts": experts_forward}
    functions = {"apply_rotary_pos_emb": rotary, "apply_rotary_pos_emb_vision": vision_rotary}
    functions |= getattr(home, "HAND_PORTS", {})
    for name, value in list(vars(home).items()):
        for suffix, forward in forwards.items():
            if name.endswith(suffix) and isinstance(value, type):
                value.forward = forward
        if name in functions:
            setattr(home, name, functions[name])


def modelling_module(model):
    name = "diffusion_blocks" if model in DIFFUSION_BLOCKS else f"transformers.models.{model}.modeling_{model}"
    return importlib.import_module(name)


def diffusion_work(model, layers):
    """As `model_work`. The figures for decoding are those of a denoising step, which has no gradients."""
    torch.manual_seed(0)
    home = modelling_module(model)
    blocks = torch.nn.ModuleList(home.BLOCKS[model]() for _ in range(layers)).bfloat16().npu()
    x, positions = torch.randn(1, TOKENS, home.WIDTH).bfloat16().npu(), blocks[0].positions()

    def output():
        return functools.reduce(lambda hidden, block: block(hidden, *positions), blocks, x)

    def train():
        out = output()
        out.backward(out.detach())
        blocks.zero_grad()

    figures = work_of(train)
    with torch.no_grad():
        figures += work_of(output)[:3]
        return torch.tensor(figures), output()[0, -4:].float().flatten().tolist()


def model_work(model, layers):
    """The figures of COLUMNS, and the model's output."""
    torch.manual_seed(0)
    kind, sizes = getattr(modelling_module(model), MODELS[model][0]), MODELS[model][1]
    is_text = sizes is not VISION
    if model in HYBRIDS:  # The layers that are counted have linear attention. The cache needs one other.
        sizes, layers = sizes | {"layer_types": ["linear_attention"] * layers + ["full_attention"]}, layers + 1
    network = kind._from_config(kind.config_class(**sizes, **{"num_hidden_layers" if is_text else "depth": layers}))
    for parameter in network.parameters():  # The rotary frequencies stay in float32, as they do after loading.
        parameter.data = parameter.data.bfloat16()
    network.npu()
    if is_text:
        inputs, options = [torch.randint(8, 60, (1, TOKENS)).npu()], {"use_cache": False}
    else:  # Four images.
        inputs, options = [torch.randn(TOKENS, 24).bfloat16().npu(), torch.tensor([[1, 8, 8]] * 4).npu()], {}

    def output():
        result = network(*inputs, **options)
        return getattr(result, "last_hidden_state", result)

    def train():
        (out := output()).backward(out.detach())
        network.zero_grad()

    figures = work_of(train)
    with torch.no_grad():
        if is_text:
            cache = network.eval()(*inputs, use_cache=True)[1]
            figures += work_of(lambda: network(inputs[0][:, :1], None, None, cache, use_cache=True))[:3]
        return torch.tensor(figures), output()[-4:].float().flatten().tolist()


def loss_work(with_liger=False, tokens=256, words=32000):
    """A model that is little more than its output projection, forward and backward."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 0, "num_attention_heads": 1}
    network = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=words, **sizes)).bfloat16().npu()
    ids = torch.randint(words, (1, tokens)).npu()
    if with_liger:
        importlib.import_module("liger_kernel.transformers").apply_liger_kernel_to_llama(model=network)

    def train():
        output = network(ids, labels=ids, use_cache=False)  # A trainer holds the output, and with it the logits.
        output.loss.backward()

    launches, _, moved, peak = work_of(train)
    per_logit = MIB / (tokens * words)
    return {"launches": launches, "bytes moved a logit": moved * per_logit, "peak bytes a logit": peak * per_logit}


def timed_statements():
    """One call of each definition of Llama's without gradients, and two whole steps."""
    llama = modelling_module("llama")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1, "vocab_size": 64}
    x, q, table = (torch.randn(*shape, 32).bfloat16().npu() for shape in ((1, 4), (1, 2, 4), (1, 4)))
    norm = llama.LlamaRMSNorm(32).bfloat16().npu()
    mlp = llama.LlamaMLP(transformers.LlamaConfig(**sizes)).bfloat16().npu()
    sizes |= {"num_hidden_layers": 24, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
    network = llama.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).bfloat16().npu()
    ids = torch.randint(8, 60, (1, 16)).npu()
    with torch.no_grad():
        cache = network(ids, use_cache=True)[1]

    def decode():
        network(ids[:, :1], None, None, cache, use_cache=True)
        cache.crop(-1)

    def train():
        network(ids, labels=ids, use_cache=False).loss.backward()
        network.zero_grad()

    return {
        "norm": lambda: norm(x),
        "rotary, of q and k": lambda: llama.apply_rotary_pos_emb(q, q, table, table),
        "gated MLP": lambda: mlp(x),
        "decoding step": decode,
        "training step": train,
    }


def serve_timings():
    """Times each statement whose name arrives, and answers in seconds a call."""
    statements, recordings = timed_statements(), {}
    for line in sys.stdin:
        name = line.strip()
        statement, calls = statements[name], 1 if name in STEPS else 50
        with torch.set_grad_enabled(name == "training step"):
            if name not in recordings:
                recordings[name] = recording_of(statement)
            with emptied_kernels(recordings[name], is_one_call=name in CALLS):
                seconds = timeit.repeat(statement, timer=time.thread_time, number=calls, repeat=5 if calls == 1 else 20)
        print("=", min(seconds) / calls, flush=True)


def recording_of(statement):
    """The results of the operators that the statement launches, in order, by the operator's name."""
    results = collections.defaultdict(list)

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            before, result = card_calls().total(), func(*args, **(kwargs or {}))
            if card_calls().total() > before:
                results[func.name()].append(result)
            return result

    statement(), statement()
    with Recorder():
        statement()
    return results


@contextlib.contextmanager
def emptied_kernels(recording, is_one_call):
    """Each operator gives its recorded results in turn, at once."""

    def kernel(results):
        if is_one_call:
            return lambda *_, result=results[-1], **__: result
        # In a whole step, autograd and in-place writes need a tensor of its own from each call.
        in_turn = itertools.cycle(results)
        return lambda *_, **__: detached(next(in_turn))

    libraries = {space: torch._C._dispatch_library("IMPL", space, "", __file__, 0) for space in ("aten", "npu")}
    for name, results in recording.items():
        libraries[name.partition("::")[0]].impl(name, "PrivateUse1", kernel(results), False)
    card_calls().clear()
    # Backward then runs on this thread, whose time is the one measured.
    with torch.autograd.set_multithreading_enabled(False):
        yield
    assert not card_calls(), f"{card_calls()} reached the emulator, so its time was counted"
    for library in libraries.values():
        library.reset()


def detached(result):
    if isinstance(result, torch.Tensor):
        return result.data
    return type(result)(map(detached, result)) if isinstance(result, tuple | list) else result


def host_times(rounds):
    """The least time of each statement in each way, in seconds."""
    servers = {way: start(__file__, "--way", way, "--serve", stdin=subprocess.PIPE) for way in WAYS}
    best = {way: dict.fromkeys([*CALLS, *STEPS], math.inf) for way in WAYS}
    for _, name, way in itertools.product(range(rounds), [*CALLS, *STEPS], WAYS):
        print(name, file=servers[way].stdin, flush=True)
        best[way][name] = min(best[way][name], answer(servers[way]))
    for server in servers.values():
        server.communicate()
    return best


def switch_to(way, models):
    exec(LAYERS[WAYS[way]], {"os": os})
    if way == "hand port":
        for home in {modelling_module(model) for model in (*models, "llama")}:
            port_by_hand(home)


def measure(way, models):
    switch_to(way, models)
    models = [model for model in models if way != "hand port" or model not in HYBRIDS]
    results = {"layers": {}, "outputs": {}}
    for model in models:
        work = diffusion_work if model in DIFFUSION_BLOCKS else model_work
        (one, _), (two, results["outputs"][model]) = (work(model, layers) for layers in (1, 2))
        results["layers"][model] = dict(zip(COLUMNS, (two - one).tolist(), strict=False))
    results["loss"] = {way: loss_work()}
    if way == "npu_compat" and importlib.util.find_spec("liger_kernel"):
        results["loss"]["npu_compat, asked for Liger"] = loss_work(with_liger=True)
    return results


def in_own_process(way, models):
    with start(__file__, "--way", way, "--models", ",".join(models)) as process:
        lines = process.stdout.readlines()
    if process.returncode:
        sys.exit(f"measuring {way} failed")
    return json.loads(lines[-1])


def print_table(title, rows):
    columns = list(next(iter(rows.values())))
    print(f"\n| {title} | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for name, row in rows.items():
        cells = (f"{row[each]:{'.3g' if row[each] < 100 else '.0f'}}" if each in row else "" for each in columns)
        print(f"| {name} | {' | '.join(cells)} |")


def counts(models):
    results = {way: in_own_process(way, models) for way in WAYS}
    outputs = {way: results[way].pop("outputs") for way in WAYS}
    measured = [(way, model) for way in WAYS for model in outputs[way]]
    for way, model in measured:
        actual, expected = (torch.tensor(outputs[each][model]) for each in (way, "transfer_to_npu"))
        results[way]["layers"][model]["output differs by"] = float((actual - expected).norm() / expected.norm())
    return results


def main():
    known = [*MODELS, *DIFFUSION_BLOCKS]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", type=lambda text: text.split(","), default=known)
    parser.add_argument("--only", choices=["counts", "times"], help="measure only these")
    parser.add_argument("--rounds", type=int, default=10, help="of timing")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--way", help=argparse.SUPPRESS)
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.models) - set(known):
        parser.error(f"--models takes {', '.join(known)}, not {', '.join(unknown)}")
    if options.serve:
        switch_to(options.way, [])
        serve_timings()
    elif options.way:
        print(json.dumps(measure(options.way, options.models)))
    else:
        report(options)


def report(options):
    results = {way: {} for way in WAYS} if options.only == "times" else counts(options.models)
    for way, seconds in {} if options.only == "counts" else host_times(options.rounds).items():
        results[way]["host microseconds"] = {name: seconds[name] * 1e6 for name in CALLS}
        results[way]["host milliseconds"] = {name: seconds[name] * 1e3 for name in STEPS}
    versions = {"torch": torch.__version__, "transformers": transformers.__version__}
    if options.json:
        print(json.dumps({"version": 1, **versions, "ways": results}, indent=2))
        return
    print("Emulated card, torch {torch}, transformers {transformers}".format(**versions))
    if options.only != "times":
        measured = [(model, way) for model in options.models for way in WAYS if model in results[way]["layers"]]
        print_table("One layer", {f"{model}, {way}": results[way]["layers"][model] for model, way in measured})
        print_table("Projection and loss", {name: row for way in WAYS for name, row in results[way]["loss"].items()})
    if options.only != "counts":
        print_table("Host microseconds a call", {way: results[way]["host microseconds"] for way in WAYS})
        ours, by_hand = (sum(results[way]["host microseconds"].values()) for way in ("npu_compat", "hand port"))
        print(f"\nUnder npu_compat the three calls take {ours / by_hand:.2f} times as long as in the hand port.")
        print_table("Host milliseconds, 24 layers", {way: results[way]["host milliseconds"] for way in WAYS})


if __name__ == "__main__":
    main()
