"""transformers' mixtures of experts on the grouped operators, against their own code on the CPU."""

import copy

import pytest
import torch
import transformers

from npu_compat.emulator import counters
from npu_compat.kernels import checked
from support import close

SIZES = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "num_experts_per_tok": 2}
SIZES |= {"initializer_range": 0.2}
ROPE = {"rope_type": "default", "mrope_section": [4, 2, 2]}
LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 32}
FAMILIES = {
    "Mixtral": {"num_local_experts": 8},
    "Qwen2Moe": {"num_experts": 8, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
    "Qwen3Moe": {"num_experts": 8, "moe_intermediate_size": 16},
    "Olmoe": {"num_experts": 8},
    "Phimoe": {"num_local_experts": 8},
    "Glm4Moe": {"n_routed_experts": 8, "moe_intermediate_size": 16, "first_k_dense_replace": 0},
    "DeepseekV2": {"n_routed_experts": 8, "moe_intermediate_size": 16, "first_k_dense_replace": 0, **LATENT},
    "GptOss": {"num_local_experts": 8},
    "Qwen3VLMoeText": {"num_experts": 8, "moe_intermediate_size": 16, "rope_scaling": ROPE},
}


def build(family, **changes):
    torch.manual_seed(0)
    cls = getattr(transformers, f"{family}Model")
    config = getattr(transformers, f"{family}Config")(**SIZES | FAMILIES[family] | changes)
    model = cls(config)
    for parameter in model.parameters():  # Biases and some routers start as zeros.
        if not parameter.any():
            torch.nn.init.normal_(parameter, std=0.2)
    return model


def on_cpu(model):
    reference = copy.deepcopy(model).cpu()
    if hasattr(reference, "set_experts_implementation"):
        reference.set_experts_implementation("eager")
    return reference


def gradients(module, out, *leaves):
    cotangent = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
    return out, *torch.autograd.grad(out, [*leaves, *module.parameters()], cotangent, allow_unused=True)


def same(ours, theirs):
    """An expert without tokens has no gradient in some of transformers' loops, and one of zeros in the others."""
    assert (ours is None) == (theirs is None)
    if ours is not None:
        close(ours, theirs, 1e-3)


@pytest.mark.filterwarnings("error:npu_compat.*experts")
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_gives_the_cpus_result_and_gradients(family):
    model, tokens = build(family).train(family != "Phimoe").cuda(), torch.tensor([[3, 9, 4]])
    reference = on_cpu(model)
    gradients(model, model(tokens.cuda()).last_hidden_state)
    counters().reset()
    actual = gradients(model, model(tokens.cuda()).last_hidden_state)
    assert counters().calls["npu_moe_token_permute"] == 1
    for ours, theirs in zip(actual, gradients(reference, reference(tokens).last_hidden_state), strict=True):
        same(ours, theirs)


@pytest.mark.filterwarnings("error:npu_compat.*experts")
def test_lora_on_stacked_expert_weights():
    import peft

    adapter = peft.LoraConfig(r=2, target_modules=[], target_parameters=["experts.down_proj"], init_lora_weights=False)
    reference, tokens = peft.get_peft_model(on_cpu(build("GptOss")), adapter), torch.tensor([[3, 9, 4]])
    model = peft.get_peft_model(build("GptOss"), adapter)
    model.load_state_dict(reference.state_dict())
    model.cuda().requires_grad_()(tokens.cuda())
    counters().reset()
    actual = gradients(model, model(tokens.cuda())[0])
    assert counters().calls["npu_moe_token_permute"] == 1  # A second one would be the first-call check again.
    for ours, theirs in zip(actual, gradients(reference.requires_grad_(), reference(tokens)[0]), strict=True):
        same(ours, theirs)


def test_the_launches_do_not_grow_with_the_experts_and_nothing_waits():
    launches, x = [], torch.randn(1, 40, 32, device="cuda").bfloat16().requires_grad_()
    for count in (4, 64):
        block = build("Qwen3Moe", num_experts=count).layers[0].mlp.bfloat16().cuda()
        for _ in range(2):
            block.zero_grad()
            x.grad = None
            counters().reset()
            block(x)[0].sum().backward()
        launches.append(counters().calls.copy())
    assert launches[0] == launches[1] and not launches[0]["host_sync"]


@pytest.mark.parametrize("indices", [[[8, 1], [3, 8], [8, 8]], [[8, 8]] * 3], ids=["some", "all"])
def test_rows_for_the_experts_of_other_ranks_count_as_zeros(indices):
    ours, is_version_5 = build("GptOss").layers[0].mlp.experts.cuda(), transformers.__version__ >= "5"
    ours._is_expert_parallel = True

    def run(module, indices):
        generator, device = torch.Generator().manual_seed(0), module.down_proj.device
        x, probs = (torch.rand(3, size, generator=generator).to(device).requires_grad_() for size in (32, 2))
        is_here = (original < 8).to(device)
        shares, indices = probs * is_here, indices.to(device)
        if not is_version_5:
            shares = shares.new_zeros(3, 8).scatter_add(1, indices.clamp(max=7), shares)
        return gradients(module, module(x if is_version_5 else x[None], indices, shares).view(3, 32), x, probs)

    original = torch.tensor(indices)
    reference = copy.deepcopy(ours).cpu()
    if is_version_5:
        reference.config._experts_implementation = "eager"
    counters().reset()
    actual = run(ours, original)
    assert counters().calls["npu_grouped_matmul"]
    # On the CPU such a row goes to expert 0, with a weight of zero.
    for value, expected in zip(actual, run(reference, original % 8), strict=True):
        close(value, expected)


@pytest.mark.parametrize("family", ["Qwen3Moe", "GptOss"])
def test_a_hessian_vector_product(family):
    def product(model, x):
        block = model.layers[0].mlp
        out = block(x.requires_grad_())
        [slope] = torch.autograd.grad((out[0] if isinstance(out, tuple) else out).square().sum(), x, create_graph=True)
        return gradients(block, slope, x)

    model, x = build(family).train(), torch.randn(1, 3, 32)
    reference = on_cpu(model)
    counters().reset()
    for ours, theirs in zip(product(model.cuda(), x.cuda()), product(reference, x), strict=True):
        same(ours, theirs)
    assert counters().calls["npu_moe_token_permute"]


class Noisy(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = 0

    def forward(self, x):
        self.rows += x[..., 0].numel()
        return x.tanh()


@pytest.mark.parametrize("as_hook", [False, True])
def test_a_users_code_in_the_activation_sees_each_row_once(as_hook):
    model, noisy = build("Qwen3VLMoeText").train().cuda(), Noisy()
    experts = model.layers[0].mlp.experts
    if as_hook:
        experts.act_fn.register_forward_hook(lambda module, args, out: noisy(out))
    else:
        experts.act_fn = noisy
    model(torch.tensor([[3, 9, 4]], device="cuda"))
    assert noisy.rows == 3 * 2


def test_a_router_that_a_hook_steers_beyond_its_top_k_in_evaluation():
    block, x = build("GptOss").layers[0].mlp.eval().cuda(), torch.randn(1, 3, 32, device="cuda")
    counters().reset()
    block(x)
    assert counters().calls["npu_moe_token_permute"]
    block.router.register_forward_hook(lambda module, args, out: (*out[:-2], out[-2] + 0.5, out[-1]))
    with checked.suspended():
        expected = block(x)[0]
    close(block(x)[0], expected)
