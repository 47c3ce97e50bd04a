"""Each recurrent kernel on the card against its token-by-token formula in float64."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.nn import functional

import recurrent_formulas as formulas
from npu_compat.emulator import counters
from npu_compat.kernels.recurrent import convolution, delta_rule, state_space


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def rand(*shape):
    return torch.rand(*shape, dtype=torch.float64)


class Case(NamedTuple):
    inputs: Callable  # From the number of tokens. Inputs that have no tokens are named in `constant`.
    constant: tuple[int, ...]
    state: tuple[int, ...]
    formula: Callable
    kernel: Callable


def delta_case(*channels):
    return Case(
        lambda n: [randn(n, 2, 6), randn(n, 2, 6), randn(n, 4, 5), -rand(n, 4, *channels) / 4, 2 * rand(n, 4)],
        (),
        (4, 6, 5),
        formulas.delta_rule,
        lambda *inputs, **options: delta_rule.gated_delta_rule(*inputs, normalize=True, **options),
    )


CASES = {
    "delta": delta_case(),
    "kda": delta_case(6),
    "mamba_2": Case(
        lambda n: [randn(n, 4, 3), rand(n, 4), -rand(4) / 4, randn(n, 2, 5), randn(n, 2, 5), randn(4), randn(n, 4, 3)],
        (2, 5),
        (4, 3, 5),
        formulas.mamba_2,
        lambda *inputs, **options: state_space.chunk_scan(*inputs[:5], D=inputs[5], gate=inputs[6], **options),
    ),
    "mamba_1": Case(
        lambda n: [randn(n, 6), rand(n, 6), -rand(6, 3) / 4, randn(n, 2, 3), randn(n, 3, 3), randn(6), randn(n, 6)],
        (2, 5),
        (6, 3),
        formulas.mamba_1,
        lambda *inputs, **options: state_space.selective_scan(*inputs[:5], D=inputs[5], gate=inputs[6], **options),
    ),
    "convolution": Case(
        lambda n: [randn(n, 5), randn(5, 4), randn(5)],
        (1, 2),
        (5, 4),
        formulas.convolution,
        lambda *inputs, **options: convolution.convolve(*inputs, activation=functional.silu, state_length=4, **options),
    ),
}
# Samples shorter than the convolution, and edges on, before and after a chunk's.
LENGTHS = st.lists(st.sampled_from([1, 2, 3, 7, 31, 61, 63, 64, 65]), min_size=1, max_size=3)


def batched(case, inputs, rows):
    return [each if n in case.constant else each.unflatten(0, (rows, -1)) for n, each in enumerate(inputs)]


def on_card(tensors):
    return [each.detach().float().npu().requires_grad_() for each in tensors]


def with_gradients(results, leaves, order=1):
    generator = torch.Generator().manual_seed(1)
    found = list(results)
    for left in reversed(range(order)):
        loss = sum((each * torch.randn(each.shape, generator=generator).to(each)).sum() for each in results)
        results = torch.autograd.grad(loss, leaves, create_graph=left > 0, materialize_grads=True)
        found += results
    return found


def assert_agree(actual, expected, tolerance=2e-5):
    for n, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        assert ours.shape == theirs.shape
        error = (ours.detach().cpu().double() - theirs.detach()).norm()
        assert error <= tolerance * theirs.detach().norm() + 1e-6, f"result {n} is off by {error:.2g}"


def check_rows(case, rows, order=1, inputs=None, tolerance=2e-5):
    """Each row lists its samples' lengths, and has one initial and one final state."""
    inputs = inputs or case.inputs(sum(map(sum, rows)))
    leaves = [each.requires_grad_() for each in (*inputs, randn(len(rows), *case.state))]
    firsts = [[state, *[state * 0] * (len(row) - 1)] for state, row in zip(leaves[-1], rows, strict=True)]
    out, finals = case.formula(*inputs, list(itertools.chain(*firsts)), list(itertools.chain(*rows)))
    lasts = [end - 1 for end in itertools.accumulate(map(len, rows))]
    expected = with_gradients([out, finals[lasts]], leaves, order)

    leaves = on_card(leaves)
    samples = torch.stack([torch.repeat_interleave(torch.tensor(row)) for row in rows]).npu()
    is_packed = len(rows) < sum(map(len, rows))
    given = batched(case, leaves[:-1], len(rows))
    out, final = case.kernel(*given, initial=leaves[-1], samples=samples if is_packed else None)
    assert_agree(with_gradients([out.flatten(0, 1), final], leaves, order), expected, tolerance)


@pytest.mark.parametrize("name", CASES)
@settings(max_examples=6)
@given(lengths=LENGTHS, has_two_rows=st.booleans())
@example(lengths=[64, 2, 62, 1], has_two_rows=True)
@example(lengths=[1], has_two_rows=True)
def test_a_state_for_each_row(name, lengths, has_two_rows):
    torch.manual_seed(0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(state_space, "SEGMENT_ELEMENTS", 18 * 100)
        check_rows(CASES[name], [lengths, lengths[::-1]][: 1 + has_two_rows])


@pytest.mark.parametrize("name", [name for name in CASES if name != "mamba_1"])
@settings(max_examples=5)
@given(lengths=LENGTHS, unused=st.sampled_from([0, 5]))
@example(lengths=[0, 64, 0, 2, 130], unused=0)
@example(lengths=[1, 1, 1], unused=0)
def test_a_state_for_each_sample(name, lengths, unused):
    torch.manual_seed(0)
    case, count = CASES[name], sum(lengths)
    leaves = [each.requires_grad_() for each in (*case.inputs(count + unused), randn(len(lengths), *case.state))]
    expected = with_gradients(case.formula(*leaves, lengths), leaves)
    leaves, bounds = on_card(leaves), torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32).npu()
    out, finals = case.kernel(*batched(case, leaves[:-1], 1), initial=leaves[-1], bounds=bounds)
    assert_agree(with_gradients([out[0, :count], finals], leaves), expected)


@pytest.mark.parametrize("name", CASES)
def test_second_derivatives(name):
    torch.manual_seed(0)
    check_rows(CASES[name], [[66, 3]], order=2, tolerance=1e-4)


@pytest.mark.parametrize("name", ["delta", "kda"])
@pytest.mark.parametrize("log_decay", [0.0, -1e4, -torch.inf])
def test_equal_keys_and_steep_decay(name, log_decay):
    """Most tokens decay mildly, so the steep ones must not cost them their precision."""
    torch.manual_seed(0)
    q, k, v, mild, beta = CASES[name].inputs(70)
    steep = mild.masked_fill(rand(*mild.shape) < 0.2, log_decay) if log_decay else mild * 0
    check_rows(CASES[name], [[70]], inputs=[q, k[:1].repeat(70, 1, 1), v, steep, beta * 0 + 1], tolerance=2e-4)


@pytest.mark.parametrize("name", ["mamba_1", "mamba_2"])
def test_steep_time_steps(name):
    torch.manual_seed(0)
    x, dt, *rest = CASES[name].inputs(70)
    check_rows(CASES[name], [[70]], inputs=[x, dt.masked_fill(dt < 0.2, 3000), *rest], tolerance=2e-4)


@pytest.mark.parametrize("name", CASES)
def test_no_tokens_leave_the_state_as_it_is(name):
    case, initial = CASES[name], torch.randn(2, *CASES[name].state).npu()
    given = batched(case, on_card(case.inputs(2)), 2)
    given = [each if n in case.constant else each[:, :0] for n, each in enumerate(given)]
    out, final = case.kernel(*given, initial=initial)
    assert out.shape[:2] == (2, 0) and torch.equal(final, initial)


@pytest.mark.parametrize("name", CASES)
def test_autocast_leaves_the_state_in_float32_and_the_host_never_waits(name):
    case = CASES[name]
    given, samples = batched(case, on_card(case.inputs(70)), 1), (torch.arange(70) // 30)[None].npu()
    expected = case.kernel(*given, samples=samples)
    counters().reset()
    with torch.autocast("npu", torch.bfloat16):
        results = case.kernel(*given, samples=samples)
    results[0].backward(results[0].detach())
    assert not counters().calls["host_sync"]
    torch.testing.assert_close(results, expected, atol=0, rtol=0)


@pytest.mark.parametrize("name", CASES)
def test_torch_func_differentiates_the_plain_formula(name):
    case = CASES[name]
    first, *rest = batched(case, [each.requires_grad_() for each in case.inputs(70)], 1)

    def loss(first):
        return case.kernel(first, *rest)[0].square().sum()

    torch.testing.assert_close(torch.func.grad(loss)(first), torch.autograd.grad(loss(first), first)[0])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"initial": torch.zeros(4, 6, 5)}, r"initial_state must have shape \[1, 4, 6, 5\]"),
        ({"samples": torch.zeros(1, 7)}, "seq_idx must have shape"),
        ({"bounds": torch.tensor([0, 5, 3, 8])}, "must rise from 0 to at most 8"),
        ({"bounds": torch.tensor([0.0, 8.0])}, "two or more integers"),
    ],
)
def test_bad_arguments_are_named(options, words):
    case = CASES["delta"]
    with pytest.raises(ValueError, match=words):
        case.kernel(*batched(case, case.inputs(8), 1), **options)
