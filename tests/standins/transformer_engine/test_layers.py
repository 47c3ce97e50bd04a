"""The linear layers and norms on one card. tests/jobs/megatron_core.py has them on two."""

import copy
import io
import pickle

import pytest
import torch
import transformer_engine.pytorch as te
from torch.nn import functional
from transformer_engine.common import recipe

from gradient_check import on_both, on_cpu, same_with_gradients
from npu_compat.emulator import counters
from support import close, on_card

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def randomised(module):
    for parameter in module.parameters():
        parameter.data.copy_(0.3 * torch.randn(parameter.shape))
    return module


def plain_norm(x, weight, bias, zero_centered=False):
    centred = x if bias is None else x - x.mean(-1, keepdim=True)
    out = centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt() * (weight + zero_centered)
    return out if bias is None else out + bias


def check(module, formula, *arguments, shape=(3, 2, 16), dtype=torch.float32):
    (x,), (wide,) = on_both(torch.randn(shape), dtype=dtype)
    weights = on_cpu(randomised(module))
    actual = module(x, *arguments)
    assert actual.dtype == dtype
    same_with_gradients(actual, formula(wide, weights), (x, *module.parameters()), (wide, *weights.values()))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("zero_centered", [False, True])
@pytest.mark.parametrize("kind", ["LayerNorm", "RMSNorm"])
def test_a_norm_alone_and_before_a_linear_layer(kind, zero_centered, dtype):
    options = {"params_dtype": dtype, "zero_centered_gamma": zero_centered}

    def with_linear(x, w):
        normalised = plain_norm(x, w["layer_norm_weight"], w.get("layer_norm_bias"), zero_centered)
        return normalised @ w["weight"].T + w["bias"]

    check(te.LayerNormLinear(16, 8, normalization=kind, **options), with_linear, dtype=dtype)
    alone = getattr(te, kind)(16, **options)
    check(alone, lambda x, w: plain_norm(x, w["weight"], w.get("bias"), zero_centered), dtype=dtype)


@pytest.mark.parametrize(
    ("activation", "formula"),
    [
        ("gelu", lambda h: functional.gelu(h, approximate="tanh")),
        ("swiglu", lambda h: functional.silu(h[..., :8]) * h[..., 8:]),
        ("geglu", lambda h: functional.gelu(h[..., :8], approximate="tanh") * h[..., 8:]),
        ("sreglu", lambda h: h[..., :8].relu() ** 2 * h[..., 8:]),
    ],
)
def test_the_mlp(activation, formula):
    def plain(x, w):
        hidden = plain_norm(x, w["layer_norm_weight"], w["layer_norm_bias"]) @ w["fc1_weight"].T + w["fc1_bias"]
        return formula(hidden) @ w["fc2_weight"].T + w["fc2_bias"]

    check(te.LayerNormMLP(16, 8, activation=activation), plain)


def test_a_split_weight_has_one_name_for_each_part():
    def plain(x, w):
        return torch.cat([x @ w[f"{name}_weight"].T + w[f"{name}_bias"] for name in ("query", "key")], -1)

    check(te.Linear(16, 6, parameters_split={"query": 4, "key_": 2}), plain)


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("sizes", [[2, 0, 5], [0, 0, 0], [7]])
def test_grouped_experts(sizes, dtype):
    def plain(x, w):
        return torch.cat([rows @ w[f"weight{n}"].T + w[f"bias{n}"] for n, rows in enumerate(x.split(sizes))])

    check(te.GroupedLinear(len(sizes), 16, 8, params_dtype=dtype), plain, sizes, shape=(sum(sizes), 16), dtype=dtype)


def test_what_is_returned_beside_the_output():
    layer = randomised(te.LayerNormLinear(16, 8, return_bias=True, return_layernorm_output=True))
    x, w = torch.randn(3, 16), on_cpu(layer)
    out, bias, normalised = layer(x.cuda())
    close(normalised, plain_norm(x, w["layer_norm_weight"], w["layer_norm_bias"]))
    close(out, normalised.cpu().double() @ w["weight"].T)
    assert bias is layer.bias


@pytest.mark.parametrize("grouped", [False, True])
def test_gradients_are_summed_in_main_grad(grouped):
    options = {"fuse_wgrad_accumulation": True, "params_dtype": torch.bfloat16, "bias": False}
    layer, sizes = (te.GroupedLinear(2, 16, 8, **options), [[4, 0]]) if grouped else (te.Linear(16, 8, **options), [])
    x = torch.randn(4, 16).bfloat16()
    with pytest.raises(RuntimeError, match="needs a `main_grad`"):
        layer(x.cuda(), *sizes).sum().backward()
    weights = list(layer.parameters())
    for weight in weights:
        weight.main_grad = torch.full((8, 16), 1000.0, device="cuda")
    once = x.float().sum(0).bfloat16().float().expand(8, 16)
    for is_first, expected in ((None, 1000 + once), (True, once), (False, 2 * once)):
        layer(x.cuda(), *sizes, is_first_microbatch=is_first).sum().backward()
        close(weights[0].main_grad, expected, 1e-6)
        assert weights[0].grad is None
    assert not grouped or not weights[1].main_grad.any()
    weights[0].grad_added_to_main_grad, weights[0].zero_out_wgrad = False, True
    layer(x.cuda(), *sizes).sum().backward()
    assert weights[0].grad_added_to_main_grad and not weights[0].grad.any()


def test_autocast_chooses_the_dtype_and_is_needed_for_another_one():
    x = torch.randn(3, 16).cuda()
    for layer in te.Linear(16, 8), te.LayerNormLinear(16, 8), te.LayerNormMLP(16, 8), te.RMSNorm(16), te.LayerNorm(16):
        with torch.autocast("cuda", torch.bfloat16):
            out = layer(x)
        out.sum().backward()
        assert out.dtype == torch.bfloat16 and {each.grad.dtype for each in layer.parameters()} == {torch.float32}
        close(out, layer(x), 3e-2)
    with pytest.raises(TypeError, match="weights' dtype"):
        te.Linear(16, 8)(x.half())


@pytest.mark.parametrize(
    ("build", "names"),
    [
        (lambda: te.Linear(4, 2), "weight bias"),
        (lambda: te.Linear(4, 2, bias=False), "weight"),
        (lambda: te.LayerNormLinear(4, 2), "layer_norm_weight layer_norm_bias weight bias"),
        (lambda: te.LayerNormLinear(4, 2, normalization="RMSNorm", bias=False), "layer_norm_weight weight"),
        (lambda: te.LayerNormMLP(4, 2), "layer_norm_weight layer_norm_bias fc1_weight fc1_bias fc2_weight fc2_bias"),
        (lambda: te.GroupedLinear(2, 4, 2), "weight0 bias0 weight1 bias1"),
        (lambda: te.LayerNorm(4), "weight bias"),
        (lambda: te.RMSNorm(hidden_size=4), "weight"),
        (lambda: te.DotProductAttention(2, 4, softmax_type="learnable"), "softmax_offset"),
    ],
)
def test_the_state_dict_is_transformer_engines(build, names):
    """The names and their order are those of Transformer Engine 2.9. Optimizer states depend on the order."""
    layer = randomised(build())
    saved = layer.state_dict()
    assert list(saved) == [*names.split(), "_extra_state"]
    assert (saved["_extra_state"].dtype, saved["_extra_state"].shape) == (torch.uint8, (0,))
    scales = torch.tensor(list(pickle.dumps({"recipe": recipe.DelayedScaling(margin=0)})), dtype=torch.uint8)
    weights = {name: saved[name] for name in names.split()}
    for extra in [{}, *({"_extra_state": state} for state in (saved["_extra_state"], scales, io.BytesIO(), None))]:
        fresh, given = build(), {**weights, **extra}
        fresh.load_state_dict(given, strict=True)
        torch.testing.assert_close(fresh.state_dict(), saved, atol=0, rtol=0)
        assert given.keys() == {*weights, *extra}
    for clone in copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        torch.testing.assert_close(clone.state_dict(), saved, atol=0, rtol=0)


def test_parameters_on_the_meta_device_are_made_later():
    layer = te.LayerNormLinear(64, 64, device="meta", parallel_mode="row", zero_centered_gamma=True)
    assert layer.weight.is_meta
    layer.reset_parameters()
    on_card(*layer.parameters())
    assert 0.02 < layer.weight.std() < 0.026 and layer.weight.partition_dim == 1 and not layer.layer_norm_weight.any()


def test_the_norm_and_swiglu_are_the_fused_operators():
    layer = te.LayerNormMLP(16, 8, normalization="RMSNorm", activation="swiglu", params_dtype=torch.bfloat16)
    counters().reset()
    layer(torch.randn(3, 16).bfloat16().cuda()).sum().backward()
    assert {"npu_rms_norm", "npu_rms_norm_backward", "npu_swiglu", "npu_swiglu_backward"} <= set(counters().calls)


@pytest.mark.parametrize(
    ("call", "flag"),
    [
        (lambda: te.fp8_autocast(enabled=True, fp8_recipe=recipe.DelayedScaling()), "--fp8-format"),
        (te.fp8_model_init, "--fp8-param-gather"),
        (lambda: te.Linear(4, 4, ub_overlap_ag=True), "ub_overlap_ag.*--tp-comm-overlap"),
        (lambda: te.GroupedLinear(2, 4, 4, delay_wgrad_compute=True), "--delay-wgrad-compute"),
        (lambda: te.DotProductAttention(2, 4, return_max_logit=True), "--qk-clip"),
        (lambda: te.DotProductAttention(2, 4, cp_group=[None, None]), "--cp-comm-type"),
        (lambda: te.get_cpu_offload_context(True), "--cpu-offloading-num-layers"),
        (lambda: te.optimizers.FusedAdam([], exp_avg_dtype=torch.uint8), "--exp-avg-dtype"),
        (type("Tracker", (te.CudaRNGStatesTracker,), {"__module__": "megatron.core"}), "--te-rng-tracker"),
        (te.ops.Sequential, "--use-transformer-engine-op-fuser"),
    ],
)
def test_what_is_not_followed_names_the_flag(call, flag):
    with pytest.raises(NotImplementedError, match=flag):
        call()


def test_fp8_that_is_switched_off_is_accepted():
    with te.fp8_model_init(enabled=False), te.fp8_autocast(False, fp8_recipe=recipe.DelayedScaling()):
        assert te.Linear(4, 2, ub_overlap_ag=False, ub_name="qkv")(torch.ones(4).cuda()).shape == (2,)


@pytest.mark.parametrize("reentrant", [True, False])
def test_recomputation_repeats_the_trackers_random_numbers(reentrant):
    tracker = te.CudaRNGStatesTracker()
    tracker.add("model-parallel-rng", 5)

    def dropped(x, *, share):
        with tracker.fork():
            return functional.dropout(x * x, share)

    x = torch.ones(256, device="cuda", requires_grad=True)
    options = {"share": 0.5, "get_rng_state_tracker": lambda: tracker, "use_reentrant": reentrant}
    first, second = te.checkpoint(dropped, x, **options), te.checkpoint(dropped, x, **options)
    after = tracker.get_states()
    first.sum().backward()
    assert torch.equal(x.grad, 2 * first) and not torch.equal(first, second)
    torch.testing.assert_close(tracker.get_states(), after)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_cross_entropy(smoothing):
    (logits,), (wide,) = on_both(torch.randn(2, 3, 11))
    target = torch.tensor([[0, 10, -100], [4, 4, 7]])
    for reduction in "none", "mean":
        expected = functional.cross_entropy(wide.mT, target, label_smoothing=smoothing, reduction=reduction)
        actual = te.parallel_cross_entropy(logits, target.cuda(), smoothing, reduction == "mean")
        same_with_gradients(actual, expected, [logits], [wide])


def test_the_mean_loss_of_a_batch_with_no_labels_is_zero():
    logits, target = torch.randn(1, 2, 8, device="cuda"), torch.full((1, 2), -100, device="cuda")
    assert te.parallel_cross_entropy(logits, target, reduce_loss=True) == 0


def test_tokens_are_sorted_by_expert_and_summed_again():
    routed = torch.rand(6, 4) < 0.4
    pairs = [(expert, token) for expert in range(4) for token in range(6) if routed[token, expert]]
    ours, (x, probs) = on_both(torch.randn(6, 8), torch.rand(6, 4))
    rows, row_probs, row_id_map = te.moe_permute_with_probs(*ours, routed.cuda(), len(pairs))
    close(rows, x[[token for _, token in pairs]])
    close(row_probs, torch.stack([probs[token, expert] for expert, token in pairs]))
    actual = te.moe_unpermute(rows, row_id_map, ours[1], x.shape)
    same_with_gradients(actual, x * (probs * routed).sum(1, keepdim=True), ours, (x, probs))
    sizes, order = torch.tensor([2, 0, 3, 1]), [2, 1, 3, 0]
    chunks = x.split(sizes.tolist())
    close(
        te.moe_sort_chunks_by_index(ours[0], sizes.cuda(), torch.tensor(order)), torch.cat([chunks[n] for n in order])
    )


def test_spare_rows_of_a_permutation_belong_to_no_token():
    routed = torch.tensor([[1, 0, 1], [0, 0, 0], [0, 1, 1], [1, 0, 0]]).bool()
    ours, (x, probs) = on_both(torch.randn(4, 8), torch.rand(4, 3))
    rows, row_probs, row_id_map = te.moe_permute_with_probs(*ours, routed.cuda(), 8)
    actual = te.moe_unpermute(rows * row_probs[:, None], row_id_map, restore_shape=x.shape)
    same_with_gradients(actual, x * (probs * routed).sum(1, keepdim=True), ours, (x, probs))


def test_recomputation_repeats_dropout_when_every_tensor_is_passed_by_name():
    x = torch.ones(256, device="cuda", requires_grad=True)
    out = te.checkpoint(lambda x: functional.dropout(x, 0.5) * x, x=x, use_reentrant=False)
    out.sum().backward()
    assert torch.equal(x.grad, 2 * out)


def test_a_compiled_geglu_trains():
    mlp, x = randomised(te.LayerNormMLP(16, 8, activation="geglu")), torch.randn(3, 16).cuda().requires_grad_()
    compiled = torch.compile(mlp, backend="aot_eager")
    close(*(torch.autograd.grad(each(x).sum(), x)[0] for each in (compiled, mlp)))
