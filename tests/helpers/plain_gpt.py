"""A Llama-style model and its training loop in plain float32 torch, with the weights under Megatron's names."""

import torch
from torch.nn import functional

from te_reference import attention, rotated

HEADS, GROUPS, TOP_K = 4, 2, 2


def random_weights(layers=2, hidden=64, inner=32, words=64, experts=0):
    shapes = {"embedding.word_embeddings.weight": (words, hidden), "output_layer.weight": (words, hidden)}
    shapes["decoder.final_layernorm.weight"] = (hidden,)
    layer = {
        "self_attention.linear_qkv.layer_norm_weight": (hidden,),
        "self_attention.linear_qkv.weight": ((HEADS + 2 * GROUPS) * hidden // HEADS, hidden),
        "self_attention.linear_proj.weight": (hidden, hidden),
    }
    if experts:
        layer |= {"pre_mlp_layernorm.weight": (hidden,), "mlp.router.weight": (experts, hidden)}
        for expert in range(experts):
            layer[f"mlp.experts.linear_fc1.weight{expert}"] = (2 * inner, hidden)
            layer[f"mlp.experts.linear_fc2.weight{expert}"] = (hidden, inner)
    else:
        layer["mlp.linear_fc1.layer_norm_weight"] = (hidden,)
        layer |= {"mlp.linear_fc1.weight": (2 * inner, hidden), "mlp.linear_fc2.weight": (hidden, inner)}
    shapes |= {f"decoder.layers.{n}.{name}": shape for n in range(layers) for name, shape in layer.items()}
    generator = torch.Generator().manual_seed(0)
    values = {
        name: 0.15 * torch.randn(shape, generator=generator) + (len(shape) == 1) for name, shape in shapes.items()
    }
    return {name: value.bfloat16().float() for name, value in values.items()}


def _norm(x, weight):
    return x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt() * weight


def _mlp(x, first, second):
    gate, up = (x @ first.T).chunk(2, -1)
    return (functional.silu(gate) * up) @ second.T


def _layer(x, w):
    qkv = _norm(x, w["self_attention.linear_qkv.layer_norm_weight"]) @ w["self_attention.linear_qkv.weight"].T
    groups, positions = qkv.view(len(x), GROUPS, HEADS // GROUPS + 2, -1), torch.arange(len(x))
    q, k, v = groups[:, :, :-2].flatten(1, 2), groups[:, :, -2], groups[:, :, -1]
    x = x + attention(rotated(q, positions), rotated(k, positions), v) @ w["self_attention.linear_proj.weight"].T
    if "mlp.router.weight" not in w:
        normalised = _norm(x, w["mlp.linear_fc1.layer_norm_weight"])
        return x + _mlp(normalised, w["mlp.linear_fc1.weight"], w["mlp.linear_fc2.weight"])
    normalised = _norm(x, w["pre_mlp_layernorm.weight"])
    logits = normalised @ w["mlp.router.weight"].T
    best, chosen = logits.topk(TOP_K)
    for n, share in enumerate(torch.zeros_like(logits).scatter(1, chosen, best.softmax(-1)).T):
        first, second = (w[f"mlp.experts.linear_fc{layer}.weight{n}"] for layer in (1, 2))
        x = x + share[:, None] * _mlp(normalised, first, second)
    return x


def token_losses(weights, tokens, labels):
    """The loss at each token of one sample."""
    x = weights["embedding.word_embeddings.weight"][tokens]
    for number in sorted({int(name.split(".")[2]) for name in weights if name.startswith("decoder.layers.")}):
        x = _layer(x, {name.removeprefix(f"decoder.layers.{number}."): each for name, each in weights.items()})
    logits = _norm(x, weights["decoder.final_layernorm.weight"]) @ weights["output_layer.weight"].T
    return functional.cross_entropy(logits, labels, reduction="none")


def train(weights, batches, lr, eps=1e-8):
    """Each step's loss and gradient norm, under Megatron's default optimizer. A batch is a list of (tokens, labels)."""
    weights = {name: each.clone().requires_grad_() for name, each in weights.items()}
    matrices, vectors = ([each for each in weights.values() if each.dim() == rank] for rank in (2, 1))
    optimizer = torch.optim.AdamW([{"params": matrices}, {"params": vectors, "weight_decay": 0}], lr, eps=eps)
    history = []
    for batch in batches:
        optimizer.zero_grad()
        loss = torch.cat([token_losses(weights, *sample) for sample in batch]).mean()
        loss.backward()
        history.append([loss.item(), torch.nn.utils.clip_grad_norm_(weights.values(), 1.0).item()])
        optimizer.step()
    return history
