"""Operators in the dtypes that a card refuses, against the CPU."""

import io
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import npu_compat
from npu_compat.ascend import rules
from npu_compat.core.routes import FallbackWarning
from npu_compat.patches.operators import rare_tensors
from support import on_card, python, registered_patches

pytestmark = pytest.mark.filterwarnings("ignore:npu_compat")


def compare(function, *shapes, dtype=torch.double):
    torch.manual_seed(0)
    host = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    card = [tensor.detach().cuda().requires_grad_() for tensor in host]
    actual, expected = function(*card), function(*host)
    on_card(actual)
    torch.testing.assert_close(actual.cpu(), expected, rtol=1e-12, atol=1e-12)
    grad = torch.randn_like(expected)
    gradients = zip(
        torch.autograd.grad(actual, card, grad.cuda()), torch.autograd.grad(expected, host, grad), strict=True
    )
    for got, wanted in gradients:
        torch.testing.assert_close(got.cpu(), wanted, rtol=1e-12, atol=1e-12)
    with torch.inference_mode():
        torch.testing.assert_close(function(*card).cpu(), expected, rtol=1e-12, atol=1e-12)


def index(like, *values):
    return torch.tensor(values, device=like.device)


FLOAT64 = {
    "mm": (torch.mm, (2, 3), (3, 4)),
    "bmm": (torch.bmm, (2, 2, 3), (2, 3, 4)),
    "dot": (torch.dot, (3,), (3,)),
    "mv": (torch.mv, (2, 3), (3,)),
    "linear": (F.linear, (2, 5, 3), (4, 3), (4,)),
    "einsum": (lambda a, b: torch.einsum("bij,jk->bik", a, b), (2, 2, 3), (3, 4)),
    "baddbmm": (lambda c, a, b: torch.baddbmm(c, a, b, beta=0.5, alpha=2), (2, 2, 4), (2, 2, 3), (2, 3, 4)),
    "addmm_": (lambda c, a, b: (c * 1).addmm_(a, b), (2, 4), (2, 3), (3, 4)),
    "conv2d": (F.conv2d, (1, 2, 5, 5), (3, 2, 3, 3), (3,)),
    "layer_norm": (lambda x, w: F.layer_norm(x, (3,), w), (2, 3), (3,)),
    "repeat by number": (lambda x: x.repeat_interleave(2, dim=1), (2, 3)),
    "repeat flat": (lambda x: torch.repeat_interleave(x, 2), (2, 3)),
    "repeat by tensor": (lambda x: x.repeat_interleave(index(x, 2, 0, 1), dim=-1), (2, 3)),
}


@pytest.mark.parametrize("name", FLOAT64)
def test_float64(name):
    compare(*FLOAT64[name])


batches = st.sampled_from([None, (), (2,), (1,), (3, 1)])


@given(batches, batches)
def test_matmul_broadcasts(left, right):
    compare(torch.matmul, (3,) if left is None else (*left, 2, 3), (3,) if right is None else (*right, 3, 4))


COMPLEX = {
    "index": lambda x: x[index(x, 3, 1, 1)],
    "index apart": lambda x: x.view(2, 2, 3)[index(x, 1, 0), :, index(x, 2, 2)],
    "host index": lambda x: x[torch.tensor([2, 0])],
    "mask": lambda x: x[index(x, True, False, True, False)],
    "conjugate": lambda x: x.conj()[index(x, 2)],
    "gather": lambda x: x.gather(-1, index(x, [2, 0], [1, 1])),
    "index_select": lambda x: x.index_select(0, index(x, 3, 3)),
    "matmul": lambda x: F.linear(x[None], x) @ x,
    "fftshift": lambda x: torch.fft.ifftshift(torch.fft.fftshift(x, 0) * 2),
    "conjugated in place": lambda x: x.clone().conj_physical_(),
    "index_add": lambda x: x.index_add(0, index(x, 0, 0), x[:2], alpha=2),
}


@pytest.mark.parametrize("name", COMPLEX)
def test_complex(name):
    compare(COMPLEX[name], (4, 3), dtype=torch.complex128)


def test_out_argument():
    a, out = torch.eye(2, dtype=torch.double, device="cuda") * 3, torch.empty(0, dtype=torch.double, device="cuda")
    assert torch.mm(a, a, out=out) is out and out.tolist() == [[9, 0], [0, 9]]


def test_mixed_devices_are_still_refused():
    a = torch.eye(2, dtype=torch.double)
    with pytest.raises(RuntimeError, match="same device"):
        torch.mm(a.cuda(), a)


def test_casts_keep_every_digit():
    x = torch.tensor([2**40 + 1], device="cuda")
    casts = [x.double(), x.to(torch.double), x.to(dtype=torch.float64), x.type(torch.double), x.to(None, torch.double)]
    on_card(*casts)
    assert [(cast.dtype, cast.item()) for cast in casts] == [(torch.double, 2**40 + 1)] * 5
    assert torch.nn.Linear(1, 1).cuda().double().weight.dtype == torch.double
    assert torch.nn.Linear(1, 1).cuda().to(torch.double).weight.dtype == torch.double


def test_ordinary_tensors_on_the_card_switch_on_no_guard():
    weight = torch.ones(2, device="cuda", requires_grad=True)
    weight.int()  # GradScaler keeps a count in int32.
    before = registered_patches()
    mean = torch.tensor(np.mean([1.0, 2.0]))
    torch.ones(2, 2, dtype=torch.double) * 1j, weight * mean, torch.where(weight > 0, weight, mean)
    scaler = torch.amp.GradScaler("cuda")
    scaler.scale(weight.sum()).backward()
    scaler.step(torch.optim.AdamW([weight]))
    assert registered_patches() == before
    assert not any(name in ("aten::mm", "aten::matmul", "aten::tanh") for name, _ in before)


def test_float64_as_the_default_dtype():
    python("""
        import npu_compat, torch
        torch.set_default_dtype(torch.double)
        with torch.device("cuda"):
            assert torch.mm(torch.eye(2), torch.eye(2)).is_cuda
    """)


def test_the_constants_agree_with_the_table():
    assert rules.of("tanh").refused >= rare_tensors.FLOAT8 == rules.of("no such operator").refused
    assert min(int(row.result) for row in rules.all_rows() if row.rule == "dimensions") == rare_tensors.PLAIN_RANK + 1


def test_a_large_float64_tensor_is_reported():
    torch.ones(8, device="cuda").double() * 2
    assert npu_compat.report()["fallbacks"] == []
    torch.ones(256, 256, device="cuda").double() * 2
    assert [(each["what"], each["count"]) for each in npu_compat.report()["fallbacks"]] == [("large float64 tensor", 2)]


def test_float64_from_a_safetensors_file(tmp_path):
    source = """
        import npu_compat, torch
        from safetensors.torch import load_file, save_file
        save_file({"x": torch.ones(2, 2, dtype=torch.double)}, "weights")
        x = load_file("weights", device="cuda")["x"]
        print((x @ x).tolist())
    """
    assert python(source, cwd=tmp_path).stdout == "[[2.0, 2.0], [2.0, 2.0]]\n"


@pytest.mark.filterwarnings("ignore:npu_compat")
def test_gradcheck():
    x = torch.randn(2, 2, dtype=torch.double, device="cuda", requires_grad=True)
    assert torch.autograd.gradcheck(lambda a: (a @ a).sin(), x)


def test_one_notice_and_a_count_by_line():
    a = torch.eye(2, dtype=torch.double).cuda()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            torch.mm(a, a)
        torch.mm(a.float(), a.float())
    assert [(warning.category, warning.filename) for warning in caught] == [(FallbackWarning, __file__)]
    (fallback,) = npu_compat.report()["fallbacks"]
    assert (fallback["kind"], fallback["count"]) == ("cpu", 3)
    assert fallback["places"] == [{"file": __file__, "line": caught[0].lineno, "count": 3}]


ARISING = """
    torch.tensor(3.0, dtype=torch.double).cuda() * ints
    torch.tensor(3.0, dtype=torch.double) * ints
    ints.sum(0, dtype=torch.double).diag()
    ints.to(float)
    ints.type_as(torch.ones(1, dtype=torch.double).cuda())
    ints.view(torch.double)
    torch.from_numpy(ints.cpu().numpy() / 3).cuda()
    torch.as_tensor(ints.cpu().numpy() / 3, device="cuda")
    torch.ones_like(ints, dtype=torch.double)
    ints.new_ones(2, 2, dtype=float)
    torch.cuda.DoubleTensor([[1, 2], [3, 4]])
    torch.load(saved, map_location="cuda")
    torch.nn.Linear(2, 2).cuda().double().weight
    torch.nn.Linear(2, 2).to("cuda", torch.double).weight
    torch.float_power(ints, 2)
    torch.compile(lambda x: x.double().tanh(), backend="aot_eager", fullgraph=True)(ints)
    torch.fft.fft(ints.float())
    torch.fft.ihfft2(ints.float())
    torch.polar(ints.float(), ints.float())
    torch.exp(1j * ints)
    ints * np.exp(1j)
    ints + 1j
    ints - 1j
    1j - ints
    ints / 1j
    1j / ints
    ints**1j
    1j**ints
    torch.mul(ints, 1j)
    ints.add(1j)
    torch._foreach_mul([ints], 1j)[0]
    torch._foreach_add([ints], [1j])[0]
    ints * torch.tensor(1j)
    torch.where(ints > 1, 1j, 0)
    torch.full((2, 2), 1j, device="cuda")
    torch.randn_like(torch.ones(2, 2, dtype=torch.cfloat), device="cuda")
    ints / torch.from_numpy(np.ones(3)).sum()
    torch.linalg.norm(ints.float()[None], dim=0, dtype=torch.double)
    torch.ops.aten._to_copy.default(ints, dtype=torch.double)
    torch.ops.aten.to(ints, torch.double)
    torch.ops.aten.mul.Tensor(ints, 1j)
    torch.ops.aten.ones([2, 2], dtype=torch.cfloat, device="cuda")
    ints.type("torch.npu.DoubleTensor")
    ints.cpu().double().npu()
    torch.from_dlpack(ints.cpu().double()).to(0)
"""


@pytest.mark.parametrize("expression", [line.strip() for line in ARISING.strip().splitlines()])
def test_the_first_tensor_of_a_rare_dtype_works_however_it_arose(expression):
    saved = io.BytesIO()
    torch.save(torch.eye(2).double(), saved)
    saved.seek(0)
    x = eval(expression, globals(), {"ints": torch.tensor([[1, 2], [3, 4]]).cuda(), "saved": saved})
    assert x.dtype in (torch.double, torch.cfloat) and x.is_cuda
    torch.testing.assert_close(x.mm(x).log1p().cpu(), x.cpu().mm(x.cpu()).log1p(), rtol=1e-4, atol=1e-4)


HIGH_RANKS = {
    "a factory": lambda x: torch.ones([2] * 9, device=x.device),
    "a method's factory": lambda x: x.new_full((2,) * 9, 3.0),
    "sizes by name": lambda x: torch.ones(size=(2,) * 9, device=x.device),
    "unsqueeze": lambda x: x.unsqueeze(0).unsqueeze(0),
    "stack": lambda x: torch.stack([torch.stack([x, x])] * 2),
    "None after broadcasting": lambda x: (x[None] - x[:, None])[None],
    "repeat": lambda x: x.repeat(*[1] * 9),
    "tile": lambda x: torch.tile(x, dims=[1] * 7),
    "broadcast_to": lambda x: x.broadcast_to((2,) * 7),
    "as_strided": lambda x: x.as_strided((2,) * 7, (1,) * 7),
    "an index of many dimensions": lambda x: x[torch.ones([2] * 5, dtype=torch.long, device=x.device)],
    "diag_embed": lambda x: x.diag_embed().diag_embed(),
    "tensordot": lambda x: torch.tensordot(x, x, 1),
    "inner": lambda x: torch.inner(x, x),
    "meshgrid": lambda x: torch.meshgrid(*[x[0, 0, 0, 0]] * 7, indexing="ij")[0],
    "inside cartesian_prod": lambda x: torch.cartesian_prod(*[x[0, 0, 0, 0]] * 9)[:9],
    "inside einsum": lambda x: torch.einsum("abcde,efghi->ai", x, x),
    "inside einsum with an ellipsis": lambda x: torch.einsum("...e,efghi->...", x, x),
    "inside kron": lambda x: torch.kron(x, x),
}


@pytest.mark.parametrize("name", HIGH_RANKS)
def test_the_first_tensor_of_a_high_rank_works_however_it_arose(name):
    x = torch.randn([2] * 5)
    host, card = HIGH_RANKS[name](x), HIGH_RANKS[name](x.cuda())
    torch.testing.assert_close((card @ card).cpu(), host @ host)


@pytest.mark.parametrize(
    "function", [torch.Tensor.__matmul__, torch.matmul, torch.Tensor.__mul__, torch.Tensor.__sub__]
)
@pytest.mark.parametrize("kind", [torch.Tensor.detach, torch.nn.Parameter])
def test_an_index_may_add_several_dimensions_before_arithmetic(function, kind):
    x = torch.randn([2] * 5)
    host, card = (function(kind(each[0, 0, 0]), each[:, None, :, None, :, None, None]) for each in (x, x.cuda()))
    torch.testing.assert_close(card.cpu(), host)


def test_rare_tensors_work_as_the_first_use_of_a_card_in_a_trace_and_after_reactivation():
    python("""
        import npu_compat, torch

        x = torch.ops.aten.ones([2, 2], dtype=torch.cfloat, device="cuda")
        torch.jit.trace(lambda x: x.double().float() + x.int(), torch.ones(2, device="cuda"))
        npu_compat.deactivate()
        npu_compat.activate()
        assert (x @ x).cpu().sum() == 8
    """)


@pytest.mark.parametrize("dtype", [torch.int32, torch.uint8, torch.double])
def test_a_trace_that_makes_the_first_rare_tensor_passes_its_check(dtype):
    torch.jit.trace(lambda x: x.new_ones(x.size(0), dtype=dtype) + x.to(dtype), torch.ones(2, device="cuda"))


def test_a_traced_cast_to_float64_keeps_its_digits_and_follows_its_input():
    traced = torch.jit.trace(lambda x: x.double() + 1e-12 - x, torch.ones(2, device="cuda"))
    for device in ("cuda:0", "cuda:1", "cpu"):
        x = torch.ones(2, device=device)
        assert traced(x).device == x.device and traced(x).cpu().min() > 0


def leaves_the_card():
    return any(fallback["kind"] == "cpu" for fallback in npu_compat.report()["fallbacks"])


ON_THE_CARD = {
    "bfloat16 mv": (torch.bfloat16, lambda x: torch.mv(x, x[0])),
    "bfloat16 var_mean": (torch.bfloat16, lambda x: torch.var_mean(x, 0)[0]),
    "complex product": (torch.complex64, lambda x: x @ x.mH),
    "complex abs": (torch.complex64, lambda x: (x * 1e30).abs()),
    "complex norm": (torch.complex64, lambda x: torch.linalg.vector_norm(x, 3, dim=0)),
    "complex mask": (torch.complex64, lambda x: x.masked_fill(x.real > 0, 2j)),
    "float64 mask": (torch.double, lambda x: x.masked_fill(x > 0, 0.1).roll(1, 0)),
    "int8 max": (torch.int8, lambda x: x.max(0).values),
}


@pytest.mark.parametrize("name", ON_THE_CARD)
def test_what_can_be_exact_on_the_card_stays_there(name):
    dtype, function = ON_THE_CARD[name]
    torch.manual_seed(0)
    x = (torch.randn(4, 4, dtype=dtype if dtype.is_complex else None) * 9).to(dtype)
    torch.testing.assert_close(function(x.cuda()).cpu(), function(x))
    assert not leaves_the_card()


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_every_float8_value_is_moved_and_widened_on_the_card(dtype):
    host = torch.arange(256).to(torch.uint8).view(dtype).view(16, 16)
    card = host.cuda()
    for function in (lambda x: x.float(), lambda x: x.T.to(torch.bfloat16), lambda x: torch.cat([x[3:], x]).half()):
        torch.testing.assert_close(function(card).cpu(), function(host), rtol=0, atol=0, equal_nan=True)
    assert not leaves_the_card()
    wide = torch.linspace(-9, 9, 50)
    assert torch.equal(wide.cuda().to(dtype).cpu().float(), wide.to(dtype).float()) and leaves_the_card()


def test_a_random_operator_on_the_cpu_follows_the_generator_of_the_card():
    def draw():
        return torch.empty(4, dtype=torch.complex64, device="cuda").normal_().tolist()

    torch.manual_seed(1)
    state, first = torch.get_rng_state(), draw()
    assert draw() != first and torch.equal(torch.get_rng_state(), state)
    torch.cuda.manual_seed(1)
    assert draw() == first


@pytest.mark.parametrize("with_out", [False, True])
@pytest.mark.parametrize("mean_is_a_tensor", [False, True])
def test_normal_with_a_tensor_of_deviations_in_bfloat16(mean_is_a_tensor, with_out):
    torch.manual_seed(0)
    std = torch.full((20_000,), 2.0, dtype=torch.bfloat16, device="cuda")
    out = {"out": torch.empty_like(std)} if with_out else {}
    drawn = torch.normal(torch.full_like(std, 3.0) if mean_is_a_tensor else 3.0, std, **out)
    on_card(drawn)
    assert drawn.dtype == torch.bfloat16 and drawn is out.get("out", drawn)
    assert [value.item() for value in torch.std_mean(drawn.cpu().float())] == pytest.approx([2, 3], abs=0.1)
