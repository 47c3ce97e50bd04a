"""Each check passes on the emulated cards, and fails when the thing that it checks is broken."""

import importlib
import inspect
import pkgutil
import sys

import pytest
import torch
import torch_npu  # noqa: F401

from npu_compat.core import routes
from npu_compat.kernels.checked import Fusion
from npu_compat.selftest import checks, plan
from npu_compat.selftest.checks import model
from npu_compat.selftest.checks.common import Setting, measure
from npu_compat.selftest.results import Measure, NotApplicable

ON_ONE_CARD = [check for check in plan.CHECKS if not plan.needs_all_cards(check) and check != "rules.table"]
FORWARD, DECODE = "npu_fusion_attention", "npu_fused_infer_attention_score"


def broken_measures(check, folder):
    group, name = check.split(".")
    function = getattr(importlib.import_module(f"{checks.__name__}.{group}"), name)
    torch.manual_seed(0)
    try:
        yielded = list(function(Setting(True, folder)))
    except NotApplicable as reason:
        pytest.skip(str(reason))
    assert yielded
    return [item for item in yielded if isinstance(item, Measure) and not item.holds]


@pytest.mark.parametrize("check", ON_ONE_CARD)
def test_it_passes(check, tmp_path):
    assert broken_measures(check, tmp_path) == []


def test_every_check_that_is_written_is_in_the_plan():
    written = {
        f"{module.name}.{name}"
        for module in pkgutil.iter_modules(checks.__path__)
        for name, function in vars(importlib.import_module(f"{checks.__name__}.{module.name}")).items()
        if inspect.isfunction(function) and list(inspect.signature(function).parameters) == ["setting"]
    }
    assert written == {*plan.CHECKS, *plan.BENCHMARKS}


def given(**changes):
    """An operator that misreads these options."""

    def misread(operator, *args, **options):
        return operator(*args, **{name: changes.get(name, lambda same: same)(value) for name, value in options.items()})

    return misread


def returning(change):
    return lambda operator, *args, **options: change(*operator(*args, **options))


def other_key_head(operator, q, k, v, *args, **options):
    return operator(q, k.flip(-2), v.flip(-2), *args, **options)


def without_scale(operator, *args, **options):
    return operator(*args, **{**options, "scale": 1.0})


def recomputed_statistics(operator, q, k, v, gradient, heads, layout, **options):
    ends = {name: options[name] for name in ("actual_seq_qlen", "actual_seq_kvlen")}
    out, top, total, *_ = torch.ops.npu.npu_fusion_attention(
        q, k, v, heads, layout, scale=options["scale_value"], **ends
    )
    options.update(attention_in=out, softmax_max=top, softmax_sum=total)
    return operator(q, k, v, gradient, heads, layout, **options)


def one_key_more(operator, *args, **options):
    options.update(sparse_mode=4, pre_tockens=4000, next_tockens=1)
    return operator(*args, **options)


def doubled_gradient(out, *rest):
    return out * 2 - out.detach(), *rest


def token_major(out, top, total, *rest):
    return out, *(each.transpose(0, 1).reshape(each.shape) if each.dim() == 3 else each for each in (top, total)), *rest


TOP_LEFT = given(sparse_mode=lambda mode: 2 if mode == 3 else mode)
NO_MASK = given(atten_mask=lambda mask: None)
FAULTS = [
    ("operators.no_mask", FORWARD, other_key_head),
    ("operators.causal_mode", FORWARD, TOP_LEFT),
    ("operators.causal_mode", FORWARD, returning(doubled_gradient)),
    ("operators.long_causal", FORWARD, one_key_more),
    ("operators.band_mode", FORWARD, given(pre_tockens=lambda count: count - 1)),
    ("operators.full_mask", FORWARD, given(atten_mask=torch.logical_not)),
    (
        "operators.packed_limits",
        FORWARD,
        given(actual_seq_qlen=lambda ends: ends[:9], actual_seq_kvlen=lambda ends: ends[:9]),
    ),
    ("operators.odd_inputs", FORWARD, without_scale),
    ("operators.statistics", FORWARD, returning(token_major)),
    ("operators.trusted_statistics", f"{FORWARD}_grad", recomputed_statistics),
    ("operators.alibi_slopes", f"{FORWARD}_v2", given(pse=torch.neg)),
    ("operators.dropout_replay", FORWARD, returning(lambda out, *rest: (out * 0.7, *rest))),
    ("inference.key_lengths", DECODE, given(actual_seq_lengths_kv=lambda lengths: [n + 1 for n in lengths])),
    ("inference.key_mask", DECODE, given(atten_mask=torch.logical_not)),
    ("inference.pages", DECODE, given(block_table=lambda table: table.flip(1))),
    ("layers.rms_norm", "npu_rms_norm", returning(lambda out, rest: (out.float(), rest))),
    ("layers.rotary", "npu_rotary_mul", given(r2=torch.neg)),
    ("layers.swiglu", "npu_swiglu", lambda operator, x, dim: operator(x.roll(32, -1), dim)),
    ("attention.causal", FORWARD, TOP_LEFT),
    ("attention.window", FORWARD, given(pre_tockens=lambda count: count + 1)),
    ("attention.many_samples", FORWARD, NO_MASK),
    ("attention.spans_prefix", FORWARD, NO_MASK),
    ("attention.many_spans", f"{FORWARD}_grad", given(softmax_sum=lambda total: total * 2)),
    ("attention.flash_attn_varlen", FORWARD, returning(token_major)),
    ("attention.kv_cache", DECODE, given(scale=lambda scale: 1.0)),
    ("experts.stacked_weights", "npu_grouped_matmul", given(group_list=lambda counts: counts.roll(1))),
    ("graphs.changing_lengths", DECODE, NO_MASK),
    ("training.save_and_reload", FORWARD, NO_MASK),
]


@pytest.mark.parametrize(("check", "name", "fault"), FAULTS, ids=[fault[0] for fault in FAULTS])
def test_it_sees_a_faulty_operator(check, name, fault, monkeypatch, tmp_path):
    operator = getattr(torch.ops.npu, name)

    def faulty(*args, **options):
        return fault(operator, *args, **options)

    faulty.default = operator.default
    monkeypatch.setattr(torch.ops.npu, name, faulty)
    assert broken_measures(check, tmp_path)


def test_a_right_answer_by_the_slow_route_is_a_failure(monkeypatch, tmp_path):
    monkeypatch.setattr("npu_compat.attention.training_operator.fallback_reason", lambda *arguments: "this test")
    with pytest.warns(UserWarning, match="in chunks"):
        assert [each.what for each in broken_measures("attention.causal", tmp_path)] == [f"it ran on {FORWARD}"]


@pytest.mark.filterwarnings("ignore:npu_compat")
def test_a_fusion_that_was_switched_off_fails_the_model_check(monkeypatch, tmp_path):
    monkeypatch.setattr(routes, "FUSIONS", {})
    faulty = Fusion("faulty", "norm", torch.neg, torch.abs)
    faulty(torch.ones(2, device="cuda"))
    assert [each.what for each in broken_measures("model.mixtral", tmp_path)] == ["no fusion was switched off"]


def test_without_transformers_the_model_check_says_so(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(NotApplicable, match="transformers is not installed"):
        list(model.llama(None))


def test_a_loss_scale_that_is_never_removed_is_seen(monkeypatch, tmp_path):
    scale = type(torch.amp.GradScaler("cuda")).scale
    monkeypatch.setattr(type(torch.amp.GradScaler("cuda")), "scale", lambda self, loss: scale(self, loss) * 2)
    assert broken_measures("amp.gradscaler", tmp_path)


@pytest.mark.parametrize("actual", [torch.tensor([1.0, torch.nan]), torch.ones(1), None])
def test_nan_a_broadcastable_shape_and_a_missing_gradient_never_pass(actual):
    assert not measure("x", actual, torch.ones(2), 1e9).holds
